"""DBOS while it runs in this process: its start, the repair of its queue, and its stop."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer, WorkflowStatus
from filelock import FileLock, Timeout

from gradsight.app.errors import QueueInUseError
from gradsight.app.jobs import workflow
from gradsight.app.jobs.roster import Roster
from gradsight.app.jobs.worker import CHUNKS_AT_ONCE, EVALUATIONS_AT_ONCE, Worker, WorkerState
from gradsight.app.jobs.workflow import BINDING
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import now
from gradsight.app.service.identity import digest

log = logging.getLogger("gradsight")

_ACTIVE = ["ENQUEUED", "PENDING"]
_STOP_SECONDS = 10
_SINGLETON = threading.Lock()


class Dispatcher:
    """Runs DBOS on the roster's Postgres or, with no roster, on SQLite in the data folder.

    A process can hold only one DBOS, and a SQLite queue can have only one process. If either is in
    use, this raises `QueueInUseError`.
    """

    def __init__(self, worker: Worker, roster: Roster | None) -> None:
        self._worker = worker
        self._id = roster.id if roster else "embedded"
        self._shared = roster is not None
        self._queues = self._own_queues()
        self._idle: set[str] = set()
        with ExitStack() as stack:
            if not _SINGLETON.acquire(blocking=False):
                raise QueueInUseError("Another application in this process is running evaluations.")
            stack.callback(_SINGLETON.release)
            url = roster.url if roster else _embedded(worker.store.root, stack)
            stack.callback(self._stop)
            self._launch(url, roster.timeout if roster else None)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def follow_models(self) -> None:
        """Listen to the queues of the models that the worker has now.

        `listen_queues` works only before a launch, and a new launch would interrupt running spans.
        So this sets the list that DBOS reads every second. It polls a queue for as long as that
        exists, so a dropped model's is deleted. A worker that still has the model puts it back.
        """
        if (queues := self._own_queues()) != self._queues:
            dropped = set(self._queues) - set(queues)
            self._dbos._listening_queues = self._queues = queues
            self.register_queues()
            for queue in dropped:
                DBOS.delete_queue(queue)

    def enqueue_missing(self, runnable: Iterable[tuple[RunFolder, WorkerState]]) -> None:
        """Queue each evaluation that has no span where its able worker listens.

        Either it is new, or its spans were lost, or some of its rows have to be measured again.
        """
        for folder, able in runnable:
            plugins = able.extensions if folder.record.extensions else {}
            queue = self._queue(folder.record.digests, plugins)
            if not _list(
                workflow_id_prefix=workflow.id_prefix(queue, folder.id), status=_ACTIVE, limit=1
            ):
                workflow.enqueue(queue, folder.id, folder.record.total)
                if queue in self._queues:
                    DBOS.wake_queue(queue)

    def recover_from_the_dead(self, alive: Callable[[], Collection[str]]) -> None:
        """A worker reports before it takes a span, so list the spans first and ask `alive` then."""
        holders = {span.executor_id for span in _list(status="PENDING") if span.executor_id}
        if dead := sorted(holders - {self._id, *alive()}):
            log.warning("Taking over the work of %s, which is gone", ", ".join(dead))
            DBOS.recover_workflows(dead)

    def recover_own(self) -> None:
        """Queue the spans that this process holds but does not run: their checkpoint failed."""
        held = {
            span.workflow_id
            for span in _list(status="PENDING", executor_id=self._id, app_version=workflow.VERSION)
        }
        idle = held - set(BINDING.running)
        if stuck := idle & self._idle:  # Seen idle once, a span may only be about to start.
            DBOS.resume_workflows(sorted(stuck))
        self._idle = idle - stuck

    def register_queues(self) -> None:
        """Queues are rows in the database, and so have to be put back if it is emptied."""
        for queue in self._queues:
            DBOS.register_queue(
                queue,
                worker_concurrency=CHUNKS_AT_ONCE * EVALUATIONS_AT_ONCE,
                partition_worker_concurrency=CHUNKS_AT_ONCE,
                polling_interval_sec=0.25,
                on_conflict="always_update",
            )

    def forget_finished(self) -> None:
        before = (now() - timedelta(minutes=10)).isoformat()
        if spans := _list(status=["SUCCESS", "ERROR"], end_time=before, limit=10_000):
            DBOS.delete_workflows([span.workflow_id for span in spans])

    def _own_queues(self) -> list[str]:
        """Name a queue for each model, and for each pair of them that is being compared."""
        own = self._worker.state()
        needs = [frozenset([model]) for model in own.models]
        if len(needs) > 1:
            pairs = (pair for pair in self._worker.store.pairs() if pair <= set(own.models))
            needs += sorted(pairs, key=sorted)
        queues = (self._queue(models, each) for models in needs for each in ({}, own.extensions))
        return list(dict.fromkeys(queues))

    def _queue(self, models: Collection[str], extensions: Mapping[str, str]) -> str:
        """Workers with the same plugins share a further queue, for the evaluations that use any."""
        plugins = f"-{digest(extensions)[:8]}" if extensions and self._shared else ""
        return f"{self._worker.store.id[:8]}-{'-'.join(sorted(models))}{plugins}"

    def _launch(self, url: str, worker_timeout: float | None) -> None:
        BINDING.worker = self._worker
        # DBOS's own handler would keep today's `sys.stderr`, which its owner may close.
        if not (logger := logging.getLogger("dbos")).handlers:
            logger.addHandler(logging.lastResort or logging.NullHandler())
            logger.propagate = False
        self._dbos = DBOS(
            config={
                "name": "gradsight",
                "system_database_url": url,
                "application_version": workflow.VERSION,
                "executor_id": self._id,
                "serializer": DBOSPortableJSONSerializer(),
                "sys_db_pool_size": 4,
                # A machine that vanishes in a transaction would keep its spans locked for longer.
                "sys_db_idle_transaction_timeout_sec": worker_timeout,
                "use_listen_notify": False,
                "notification_listener_polling_interval_sec": 0.2,  # A stop waits for one poll.
                "log_level": "ERROR",
            }
        )
        DBOS.listen_queues(self._queues)
        DBOS.launch()
        self.register_queues()
        self.forget_finished()

    def _stop(self) -> None:
        """Spans that are still held stay pending, for the next start or another worker."""
        BINDING.worker = None
        deadline = time.monotonic() + _STOP_SECONDS
        while BINDING.running and time.monotonic() < deadline:
            time.sleep(0.02)
        logging.getLogger("dbos").setLevel(logging.CRITICAL)  # Interrupted spans are no errors.
        DBOS.destroy()


def _list(**filters: Any) -> list[WorkflowStatus]:
    return DBOS.list_workflows(load_input=False, load_output=False, **filters)


def _embedded(root: Path, stack: ExitStack) -> str:
    """Lock the folder's SQLite queue until `stack` closes, and give its URL."""
    try:
        stack.enter_context(FileLock(root / "queue.lock", timeout=0, thread_local=False))
    except Timeout:
        raise QueueInUseError("Another server is running this data folder's evaluations.") from None
    path = root / "queue.sqlite"
    if path.exists() and _is_damaged(path):
        log.warning("%s is damaged; rebuilding it from the evaluations' folders", path)
        for part in root.glob(f"{path.name}*"):
            part.unlink()
    path.touch(0o600)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    return f"sqlite:///{path}"


def _is_damaged(path: Path) -> bool:
    with closing(sqlite3.connect(path)) as database:
        try:
            return bool(database.execute("PRAGMA quick_check").fetchone()[0] != "ok")
        except sqlite3.DatabaseError as error:
            return error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
