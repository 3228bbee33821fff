"""Whether a model is as accurate as an earlier one. What the images cannot show is a failure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from gradsight.app.analyses.gate.counts import (
    ALPHA_CLASSES,
    ALPHA_OVERALL,
    ALPHA_SMALL_CLASSES,
    LARGE_FALL,
    PairedCounts,
    chances_of_collapse,
    corrected_chances_of_fall,
    more_images,
)
from gradsight.app.analyses.gate.result import Check
from gradsight.models.errors import some


@dataclass(frozen=True)
class PairedImage:
    """An image that the earlier model answered. With no label, that answer counts as its class."""

    name: str
    classes: tuple[str, ...]
    labelled: bool
    was_right: bool
    predicted: str | None  #: By the new model, or None if it has no answer.
    predicted_before: str | None = None

    @property
    def is_right(self) -> bool:
        return self.predicted in self.classes


def counts_of(images: Iterable[PairedImage]) -> PairedCounts:
    return PairedCounts.of((image.was_right, image.is_right) for image in images)


def by_class(images: Iterable[PairedImage]) -> dict[str, list[PairedImage]]:
    classes = defaultdict(list)
    for image in images:
        for label in image.classes:
            classes[label].append(image)
    return dict(sorted(classes.items()))


def accuracy_checks(
    images: Sequence[PairedImage], scope: str = "", cured: Mapping[str, str | None] | None = None
) -> list[Check]:
    """Check the accuracy overall and in each class. `scope` ends each sentence of figures.

    `cured` has the id of each finding that is shown to be gone, with any class that it favoured.
    """
    classes = by_class(images)
    if len(classes) < 2:
        claim = "The accuracy cannot be compared on images of fewer than two classes"
        return [Check.failure("accuracy", claim)]
    fallen = list(_fallen_classes(classes, scope, cured or {}))
    reason = f"The accuracy fell significantly in none of the {len(classes):,} classes."
    passed = Check(name="accuracy by class", passed=True, reason=reason)
    return [_overall(images, scope), *(fallen or [passed])]


def breakage(images: Sequence[PairedImage]) -> str | None:
    """Say how a model fails to tell the classes apart. No change would show an effect on it."""
    classes = by_class(images)
    if len(classes) < 2:
        return None
    answers = {image.predicted for image in images} - {None}
    if len(answers) == 1:
        return f"The model answers {answers.pop()!r} for every image"
    mean = fmean(counts_of(members).new for members in classes.values())
    if mean <= 1 / len(classes):
        return f"The classes' mean accuracy of {mean:.1%} is no better than a guess"
    return None


def _overall(images: Sequence[PairedImage], scope: str) -> Check:
    counts, figures = counts_of(images), _figures(images) + scope
    if counts.chance_of_fall <= ALPHA_OVERALL:
        return _fall("accuracy", "The accuracy fell", images, scope)
    if counts.rules_out_large_fall():
        return Check(name="accuracy", passed=True, reason=f"The accuracy holds: {figures}")
    doubt = f"to rule out a fall in accuracy of {100 * LARGE_FALL:.0f} points"
    return Check.too_few("accuracy", doubt, figures, counts.images_needed())


def _fallen_classes(
    classes: dict[str, list[PairedImage]], scope: str, cured: Mapping[str, str | None]
) -> Iterator[Check]:
    counts = [counts_of(members) for members in classes.values()]
    chances = zip(corrected_chances_of_fall(counts), chances_of_collapse(counts), strict=True)
    for (label, members), (of_fall, of_collapse) in zip(classes.items(), chances, strict=True):
        name = f"accuracy:{label}"
        if of_fall <= ALPHA_CLASSES:
            check = _fall(name, f"The accuracy on {label!r} fell", members, scope)
            if excuse := _lost_bias(label, classes, cured):
                check = Check(name=name, passed=True, reason=f"{check.reason} {excuse}")
            yield check
        elif of_collapse <= ALPHA_SMALL_CLASSES:
            needed = more_images(2 * len(members), len(members))
            doubt = f"of {label!r} to tell whether that class is lost"
            yield Check.too_few(name, doubt, _figures(members) + scope, needed)


def _lost_bias(
    label: str, classes: Mapping[str, Sequence[PairedImage]], cured: Mapping[str, str | None]
) -> str | None:
    """Explain a class's fall, if it has only lost the answers that a shortcut sent its way.

    A model that learnt "a mark means ants" answers "bees" whenever the mark is absent, for ants
    too. So each bee that is now taken for an ant is set against an ant that is no longer taken for
    a bee. The rest must not be a fall, and the bias must not have turned against the bees.
    """
    members, counts = classes[label], counts_of(classes[label])
    for cue, favoured in cured.items():
        others = classes.get(favoured or "")
        if favoured == label or not others or counts.new < counts_of(others).new - LARGE_FALL:
            continue
        regained = sum(
            i.predicted_before == label and i.is_right and not i.was_right for i in others
        )
        regained -= sum(i.was_right and not i.is_right for i in others)
        traded = min(
            regained,
            sum(i.was_right and not i.is_right and i.predicted == favoured for i in members),
        )
        rest = replace(counts, kept=counts.kept + traded, broken=counts.broken - traded)
        if traded > rest.broken - rest.fixed and rest.chance_of_fall > ALPHA_CLASSES:
            return (
                f"That does not count, since the old model answered {label!r} for want of {cue}: "
                f"{regained:,} more images of {favoured!r} are now right, and the accuracy on that "
                f"class is {counts_of(others).new:.1%}."
            )
    return None


def _fall(name: str, claim: str, images: Sequence[PairedImage], scope: str) -> Check:
    counts, check = counts_of(images), Check.failure(name, claim, _figures(images) + scope)
    if all(image.labelled for image in images):
        check.claim += f" from {counts.old:.1%} to {counts.new:.1%}"
    else:
        check.claim = "The answers differ from the old model's, and no labels show them to be right"
    return check


def _figures(images: Sequence[PairedImage]) -> str:
    counts = counts_of(images)
    text = (
        f"it was {counts.old:.1%} and is {counts.new:.1%}. Of {len(images):,} images, "
        f"{counts.broken:,} became wrong and {counts.fixed:,} right."
    )
    if missing := [image.name for image in images if image.predicted is None]:
        text += (
            f" Missing or changed images count as wrong, as do those that fail: {some(missing)}."
        )
    if unlabelled := sum(not image.labelled for image in images):
        text += (
            f" With no label for {unlabelled:,} of them, the earlier model's answers count as "
            "right; give labels for the true ones."
        )
    return text
