"""Means of scores over images, with their uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import scipy
from numpy.typing import NDArray

_RESAMPLES = 4000
_TAIL = 0.025  # The chance that a 95% interval misses on one side.
# With more scores than this, the bootstrap gives the same interval as Student's, only slower.
_MAX_BOOTSTRAP_SCORES = 1000


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval.

    `mean` is None without a finite score, and `ci95` with fewer than two.
    """

    count: int
    mean: float | None
    ci95: tuple[float, float] | None

    def within(self, low: float, high: float) -> "Estimate":
        """Clip the interval to the range of possible scores, where the true mean must lie."""
        return replace(self, ci95=self.ci95 and (max(low, self.ci95[0]), min(high, self.ci95[1])))


def estimate(scores: Sequence[float | None], looks: int = 1) -> Estimate:
    """The mean of the finite scores, and Student's 95% interval. Their order changes nothing.

    With a few images the interval is wide, and may reach past the range that scores can have.
    With several `looks`, it is so wide that those of that many looks all hold 95% of the time.
    """
    values = np.array(scores, dtype=np.float64)
    values = np.sort(values[np.isfinite(values)])
    count = len(values)
    mean = float(values.mean()) if count else None
    if mean is None or count < 2:
        return Estimate(count, mean, None)
    student = float(scipy.special.stdtrit(count - 1, 1 - _TAIL / looks))
    margin = student * float(values.std(ddof=1)) / count**0.5
    return Estimate(count, mean, (mean - margin, mean + margin))


def bootstrap(values: NDArray[np.float64], looks: int = 1) -> Estimate:
    """The mean of the finite values, with a 95% interval. Their order changes nothing.

    Each end is the further of the percentile bootstrap's and Student's: the first follows skewed
    scores, but alone it is too narrow for a few dozen images.
    """
    values = np.sort(values[np.isfinite(values)])
    student = estimate(values.tolist(), looks)
    if student.ci95 is None or len(values) > _MAX_BOOTSTRAP_SCORES:
        return student
    # This generator's stream is frozen across numpy's releases, so a replay gets the same ends.
    picks = np.random.RandomState(0).randint(len(values), size=(_RESAMPLES, len(values)))
    low, high = np.quantile(values[picks].mean(1), [_TAIL / looks, 1 - _TAIL / looks]).tolist()
    ends = min(low, student.ci95[0]), max(high, student.ci95[1])
    return Estimate(student.count, student.mean, ends)


def paired(first: NDArray[np.float64], second: NDArray[np.float64], looks: int = 1) -> Estimate:
    """The mean of `first - second` by image, so that each image's own difficulty cancels."""
    return bootstrap(first - second, looks)


def wilson_lower_bound(count: int, total: int, looks: int = 1) -> float:
    """The lower end of Wilson's 95% interval for a proportion."""
    z = NormalDist().inv_cdf(1 - _TAIL / looks)
    margin = z * math.sqrt(count * (total - count) / total + z**2 / 4)
    return (count + z**2 / 2 - margin) / (total + z**2)


def shown(value: float, sign: str = "") -> str:
    """Format with two decimals, or with four where two would show a small value as zero."""
    return f"{value:{sign}z.{4 if 5e-5 <= abs(value) < 5e-3 else 2}f}"
