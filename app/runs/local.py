"""A whole run in the calling process, with no queue. It resumes where an earlier one stopped."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import PydanticSerializationError, to_json

from gradsight.app.datasets import Item, Listing, unpack
from gradsight.app.datasets.archive import batch_limits
from gradsight.app.errors import DamagedError, UserError
from gradsight.app.options.checking import checked
from gradsight.app.runs import files
from gradsight.app.runs.analysis import Analysis, StageInput, planned
from gradsight.app.runs.changes import FileWatch
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.loop import Run
from gradsight.app.runs.output import RESULTS, OutputFolder
from gradsight.app.runs.planning import extensions, images_digest, record_for, stored_versions
from gradsight.app.runs.precision import model_for_job
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.records import RunRecord
from gradsight.app.runs.spans import cut
from gradsight.app.runs.upgrades.local_runs import earlier_run, planned_as_begun
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.identity import digest
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.models.remarks import Remark

log = logging.getLogger("gradsight")

_UNFINISHED = ".unfinished-"


@contextmanager
def unpacked_archive(archive: Path, settings: Settings) -> Iterator[Listing]:
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        yield unpack(archive, Path(scratch), limits=batch_limits(settings))


def plan_run(
    kind: type[Analysis],
    served: ServedModel,
    given: Mapping[str, Any],
    items: Sequence[Item],
    keep_in: Path | None,
    against: ServedModel | None = None,
) -> Analysis:
    """Plan an analysis. With no method named, an unfinished run keeps the one it began with."""
    begun = (
        planned_as_begun(kind, served, given, items, keep_in) if keep_in and not against else None
    )
    return begun or planned(kind, served, checked(kind.Options, given), items, against)


@contextmanager
def run_locally(
    analysis: Analysis,
    items: Sequence[Item],
    remarks: Sequence[Remark] = (),
    *,
    keep_in: Path | None = None,
    out: OutputFolder | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    stopping: threading.Event | None = None,
    priority: Priority = Priority.LONG,
) -> Iterator[Run]:
    """Run to the end, save the results in `out`, and give the finished run.

    The run's folder is removed when the block ends well. Until then it lies in `keep_in`, where
    the same request finds it again.
    """
    watch = FileWatch(items) if keep_in else None
    record = record_for(analysis, items, remarks)
    request, kept, versions = None, None, {}
    if keep_in and _is_all_json(analysis.options):
        images = images_digest(items)
        request = _request_digest(record, images)
        name = request
        if versions := stored_versions(items):  # A changed object costs only its own chunk.
            name = _request_digest(record, images_digest(items, with_versions=False))
        own = RunFolder(keep_in / f"{_UNFINISHED}{record.analysis}-{name}")
        kept = earlier_run(record, images, keep_in, analysis.served) or own
    if out:
        out.check([RESULTS, *record.layout.files, *record.layout.optional_files], request)
    with _opened(kept, analysis, record, items, versions) as folder:
        analysis = _as_precise_as_begun(analysis, folder)
        run = Run(folder, analysis, items=items, watch=watch, priority=priority, stopping=stopping)

        def report() -> None:
            if on_progress:
                on_progress(Progress.of(folder))

        run.on_step = report
        report()
        while folder.unfinished:
            size = run.chunk_size(paced=bool(keep_in or on_progress))
            if parts := cut(folder.missing(), size):
                run.measure(parts[0])
            run.finish(on_stage=report)
            report()
        if out:
            contents = {name: files.blocks(folder.file(name)) for name in folder.result_files()}
            out.save(record.analysis, request, {RESULTS: files.for_excel(folder.csv()), **contents})
        yield run


@contextmanager
def run_within(
    stage: StageInput, name: str, analysis: Analysis, items: Sequence[Item]
) -> Iterator[Run]:
    """Run an analysis as a part of another run's stage, from any thread but the device's.

    It shows as that stage's progress under `name`, stops with it, and resumes with it.
    """

    def show(progress: Progress) -> None:
        stages = progress.stages
        if stages and (step := stages.step):
            stage.advance(f"{name}, {step.about}", step.done, step.total)
        elif stages and stages.running:
            stage.advance(f"{name}, {stages.running}", stages.done, stages.total)
        else:
            stage.advance(name, progress.done, progress.total)

    stage.advance(name, 0, len(items))  # A deleted run stops here, and its folder is not remade.
    with run_locally(
        analysis,
        items,
        keep_in=stage.folder.inner / name,
        on_progress=show,
        stopping=stage.abandoned,
        priority=stage.priority,
    ) as run:
        yield run


def _as_precise_as_begun(analysis: Analysis, folder: RunFolder) -> Analysis:
    """Make the analysis again if the run began with a finer plan, or with an earlier input."""
    served, against = model_for_job(analysis.served, folder, shares_device=False), None
    is_same = served.network is analysis.served.network and served.model is analysis.served.model
    if analysis.against:
        against = model_for_job(analysis.against, folder, shares_device=False, against=True)
        is_same = is_same and against.network is analysis.against.network
    return analysis if is_same else analysis.with_models(served, against)


def _is_all_json(options: Mapping[str, Any]) -> bool:
    """Tell whether a request can be known again, which it cannot if an option is a tensor."""
    try:
        to_json(options)
    except PydanticSerializationError:
        return False
    return True


def _request_digest(record: RunRecord, images: str) -> str:
    """Digest all that can change a result, so that any such change makes another request."""
    left_out: dict[str, Any] = {"created_at": True, "notes": True, "warnings": True}
    request = record.model_dump(
        mode="json", exclude=left_out | {"model": {"name"}, "against": {"name"}}
    )
    now = extensions(read_anew=True)  # In a notebook, a constant changes with no restart.
    return digest([request, images, [now[each] for each in record.extensions]])[:16]


@contextmanager
def _opened(
    folder: RunFolder | None,
    analysis: Analysis,
    record: RunRecord,
    items: Sequence[Item],
    versions: Mapping[int, str],
) -> Iterator[RunFolder]:
    """Take the folder that outlasts an interruption, or with none make a temporary one."""
    with ExitStack() as stack:
        if folder is None:
            scratch = stack.enter_context(TemporaryDirectory(prefix="gradsight-"))
            folder = RunFolder(Path(scratch, "run"))
        else:
            _mention_others(folder)
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder.path / "run.lock", timeout=0))
            except Timeout:
                raise UserError(
                    f"Another process is running this very request into {folder.path.parent}; "
                    "wait for it."
                ) from None
            _start_over_if_damaged(folder.path)
            folder.record_versions(versions)
            _forget_changed_files(folder, analysis, items)
        folder.create(record)
        # An earlier process may have got to the end, and died before it had saved the results.
        (folder.path / "outcome.json").unlink(missing_ok=True)
        yield folder
    shutil.rmtree(folder.path, ignore_errors=True)


def _forget_changed_files(folder: RunFolder, analysis: Analysis, items: Sequence[Item]) -> None:
    """Discard what an earlier process made of files that were then away, or were others."""
    changed, schedule = folder.changed(), analysis.schedule
    if changed and (schedule.next_round or changed & {*schedule.reference_positions(items)}):
        log.warning("Starting afresh, since images changed during the unfinished run.")
        folder.start_over()  # Every later row may depend on them.
    folder.forget_changed()


def _mention_others(own: RunFolder) -> None:
    others = sorted(set(own.path.parent.glob(f"{_UNFINISHED}*")) - {own.path})
    if others:
        log.warning(
            "%sA run with another model, or other images, options or plugin code, is unfinished in "
            "%s; repeat its request, or delete it.",
            "" if own.exists else "Starting afresh. ",
            " and ".join(map(str, others)),
        )


def _start_over_if_damaged(path: Path) -> None:
    """Without its request, precision plan and rounds, the rows of a run cannot be trusted."""
    earlier = RunFolder(path)
    try:
        if earlier.exists and earlier.record:
            earlier.start()
            earlier.rounds()
    except DamagedError:
        log.warning("Starting afresh, since the unfinished run in %s is damaged.", path)
        earlier.start_over()
