"""The one loop: chunks of images to stored rows, whatever an image does, and then the stages."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from gradsight.app.datasets import Item
from gradsight.app.datasets.items import fetch_soon
from gradsight.app.errors import (
    NOT_FINITE,
    AbandonedError,
    BusyError,
    DeviceError,
    UserError,
    describe,
)
from gradsight.app.runs.analysis import (
    Analysis,
    Case,
    Deferred,
    ImageResult,
    LostImagesError,
    StageInput,
)
from gradsight.app.runs.changes import FileWatch
from gradsight.app.runs.crashes import CrashIsolationLock, CrashMarks
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.progress import IMAGES, StepLog, log_pace
from gradsight.app.runs.records import RunOutcome
from gradsight.app.runs.summary import Summary
from gradsight.app.service.device_thread import DeviceTime, Priority
from gradsight.app.service.pacing import Pacing
from gradsight.app.stores.sources import IMAGES_AHEAD, FetchedSource
from gradsight.models import QuestionError
from gradsight.models.stores import StoreError

log = logging.getLogger("gradsight")

_In = TypeVar("_In")
_T = TypeVar("_T")
_MOST_DEATHS = 2  # Of an image or a stage, after the first death has cast suspicion on it.
_MOST_IMAGES = 2048
_MOST_ATTACHED_BYTES = 32_000_000  # A chunk is held in memory, so it is cut short at this many.
_FIRST_CHUNK_PASSES = 256
_BATCHES_A_TASK = 64  # Enough for the default scores to start on a full batch of images.
_KILLER_IMAGE = (
    f"The process died {_MOST_DEATHS + 1} times while measuring this image, most likely for "
    "lack of memory; scale it down, or save it in another format."
)
_STOPS = (AbandonedError, BusyError, StoreError)  # They end the work, and blame no image.


class _Lines(NamedTuple):
    """An image's result as JSON, ready to be stored."""

    rows: list[str]
    artefact: str | None
    attachments: Mapping[str, bytes]
    measured: bool


