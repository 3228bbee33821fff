"""A whole run in the calling process, with no queue. It resumes where an earlier one stopped."""

import logging
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from gradsight.app.datasets import Item, Listing, unpack
from gradsight.app.errors import USER_ERRORS, DamagedError, UserError
from gradsight.app.options.checking import checked
from gradsight.app.runs import files
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.changes import FileWatch
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.loop import Run
from gradsight.app.runs.output import RESULTS, OutputFolder
from gradsight.app.runs.planning import batch_limits, extensions, record_for
from gradsight.app.runs.precision import model_for_job
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.records import RunRecord
from gradsight.app.runs.spans import cut
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.identity import digest
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.explain.methods.auto import AUTO
from gradsight.models.remarks import Remark

log = logging.getLogger("gradsight")

_Kind = TypeVar("_Kind", bound=Analysis)
_UNFINISHED = ".unfinished-"
#: The releases whose default method was `FORMER_DEFAULT` left the analysis out of a run's name.
_OLDER_NAME = re.compile(r"\.unfinished-[0-9a-f]{16}")
FORMER_DEFAULT = "gradient"


@contextmanager
def unpacked_archive(archive: Path, settings: Settings) -> Iterator[Listing]:
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        yield unpack(archive, Path(scratch), limits=batch_limits(settings))


def plan_run(
    kind: type[_Kind],
    served: ServedModel,
    given: Mapping[str, Any],
    items: Sequence[Item],
    keep_in: Path | None,
) -> _Kind:
    """Plan an analysis. With no method named, an unfinished run keeps the one it began with."""
    options: Mapping[str, Any] = checked(kind.Options, given)
    is_default = "methods" not in given and options.get("methods")
    if is_default and keep_in and _older_runs(keep_in):
        params = {FORMER_DEFAULT if k == AUTO else k: v for k, v in options["params"].items()}
        as_begun = {**options, "methods": [FORMER_DEFAULT], "params": params}
        with suppress(*USER_ERRORS):  # No run can have begun with options that are refused.
            analysis = kind.plan(served, as_begun, items)
            if _older_run_of(record_for(analysis, items, (), with_digest=True), keep_in):
                return analysis
    return kind.plan(served, options, items)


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
) -> Iterator[Run]:
    """Run to the end, save the results in `out`, and give the finished run.

    The run's folder is removed when the block ends well. Until then it lies in `keep_in`, where
    the same request finds it again.
    """
    watch = FileWatch(items) if keep_in else None
    record = record_for(analysis, items, remarks, with_digest=keep_in is not None)
    request = _request_digest(record)
    if out:
        out.check([RESULTS, *record.layout.files], request)
    with _folder_for(analysis, record, request, keep_in) as folder:
        served = model_for_job(analysis.served, folder, shares_device=False)
        if served.network is not analysis.served.network:
            analysis = type(analysis)(served, analysis.options)
        run = Run(
            folder, analysis, items=items, watch=watch, priority=Priority.LONG, stopping=stopping
        )

        def report() -> None:
            if on_progress:
                on_progress(Progress.of(folder))

        report()
        while folder.unfinished:
            size = run.chunk_size(paced=bool(keep_in or on_progress))
            for chunk in cut(folder.missing(), size)[:1]:
                run.measure(chunk)
            run.finish(on_stage=report)
            report()
        if out:
            contents = {name: files.blocks(folder.file(name)) for name in record.layout.files}
            out.save(record.analysis, request, {RESULTS: files.for_excel(folder.csv()), **contents})
        yield run


def _request_digest(record: RunRecord) -> str | None:
    """Digest all that can change a result, so that any such change makes another request."""
    if record.request_sha256 is None:
        return None
    request = record.model_dump(
        mode="json",
        exclude={"created_at": True, "notes": True, "warnings": True, "model": {"name"}},
    )
    now = extensions(read_anew=True)  # In a notebook, a constant changes with no restart.
    return digest([request, [now[each] for each in record.extensions]])[:16]


@contextmanager
def _folder_for(
    analysis: Analysis, record: RunRecord, request: str | None, keep_in: Path | None
) -> Iterator[RunFolder]:
    with ExitStack() as stack:
        if keep_in is None or request is None:
            scratch = stack.enter_context(TemporaryDirectory(prefix="gradsight-"))
            folder = RunFolder(Path(scratch, "run"))
        else:
            own = RunFolder(keep_in / f"{_UNFINISHED}{record.analysis}-{request}")
            folder = _older_run_of(record, keep_in) or own
            _mention_others(folder)
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder.path / "run.lock", timeout=0))
            except Timeout:
                raise UserError(
                    f"Another process is running this very request into {keep_in}; wait for it."
                ) from None
            _start_over_if_damaged(folder.path)
            _forget_changed_files(folder, analysis, record.total)
        folder.create(record)
        # An earlier process may have got to the end, and died before it had saved the results.
        (folder.path / "outcome.json").unlink(missing_ok=True)
        yield folder
    shutil.rmtree(folder.path, ignore_errors=True)


def _older_runs(keep_in: Path) -> list[RunFolder]:
    paths = keep_in.glob(f"{_UNFINISHED}*")
    return [RunFolder(path) for path in sorted(paths) if _OLDER_NAME.fullmatch(path.name)]


def _older_run_of(record: RunRecord, keep_in: Path) -> RunFolder | None:
    """Find this request among the runs that an earlier release left unfinished."""
    fields = {"request_sha256", "precision", "extensions", "max_image_bytes", "max_image_pixels"}
    asked = record.model_dump(include=fields)
    for folder in _older_runs(keep_in):
        with suppress(OSError, DamagedError):
            is_same_model = folder.record.model.digest == record.model.digest
            if is_same_model and folder.record.model_dump(include=fields) == asked:
                return folder
    return None


def _forget_changed_files(folder: RunFolder, analysis: Analysis, total: int) -> None:
    """Discard what an earlier process made of files that were then away, or were others."""
    changed = folder.changed()
    if changed and (analysis.in_rounds or changed & {*analysis.reference_positions(total)}):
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
