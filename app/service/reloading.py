"""Replacing a served model when its files change, while the old one goes on answering."""

import itertools
import logging
import threading
import weakref
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import nn

from gradsight.app.errors import USER_ERRORS, AbandonedError, BusyError, UserError
from gradsight.app.memory import release_memory
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.factory import build_served
from gradsight.app.service.model_files import ModelFiles
from gradsight.app.service.served import ServedModel
from gradsight.explain.state import allow_interrupt, interruptible
from gradsight.models import Model
from gradsight.models.errors import ModelError, some

log = logging.getLogger("gradsight")

_LOOKS_A_RELEASE = 10
# A store charges for requests, and shows nothing of a file until it is whole. So the files of one
# save may arrive far apart, and have to stay as they are for longer.
_LOOKS_A_STORE = 15


class Reloader:
    """Looks at the catalog's files every `reload_seconds`, for the length of a `with` block."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._settings = catalog, catalog.settings
        self._stopping = threading.Event()
        self._replaced = weakref.WeakSet[nn.Module]()
        self._loaded = False  # Whether a load, even a failed one, has left memory to release.

    def __enter__(self) -> Self:
        if self._settings.reload_seconds and self._catalog.files:
            threading.Thread(target=self._watch, name="gradsight reload", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        """A load that is under way stops at its next step."""
        self._stopping.set()

    def _watch(self) -> None:
        for look in itertools.count():
            if self._stopping.wait(self._settings.reload_seconds):
                return
            for name, files in self._catalog.files.items():
                try:
                    if look % _LOOKS_A_STORE and files.description.is_in_a_store:
                        continue
                    if files.have_settled():
                        self._reload(self._catalog.get(name), files)
                except (OSError, ModelError) as error:
                    log.warning("%s: cannot look at its files: %s", name, error)
            # A replaced model is freed only once its requests and evaluations have ended.
            if self._loaded or (self._replaced and look % _LOOKS_A_RELEASE == 0):
                self._loaded = False
                release_memory()

    def _reload(self, old: ServedModel, files: ModelFiles) -> None:
        """If the files change while they are read, the result is dropped, whatever it is."""
        self._loaded = True
        try:
            files.require_present()
            new = old.call(partial(self._load, old, files), Priority.BACKGROUND, self._stopping)
            weights = new.identity.sha256  # Jobs need the identity, which takes the device.
        except (AbandonedError, BusyError):  # Unless the process is stopping, it is tried again.
            return
        except BaseException as error:  # A user's network may even call `sys.exit`.
            if files.changed():
                return
            old.reload_error = files.public_message(error)
            log.warning(
                "%s: its changed files were refused, and the weights %s go on serving. %s",
                *(old.name, old.model.sha256[:12], error),
                exc_info=not isinstance(error, USER_ERRORS),
            )
        else:
            self._catalog.put(new)
            self._replaced.add(old.runner.original)
            reloaded = f"reloaded, with the weights {weights[:12]} for {old.model.sha256[:12]}"
            for line in (reloaded, *new.model.notes):
                log.info("%s: %s", new.name, line)
        files.mark_tried()

    def _load(self, old: ServedModel, files: ModelFiles) -> ServedModel:
        """This runs on the device's thread, which answers requests between its steps."""
        with interruptible(None):  # Loading and the screen each borrow torch's random generator.
            model = replace(files.description, name=old.name).load_fetched()
        if files.changed():
            raise AbandonedError
        allow_interrupt()
        with interruptible(None):
            screened = build_served(model, self._settings)
        _check_replacement(screened, old.model)
        return build_served(screened, self._settings, self._catalog.thread, calibrate=True)


def _check_replacement(new: ServedModel, old: Model) -> None:
    """Refuse what a start would serve with a warning, since here a sound model is at hand."""
    if new.model.task != old.task:
        raise UserError(
            f"The new files are for {new.model.task}, but the served model is for {old.task}. "
            "To change a model's task, restart the service."
        )
    tensors = new.model.network.state_dict().items()
    if broken := [
        name for name, value in tensors if torch.is_tensor(value) and value.isnan().any()
    ]:
        raise UserError(
            f"The new weights hold NaN ({some(broken, 3)}). Save a checkpoint from before the "
            "training diverged."
        )
    if not new.runner.logits(new.samples()[:1]).isfinite().all():
        raise UserError("The new weights give logits that are not finite. Save sound ones.")
    if new.model.input.guessed and not old.input.guessed:
        raise UserError(
            "The new files no longer state the preprocessing, which would be a guess. State its "
            "size, mean, std and resize under [input] in the manifest."
        )
