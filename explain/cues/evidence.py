"""From trials to effects with intervals, and to the decision that a model relies on something."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

FEWEST_SOURCES = 5  #: Fewer independent images confirm nothing.
ALPHA = 0.05  #: The chance that any of a run's confirmed cues has no effect at all.
#: The least effect, as a share of the gap between the margins of a class's images and the others'.
MIN_SHARE = 0.04
#: A small effect's 95% interval ends under this share of that gap.
SMALL_SHARE = 0.1
#: It begins above minus this share. The bound is wider, because a control is another patch of an
#: image of the class, and so often does more for the class than a cue that means nothing.
REVERSED_SHARE = 1 / 3
MOST_FLIPS = 0.2  #: A larger share of flips is an effect even where it could be chance.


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
        if not means:
            return cls(None, None, 1.0, 0)
        deviation = float(np.std(means, ddof=1)) if len(means) > 1 else 0.0
        return cls.of_moments([np.mean(means)], [deviation], len(means))[0]

    @classmethod
    def of_moments(cls, means: ArrayLike, deviations: ArrayLike, images: int) -> list[Self]:
        """Make one for each of several means over the same images, from their sample deviations."""
        means = np.asarray(means, float)
        if images < 2:
            return [cls(mean, None, 1.0, images) for mean in means.tolist()]
        # Equal effects have no spread, for which a t statistic is undefined.
        errors = np.maximum(deviations, 1e-9) / images**0.5
        halves = _t_for_95(images) * errors
        p_values = scipy.special.stdtr(images - 1, -means / errors)
        return [
            cls(mean, (mean - half, mean + half), p if images >= FEWEST_SOURCES else 1.0, images)
            for mean, half, p in np.stack([means, halves, p_values], 1).tolist()
        ]

    def negated(self) -> Self:
        """Give the effect in the other direction, whose `p` is the chance of one so far below 0."""
        if self.mean is None or self.ci95 is None:
            return replace(self, mean=None if self.mean is None else -self.mean)
        low, high = self.ci95
        error = (high - low) / 2 / _t_for_95(self.images)
        return self.of_moments([-self.mean], [error * self.images**0.5], self.images)[0]

    def no_surer_than(self, other: Self) -> Self:
        """With the wider of two intervals, for trials that can be grouped by image in two ways."""
        if self.mean is None or self.ci95 is None or other.ci95 is None:
            return self
        half = max(high - low for low, high in (self.ci95, other.ci95)) / 2
        return replace(self, ci95=(self.mean - half, self.mean + half), p=max(self.p, other.p))

    def reaches(self, least: float) -> bool:
        return self.mean is not None and self.mean >= least

    def lies_within(self, lowest: float, highest: float) -> bool:
        """Whether the effect is shown to be between these bounds: a test of equivalence."""
        if self.ci95 is None or self.images < FEWEST_SOURCES:
            return False
        return lowest <= self.ci95[0] and self.ci95[1] <= highest


def _t_for_95(images: int) -> float:
    """Give Student's quantile. `scipy.stats` has it too, but takes most of a second to import."""
    return float(scipy.special.stdtrit(images - 1, 0.975))


def chance_of_excess(more: int, fewer: int) -> float:
    """Give the p-value of McNemar's exact test, one-sided, for these counts of changes."""
    return float(scipy.special.bdtr(fewer, more + fewer, 0.5))


def decides_more(flips: int, back: int, trials: int) -> bool:
    """Whether a change decides more of its trials than the `back` that its control decides."""
    return chance_of_excess(flips, back) <= ALPHA or flips - back > MOST_FLIPS * trials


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
