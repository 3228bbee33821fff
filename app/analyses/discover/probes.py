"""Whole-image properties that differ between the classes, and whether they move the model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Self, TypeVar

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover import ruling
from gradsight.app.analyses.discover.experiment import Experiment, Photo, distinct
from gradsight.app.analyses.discover.record import ProbeResult
from gradsight.app.analyses.discover.sweep import input_pixels, score_of
from gradsight.app.analyses.findings.changes import Transform
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.findings.properties import described, properties_for, property_for
from gradsight.app.analyses.findings.record import Verdict
from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.errors import UserError
from gradsight.explain.cues.evidence import (
    ALPHA,
    FEWEST_SOURCES,
    MIN_SHARE,
    SMALL_SHARE,
    MeanEffect,
    class_gap,
    holm,
)
from gradsight.explain.cues.interventions import TrialOutcome
from gradsight.explain.cues.properties import Pixels, Property
from gradsight.models.inputs.normalisation import as_input

PROBE_IMAGES = 16  #: Of the class, and as many of the others.
_LEAST_SEPARATION = 0.6
_TUNING_IMAGES = 6
_MOST_PROBES = 20  # Of one class. Only images with many bands have more properties.
_Probe = TypeVar("_Probe", bound=ProbeResult)


@dataclass(frozen=True)
class Difference:
    """A property in which one class's images differ from the rest."""

    group: int
    about: Property
    higher: bool
    separation: float
    amount: float  #: The change that spans the difference.

    @classmethod
    def stored(cls, experiment: Experiment, probe: ProbeResult, group: int) -> Self:
        """Make a probe's again. If it has no `change`, the amount is measured on these images."""
        about = property_for(property_of(probe).name, experiment.served.model.input)
        higher = probe.description == about.more
        if probe.change:
            amount = Transform.model_validate(probe.change).amount
        elif can_compare(experiment, group):
            amount = _amount(experiment, group, about, higher=higher)
        else:
            amount = about.amounts[0]
        return cls(group, about, higher, probe.separation, amount)

    @property
    def description(self) -> str:
        return self.about.more if self.higher else self.about.less

    @property
    def favours(self) -> bool:
        """Whether the change makes an image more like the class's, and not less."""
        return self.about.raises == self.higher

    @property
    def change(self) -> Transform:
        return Transform(name=self.about.name, amount=self.amount)

    def wording(self, label: str) -> Wording:
        return replace(self.change.wording, subject=f"images of “{label}” being {self.description}")


@dataclass(frozen=True)
class ProbeTest:
    """The same change is made on both sides, since spoiling an image shrinks any margin."""

    difference: Difference
    observations: list[Observation]
    #: With more of the class's property and with less. The class's own images are the first half.
    outcomes: list[TrialOutcome]

    @property
    def estimate(self) -> MeanEffect:
        """Each image of the class is averaged with one of the others, to cancel the shrinking."""
        effects = np.reshape([outcome.effect for outcome in self.outcomes], (2, -1))
        return MeanEffect.of(enumerate(effects.mean(0)))

    @property
    def gap(self) -> float:
        controls = [o.without if self.difference.favours else o.with_cue for o in self.outcomes]
        return class_gap(*np.reshape(controls, (2, -1)).tolist())

    def is_relied_on(self, p: float) -> bool:
        return p <= ALPHA and self.estimate.reaches(MIN_SHARE * self.gap)

    def no_effect(self) -> ruling.Ruling:
        if unanswered := sum(not math.isfinite(outcome.effect) for outcome in self.outcomes):
            return ruling.Ruling(False, f"The model gives no finite answer on {unanswered} images.")
        name = f"Being {self.difference.description}"
        tested = ruling.Intervention(name, self.estimate, self.outcomes)
        # No patch of the class takes part, so the lower bound need not be wider than the upper.
        small = ruling.is_small(tested, -SMALL_SHARE * self.gap, SMALL_SHARE * self.gap)
        return ruling.Ruling(small.passed and not self.is_relied_on(self.estimate.p), small.reason)

    def verdict(self, p: float) -> tuple[Verdict, str]:
        more = f"Making an image {self.difference.description}"
        if self.is_relied_on(p):
            return "relied_on", f"{more} moves it toward the class."
        if self.no_effect().passed:
            return "no_effect", f"{more} is shown to do next to nothing for the class."
        if (interval := self.estimate.ci95) and interval[1] < 0:
            return "unconfirmed", f"{more} moves it away from the class, and not toward it."
        return "unconfirmed", "Its effect is neither clear, nor shown to be small."

    def result(self, experiment: Experiment, p: float) -> ProbeResult:
        found = self.difference
        label = experiment.served.labels[found.group]
        evidence = experiment.weigh(self.observations)
        finding = evidence.finding(found.about.name, found.wording(label), self.verdict(p))
        finding.change = found.change.stored()
        return ProbeResult(
            **dict(finding),
            name=found.about.name,
            label=label,
            class_index=found.group,
            description=found.description,
            separation=found.separation,
            effect=self.estimate.mean,
            ci95=self.estimate.ci95,
        )


