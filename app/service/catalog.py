"""The models that one process serves, loaded onto their device."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from gradsight.app.errors import NotFoundError, UserError
from gradsight.app.plugins import load_plugins
from gradsight.app.service.device_thread import STOPPED, DeviceCall, DeviceThread
from gradsight.app.service.factory import ModelSource, build_served, described
from gradsight.app.service.model_files import ModelFiles
from gradsight.app.service.placement import share_of_machine
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.models.loading import Description

log = logging.getLogger("gradsight")


class Catalog:
    """Loads `sources` (by default the settings' models), picks each one's plan, and warms it."""

    def __init__(self, settings: Settings, sources: Sequence[ModelSource] = ()) -> None:
        self.settings = settings
        load_plugins(settings.plugins)
        sources = sources or settings.models
        if len(sources) > 1 and described("", settings) != Description(""):
            raise UserError(
                "--arch, --classes, --prompts, --task, --input and --input-transform describe one "
                "model; give each a manifest."
            )
        self._models: dict[str, ServedModel] = {}
        self.files: dict[str, ModelFiles] = {}  #: Of the models that were not given in memory.
        self._faults: dict[str, str] = {}
        self.lasting_fault: str | None = None  #: Keeps the process unready, even if its models run.
        self._share = ExitStack()
        device = self._share.enter_context(share_of_machine(settings))
        self.thread = DeviceThread(device, settings.max_queue, self._try_all)
        try:
            # Models load on the device's thread too. Each thread that calls torch gets an OpenMP
            # team of its own, and with more teams' threads than cores, every operation is slower.
            for source in sources:
                is_named = isinstance(source, str | Path)
                files = ModelFiles(described(str(source), settings)) if is_named else None
                served = self.thread.run(DeviceCall(lambda one: [self._load(one[0])], source))
                self.put(served)
                if files:
                    self.files[served.name] = files
        except BaseException:
            self.thread.close(wait=False)  # Ctrl-C should not wait for a download.
            self._share.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    @property
    def upload_settings(self) -> Settings:
        """The settings of the model that takes the largest files, since an upload may be for it."""
        return max((each.settings for each in self), key=lambda each: each.max_image_bytes)

    def get(self, name: str | None = None) -> ServedModel:
        """The named model. The name may be left out when there is only one."""
        names = ", ".join(self._models)
        if name is None and len(self._models) > 1:
            raise UserError(f"Several models are loaded; set model to one of {names}.")
        if name is not None and name not in self._models:
            raise NotFoundError(f"Unknown model {name[:200]!r}; use one of {names}.")
        return next(iter(self)) if name is None else self._models[name]

    def put(self, served: ServedModel) -> None:
        """Serve it from now on. Whoever got an earlier model of that name goes on with that one."""
        self._models[served.name] = served

    def fault(self, name: str | None = None) -> str | None:
        """Why the named model, or any, cannot run. This never waits for the device."""
        if not self.thread.alive:
            return STOPPED
        if self.thread.stuck:
            return f"{self.thread.device} is stuck in one pass; restart the service."
        if name is not None:
            return self._faults.get(name)
        return next(iter(self._faults.values()), self.lasting_fault)

    def close(self) -> None:
        self.thread.close()
        self._share.close()

    def _try_all(self) -> bool:
        faults = {}
        for served in list(self):
            try:
                served.try_out()
            except BaseException as error:  # A user's network may even call `sys.exit`.
                faults[served.name] = (
                    f"A model no longer runs on {self.thread.device} ({type(error).__name__}); "
                    "see the log, and restart the service."
                )
                if served.name not in self._faults:
                    log.exception("%s no longer runs", served.name)
        for name in self._faults.keys() - faults.keys():
            log.warning("%s runs again", name)
        self._faults = faults
        return not faults

    def _load(self, source: ModelSource) -> ServedModel:
        served = build_served(source, self.settings, self.thread, calibrate=True)
        if served.name in self._models:
            raise UserError(f"Two models are named {served.name}; give one a name in a manifest.")
        return served
