"""How far a repair's training has got, and how long it will take."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingProgress:
    """One step of a repair. Whether a deeper one follows is known only at its end."""

    step: str  #: Such as "training the later stages".
    done: int
    total: int  #: Gradient descent usually stops before this.
    seconds_left: float | None  #: Until `total`, at this step's pace so far.


class Pace:
    """Counts the work of one step, of which `done` was saved by an earlier process."""

    def __init__(
        self, report: Callable[[TrainingProgress], object], step: str, total: int, done: int = 0
    ) -> None:
        self._report, self._step, self._total = report, step, total
        self._done = self._done_before = done
        self._began = time.monotonic()
        report(TrainingProgress(step, done, total, None))

    def advance(self, count: int) -> None:
        self._done += count
        seconds_each = (time.monotonic() - self._began) / (self._done - self._done_before)
        seconds_left = seconds_each * (self._total - self._done)
        self._report(TrainingProgress(self._step, self._done, self._total, seconds_left))
