"""Whether a model's scores are as good as an earlier one's. Higher is better in every benchmark."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradsight.app.analyses.gate.counts import (
    ALPHA_SCORES,
    FEWEST_IMAGES,
    Z_MISS,
    Z_POWER,
    PairedCounts,
    more_images,
)
from gradsight.app.analyses.gate.result import Check
from gradsight.explain.cues.evidence import MeanEffect

#: An image's old score and its new one. None is a score that is undefined.
ScorePair = tuple[float | None, float | None]

# Two trainings of one recipe differ in their true means, which enough images would always find. So
# a fall counts beyond this share of the old mean.
_SLIGHT = 0.05
# A model that was cured of a shortcut has maps of other things, which score differently.
_SLIGHT_IF_CURED = 0.15


def score_checks(scores: Mapping[str, Sequence[ScorePair]], *, cured: bool = False) -> list[Check]:
    """Check each score that the old model has, with Bonferroni's correction for their number."""
    held = {name: pairs for name, pairs in scores.items() if any(p[0] is not None for p in pairs)}
    share = _SLIGHT_IF_CURED if cured else _SLIGHT
    return [_check(name, pairs, ALPHA_SCORES / len(held), share) for name, pairs in held.items()]


def _check(name: str, pairs: Sequence[ScorePair], alpha: float, slight_share: float) -> Check:
    defined = PairedCounts.of((old is not None, new is not None) for old, new in pairs)
    if defined.chance_of_fall <= alpha or not defined.kept:
        figures = (
            f"it has none on {defined.broken:,} of the {defined.kept + defined.broken:,} images on "
            "which the old one has one."
        )
        return Check.failure(name, f"The score {name} is undefined more often", figures)
    old, new = np.array([pair for pair in pairs if None not in pair], float).T
    images, size, fall = len(old), abs(old.mean()), (old - new).mean()
    figures = f"it was {old.mean():.3f} and is {new.mean():.3f}, on {images:,} images."
    deviation = float((old - new).std(ddof=1)) if images > 1 else 0.0
    slight = slight_share * size
    if MeanEffect.of_moments([fall - slight], [deviation], images)[0].p <= alpha:
        return Check.failure(name, f"The score {name} fell", figures)
    # A large fall is as large as the differences between images, since scores have no common scale.
    large = max(old.std(), new.std(), 2 * slight, 1e-9)
    if images >= FEWEST_IMAGES and fall + Z_MISS * deviation / math.sqrt(images) <= large:
        if fall > 0:
            figures += f" It is not shown to have fallen by over {slight:.3f}."
        return Check(name=name, passed=True, reason=f"The score {name} holds: {figures}")
    needed = max(((Z_MISS + Z_POWER) * deviation / large) ** 2, FEWEST_IMAGES) * len(pairs) / images
    doubt = f"to rule out a large fall in the score {name}"
    return Check.too_few(name, doubt, figures, more_images(needed, len(pairs)))
