"""The one DBOS workflow, the same on SQLite and on Postgres.

An evaluation starts as a single span of all its images. The worker that takes a span keeps a chunk
and queues the rest as child spans. No parent waits for its children, so none is a single point of
failure, and whoever stores the last rows ends the evaluation.

With about a hundred workers, the design's limits are Postgres's connections, the four polls a
second of each worker for each of its models, and the chunks, each of which takes about ten small
transactions and a synced file. One worker reads all the rows for the summary.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dbos import DBOS, EnqueueOptions, error

from gradsight.app.jobs.worker import HandBack, Worker

VERSION = "2"
"""Raise it when the workflow's steps change. Older spans are then queued anew, from the folder."""

_NAME = "measure_span"


@dataclass
class WorkerBinding:
    """How a workflow, which DBOS calls with JSON alone, finds this process's worker."""

    worker: Worker | None = None
    running: list[str | None] = field(default_factory=list)

    @contextmanager
    def entered(self) -> Iterator[Worker]:
        workflow, running = DBOS.workflow_id, self.running
        running.append(workflow)
        try:
            if (worker := self.worker) is None:
                raise HandBack
            yield worker
        finally:
            running.remove(workflow)


BINDING = WorkerBinding()


def id_prefix(queue: str, evaluation: str) -> str:
    """How the ids of an evaluation's spans in one queue begin.

    The version is part of it since DBOS deduplicates across versions, where a span that this
    release never runs would keep its own out.
    """
    return f"{evaluation}-{VERSION}-{queue}:"


def enqueue(queue: str, evaluation: str, total: int) -> None:
    """Queue all that is left of an evaluation."""
    options = _options(queue, evaluation, 0)
    options["deduplication_id"] = prefix = id_prefix(queue, evaluation)
    options["workflow_id"] = f"{prefix}{uuid.uuid4().hex[:8]}"
    with suppress(error.DBOSQueueDeduplicatedError):
        DBOS.enqueue_workflow_with_options(options, queue, evaluation, 0, total)


# Crashes are counted by `runs/crashes.py`, which can tell a killer image from a restart.
@DBOS.workflow(name=_NAME, max_recovery_attempts=None)
def measure_span(queue: str, evaluation: str, start: int, stop: int) -> None:
    with BINDING.entered() as worker:
        parts = DBOS.run_step({"name": "share_out"}, worker.share_out, evaluation, start, stop)
        for part in parts[1:]:
            options = _options(queue, evaluation, part[0])
            DBOS.enqueue_workflow_with_options(options, queue, evaluation, *part)
        if parts:
            DBOS.run_step({"name": "measure"}, worker.measure, evaluation, *parts[0])
        DBOS.run_step({"name": "finish"}, worker.finish, evaluation)


def _options(queue: str, evaluation: str, start: int) -> EnqueueOptions:
    """A free worker picks among partitions at random, so evaluations get equal turns."""
    return {
        "workflow_name": _NAME,
        "queue_name": queue,
        "app_version": VERSION,
        "queue_partition_key": evaluation,
        "priority": start + 1,
    }
