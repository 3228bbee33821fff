"""What commands print: remarks, tables and a run's progress."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import rich.progress
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from gradsight.app.calls.backend import Observer
from gradsight.app.runs.progress import Progress
from gradsight.app.terminal import escaped

if TYPE_CHECKING:
    from gradsight.app.runs.analysis import Analysis


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every printed string and every cell of a table passes through here."""
        return super().render_str(escaped(text), **options)


def console(*, stderr: bool = False) -> Console:
    """File names and labels are printed as they are, never read as markup."""
    width = None if Console(stderr=stderr).is_terminal else 200
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def warn(messages: Iterable[str], about: str = "warning") -> None:
    for message in messages:
        console(stderr=True).print(f"{about}: {message}", soft_wrap=True)


def table(*columns: str) -> Table:
    made = Table(box=None, pad_edge=False)
    for column in columns:
        made.add_column(column, overflow="fold")
    return made


def roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 45 else "under a minute"
    if seconds < 5400:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"


class TerminalObserver(Observer):
    """`estimate` says how long the work will take, from the analysis and the images left."""

    def __init__(
        self, estimate: Callable[[Any, int], str] | None = None, *, with_bar: bool = True
    ) -> None:
        self._estimate = estimate
        self._said: set[str] = set()
        columns = (
            *rich.progress.Progress.get_default_columns(),
            rich.progress.MofNCompleteColumn(),
        )
        self._bar = rich.progress.Progress(
            *columns, console=console(stderr=True), disable=not with_bar
        )

    def uploading(self) -> AbstractContextManager[object]:
        return console(stderr=True).status("Uploading")

    def submitted(self, evaluation: str) -> None:
        warn([f"{evaluation}, which goes on if this command is stopped"], "evaluation")

    def remarked(self, notes: Sequence[str], warnings: Sequence[str]) -> None:
        warn((note for note in notes if note not in self._said), "note")
        warn(warning for warning in warnings if warning not in self._said)
        self._said.update(notes, warnings)

    def starting(self, analysis: "Analysis", progress: Progress) -> None:
        if progress.done:
            before = f"{progress.done:,} of {progress.total:,} images were done before"
            methods = ", ".join(analysis.options.get("methods") or ())
            warn([f"{before}, with {methods}" if methods else before], "resuming")
        if self._estimate:
            estimate = self._estimate(analysis, progress.total - progress.done)
            console(stderr=True).print(estimate, soft_wrap=True)

    def advanced(self, progress: Progress) -> None:
        if not self._bar.tasks:
            self._bar.add_task("Images")
            self._bar.start()
        label, done, total = "Images", progress.done, progress.total
        if (stages := progress.stages) and stages.running:
            label = f"Stage {stages.done + 1} of {stages.total}, {stages.running}"
            if step := stages.step:
                label, done, total = f"{label}: {step.about}", step.done, step.total
        elif step := progress.step:
            label = f"Image {min(done + 1, total):,} of {total:,}: {step.about}"
            done, total = step.done, step.total
        [task] = self._bar.task_ids
        label = escape(escaped(label))  # The bar reads its label as markup.
        if label != self._bar.tasks[0].description:  # Another step has another pace.
            self._bar.reset(task, completed=done, total=total)
        self._bar.update(task, description=label, completed=done, total=total)

    def ended(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
