"""Means of scores over images, with their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """`mean` needs one finite score, and `ci95` two."""

    count: int
    mean: float | None
    ci95: tuple[float, float] | None


def estimate(scores: Sequence[float | None]) -> Estimate:
    """The mean of the finite scores, and Student's 95% interval. Their order changes nothing.

    With a few images the interval is wide, and may reach past the range that scores can have.
    """
    values = np.array(scores, dtype=np.float64)
    values = np.sort(values[np.isfinite(values)])
    count = len(values)
    mean = float(values.mean()) if count else None
    if mean is None or count < 2:
        return Estimate(count, mean, None)
    margin = _student_975(count - 1) * float(values.std(ddof=1)) / count**0.5
    return Estimate(count, mean, (mean - margin, mean + margin))


def shown(value: float, sign: str = "") -> str:
    """To two decimals, or four where two would make a small value look like none."""
    return f"{value:{sign}z.{4 if 5e-5 <= abs(value) < 5e-3 else 2}f}"


def _student_975(freedom: int) -> float:
    """The 97.5% point of Student's t: tabulated, then by its series in 1 / freedom (to 0.1%)."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
