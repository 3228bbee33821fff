"""What this process does for the workflow's steps, with the models and plugins that it has."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from gradsight.app.analyses import ANALYSES
from gradsight.app.errors import AbandonedError, BusyError, DeviceError, describe, disk_error
from gradsight.app.gallery.index import update_index
from gradsight.app.jobs.store import Store
from gradsight.app.options.checking import checked
from gradsight.app.runs.analysis import built
from gradsight.app.runs.crashes import CrashIsolationLock
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.loop import Run
from gradsight.app.runs.places import require_allowed_items
from gradsight.app.runs.planning import extensions
from gradsight.app.runs.precision import model_for_job
from gradsight.app.runs.records import RunOutcome
from gradsight.app.runs.spans import cut
from gradsight.app.service.identity import ModelIdentity
from gradsight.app.service.served import ServedModel
from gradsight.models.stores import StoreError

log = logging.getLogger("gradsight")

_T = TypeVar("_T")
CHUNKS_AT_ONCE = 2  # Of one evaluation: one decodes or is stored while the other has the device.
EVALUATIONS_AT_ONCE = 8  # Of one model. They take turns on the device, a pass at a time.
_RETRY_SECONDS = 2
_DEVICE_PATIENCE_SECONDS = 30  # Another program may have filled the device's memory for a moment.
_ISOLATING = (
    "After a crash, an image that may have caused it is to be measured with no other work in the "
    "process. This evaluation continues after that."
)


class HandBack(BaseException):
    """Leaves a workflow pending for another worker. DBOS records an `Exception` as its end."""


@dataclass(frozen=True)
class WorkerState:
    """What a worker can run, and what holds up its evaluations, by their ids."""

    models: Sequence[str]
    extensions: Mapping[str, str]
    troubles: Mapping[str, str]

    def lacks(self, folder: RunFolder) -> list[str]:
        """The plugins' classes that the evaluation needs, and this worker has otherwise or not."""
        needed = folder.record.extensions
        return [name for name in needed if self.extensions.get(name) != needed[name]]

    def has_models(self, folder: RunFolder) -> bool:
        return folder.record.digests <= set(self.models)

    def can_run(self, folder: RunFolder) -> bool:
        return self.has_models(folder) and not self.lacks(folder)


