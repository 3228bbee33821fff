"""Means of scores over images, with their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

_RESAMPLES = 2000
_MOST_FOR_BOOTSTRAP = 1000  # Past this the mean is as good as normal, and resampling is slow.


@dataclass(frozen=True)
class Estimate:
    """`mean` needs one finite score, and `ci95` two."""

    count: int
    mean: float | None
    ci95: tuple[float, float] | None


def estimate(scores: Sequence[float | None]) -> Estimate:
    """The mean of the finite scores, with a 95% interval that does not depend on their order.

    It is a percentile bootstrap, which stays within the range of the scores. That alone is too
    narrow for a few images, so the percentiles are moved out as Student's t would move them
    (Hesterberg 2015, arXiv:1411.5279).
    """
    values = np.array(scores, dtype=np.float64)
    values = np.sort(values[np.isfinite(values)])
    count = len(values)
    mean = float(values.mean()) if count else None
    if mean is None or count < 2:
        return Estimate(count, mean, None)
    if count > _MOST_FOR_BOOTSTRAP:
        margin = 1.96 * float(values.std(ddof=1)) / count**0.5
        return Estimate(count, mean, (mean - margin, mean + margin))
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, count)).mean(1)
    tail = NormalDist().cdf(-((count / (count - 1)) ** 0.5) * _student_975(count - 1))
    low, high = np.quantile(means, [tail, 1 - tail])
    return Estimate(count, mean, (min(mean, float(low)), max(mean, float(high))))


def _student_975(freedom: int) -> float:
    """The 97.5% point of Student's t, by its series in 1 / freedom: within 1% from 4 degrees."""
    return 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
