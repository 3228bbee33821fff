"""The calls in this process, which are `gradsight.app`'s functions."""

from typing import Any

from gradsight.app.analyses.audit import replay
from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.calls.backend import Backend
from gradsight.app.calls.local import LocalBackend, pair_settings
from gradsight.app.calls.public import Calls
from gradsight.app.errors import UserError
from gradsight.app.service.factory import ModelSource
from gradsight.app.settings import DEFAULT_MODEL, read_settings


class Here(Calls):
    """The calls in this process. The keywords are settings, and override their variables.

    A `Model` is used as it is at that moment, so it may go on training between calls. A Hub id or
    a path is loaded for the one call, onto the GPU if there is one.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = {name: value for name, value in settings.items() if value is not None}
        #: The settings that describe only the old model of a comparison.
        self.of_old_model: dict[str, Any] = {}

    def backends(self, new: ModelSource | None, old: ModelSource) -> tuple[Backend, Backend]:
        new = self.backend(new).source
        parsed = read_settings(**self.of_old_model)
        own = {name: getattr(parsed, name) for name in self.of_old_model}
        of_new, of_old = pair_settings(read_settings(**self._settings), new, old, own)
        return LocalBackend(new, of_new), LocalBackend(old, of_old)

    def backend(
        self, model: ModelSource | None, replayed: AuditRecord | None = None
    ) -> LocalBackend:
        recorded: dict[str, Any] = {}
        if replayed:
            recorded = {"precision": replayed.environment.precision}
        if replayed and model is None:
            model, stated = replay.recorded_model(replayed.model, self._settings.get("arch"))
            recorded |= stated
        settings = read_settings(**recorded | self._settings)
        if model is None and len(settings.models) > 1:
            raise UserError("GRADSIGHT_MODELS names several models; choose one with --model.")
        backend = LocalBackend(settings.models[0] if model is None else model, settings)
        if replayed and not self._settings.keys() & {"input", "input_transform"}:
            backend.replayed_input = replayed.model.preprocessing
        return backend


_here = Here(models=[DEFAULT_MODEL])
predict = _here.predict
explain = _here.explain
explain_many = _here.explain_many
evaluate = _here.evaluate
audit = _here.audit
discover = _here.discover
what_if = _here.what_if
repair = _here.repair
compare = _here.compare