def probe(experiment: Experiment, classes: Sequence[int]) -> list[ProbeResult]:
    differences = [found for group in classes for found in _differences(experiment, group)]
    tests = tests_of(experiment, differences)
    p_values = holm([test.estimate.p for test in tests])
    probes = [test.result(experiment, p) for test, p in zip(tests, p_values, strict=True)]
    return sorted(probes, key=lambda each: (each.verdict != "relied_on", -(each.effect or 0)))


def tests_of(experiment: Experiment, differences: Sequence[Difference]) -> list[ProbeTest]:
    @cache
    def logits(position: int, about: Property, amount: float) -> Tensor:
        image = changed(experiment, experiment.by_position[position], about, amount)
        return experiment.logits(image[None], [position])[0]

    def tested(found: Difference) -> ProbeTest:
        own, others = _sides(experiment, found.group)
        count = min(len(own), len(others), PROBE_IMAGES)
        photos, score = own[:count] + others[:count], score_of(experiment.served, found.group)
        test = ProbeTest(found, [], [])
        for photo, before in zip(photos, experiment.plain_logits(photos), strict=True):
            control, after = before, logits(photo.position, found.about, found.amount)
            if found.about.lost_in_resizing:  # It is changed on a smaller copy of the picture.
                control = logits(photo.position, found.about, 0)
            arms = (after, control) if found.favours else (control, after)
            test.outcomes.append(TrialOutcome.of(torch.stack(arms), score))
            test.observations.append(
                Observation(photo.item.name, before, control, after, photo.item.truths)
            )
        return test

    return [tested(found) for found in differences]


def property_of(probe: ProbeResult) -> Property:
    """Look up a stored probe's property, and refuse a probe that could not be repeated."""
    with suppress(ValueError):
        if probe.change:
            Transform.model_validate(probe.change)
        if about := described(probe.name):
            return about
    raise UserError(f"The probe {probe.name[:60]!r} is damaged or unknown.")


def can_compare(experiment: Experiment, group: int) -> bool:
    return min(map(len, _sides(experiment, group))) >= FEWEST_SOURCES


def with_mirrors(probes: Sequence[_Probe]) -> list[tuple[_Probe, _Probe | None]]:
    """Each finding once. Of two classes, that one is bluer and the other yellower is one test."""
    pairs: list[tuple[_Probe, _Probe | None]] = []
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


def _differences(experiment: Experiment, group: int) -> list[Difference]:
    if not can_compare(experiment, group):
        return []
    sides, known = _sides(experiment, group), properties_for(experiment.served.model.input)
    values = [[[p.properties[about.name] for p in side] for side in sides] for about in known]
    tests = [scipy.stats.mannwhitneyu(*each) for each in values]
    p_values = holm([float(np.nan_to_num(test.pvalue, nan=1)) for test in tests])
    found = []
    for about, (own, other), test, p in zip(known, values, tests, p_values, strict=True):
        share = float(test.statistic) / (len(own) * len(other))
        if p <= ALPHA and (separation := max(share, 1 - share)) >= _LEAST_SEPARATION:
            found.append(Difference(group, about, share > 0.5, separation, amount=0))
    clearest = sorted(found, key=lambda each: -each.separation)[:_MOST_PROBES]
    return [
        replace(each, amount=_amount(experiment, group, each.about, higher=each.higher))
        for each in found
        if each in clearest
    ]


def changed(experiment: Experiment, photo: Photo, about: Property, amount: float) -> Tensor:
    """The network's input for a photo with this property changed, or as it is for 0."""
    pixels, model = _pixels(experiment, photo, about), experiment.served.model
    pixels = about.changed(pixels, amount) if amount else pixels
    if _needs_photo(experiment, about):
        return model.preprocess(Image.fromarray((255 * pixels).round().astype(np.uint8)))[0]
    return torch.from_numpy(as_input(pixels, model.input))


def _sides(experiment: Experiment, group: int) -> tuple[list[Photo], list[Photo]]:
    return experiment.groups.get(group, []), distinct(experiment.others(group))


def _amount(experiment: Experiment, group: int, about: Property, *, higher: bool) -> float:
    """Choose the amount that spans the difference between a class's images and the others."""
    sides = _sides(experiment, group)
    # The quartiles show a difference at its full size even if only some images have it.
    own, other = (
        np.quantile([photo.properties[about.name] for photo in side], [0.25, 0.5, 0.75])
        for side in sides
    )
    gap = np.abs(own - other).max()
    lacking = sides[int(higher == about.raises)][:_TUNING_IMAGES]
    images = [_pixels(experiment, photo, about) for photo in lacking]
    start = np.mean([about.measure(image) for image in images])

    def miss(amount: float) -> float:
        reached = np.mean([about.measure(about.changed(image, amount)) for image in images])
        return float(abs(abs(reached - start) - gap))

    return min(about.amounts, key=miss)


def _needs_photo(experiment: Experiment, about: Property) -> bool:
    """Whether a change has to be made on the photo, since the network's input has lost it."""
    return about.lost_in_resizing or not experiment.served.model.input.keeps_colours


def _pixels(experiment: Experiment, photo: Photo, about: Property) -> Pixels:
    if _needs_photo(experiment, about):
        return experiment.picture(photo)
    return input_pixels(experiment.served, experiment.load(photo.position))
