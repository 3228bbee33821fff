"""Whether a model may replace an earlier one: its findings are gone, and the accuracy holds.

The rules see figures and names alone. What the images cannot show is a failure.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from gradsight.app.analyses.discover.record import Rechecked
from gradsight.app.analyses.gate import GateResult
from gradsight.explain.cues.evidence import (
    ALPHA,
    FEWEST_SOURCES,
    REVERSED_SHARE,
    SMALL_SHARE,
    MeanEffect,
    chance_of_excess,
    decides_more,
    holm,
)
from gradsight.explain.cues.interventions import TrialOutcome
from gradsight.models.errors import some

# Larger falls in accuracy fail even where they could be chance.
MOST_FALL, MOST_CLASS_FALL = 0.05, 0.2
_FEWEST_LOST = 3  # In a small class, one or two images are a large fall by themselves.


@dataclass(frozen=True)
class Judgement:
    passed: bool
    reason: str


@dataclass(frozen=True)
class Intervention:
    """A probe's trials, or a cue's of one kind."""

    name: str  #: To begin a sentence with, such as "Pasting it".
    estimate: MeanEffect
    outcomes: Sequence[TrialOutcome]


@dataclass(frozen=True)
class PairedImage:
    """An image that the earlier model answered. With no label, that answer counts as its class."""

    name: str
    classes: tuple[str, ...]
    labelled: bool
    was_right: bool
    predicted: str | None  #: By the new model, or None if the image is missing.

    @property
    def is_right(self) -> bool:
        return self.predicted in self.classes


def is_small(tested: Intervention, lowest: float, highest: float) -> Judgement:
    """Check that an effect is shown to be small, by equivalence bounds and by its flips."""
    estimate, trials = tested.estimate, len(tested.outcomes)
    if estimate.ci95 is None or estimate.images < FEWEST_SOURCES:
        return Judgement(
            False,
            f"{tested.name} was tested with {estimate.images} images, "
            f"and a test needs {FEWEST_SOURCES}.",
        )
    flips = sum(outcome.flipped for outcome in tested.outcomes)
    back = sum(o.wins_without and not o.wins_with_cue for o in tested.outcomes)
    low, high = estimate.ci95
    figures = (
        f"{tested.name} has an effect of {estimate.mean:.2f} ({low:.2f} to {high:.2f}), and "
        f"decides {flips} of {trials} predictions, where its control decides {back}."
    )
    if decides_more(flips, back, trials):
        return Judgement(False, figures)
    if not estimate.lies_within(lowest, highest):
        bounds = _between(lowest, highest)
        return Judgement(False, f"{figures} To pass, that interval has to lie {bounds}.")
    return Judgement(True, figures)


def no_effect(paste: Intervention, removal: Intervention, gap: float) -> Judgement:
    """Check that both of a cue's effects are small, and that the pastes could have shown one."""
    bounds = -REVERSED_SHARE * gap, SMALL_SHARE * gap
    checks = [is_small(each, *bounds) for each in (paste, removal)]
    if failed := [check for check in checks if not check.passed]:
        return failed[0]
    masked = sum(outcome.wins_with_cue and outcome.wins_without for outcome in paste.outcomes)
    if masked > len(paste.outcomes) / 2:
        return Judgement(
            False,
            f"In {masked} of {len(paste.outcomes)} pastes the model chooses the class with the "
            "control too, which would hide the cue's effect.",
        )
    figures = " ".join(check.reason for check in checks)
    return Judgement(True, f"{figures} Both intervals lie {_between(*bounds)}.")


def decide(
    forbidden: Sequence[Rechecked],
    images: Sequence[PairedImage],
    failed: Sequence[str],
    new_images: int = 0,
) -> GateResult:
    """Decide the gate.

    `failed` names the images that fail now, and did not in the earlier run. `new_images` counts
    those that only the new model has answered.
    """
    checks = [*map(_gone_check, forbidden), *_accuracy_checks(images, new_images)]
    if failed:
        reason = f"Some images could not be measured, and their rows say why: {some(failed)}."
        checks.append(Judgement(False, reason))
    passed = all(check.passed for check in checks)
    return GateResult(passed=passed, reasons=[c.reason for c in checks if c.passed == passed])


def _between(lowest: float, highest: float) -> str:
    return f"between {lowest:.2f} and {highest:.2f}"


def _gone_check(found: Rechecked) -> Judgement:
    if found.no_effect:
        return Judgement(True, f"The model does not rely on {found.id}. {found.no_effect_reason}")
    state = "is still relied on" if found.verdict == "relied_on" else "is not shown to be gone"
    return Judgement(False, f"{found.id} is forbidden, but {state}. {found.no_effect_reason}")


def _accuracy_checks(images: Sequence[PairedImage], new_images: int) -> Iterator[Judgement]:
    classes = defaultdict(list)
    for image in images:
        for label in image.classes:
            classes[label].append(image)
    if len(classes) < 2:
        yield Judgement(
            False, "The accuracy cannot be compared on images of fewer than two classes."
        )
        return
    scope = ""
    if new_images:
        scope = (
            f" This covers only the earlier run's {len(images):,} images, and not the "
            f"{new_images:,} here that the earlier model has not answered."
        )
    answers = {image.predicted for image in images} - {None}
    if len(answers) == 1:
        yield Judgement(False, f"The model answers {answers.pop()!r} for every image.{scope}")
    elif (mean := fmean(map(_accuracy, classes.values()))) <= 1 / len(classes):
        guess = f"The classes' mean accuracy of {mean:.1%} is no better than a guess."
        yield Judgement(False, guess + scope)
    fell = _chance_of_fall(images) <= ALPHA or _lost(images) > MOST_FALL * len(images)
    yield Judgement(
        not fell, f"The accuracy {'fell' if fell else 'holds'}: {_change(images)}{scope}"
    )
    p_values = holm([_chance_of_fall(members) for members in classes.values()])
    for (label, members), p_value in zip(classes.items(), p_values, strict=True):
        lost = _lost(members)
        if p_value <= ALPHA or (lost >= _FEWEST_LOST and lost > MOST_CLASS_FALL * len(members)):
            yield Judgement(False, f"The accuracy on {label!r} fell: {_change(members)}{scope}")


def _accuracy(images: Sequence[PairedImage]) -> float:
    return fmean(image.is_right for image in images)


def _lost(images: Sequence[PairedImage]) -> int:
    return sum(image.was_right - image.is_right for image in images)


def _broken_and_fixed(images: Sequence[PairedImage]) -> tuple[int, int]:
    broken = sum(image.was_right and not image.is_right for image in images)
    return broken, broken - _lost(images)


def _chance_of_fall(images: Sequence[PairedImage]) -> float:
    return chance_of_excess(*_broken_and_fixed(images))


def _change(images: Sequence[PairedImage]) -> str:
    before, now = fmean(image.was_right for image in images), _accuracy(images)
    broken, fixed = _broken_and_fixed(images)
    text = (
        f"it was {before:.1%} and is {now:.1%}. Of {len(images):,} images, {broken:,} became "
        f"wrong and {fixed:,} right."
    )
    if missing := [image.name for image in images if image.predicted is None]:
        text += f" Missing or changed images count as wrong: {some(missing)}."
    if unlabelled := sum(not image.labelled for image in images):
        text += (
            f" With no label for {unlabelled:,} of them, the earlier model's answers count as "
            "right; --labels gives the true ones."
        )
    return text
