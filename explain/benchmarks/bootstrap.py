"""Intervals that verdicts can rest on."""

import math

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.benchmarks.statistics import Estimate, estimate

_RESAMPLES = 4000
_ENOUGH = 1000  # From here on the bootstrap only repeats Student's interval, at a growing cost.


def bootstrap(values: NDArray[np.float64]) -> Estimate:
    """The mean of the finite values, with a 95% interval. Their order changes nothing.

    Each end is the further of the percentile bootstrap's and Student's: the first follows skewed
    scores, but alone it is too narrow for a few dozen images.
    """
    values = np.sort(values[np.isfinite(values)])
    student = estimate(values.tolist())
    if student.ci95 is None or len(values) > _ENOUGH:
        return student
    # This generator's stream is frozen across numpy's releases, so a replay gets the same ends.
    picks = np.random.RandomState(0).randint(len(values), size=(_RESAMPLES, len(values)))
    low, high = np.quantile(values[picks].mean(1), [0.025, 0.975]).tolist()
    ends = min(low, student.ci95[0]), max(high, student.ci95[1])
    return Estimate(student.count, student.mean, ends)


def paired(first: NDArray[np.float64], second: NDArray[np.float64]) -> Estimate:
    """`first - second`, resampling whole images, so that their difficulty cancels."""
    return bootstrap(first - second)


def least_share(count: int, total: int) -> float:
    """The lower end of Wilson's 95% interval for a proportion."""
    z = 1.96
    margin = z * math.sqrt(count * (total - count) / total + z**2 / 4)
    return (count + z**2 / 2 - margin) / (total + z**2)
