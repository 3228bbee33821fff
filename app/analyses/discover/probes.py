"""Whole-image properties that differ between the classes, and whether they move the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover.experiment import Experiment, Photo, distinct
from gradsight.app.analyses.discover.proof import MIN_SHARE
from gradsight.app.analyses.discover.record import ProbeResult
from gradsight.app.analyses.discover.sweep import input_pixels, score_of
from gradsight.explain.cues.evidence import ALPHA, FEWEST_SOURCES, MeanEffect, class_gap, holm
from gradsight.explain.cues.properties import PROPERTIES, Pixels, Property
from gradsight.models.inputs.normalisation import as_input

PROBE_IMAGES = 16  #: Of the class, and as many of the others.
_LEAST_SEPARATION = 0.6
_TUNING_IMAGES = 6


@dataclass(frozen=True)
class Difference:
    """A property in which one class's images differ from the rest."""

    group: int
    about: Property
    higher: bool
    separation: float
    amount: float  #: The change that spans the difference.


def probe(experiment: Experiment, classes: Sequence[int]) -> list[ProbeResult]:
    @cache
    def logits(position: int, about: Property | None, amount: float) -> Tensor:
        photo = experiment.by_position[position]
        image = changed(experiment, photo, about, amount) if about else experiment.load(position)
        return experiment.logits(image[None])

    def tested(found: Difference) -> tuple[MeanEffect, float]:
        """The same change is made on both sides, since spoiling an image shrinks any margin."""
        score, about = score_of(experiment.served, found.group), found.about
        sides = [side[:PROBE_IMAGES] for side in _sides(experiment, found.group)]
        sides = [side[: min(map(len, sides))] for side in sides]
        sign = 1 if about.raises == found.higher else -1
        # A property that is changed on the picture is compared with that picture, unchanged.
        base = about if about.lost_in_resizing else None
        before, after = (
            [[float(score.margins(logits(p.position, *how))) for p in side] for side in sides]
            for how in ((base, 0), (about, found.amount))
        )
        # Each image of the class is averaged with one of the others, which cancels the shrinking.
        effects = sign * np.subtract(after, before).mean(0)
        return MeanEffect.of(enumerate(effects)), MIN_SHARE * class_gap(*before)

    differences = [found for group in classes for found in differences_of(experiment, group)]
    results = [tested(found) for found in differences]
    p_values = holm([estimate.p for estimate, _ in results])
    probes = [
        ProbeResult(
            name=found.about.name,
            label=experiment.served.labels[found.group],
            class_index=found.group,
            description=found.about.more if found.higher else found.about.less,
            separation=found.separation,
            effect=estimate.mean,
            ci95=estimate.ci95,
            verdict="relied_on" if p <= ALPHA and estimate.reaches(least) else "unconfirmed",
        )
        for found, (estimate, least), p in zip(differences, results, p_values, strict=True)
    ]
    return sorted(probes, key=lambda each: (each.verdict != "relied_on", -(each.effect or 0)))


def can_compare(experiment: Experiment, group: int) -> bool:
    return min(map(len, _sides(experiment, group))) >= FEWEST_SOURCES


def with_mirrors(probes: Sequence[ProbeResult]) -> list[tuple[ProbeResult, ProbeResult | None]]:
    """Each finding once. Of two classes, that one is bluer and the other yellower is one test."""
    pairs: list[tuple[ProbeResult, ProbeResult | None]] = []
    for each in probes:
        for place, (first, mirror) in enumerate(pairs):
            if mirror is None and _are_mirrored(first, each):
                pairs[place] = first, each
                break
        else:
            pairs.append((each, None))
    return pairs


def _are_mirrored(one: ProbeResult, other: ProbeResult) -> bool:
    return (
        (one.name, one.verdict) == (other.name, other.verdict)
        and one.description != other.description
        and abs(one.separation - other.separation) < 0.002
        and abs((one.effect or 0) - (other.effect or 0)) < 0.002
    )


def differences_of(experiment: Experiment, group: int) -> list[Difference]:
    if not can_compare(experiment, group):
        return []
    sides = _sides(experiment, group)
    values = [[[p.properties[about.name] for p in side] for side in sides] for about in PROPERTIES]
    tests = [scipy.stats.mannwhitneyu(*each) for each in values]
    p_values = holm([float(np.nan_to_num(test.pvalue, nan=1)) for test in tests])
    found = []
    for about, (own, other), test, p in zip(PROPERTIES, values, tests, p_values, strict=True):
        share = float(test.statistic) / (len(own) * len(other))
        if p <= ALPHA and (separation := max(share, 1 - share)) >= _LEAST_SEPARATION:
            # The quartiles show a difference at its full size even if only some images have it.
            gap = np.abs(np.subtract(*(np.quantile(v, [0.25, 0.5, 0.75]) for v in (own, other))))
            lacking = sides[int((share > 0.5) == about.raises)][:_TUNING_IMAGES]
            amount = _amount(experiment, about, lacking, float(gap.max()))
            found.append(Difference(group, about, share > 0.5, separation, amount))
    return found


def changed(experiment: Experiment, photo: Photo, about: Property, amount: float) -> Tensor:
    """The network's input for a photo with this property changed, or as it is for 0."""
    pixels, model = _pixels(experiment, photo, about), experiment.served.model
    pixels = about.changed(pixels, amount) if amount else pixels
    if about.lost_in_resizing:
        return model.preprocess(Image.fromarray((255 * pixels).round().astype(np.uint8)))[0]
    return torch.from_numpy(as_input(pixels, model.input))


def _sides(experiment: Experiment, group: int) -> tuple[list[Photo], list[Photo]]:
    return experiment.groups.get(group, []), distinct(experiment.others(group))


def _amount(experiment: Experiment, about: Property, photos: Sequence[Photo], gap: float) -> float:
    images = [_pixels(experiment, photo, about) for photo in photos]
    start = np.mean([about.measure(image) for image in images])

    def miss(amount: float) -> float:
        reached = np.mean([about.measure(about.changed(image, amount)) for image in images])
        return float(abs(abs(reached - start) - gap))

    return min(about.amounts, key=miss)


def _pixels(experiment: Experiment, photo: Photo, about: Property) -> Pixels:
    if about.lost_in_resizing:
        return experiment.picture(photo)
    return input_pixels(experiment.served, experiment.load(photo.position))
