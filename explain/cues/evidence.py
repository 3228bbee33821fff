"""From trials to effects with intervals, and to the decision that a model relies on something."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

FEWEST_SOURCES = 5  #: Fewer independent images confirm nothing.
ALPHA = 0.05  #: The chance that any of a run's confirmed cues has no effect at all.


@dataclass(frozen=True)
class MeanEffect:
    """A mean over images. `p` is the one-sided chance of one so far above 0 if it is really 0."""

    mean: float | None
    ci95: tuple[float, float] | None
    p: float
    images: int

    @classmethod
    def of(cls, effects: Iterable[tuple[Hashable, float]]) -> Self:
        """From (image, effect) pairs. Trials of one image are not independent, so count as one."""
        by_image = defaultdict(list)
        for image, effect in effects:
            if math.isfinite(effect):
                by_image[image].append(effect)
        means = [float(np.mean(each)) for each in by_image.values()]
        if len(means) < 2:
            return cls(means[0] if means else None, None, 1.0, len(means))
        # Equal effects have no spread, for which a t statistic is undefined.
        error = max(float(np.std(means, ddof=1)), 1e-9) / len(means) ** 0.5
        mean = float(np.mean(means))
        spread = scipy.stats.t(len(means) - 1)
        half = float(spread.ppf(0.975)) * error
        p = float(spread.sf(mean / error)) if len(means) >= FEWEST_SOURCES else 1.0
        return cls(mean, (mean - half, mean + half), p, len(means))

    def no_surer_than(self, other: Self) -> Self:
        """With the wider of two intervals, for trials that can be grouped by image in two ways."""
        if self.mean is None or self.ci95 is None or other.ci95 is None:
            return self
        half = max(high - low for low, high in (self.ci95, other.ci95)) / 2
        return replace(self, ci95=(self.mean - half, self.mean + half), p=max(self.p, other.p))

    def reaches(self, least: float) -> bool:
        return self.mean is not None and self.mean >= least


def class_gap(inside: Sequence[float], outside: Sequence[float]) -> float:
    """The scale of a class's margin: how far it separates the class's images from the others.

    It is at least twice the spread within them, for a model or a folder that separates nothing.
    """
    groups = [finite for each in (inside, outside) if (finite := list(filter(math.isfinite, each)))]
    if not groups:
        return math.inf
    gap = np.mean(groups[0]) - np.mean(groups[-1])
    return float(max(gap, 2 * np.mean([np.std(group) for group in groups]), 1e-6))


def holm(p_values: Sequence[float]) -> list[float]:
    """Each p-value, corrected for the number of tests (Holm 1979)."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    corrected = np.empty(len(order))
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(each) for each in corrected]
