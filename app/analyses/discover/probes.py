"""Whole-image properties that differ between the classes, and whether they move the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover.proof import MIN_SHARE
from gradsight.app.analyses.discover.record import Probe
from gradsight.app.analyses.discover.sweep import input_pixels, score_of
from gradsight.app.analyses.discover.workbench import Photo, Workbench, distinct
from gradsight.explain.cues.evidence import ALPHA, FEWEST_SOURCES, Estimate, class_gap, holm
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


def probe(bench: Workbench, classes: Sequence[int]) -> list[Probe]:
    @cache
    def logits(position: int, about: Property | None, amount: float) -> Tensor:
        photo = bench.by_position[position]
        image = changed(bench, photo, about, amount) if about else bench.load(position)
        return bench.logits(image[None])

    def tested(found: Difference) -> tuple[Estimate, float]:
        """The same change is made on both sides, since spoiling an image shrinks any margin."""
        score, about = score_of(bench.served, found.group), found.about
        sides = [side[:PROBE_IMAGES] for side in _sides(bench, found.group)]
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
        return Estimate.of(enumerate(effects)), MIN_SHARE * class_gap(*before)

    differences = [found for group in classes for found in differences_of(bench, group)]
    results = [tested(found) for found in differences]
    chances = holm([estimate.p for estimate, _ in results])
    probes = [
        Probe(
            name=found.about.name,
            label=bench.served.labels[found.group],
            class_index=found.group,
            description=found.about.more if found.higher else found.about.less,
            separation=found.separation,
            effect=estimate.mean,
            ci95=estimate.ci95,
            verdict="relied_on" if p <= ALPHA and estimate.reaches(least) else "unconfirmed",
        )
        for found, (estimate, least), p in zip(differences, results, chances, strict=True)
    ]
    return sorted(probes, key=lambda each: (each.verdict != "relied_on", -(each.effect or 0)))


def can_compare(bench: Workbench, group: int) -> bool:
    return min(map(len, _sides(bench, group))) >= FEWEST_SOURCES


def with_mirrors(probes: Sequence[Probe]) -> list[tuple[Probe, Probe | None]]:
    """Each finding once. Of two classes, that one is bluer and the other yellower is one test."""
    pairs: list[tuple[Probe, Probe | None]] = []
    for each in probes:
        for place, (first, mirror) in enumerate(pairs):
            if mirror is None and _are_mirrored(first, each):
                pairs[place] = first, each
                break
        else:
            pairs.append((each, None))
    return pairs


def _are_mirrored(one: Probe, other: Probe) -> bool:
    return (
        (one.name, one.verdict) == (other.name, other.verdict)
        and one.description != other.description
        and abs(one.separation - other.separation) < 0.002
        and abs((one.effect or 0) - (other.effect or 0)) < 0.002
    )


def differences_of(bench: Workbench, group: int) -> list[Difference]:
    if not can_compare(bench, group):
        return []
    sides = _sides(bench, group)
    values = [[[p.properties[about.name] for p in side] for side in sides] for about in PROPERTIES]
    tests = [scipy.stats.mannwhitneyu(*each) for each in values]
    chances = holm([float(np.nan_to_num(test.pvalue, nan=1)) for test in tests])
    found = []
    for about, (own, other), test, p in zip(PROPERTIES, values, tests, chances, strict=True):
        share = float(test.statistic) / (len(own) * len(other))
        if p <= ALPHA and (separation := max(share, 1 - share)) >= _LEAST_SEPARATION:
            # The quartiles show a difference at its full size even if only some images have it.
            gap = np.abs(np.subtract(*(np.quantile(v, [0.25, 0.5, 0.75]) for v in (own, other))))
            lacking = sides[int((share > 0.5) == about.raises)][:_TUNING_IMAGES]
            amount = _amount(bench, about, lacking, float(gap.max()))
            found.append(Difference(group, about, share > 0.5, separation, amount))
    return found


def changed(bench: Workbench, photo: Photo, about: Property, amount: float) -> Tensor:
    """The network's input for a photo with this property changed, or as it is for 0."""
    pixels, model = _pixels(bench, photo, about), bench.served.model
    pixels = about.changed(pixels, amount) if amount else pixels
    if about.lost_in_resizing:
        return model.preprocess(Image.fromarray((255 * pixels).round().astype(np.uint8)))[0]
    return torch.from_numpy(as_input(pixels, model.input))


def _sides(bench: Workbench, group: int) -> tuple[list[Photo], list[Photo]]:
    return bench.groups.get(group, []), distinct(bench.others(group))


def _amount(bench: Workbench, about: Property, photos: Sequence[Photo], gap: float) -> float:
    images = [_pixels(bench, photo, about) for photo in photos]
    start = np.mean([about.measure(image) for image in images])

    def miss(amount: float) -> float:
        reached = np.mean([about.measure(about.changed(image, amount)) for image in images])
        return float(abs(abs(reached - start) - gap))

    return min(about.amounts, key=miss)


def _pixels(bench: Workbench, photo: Photo, about: Property) -> Pixels:
    if about.lost_in_resizing:
        return bench.picture(photo)
    return input_pixels(bench.served, bench.load(photo.position))
