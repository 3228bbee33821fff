"""The evaluations of one server or worker, and the threads that keep them moving.

Requests only touch the data folder. DBOS waits for a lost database without end, so it is called
from a background thread alone.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Self

from gradsight.app.allowed_urls import is_allowed
from gradsight.app.errors import (
    DISK_FULL,
    ConflictError,
    QueueInUseError,
    UnavailableError,
    UserError,
    disk_errors_explained,
)
from gradsight.app.jobs.status import EvaluationStatus, StatusReader
from gradsight.app.jobs.store import Store
from gradsight.app.jobs.worker import EVALUATIONS_AT_ONCE, Worker, WorkerState
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.upgrades.evaluation import KnownModel
from gradsight.app.runs.upgrades.inputs import with_earlier_input
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.served import ServedModel
from gradsight.models.stores import confined

if TYPE_CHECKING:
    from gradsight.app.jobs.dispatcher import Dispatcher
    from gradsight.app.jobs.roster import Roster

log = logging.getLogger("gradsight")

_ROUND_SECONDS = 1.0
_TIDY_SECONDS = 60.0
_CLOSE_SECONDS = 15.0


class Jobs:
    """`serving` is whether the process also answers requests.

    On SQLite, DBOS runs only while there is work for these models. That keeps start-up quick, and
    lets several applications in one process, or on one data folder, take turns.
    """

    def __init__(self, catalog: Catalog, *, serving: bool) -> None:
        self.settings = settings = catalog.upload_settings
        models = [KnownModel(each.identity, each.labels, each.model.arch) for each in catalog]
        self.store = Store(settings.data_dir, models, has_all_models=settings.database_url is None)
        self._works = not serving or settings.embedded_worker or settings.database_url is None
        self.worker = Worker(
            self.store,
            catalog if self._works else (),
            shares_device=serving,
            on_postgres=settings.database_url is not None,
        )
        self.catalog, self._serving = catalog, serving
        self._submitting: list[ServedModel] = []
        self._models_lock = threading.Lock()
        self._statuses = StatusReader()
        self._roster = self._open_roster()
        self._dispatcher: Dispatcher | None = None
        self._trouble: Exception | None = None
        self._submitted = threading.Event()
        self._next_tidy = 0.0
        self._confinement = ExitStack()
        self._running = Counter[str]()  # Evaluations that have started, by their model's digest.
        self._threads = [_thread("jobs", self._keep)]
        if self._roster:
            self._threads.append(_thread("heartbeat", self._keep_reporting))

    def __enter__(self) -> Self:
        is_inside = partial(is_allowed, prefixes=self.settings.allowed_urls)
        self._confinement.enter_context(confined(is_inside))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop at the next pass, store the rows that are ready, and hand back the rest."""
        self.worker.stopping.set()
        self._submitted.set()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._confinement.close()

    def check(self) -> None:
        """Raise if a new evaluation could not be stored or queued."""
        with disk_errors_explained():
            folder = self.store.id
        if self._roster:
            self._roster.look(folder)

    @contextmanager
    def submitting(self, name: str | None) -> Iterator[ServedModel]:
        """The model for a new evaluation. If it is replaced meanwhile, workers still keep it."""
        with self._models_lock:
            self._submitting.append(served := self.catalog.get(name))
            self.worker.add([served] if self._works else [])
        try:
            yield served
            self._submitted.set()
        finally:
            with self._models_lock:
                self._submitting.remove(served)

    def status(self, folder: RunFolder) -> EvaluationStatus:
        waiting = self._waiting(folder) if folder.unfinished else None
        changed_plugins = self.worker.state().lacks(folder)
        return self._statuses.status(folder, folder.record.model.digest, waiting, changed_plugins)

    def served_model(self, folder: RunFolder) -> ServedModel:
        """The model on which an evaluation's maps can be drawn again, whatever its name is now."""
        model = folder.record.model
        if changed := self.worker.state().lacks(folder):
            raise ConflictError(
                f"The server no longer has the {' and '.join(changed)} that this evaluation used, "
                "so its maps cannot be drawn."
            )
        models: list[ServedModel] = [*self.catalog, *self.worker.models.get(model.digest, ())]
        for served in models:
            if served.identity.digest == model.digest:
                return with_earlier_input(served, model.input)
        raise ConflictError(
            f"{model.name} is no longer served with the same weights ({model.sha256[:12]}), "
            "preprocessing and labels, so this evaluation's maps cannot be drawn."
        )

    def _offered(self) -> set[str]:
        """The identities for which this process may yet store a new evaluation."""
        with self._models_lock:
            models = [*self.catalog, *self._submitting] if self._serving else []
        return {served.identity.digest for served in models}

    def _follow_catalog(self) -> None:
        """Give the worker the reloaded models, and drop the replaced ones that nothing needs.

        Servers reload in their own time, so another may still take evaluations for the old weights.
        It offers a model until such an evaluation is stored, so the offers are read first.
        """
        self.worker.forget_ended()
        with self._models_lock:
            current = list(self.catalog) if self._works else []
            self.worker.add(current)
            unused = self.worker.models.keys() - {served.identity.digest for served in current}
        unused -= self._offered()
        if unused and self._roster:
            others = (m for m in self._roster.look(self.store.id) if m.id != self._roster.id)
            unused -= {digest for member in others for digest in member.offered}
        for folder in self.store.unfinished() if unused else ():
            with suppress(FileNotFoundError, ValueError):  # It was just deleted, or is damaged.
                unused -= folder.record.digests
        with self._models_lock:
            # The old weights may have come back meanwhile, and been taken for an evaluation.
            self.worker.drop(unused - {served.identity.digest for served in self.catalog})
        if self._dispatcher:
            self._dispatcher.follow_models()

    def _workers(self) -> list[WorkerState]:
        others = (
            [m.state for m in self._roster.members if m.id != self._roster.id]
            if self._roster
            else []
        )
        return [self.worker.state(), *others]

    def _runnable(self) -> list[tuple[RunFolder, WorkerState]]:
        """The unfinished evaluations that can run, each with a worker that has what it needs."""
        workers, found, running = self._workers(), [], Counter[str]()
        for folder in self.store.unfinished():
            with suppress(FileNotFoundError, ValueError):  # It was just deleted, or is damaged.
                if able := [worker for worker in workers if worker.can_run(folder)]:
                    # Every process has to pick the same plugins, and so the same queue.
                    found.append((folder, min(able, key=lambda w: sorted(w.extensions.items()))))
                    running[folder.record.model.digest] += folder.started
        self._running = running
        return found

    def _waiting(self, folder: RunFolder) -> str | None:
        """Why an unfinished evaluation cannot advance, as far as this process can tell."""
        trouble, model = self._trouble, folder.record.model
        if self.store.nearly_full:
            return DISK_FULL
        if isinstance(trouble, QueueInUseError):
            return None if folder.started else f"{trouble} This one starts when it can."
        if trouble is not None:
            return str(trouble)
        if not (having := [worker for worker in self._workers() if worker.has_models(folder)]):
            needed = (f"{m.name} with the weights {m.sha256[:12]}" for m in folder.record.models)
            return (
                f"No worker here has {', and '.join(needed)} and the same architecture, "
                "preprocessing and labels; start one that does, or cancel the evaluation."
            )
        if not (able := [worker for worker in having if not worker.lacks(folder)]):
            return (
                f"No worker for {model.name} has the {' and '.join(having[0].lacks(folder))} with "
                "the code that it was submitted with; start one with that --plugin, or cancel."
            )
        if self.worker.fault and model.digest in self.worker.models:
            return self.worker.fault
        running = self._running[model.digest]
        if running >= EVALUATIONS_AT_ONCE * len(able) and not folder.started:
            return (
                f"{running} evaluations of {model.name} are running, as many as its workers take "
                "at once. This one starts when a chunk of theirs ends; cancel one, or add workers."
            )
        return next((w.troubles[folder.id] for w in able if folder.id in w.troubles), None)

    def _open_roster(self) -> "Roster | None":
        if (url := self.settings.database_url) is None:
            return None
        from gradsight.app.jobs.roster import Roster

        timeout = self.settings.worker_timeout_seconds
        return Roster(url.get_secret_value(), timeout, self.worker.state, self._offered)

    def _keep(self) -> None:
        while not self.worker.stopping.is_set():
            submitted = self._submitted.is_set()
            self._submitted.clear()
            try:
                with disk_errors_explained():
                    self._round(submitted)
                self._trouble = None
            except Exception as error:
                self._report(error)
            if not self.worker.stopping.is_set():
                self._submitted.wait(_ROUND_SECONDS)
        if self.worker.fault:
            log.error("Taking no more evaluations: %s", self.worker.fault)
            self.catalog.lasting_fault = (
                "A device fault has stopped evaluations; restart the service."
            )
        self._close_dispatcher()

    def _round(self, submitted: bool) -> None:
        self._follow_catalog()
        if self._roster is None:
            leading = True
            self._tend_embedded()
        else:
            leading = self._tend_shared(self._roster, submitted)
        if self._dispatcher:
            self._dispatcher.recover_own()
        if time.monotonic() >= self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_SECONDS
            if self._serving:
                self.store.tidy(self.settings.retention_days)
            if self._dispatcher:
                self._dispatcher.register_queues()
                if leading:
                    self._dispatcher.forget_finished()

    def _tend_embedded(self) -> None:
        if own := self._runnable():
            self._open_dispatcher().enqueue_missing(own)
        else:
            self._close_dispatcher()

    def _tend_shared(self, roster: "Roster", submitted: bool) -> bool:
        """Says whether this process leads. One member, the first by id, repairs the queue."""
        folder = self.store.id
        leading = [member.id for member in roster.look(folder)[:1]] == [roster.id]
        if self._dispatcher is None:
            roster.beat(folder)
        dispatcher = self._open_dispatcher()
        if leading:
            dispatcher.recover_from_the_dead(lambda: [m.id for m in roster.look(folder)])
        # Reading every evaluation in every round would be too much for many workers to do.
        if leading or self._serving or time.monotonic() >= self._next_tidy:
            runnable = self._runnable()
            if leading or submitted:
                dispatcher.enqueue_missing(runnable)
        return leading

    def _keep_reporting(self) -> None:
        """The heartbeat has its own thread, since a round may wait long. Rounds log any fault."""
        assert self._roster is not None
        while not self.worker.stopping.wait(self.settings.worker_timeout_seconds / 5):
            if self._dispatcher:
                with suppress(UnavailableError):
                    self._roster.beat(self.store.id)
        self._threads[0].join()
        self._roster.leave()

    def _open_dispatcher(self) -> "Dispatcher":
        from gradsight.app.jobs.dispatcher import Dispatcher  # DBOS is slow to import.

        if self._dispatcher is None:
            self._dispatcher = Dispatcher(self.worker, self._roster)
        return self._dispatcher

    def _close_dispatcher(self) -> None:
        if self._dispatcher is not None:
            dispatcher, self._dispatcher = self._dispatcher, None
            dispatcher.close()

    def _report(self, error: Exception) -> None:
        """Each trouble is logged when it begins, and not in every round."""
        expected = isinstance(error, UserError | QueueInUseError)
        shown = error
        if not expected:
            shown = UnavailableError(f"The queue failed with {type(error).__name__}; see the log.")
            self._close_dispatcher()  # A new start rebuilds a database that was emptied.
        if str(shown) != str(self._trouble):
            log.warning("Evaluations are waiting: %s", shown, exc_info=None if expected else error)
        self._trouble = shown


def _thread(name: str, work: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=work, name=f"gradsight {name}", daemon=True)
