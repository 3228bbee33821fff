"""The evaluations of one server or worker, and the threads that keep them moving.

Requests only touch the data folder. DBOS waits for a lost database without end, so it is called
from a background thread alone.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from gradsight.app.errors import UserError
from gradsight.app.jobs.errors import DISK_FULL, TakenError, UnavailableError, explaining_the_disk
from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.status import EvaluationStatus, Reporter
from gradsight.app.jobs.store import Store
from gradsight.app.jobs.worker import Worker
from gradsight.app.service.catalog import Catalog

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
        self.settings = settings = catalog.settings
        self.store = Store(settings.data_dir)
        works = not serving or settings.embedded_worker or settings.database_url is None
        self.worker = Worker(self.store, catalog if works else (), polite=serving)
        self._catalog, self._serving = catalog, serving
        self._reporter = Reporter()
        self._roster = self._open_roster()
        self._dispatcher: Dispatcher | None = None
        self._trouble: Exception | None = None
        self._submitted = threading.Event()
        self._next_tidy = 0.0
        self._threads = [_thread("jobs", self._keep)]
        if self._roster:
            self._threads.append(_thread("heartbeat", self._keep_reporting))

    def __enter__(self) -> Self:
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

    def check(self) -> None:
        """Raise if a new evaluation could not be stored or queued."""
        with explaining_the_disk():
            folder = self.store.id
        if self._roster:
            self._roster.look(folder)

    def submitted(self) -> None:
        self._submitted.set()

    def status(self, folder: EvaluationFolder) -> EvaluationStatus:
        return self._reporter.status(folder, self._hindrance(folder) if folder.unfinished else None)

    def _hindrance(self, folder: EvaluationFolder) -> str | None:
        """Why an unfinished evaluation cannot advance, as far as this process can tell."""
        trouble, model = self._trouble, folder.record.model
        if self.store.nearly_full:
            return DISK_FULL
        if isinstance(trouble, TakenError):
            return None if folder.start() else f"{trouble} This one starts when it can."
        if trouble is not None:
            return str(trouble)
        others = self._roster.members if self._roster else []
        if model.identity in self.worker.models:
            return self.worker.fault
        if any(model.identity in member.models for member in others):
            return None
        return (
            f"No worker here has {model.name} with the weights {model.sha256[:12]} and the same "
            "preprocessing and labels; start one that does, or cancel the evaluation."
        )

    def _open_roster(self) -> "Roster | None":
        if (url := self.settings.database_url) is None:
            return None
        from gradsight.app.jobs.roster import Roster

        timeout = self.settings.worker_timeout_seconds
        return Roster(url.get_secret_value(), timeout, self.worker.models)

    def _keep(self) -> None:
        while not self.worker.stopping.is_set():
            submitted = self._submitted.is_set()
            self._submitted.clear()
            try:
                with explaining_the_disk():
                    self._round(submitted)
                self._trouble = None
            except Exception as error:
                self._report(error)
            if not self.worker.stopping.is_set():
                self._submitted.wait(_ROUND_SECONDS)
        if self.worker.fault:
            log.error("Taking no more evaluations: %s", self.worker.fault)
            self._catalog.lasting_fault = (
                "A device fault has stopped evaluations; restart the service."
            )
        self._close_dispatcher()

    def _round(self, submitted: bool) -> None:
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
        own = [f for f in self.store.unfinished() if f.record.model.identity in self.worker.models]
        if own:
            self._open_dispatcher().enqueue_missing(own)
        else:
            self._close_dispatcher()

    def _tend_shared(self, roster: "Roster", submitted: bool) -> bool:
        """Repairs are harmless when repeated, but one member is enough: the first by its id."""
        folder = self.store.id
        leading = [member.id for member in roster.look(folder)[:1]] == [roster.id]
        if self._dispatcher is None:
            roster.beat(folder)
        dispatcher = self._open_dispatcher()
        if leading:
            dispatcher.recover_from_the_dead(lambda: [m.id for m in roster.look(folder)])
        if leading or submitted:
            dispatcher.enqueue_missing(self.store.unfinished())
        return leading

    def _keep_reporting(self) -> None:
        """On its own thread, since a round may wait for long. Rounds report the same trouble."""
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
        expected = isinstance(error, UserError | TakenError)
        shown = error
        if not expected:
            shown = UnavailableError(f"The queue failed with {type(error).__name__}; see the log.")
            self._close_dispatcher()  # A new start rebuilds a database that was emptied.
        if str(shown) != str(self._trouble):
            log.warning("Evaluations are waiting: %s", shown, exc_info=None if expected else error)
        self._trouble = shown


def _thread(name: str, work: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=work, name=f"gradsight {name}", daemon=True)
