"""A chunk of an evaluation's images to stored rows, whatever one of them does."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

import torch

from gradsight.app.datasets import Item
from gradsight.app.errors import USER_ERRORS, AbandonedError, BusyError
from gradsight.app.jobs import files
from gradsight.app.jobs.attempts import Attempts, Floor
from gradsight.app.jobs.errors import DeviceError
from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.records import Outcome
from gradsight.app.service.audit.auditor import Auditor, Sighting
from gradsight.app.service.audit.conclusion import conclude
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.evaluation import Evaluator, Row
from gradsight.app.service.results import summarise
from gradsight.app.service.served import ServedModel

log = logging.getLogger("gradsight")

_MOST_CRASHES = 2
_MOST_IMAGES = 2048
_FIRST_PASSES = 256
_KILLER = (
    f"The process died {_MOST_CRASHES} times while measuring this image alone, most likely for "
    "lack of memory; scale it down, or save it in another format."
)
_FLOOR = Floor()  # A crash ends the whole process, so there is one floor for all of it.


class Measurer:
    """One evaluation in one process. `stopping` ends its work at the next pass."""

    def __init__(
        self, folder: EvaluationFolder, served: ServedModel, stopping: threading.Event
    ) -> None:
        self.folder = folder
        self._evaluator = (Auditor if folder.record.audit else Evaluator)(
            served, folder.record.plan
        )
        self._attempts = Attempts(folder.attempts)
        self._abandoned = _Abandoned(lambda: stopping.is_set() or not folder.unfinished)
        self._seconds_an_image: float | None = None

    def chunk_size(self) -> int:
        """As many images as this process measures in `chunk_seconds`, after a small first try."""
        served = self._evaluator.served
        if self._seconds_an_image is None:
            return max(1, min(8, _FIRST_PASSES // self._evaluator.passes))
        size = min(_MOST_IMAGES, int(served.settings.chunk_seconds / self._seconds_an_image))
        if served.settings.database_url:  # With short last chunks, several workers end together.
            left = self.folder.record.total - self.folder.done()
            size = max(size // 4, min(size, left // 8))
        size = max(1, size)
        batch = served.runner.batch_size(torch.empty(served.model.input.size))
        return size - size % batch or size

    def measure(self, chunk: range, items: Sequence[Item]) -> None:
        """Store the rows of `items`. If it is stopped, those that it has are stored too."""
        rows: list[Row] = []
        try:
            with closing(self._rows(chunk, items)) as parts:
                for part in parts:
                    rows += part
        finally:
            if rows and self.folder.unfinished:
                self.folder.save_rows(rows, self._sightings(rows, items, chunk.start))

    def finish(self) -> None:
        """End the evaluation if every image has its rows. Any number of workers may try."""
        if not self.folder.unfinished or self.folder.missing():
            return
        if isinstance(self._evaluator, Auditor):
            self._conclude(self._evaluator)
        self.folder.end(Outcome(status="succeeded", summary=summarise(self.folder.rows())))

    def _sightings(self, rows: list[Row], items: Sequence[Item], first: int) -> list[Sighting]:
        auditor = self._evaluator
        return auditor.sightings(rows, items, first) if isinstance(auditor, Auditor) else []

    def _conclude(self, auditor: Auditor) -> None:
        folder = self.folder
        audit = conclude(
            auditor,
            folder.items(range(folder.record.total)),
            folder.rows(),
            folder.sightings,
            folder.record.warnings,
            priority=Priority.BACKGROUND,
            abandoned=self._abandoned,
        )
        for name, text in audit.files.items():
            files.write_once(folder.path / name, text)

    def _rows(self, chunk: range, items: Sequence[Item]) -> Generator[list[Row]]:
        reached = chunk.start
        if not self._crashed_in(chunk):
            with _FLOOR.shared(), self._attempts.marked(f"chunk-{chunk.start}-{chunk.stop}"):
                for part in self._together(chunk, items):
                    reached = part[-1].position + 1
                    yield part
        if reached < chunk.stop:
            with _FLOOR.alone():
                crashes = self._attempts.crashes()
                for position, item in enumerate(items[reached - chunk.start :], reached):
                    if crashes[f"image-{position}"] >= _MOST_CRASHES:
                        yield self._evaluator.failed(position, item, _KILLER)
                    else:
                        yield self._singly(position, item)

    def _crashed_in(self, chunk: range) -> bool:
        tasks = (task.split("-") for task in self._attempts.crashes() if task.startswith("chunk"))
        return any(int(start) < chunk.stop and chunk.start < int(stop) for _, start, stop in tasks)

    def _together(self, chunk: range, items: Sequence[Item]) -> Iterator[list[Row]]:
        """In batches, as far as the first fault. Images that cannot be read do not set the pace."""
        began, measured = time.perf_counter(), 0
        try:
            for part in self._evaluate(chunk.start, items):
                measured += len({row.position for row in part if row.predicted is not None})
                yield part
        except (AbandonedError, BusyError):
            raise
        except Exception:
            log.exception("A chunk of %s failed; trying its images one by one", self.folder.id)
        if measured:
            self._seconds_an_image = (time.perf_counter() - began) / measured

    def _singly(self, position: int, item: Item) -> list[Row]:
        with self._attempts.marked(f"image-{position}"):
            try:
                return [row for part in self._evaluate(position, [item]) for row in part]
            except (AbandonedError, BusyError):
                raise
            except Exception as error:
                self._check_device()
                return self._evaluator.failed(position, item, describe(error))

    def _evaluate(self, first: int, items: Sequence[Item]) -> Iterator[list[Row]]:
        if self._abandoned.is_set():
            raise AbandonedError
        return self._evaluator.chunks(
            items, first=first, priority=Priority.BACKGROUND, abandoned=self._abandoned
        )

    def _check_device(self) -> None:
        """After some faults a GPU fails on everything, and that must not be put down to images."""
        served = self._evaluator.served
        try:
            served.call(served.try_out, Priority.BACKGROUND)
        except (AbandonedError, BusyError):
            raise
        except Exception as error:
            raise DeviceError(f"{served.name} no longer runs ({describe(error)})") from error


def describe(error: Exception) -> str:
    if isinstance(error, USER_ERRORS):
        return str(error)
    first_line = str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line} (the worker's log has the details)"


class _Abandoned(threading.Event):
    """Sets itself when `check` says so. That reads the disk, so not every pass calls it."""

    def __init__(self, check: Callable[[], bool]) -> None:
        super().__init__()
        self._check, self._next_check = check, 0.0

    def is_set(self) -> bool:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + 0.1
            if self._check():
                self.set()
        return super().is_set()