class Worker:
    def __init__(
        self, store: Store, models: Iterable[ServedModel], *, shares_device: bool, on_postgres: bool
    ) -> None:
        self.store = store
        self.models: dict[str, list[ServedModel]] = {}  #: By identity, which several may share.
        self.stopping = threading.Event()
        self.fault: str | None = None  #: Why it has stopped for good.
        self._shares_device, self._on_postgres = shares_device, on_postgres
        self._first_extensions = extensions()
        self._isolation = CrashIsolationLock()
        self._runs: dict[str, Run] = {}
        self._troubles: dict[tuple[str, int], str] = {}  # By evaluation and thread.
        self._lock = threading.Lock()
        self.add(models)

    def add(self, models: Iterable[ServedModel]) -> None:
        """Take work for these models too. One replaces another only if their results agree."""
        for served in models:
            digest = served.identity.digest
            others = [each for each in self.models.get(digest, []) if each.name != served.name]
            # The table is replaced and never changed, because other threads read it with no lock.
            self.models = self.models | {digest: [*others, served]}

    def drop(self, digests: Collection[str]) -> None:
        """Let go of the models with these identities, whose evaluations have all ended."""
        self.models = {key: each for key, each in self.models.items() if key not in digests}

    def forget_ended(self) -> None:
        """A run holds its model, which may have been replaced since."""
        if ended := {key for key, run in self._runs.items() if not run.folder.unfinished}:
            with self._lock:
                self._runs = {key: run for key, run in self._runs.items() if key not in ended}

    def state(self) -> WorkerState:
        held_up = (key for key, run in self._runs.items() if time.monotonic() < run.held_up_at + 1)
        troubles = {key: trouble for (key, _), trouble in self._troubles.copy().items()}
        # On Postgres the plugins choose a queue, and a worker cannot add a queue later.
        registered = self._first_extensions if self._on_postgres else extensions()
        return WorkerState(
            [*self.models], registered, dict.fromkeys(held_up, _ISOLATING) | troubles
        )

    def share_out(self, evaluation: str, start: int, stop: int) -> list[tuple[int, int]]:
        """This worker's chunk of a span, followed by the parts that it leaves to others."""

        def share(run: Run) -> list[tuple[int, int]]:
            parts = cut(
                run.folder.missing(range(start, stop)),
                run.chunk_size(workers_share=self._on_postgres),
            )
            return [(part.start, part.stop) for part in parts]

        return self._attempt(evaluation, share) or []

    def measure(self, evaluation: str, start: int, stop: int) -> None:
        self._attempt(evaluation, lambda run: run.measure(range(start, stop)))

    def finish(self, evaluation: str) -> None:
        self._attempt(evaluation, Run.finish)
        # Index the rows now, or a large batch's first visitor would wait. If that fails, they do.
        folder = self.store.folder(evaluation)
        with suppress(OSError, ValueError):
            if folder.outcome() is not None:
                update_index(folder)

    def _attempt(self, evaluation: str, work: Callable[[Run], _T]) -> _T | None:
        """Trouble with the disk, a store or the device is waited out, and the status says so."""
        folder, give_up_at = self.store.folder(evaluation), None
        step = evaluation, threading.get_ident()
        try:
            while not self.stopping.is_set():
                try:
                    return self._or_fail(folder, work)
                except AbandonedError:
                    self.stopping.wait(0.1)
                    continue
                except BusyError:  # The device's thread has closed.
                    break
                except DeviceError as error:
                    self._troubles[step] = f"{error}; waiting for the device."
                    log.warning("Waiting for the device, for %s: %s", evaluation, error)
                    give_up_at = give_up_at or time.monotonic() + _DEVICE_PATIENCE_SECONDS
                    if time.monotonic() >= give_up_at:
                        self.fault = f"{error}; restart this process."
                        self.stopping.set()
                except StoreError as error:
                    trouble = f"{error} The evaluation goes on once it can be read."
                    if trouble != self._troubles.get(step):
                        log.warning("Waiting for a store, for %s: %s", evaluation, error)
                    self._troubles[step] = trouble
                except OSError as error:
                    self._troubles[step] = str(disk_error(error))
                    log.warning("Waiting for the data folder, for %s: %s", evaluation, error)
                self.stopping.wait(_RETRY_SECONDS)
            raise HandBack
        finally:
            self._troubles.pop(step, None)

    def _or_fail(self, folder: RunFolder, work: Callable[[Run], _T]) -> _T | None:
        """None if the evaluation has ended, or if a restart has taken away its plugin."""
        try:
            able = folder.unfinished and self.state().can_run(folder)
            return work(self._run_of(folder)) if able else None
        except Exception as error:
            if _may_pass(error):
                raise
            if folder.unfinished:
                log.exception("The evaluation %s failed", folder.id)
                folder.end(RunOutcome(status="failed", error=describe(error)))
            return None

    def _run_of(self, folder: RunFolder) -> Run:
        with self._lock:
            if folder.id not in self._runs:
                record = folder.record
                served = self._model_for(folder, record.model)
                if record.is_in_a_store:
                    items = folder.items(range(record.total))
                    require_allowed_items(items, served.settings.allowed_urls)
                against = self._model_for(folder, record.against) if record.against else None
                kind = ANALYSES[record.analysis].cls
                analysis = built(kind, served, checked(kind.Options, record.plan), against)
                run = Run(folder, analysis, stopping=self.stopping, isolation=self._isolation)
                self._runs = self._runs | {folder.id: run}
            return self._runs[folder.id]

    def _model_for(self, folder: RunFolder, asked: ModelIdentity) -> ServedModel:
        """Of the models with its identity, the one with its name, in case they differ after all."""
        served = min(self.models[asked.digest], key=lambda each: each.name != asked.name)
        if served.name != asked.name:
            log.warning(
                "Running %s on %s, which has the identity of %s", folder.id, served.name, asked.name
            )
        is_second = asked is folder.record.against
        return model_for_job(served, folder, shares_device=self._shares_device, against=is_second)


def _may_pass(error: Exception) -> bool:
    """A missing file stays missing, and an `OSError` with no number is not from the system."""
    if isinstance(error, OSError):
        return error.errno is not None and not isinstance(error, FileNotFoundError)
    return isinstance(error, AbandonedError | BusyError | DeviceError | StoreError)
