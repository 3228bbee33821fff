"""What the commands that take a folder share: one analysis, run here or on a server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import rich.progress

from gradsight.app import remote
from gradsight.app.analyses import ANALYSES
from gradsight.app.commands import shared
from gradsight.app.commands.flags import DEFAULT_OUT
from gradsight.app.datasets import Annotations, Item, Listing
from gradsight.app.errors import DeviceError, UserError, validated
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.local import local_images, plan_run, run_locally
from gradsight.app.runs.loop import Run
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.signals import clean_stop
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.models.remarks import Remark


@dataclass(frozen=True)
class FolderRun:
    """What a command asks for. `options` are those that the user gave."""

    analysis: str
    options: Mapping[str, Any]
    source: Path
    out: Path | None  #: None for the default.
    annotations: Annotations
    keep_in: Path | None = None  #: Where an interrupted run waits, if not in `out`.
    overwrite: bool = False
    reads: Sequence[Path | None] = ()  #: Files that no result may replace.
    #: Picks from the source's images, and gives them labels and boxes of its own.
    select: Callable[[Sequence[Item]], list[Item]] | None = None
    #: Sees the spelled-out options before any image is measured, and may raise to refuse them.
    check: Callable[[Mapping[str, Any]], None] = field(default=lambda options: None)

    @cached_property
    def output(self) -> OutputFolder:
        """Where the results go. In the default folder, each further analysis gets a subfolder."""
        path = self.out or DEFAULT_OUT
        if self.out is None and OutputFolder(path).holds_another_analysis(self.analysis):
            path /= self.analysis
            shared.warn(
                [f"{DEFAULT_OUT} has another analysis's results; writing to {path}"], "note"
            )
        return OutputFolder(path, self.overwrite, [*filter(None, self.reads), self.source])

    @property
    def _keep_in(self) -> Path:
        return self.keep_in or self.out or DEFAULT_OUT

    def check_options(self) -> None:
        """Refuse a mistyped option before a model is loaded for it."""
        validated(ANALYSES[self.analysis].cls.Options, self.options, prefix="--")

    def here(
        self, served: ServedModel, announce: Callable[[Any, int], None] | None = None
    ) -> list[Summary]:
        """`announce` gets the analysis and the number of images left, just before the work."""
        kind = ANALYSES[self.analysis].cls
        with clean_stop(), local_images(self.source, served.settings) as found:
            if self.select:
                items, warnings = self.select(found.images), served.remarks
            else:
                items, warnings = served.annotated(found, self.annotations)
            options = kind.Options.model_validate(self.options)
            analysis = plan_run(kind, served, options, items, self._keep_in)
            self.check(analysis.options.model_dump())
            shared.warn(said := [*warnings, *analysis.warnings])
            with run_here(analysis, items, warnings, self._keep_in, self.output, announce) as run:
                shared.warn(warning for warning in run.folder.warnings() if warning not in said)
                return run.summary()

    def on_server(
        self, service: remote.Service, model: str | None, name: str | None = None
    ) -> list[Summary]:
        fields = {**self.options, "analysis": self.analysis, "model": model, "name": name}
        with clean_stop(), ExitStack() as stack:
            listing, annotations = None, self.annotations
            if self.select:
                found = stack.enter_context(local_images(self.source, read_settings()))
                listing = Listing(self.select(found.images))
                annotations = Annotations.of_items(listing.images)
            upload = remote.Upload.of(self.source, fields | annotations.as_fields(), listing)
            with run_on_server(
                service, upload, model, self._keep_in, self.output, self.check
            ) as run:
                run.save_results(self.output)
                return run.summary()


@contextmanager
def run_here(
    analysis: Analysis,
    items: Sequence[Item],
    warnings: Sequence[Remark],
    keep_in: Path,
    out: OutputFolder | None = None,
    announce: Callable[[Any, int], None] | None = None,
    *,
    with_bar: bool = True,
) -> Iterator[Run]:
    """`run_locally`, with its progress shown."""
    show: Callable[[Progress], None] | None = None

    def on_progress(progress: Progress) -> None:
        nonlocal show
        if show is None:
            if progress.done:
                before = f"{progress.done:,} of {progress.total:,} images were done before"
                methods = ", ".join(dict(analysis.options).get("methods") or ())
                shared.warn([f"{before}, with {methods}" if methods else before], "resuming")
            if announce:
                announce(analysis, progress.total - progress.done)
            show = bar.enter_context(_progress_bar(hidden=not with_bar))
        show(progress)

    try:
        with (
            ExitStack() as bar,
            run_locally(
                analysis, items, warnings, keep_in=keep_in, out=out, on_progress=on_progress
            ) as run,
        ):
            bar.close()
            yield run
    except DeviceError as error:
        raise UserError(f"{error}; run the command again to resume.") from error


@contextmanager
def run_on_server(
    service: remote.Service,
    upload: remote.Upload,
    model: str | None,
    keep_in: Path,
    out: OutputFolder | None = None,
    check: Callable[[Mapping[str, Any]], None] = lambda options: None,
) -> Iterator[remote.RemoteRun]:
    """An evaluation that has ended. Its progress and its warnings have been shown."""
    with ExitStack() as stack:
        with shared.console(stderr=True).status("Uploading"):
            submitted = remote.RemoteRun.submitted(service, upload, model, keep_in, out)
            run = stack.enter_context(submitted)
        try:
            check(run.status["options"])
        except UserError:
            run.delete()
            raise
        shared.warn([f"{run.status['id']}, which goes on if this command is stopped"], "evaluation")
        shared.warn(run.notes(), "note")
        shared.warn(said := run.warnings())
        _follow(run)
        shared.warn(warning for warning in run.warnings() if warning not in said)
        yield run


def _follow(run: remote.RemoteRun) -> None:
    with _progress_bar() as show:
        run.wait(lambda status: show(Progress.model_validate(status["progress"])))


@contextmanager
def _progress_bar(*, hidden: bool = False) -> Iterator[Callable[[Progress], None]]:
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    console = shared.console(stderr=True)
    with rich.progress.Progress(*columns, console=console, disable=hidden) as bar:
        task = bar.add_task("Images", total=None)

        def show(progress: Progress) -> None:
            label = "Images"
            if (stages := progress.stages) and stages.running:
                label = f"Stage {stages.done + 1} of {stages.total}, {stages.running}"
            bar.update(task, description=label, completed=progress.done, total=progress.total)

        yield show
