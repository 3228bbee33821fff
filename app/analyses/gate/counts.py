"""The statistics of two models that are each right or wrong on the same images."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
import scipy

from gradsight.explain.cues.evidence import chance_of_excess

#: The chances that an equally good model fails on its accuracy, on that of a class, on a class that
#: is too small to test, and on a score. Exact tests use less than they are allowed.
ALPHA_OVERALL, ALPHA_CLASSES, ALPHA_SMALL_CLASSES, ALPHA_SCORES = 0.025, 0.015, 0.003, 0.007
#: A fall in accuracy that the images have to rule out, and the most often that it may pass.
LARGE_FALL, MOST_MISSED = 0.1, 0.1
#: On fewer, a model with that fall loses no image more often than that.
FEWEST_IMAGES = 22
#: A score test's level is approximate, so it is set under `MOST_MISSED`.
Z_MISS = NormalDist().inv_cdf(1 - 0.085)
Z_POWER = NormalDist().inv_cdf(0.95)
_Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class PairedCounts:
    """How many images both models get right, only the old one, only the new one, and neither."""

    kept: float
    broken: float
    fixed: float
    wrong: float

    @classmethod
    def of(cls, pairs: Iterable[tuple[bool, bool]]) -> Self:
        """Count pairs of whether the old model is right, and whether the new one is."""
        seen = Counter(pairs)
        return cls(seen[True, True], seen[True, False], seen[False, True], seen[False, False])

    @property
    def images(self) -> int:
        return round(self.kept + self.broken + self.fixed + self.wrong)

    @property
    def old(self) -> float:
        return (self.kept + self.broken) / self.images

    @property
    def new(self) -> float:
        return (self.kept + self.fixed) / self.images

    @property
    def difference(self) -> float:
        return (self.fixed - self.broken) / self.images

    @property
    def chance_of_fall(self) -> float:
        """The p-value of McNemar's exact test, one-sided."""
        return chance_of_excess(round(self.broken), round(self.fixed))

    def scaled_to(self, images: int) -> Self:
        """Keep the shares, for as many images as are independent."""
        by = images / self.images
        return type(self)(self.kept * by, self.broken * by, self.fixed * by, self.wrong * by)

    def ci95(self) -> tuple[float, float]:
        """Give Tango's score interval of the difference, which holds when few images differ."""

        def end(limit: float) -> float:
            inside, outside = self.difference, limit
            for _ in range(40):
                middle = (inside + outside) / 2
                error = math.sqrt(self._variance(middle) / self.images)
                if abs(self.difference - middle) <= _Z_95 * error:
                    inside = middle
                else:
                    outside = middle
            return inside

        return end(-1), end(1)

    def rules_out_large_fall(self) -> bool:
        """Test, by the same score, that the true difference is above `-LARGE_FALL`.

        The score is least exact for a model that only breaks images, so that is tested exactly.
        """
        lost = max(round(self.broken - self.fixed), 0)
        if scipy.special.bdtr(lost, self.images, LARGE_FALL) > MOST_MISSED:
            return False
        error = math.sqrt(self._variance(-LARGE_FALL) / self.images)
        return self.difference + LARGE_FALL >= Z_MISS * error

    def images_needed(self) -> int:
        """Estimate on how many an equally good model that differs this often passes 95% of runs."""
        differing = (self.broken + self.fixed + 0.5) / (self.images + 1)
        equal = PairedCounts(1 - differing, differing / 2, differing / 2, 0)
        spread = Z_MISS * math.sqrt(equal._variance(-LARGE_FALL)) + Z_POWER * math.sqrt(differing)
        return more_images((spread / LARGE_FALL) ** 2, self.images)

    def _variance(self, difference: float) -> float:
        """Give one image's variance under the likeliest shares that have this true difference."""
        broken, fixed = self.broken / self.images, self.fixed / self.images
        linear = (2 - fixed + broken) * difference - fixed - broken
        constant = -broken * difference * (1 - difference)
        likeliest_broken = (math.sqrt(max(linear**2 - 8 * constant, 0)) - linear) / 4
        return max(2 * likeliest_broken + difference * (1 - difference), 0)


def more_images(estimate: float, images: int) -> int:
    """Round an estimate up to two digits, and to half as many again as did not suffice."""
    needed = math.ceil(max(estimate, 1.5 * images, FEWEST_IMAGES))
    step: int = 10 ** max(len(str(needed)) - 2, 1)
    return math.ceil(needed / step) * step


def corrected_chances_of_fall(classes: Sequence[PairedCounts]) -> list[float]:
    """Correct each class's p-value by adding up every class's chance of one as small.

    That is Bonferroni's bound, made exact. A class in which few images differ cannot reach a small
    p-value, so a hundred such classes do not hide one that is lost.
    """
    chances = np.array([each.chance_of_fall for each in classes])
    corrected = np.zeros(len(classes))
    for differing, count in Counter(round(c.broken + c.fixed) for c in classes).items():
        possible = np.append(0, scipy.special.bdtr(np.arange(differing + 1), differing, 0.5))
        as_small = np.searchsorted(possible, chances * (1 + 1e-9), side="right") - 1
        corrected += count * possible[as_small]
    return [float(each) for each in corrected.clip(max=1)]


def chances_of_collapse(classes: Sequence[PairedCounts]) -> list[float]:
    """Give, for each class that lost half of its images, the chance that any class breaks so often.

    The chance is at the rate at which the other classes' images break. It can be small in a class
    that has too few images for McNemar's test. Every other class gets 1.
    """
    all_broken = sum(each.broken for each in classes)
    all_right = sum(each.kept + each.broken for each in classes)

    def chance(counts: PairedCounts) -> float:
        if counts.broken - counts.fixed < max(2, counts.images / 2):
            return 1
        right = round(counts.kept + counts.broken)
        rate = (all_broken - counts.broken + 1) / (all_right - right + 2)
        tail = float(scipy.special.bdtrc(round(counts.broken) - 1, right, rate))
        return min(len(classes) * tail, 1)

    return [chance(each) for each in classes]