class Run:
    """One run in one process. Several threads may use it, and other processes have their own.

    `items` are for a local run, whose images stay where they are, under a `watch` if it may be
    resumed. Once `stopping` is set, or the run is cancelled, its work raises `AbandonedError` at
    the next pass. Runs that share a process share its `isolation`.
    """

    def __init__(
        self,
        folder: RunFolder,
        analysis: Analysis,
        *,
        items: Sequence[Item] | None = None,
        watch: FileWatch | None = None,
        priority: Priority = Priority.BACKGROUND,
        stopping: threading.Event | None = None,
        isolation: CrashIsolationLock | None = None,
    ) -> None:
        self.folder, self._analysis, self._served = folder, analysis, analysis.served
        self._given_items, self._watch, self._priority = items, watch, priority
        self._marks = CrashMarks(folder.attempts)
        self._isolation = isolation or CrashIsolationLock()
        self._abandoned = _PolledEvent(
            lambda: bool(stopping and stopping.is_set()) or not folder.unfinished
        )
        self._device_time = DeviceTime()
        self._seconds_an_image: float | None = None
        self._references = analysis.schedule.references  # Until they are loaded.
        self._loading_references = threading.Lock()
        # Its threads start only when it has work, and end with the run.
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), "gradsight images")
        self.held_up_at = 0.0  #: When a step last had to wait for `isolation`.
        #: Is called as an image advances that is measured alone.
        self.on_step: Callable[[], object] = lambda: None

    def chunk_size(self, *, paced: bool = True, workers_share: bool = False) -> int:
        """As many images as this process measures in `chunk_seconds`, after a small first try.

        A run that nobody watches or resumes need not be `paced`, and takes the largest chunks.
        """
        size = _MOST_IMAGES
        if paced and self._seconds_an_image is None:
            return max(1, min(8, _FIRST_CHUNK_PASSES // max(1, self._analysis.passes)))
        if paced and self._seconds_an_image:
            size = min(size, int(self._served.settings.chunk_seconds / self._seconds_an_image))
        if workers_share:  # With short last chunks, several workers end together.
            left = self.folder.record.total - self.folder.done()
            size = max(size // 4, min(size, left // 8))
        size = max(1, size)
        return size - size % self._full_batch() or size

    def measure(self, span: range) -> None:
        """Store the rows that `span` lacks. If it is stopped, those that it has are stored too."""
        for chunk in self.folder.missing(span):
            self._load_references(chunk)
            while chunk:
                chunk = chunk[self._measure_some(chunk) :]

    def finish(self, on_stage: Callable[[], object] = lambda: None) -> None:
        """If no image lacks its rows, open the next round, or run the stages and end the run.

        Any worker may try. `on_stage` is called as each stage begins, and as it advances.
        """
        folder, analysis = self.folder, self._analysis
        if not folder.unfinished or folder.missing():
            return
        with self._finishing_alone():
            with self._vital_step("check of the rows"):
                folder.discard_damaged_chunks()
            if not folder.unfinished or folder.missing():
                return
            while (next_round := analysis.schedule.next_round) and folder.may_take_more:
                with self._vital_step("choice of the next images"):
                    folder.add_round(next_round(self.stage_input()))
                if folder.missing():
                    return
            while stages := analysis.stages[len(folder.finished_stages()) :]:
                on_stage()
                with self._vital_step(f"{stages[0]} stage"):
                    self._run_stage(stages[0], on_stage)
            with self._vital_step("summary"):
                summary = analysis.summarise(folder.record.plan, self.rows())
                failed = folder.count_failed()
            folder.end(RunOutcome(status="succeeded", summary=summary, failed_images=failed))
            folder.tidy()

    def rows(self) -> Iterator[Any]:
        return map(self._analysis.Row.model_validate_json, self.folder.rows())

    def summary(self) -> list[Summary]:
        """Give the summary of a run that has succeeded."""
        outcome = self.folder.outcome()
        assert outcome is not None
        return outcome.summary or []

    def stage_input(self, steps: StepLog | None = None) -> StageInput:
        def advance(about: str, done: int, total: int) -> None:
            self._stop_if_abandoned()
            if steps:
                steps.record(about, done, total)

        def artefacts() -> Iterator[Any]:
            kind = self._analysis.Artefact
            return map(kind.model_validate_json, self.folder.artefacts()) if kind else iter(())

        def attachments() -> Iterator[dict[str, bytes]]:
            for each in self.folder.attachments():
                self._stop_if_abandoned()
                yield each

        return StageInput(
            folder=self.folder,
            items=self._items(range(self.folder.record.total)),
            rows=self.rows,
            artefacts=artefacts,
            on_device=self._on_device,
            attachments=attachments,
            advance=advance,
            abandoned=self._abandoned,
            priority=self._priority,
        )

    def _run_stage(self, stage: str, on_step: Callable[[], object]) -> None:
        run = self.stage_input(StepLog(self.folder, stage, on_step))
        try:
            output = self._analysis.run_stage(stage, run)
        except LostImagesError as lost:
            self._mark_changes()
            for position, reason in lost.reasons.items():
                lines = self._failed(position, run.items[position], reason)
                self.folder.replace_image(position, lines.rows, lines.artefact)
        else:
            self._mark_changes()
            self.folder.save_stage(stage, output.files, output.warnings)

    def _measure_some(self, chunk: range) -> int:
        """Store the chunk's first images, which are usually all of them, and say how many."""
        began, done, attached = time.perf_counter(), list[_Lines](), 0
        try:
            with closing(self._results(chunk)) as batches:
                for batch in batches:
                    done += batch
                    attached += sum(len(data) for i in batch for data in i.attachments.values())
                    if attached > _MOST_ATTACHED_BYTES:
                        break
        finally:
            if done and self.folder.unfinished:
                self._save(chunk[: len(done)], done, time.perf_counter() - began)
        return len(done)

    def _load_references(self, chunk: range) -> None:
        """Load the references once. Each chunk has its own mark, lest another's seem a crash."""
        with self._loading_references:
            if not self._references:
                return
            items, cases = self._items(range(self.folder.record.total)), []
            positions = self._references.positions(items)
            with self._vital_step(f"loading of the images to compare image {chunk.start} with"):
                fetch_soon([items[position] for position in sorted(positions)])
                for position in positions:
                    self._stop_if_abandoned()
                    if not (item := items[position]).error:
                        with suppress(UserError):  # The image's own rows will say why.
                            prepared = self._served.reader.prepare(item.source)
                            cases.append(Case(position, item, prepared))
            self._mark_changes(positions)
            self._references.take(cases)
            self._references = None

    def _results(self, chunk: range) -> Generator[list[_Lines]]:
        """Measure a chunk in batches or, after a crash in it, singly to find the image to blame."""
        images, deaths = list(enumerate(self._items(chunk), chunk.start)), self._marks.counts()
        if not _crashed_in(chunk, deaths):
            # One costly image makes enough passes to fill a batch, so take fewer at a time.
            full, passes = self._full_batch(), max(1, self._analysis.passes)
            size = max(1, min(full, _BATCHES_A_TASK * full // passes))
            size = 1 if self._analysis.measures_alone else size
            upcoming = self._upcoming(chunk, [item for _, item in images])
            with self._step(f"chunk-{chunk.start}-{chunk.stop}", alone=False):
                for start in range(0, len(images), size):
                    fetch_soon(upcoming[start : start + size + IMAGES_AHEAD])
                    yield self._batch(images[start : start + size])
            return
        for position, item in images:
            if (died := deaths[f"image-{position}"]) >= _MOST_DEATHS:
                yield [self._failed(position, item, _KILLER_IMAGE)]
            else:
                with self._step(f"image-{position}", alone=died > 0):
                    yield self._batch([(position, item)])

    def _upcoming(self, chunk: range, items: list[Item]) -> list[Item]:
        """List the images to read ahead. Past its chunk, a worker's would be other workers'."""
        given = self._given_items
        if given is None or not any(isinstance(item.source, FetchedSource) for item in items):
            return items
        later = chain.from_iterable(self.folder.missing(range(chunk.stop, len(given))))
        return [*items, *(given[position] for position in islice(later, IMAGES_AHEAD))]

    def _batch(self, images: Sequence[tuple[int, Item]]) -> list[_Lines]:
        self._stop_if_abandoned()
        if self._analysis.measures_alone:
            return [self._measured_alone(position, item) for position, item in images]
        loaded = self._each(self._loaded, images)
        self._mark_changes(position for position, _ in images)
        cases = [each for each in loaded if isinstance(each, Case)]
        measured = iter(self._measured(cases) if cases else ())
        self._mark_changes(case.position for case in cases)  # Measuring may read a file again.
        return [next(measured) if isinstance(each, Case) else each for each in loaded]

    def _loaded(self, image: tuple[int, Item]) -> Case | _Lines:
        position, item = image
        try:
            if item.error:
                raise UserError(item.error)
            case = self._analysis.load(position, item).with_inputs(self._served)
        except StoreError:
            raise
        except Exception as error:
            return self._blamed(position, item, error)
        rounds = self.folder.rounds() if self._analysis.schedule.next_round else ()
        own = next((each for each in rounds if position in each.positions), None)
        return replace(case, needs=own.needs) if own else case

    def _mark_changes(self, positions: Iterable[int] | None = None) -> None:
        """Mark the files just read that have changed, before anything made of them is stored."""
        if self._watch:
            self.folder.mark_changed(self._watch.changed(positions))

    def _measured(self, cases: list[Case]) -> list[_Lines]:
        """Measure a batch. If it raises, each image is tried alone, and only faulty ones fail."""
        try:
            results = self._on_device(partial(self._analysis.results, cases))
            return self._each(self._completed, zip(cases, results, strict=True))
        except _STOPS:
            raise
        except Exception as error:
            if len(cases) == 1:
                if not isinstance(error, QuestionError):
                    self._check_device()
                return [self._blamed(cases[0].position, cases[0].item, error)]
        return [lines for case in cases for lines in self._measured([case])]

    def _measured_alone(self, position: int, item: Item) -> _Lines:
        pacing = Pacing(self._on_device, StepLog(self.folder, IMAGES, self.on_step).record)
        try:
            if item.error:
                raise UserError(item.error)
            return self._as_lines(self._analysis.measure_alone(position, item, pacing))
        except (*_STOPS, StoreError):
            raise
        except Exception as error:
            if not isinstance(error, UserError | QuestionError):
                self._check_device()
            return self._blamed(position, item, error)
        finally:
            self._mark_changes([position])

    def _completed(self, measured: tuple[Case, ImageResult | Deferred | None]) -> _Lines:
        case, result = measured
        if result is None:
            return self._failed(case.position, case.item, NOT_FINITE)
        try:
            return self._as_lines(result() if callable(result) else result)
        except StoreError:
            raise
        except Exception as error:
            return self._blamed(case.position, case.item, error)

    def _each(self, work: Callable[[_In], _T], values: Iterable[_In]) -> list[_T]:
        shared = self._analysis.has_attachments and torch.get_num_threads() > 1
        return list(self._threads.map(work, values) if shared else map(work, values))

    def _blamed(self, position: int, item: Item, error: Exception) -> _Lines:
        if not isinstance(error, UserError | QuestionError):
            log.error("Measuring %s failed", item.name, exc_info=error)
        return self._failed(position, item, describe(error))

    def _failed(self, position: int, item: Item, error: str) -> _Lines:
        return self._as_lines(self._analysis.failed(position, item, error))._replace(measured=False)

    def _as_lines(self, result: ImageResult) -> _Lines:
        """Serialise a result. One that cannot be read back raises now, and fails only its image."""
        layout = self.folder.record.layout
        if (len(result.rows), bool(result.artefact)) != (layout.rows_per_image, layout.artefacts):
            raise RuntimeError("the analysis gave other rows or artefacts than it declares")
        artefact = _checked_json(result.artefact) if result.artefact else None
        rows = [_checked_json(row) for row in result.rows]
        return _Lines(rows, artefact, result.attachments, measured=True)

    def _save(self, span: range, done: Sequence[_Lines], seconds: float) -> None:
        rows = [row for image in done for row in image.rows]
        artefacts = [image.artefact for image in done if image.artefact]
        self.folder.save_chunk(span, rows, artefacts, [image.attachments for image in done])
        log_pace(self.folder, len(span), seconds)
        if measured := sum(image.measured for image in done):  # Unreadable images take no time.
            self._seconds_an_image = seconds / measured

    @contextmanager
    def _step(self, name: str, *, alone: bool) -> Iterator[None]:
        def while_waiting() -> None:
            self.held_up_at = time.monotonic()
            self._stop_if_abandoned()

        with (
            self._isolation.held(alone=alone, while_waiting=while_waiting),
            self._marks.marked(name),
        ):
            yield

    @contextmanager
    def _vital_step(self, name: str) -> Iterator[None]:
        """Mark a step that cannot be skipped. If it keeps killing the process, the run fails."""
        if (died := self._marks.counts()[name]) > _MOST_DEATHS:
            self._marks.forget(name)  # A local run may be repeated once it has more memory.
            raise UserError(
                f"The process died {died} times in the {name}, most likely for lack of memory. "
                "The rows are kept; give it more memory, or fewer images."
            )
        with self._step(name, alone=died > 0):
            yield

    @contextmanager
    def _finishing_alone(self) -> Iterator[None]:
        """Let one process finish at a time, or each would take the others' marks for crashes."""
        lock = FileLock(self.folder.path / "finish.lock")
        while True:
            if not self.folder.unfinished:  # Taking the lock would bring a deleted folder back.
                raise AbandonedError
            self._stop_if_abandoned()
            with suppress(Timeout):
                lock.acquire(timeout=0)
                break
            time.sleep(0.05)
        try:
            yield
        finally:
            lock.release()

    def _check_device(self) -> None:
        """Raise if the device fails on every input, as after some faults, so no image is blamed."""
        for served in filter(None, (self._served, self._analysis.against)):
            try:
                self._on_device(served.try_out)
            except _STOPS:
                raise
            except Exception as error:
                raise DeviceError(f"{served.name} no longer runs ({describe(error)})") from error

    def _on_device(self, work: Callable[[], _T]) -> _T:
        return self._served.call(work, self._priority, self._abandoned, self._device_time)

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise AbandonedError

    def _items(self, span: range) -> Sequence[Item]:
        given = self._given_items
        return self.folder.items(span) if given is None else given[span.start : span.stop]

    def _full_batch(self) -> int:
        if not self._served.model.task_handler.shares_batches:
            return 1
        return self._served.runner.batch_size(torch.empty(0, 0, *self._served.model.input.size))


def _crashed_in(chunk: range, steps: Iterable[str]) -> bool:
    spans = (step.split("-")[1:] for step in steps if step.startswith("chunk-"))
    return any(int(start) < chunk.stop and chunk.start < int(stop) for start, stop in spans)


def _checked_json(document: BaseModel) -> str:
    """Serialise a document and read it back, since NaN becomes a null that it may not allow."""
    text = document.model_dump_json()
    document.model_validate_json(text)
    return text


class _PolledEvent(threading.Event):
    """Sets itself when `check` says so. A check reads the disk, so it runs every 0.1 s at most."""

    def __init__(self, check: Callable[[], bool]) -> None:
        super().__init__()
        self._check, self._next_check = check, 0.0

    def is_set(self) -> bool:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + 0.1
            if self._check():
                self.set()
        return super().is_set()
