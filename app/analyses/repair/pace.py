"""How far a repair's training has got."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingProgress:
    """One step of a repair. Whether a deeper one follows is known only at its end."""

    step: str  #: Such as "training the later stages".
    done: int
    total: int  #: Gradient descent usually stops before this.


class Pace:
    """Counts the work of one step, of which `done` was saved by an earlier process."""

    def __init__(
        self, report: Callable[[TrainingProgress], object], step: str, total: int, done: int = 0
    ) -> None:
        self._report, self._step, self._total, self._done = report, step, total, done
        self.advance(0)

    def advance(self, count: int) -> None:
        self._done += count
        self._report(TrainingProgress(self._step, self._done, self._total))
