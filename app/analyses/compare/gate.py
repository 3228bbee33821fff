"""All that a new model has to show before it may replace the old one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gradsight.app.analyses.compare.differences import Pairing
from gradsight.app.analyses.compare.minimums import ACCURACY, minimum_checks, score_name
from gradsight.app.analyses.compare.outputs import broken_outputs, output_failures
from gradsight.app.analyses.compare.record import ModelAnswer, PairedFinding
from gradsight.app.analyses.gate import Check
from gradsight.app.analyses.gate.accuracy import accuracy_checks, breakage, by_class
from gradsight.app.analyses.gate.counts import (
    ALPHA_CLASSES,
    PairedCounts,
    corrected_chances_of_fall,
    more_images,
)
from gradsight.app.analyses.gate.scores import score_checks
from gradsight.explain.benchmarks.verdicts import MAX_UNUSABLE
from gradsight.models.errors import some

_SAME = "The two are the same model, with the same weights, preprocessing and classes."


def checks_of(
    pairing: Pairing, findings: Sequence[PairedFinding], cured: Mapping[str, str | None]
) -> list[Check]:
    """List all that the gate tests, in the order in which a failure is to make the headline.

    `cured` has the id of each forbidden finding that is gone, with any class that it favoured.
    """
    plan = pairing.measured.plan
    checks = [
        _forbidden(name, findings, len(pairing.distinct)) for name in dict.fromkeys(plan.forbid)
    ]
    is_same = pairing.is_same_model and pairing.distinct
    if plan.minimums or not is_same:
        checks += _unmeasured(pairing)
    if is_same:
        checks.append(Check(name="same model", passed=True, reason=_SAME))
    else:
        checks += _comparisons(pairing, cured)
    return checks + minimum_checks(plan.minimums, _new_values(pairing))


def breakage_of(pairing: Pairing, favoured: str | None = None) -> str | None:
    """Say how the new model is too broken for a change to show an effect, as on this class."""
    if not pairing.is_classifier:
        return broken_outputs(pairing)
    if broken := breakage(pairing.tested):
        return broken
    old = _answered([each.old for each in pairing.distinct])
    new = _answered([each.new for each in pairing.distinct])
    if favoured is not None and favoured in old - new:
        return f"The model never answers {favoured!r}, the class that the cue favours"
    return None


def _answered(answers: Sequence[ModelAnswer]) -> set[str | None]:
    return {name for answer in answers for name in (answer.predicted, *(answer.present or ()))}


def _forbidden(name: str, findings: Sequence[PairedFinding], images: int) -> Check:
    found = next((each for each in findings if each.id == name), None)
    if found is None:
        return Check.of_forbidden(name, gone=False, relied_on=False, why="It was not tested.")
    relied_on = found.new.verdict == "relied_on"
    why = found.sentence if relied_on else found.new.reason
    if found.no_effect:
        why = found.reason
    check = Check.of_forbidden(name, gone=found.no_effect, relied_on=relied_on, why=why)
    if found.images_needed:
        # Only some of a folder's images are tried, since a cue is not pasted on its own class.
        share = found.new.tested / images if found.new.tested else 1
        check.images_needed = more_images(found.images_needed / share, images)
        check.reason += f" About {check.images_needed:,} images like these would do."
    return check


def _comparisons(pairing: Pairing, cured: Mapping[str, str | None]) -> list[Check]:
    checks = list(_lacking_classes(pairing))
    if pairing.is_classifier:
        checks += [*accuracy_checks(pairing.tested, cured=cured), *_worse_labels(pairing)]
    else:
        checks += output_failures(pairing)
    scores = {
        score_name(each.method, each.benchmark): pairing.distinct_scores(each)
        for each in pairing.measured.scores
    }
    checks += score_checks(scores, cured=bool(cured))
    if not checks:
        claim = "No score was measured, and this task has no accuracy"
        checks.append(Check.failure("scores", claim, "name a benchmark."))
    return checks


def _lacking_classes(pairing: Pairing) -> Iterator[Check]:
    """Fail for a class of these images that the new model cannot answer, which needs no test."""
    lacking = by_class(pairing.tested).keys() & set(pairing.measured.models.only_old)
    if lacking:
        claim = "Some of these images are of classes that only the old model has"
        yield Check.failure("classes", claim, f"{some(map(repr, sorted(lacking)))}.")


def _worse_labels(pairing: Pairing) -> Iterator[Check]:
    """Test each yes or no of a multi-label model, which its top answer alone would hide.

    If no image has a label, the old model's count as right.
    """
    answers = [
        (set(image.truths or image.old.present), set(image.old.present), set(image.new.present))
        for image in pairing.distinct
        if image.old.present is not None and image.new.present is not None
        if image.truths or not pairing.labelled
    ]
    pairs = defaultdict(list)
    for truths, old, new in answers:
        for label in old ^ new:
            was_right = (label in old) == (label in truths)
            pairs[label].append((was_right, not was_right))
    counts = {label: PairedCounts.of(pairs[label]) for label in sorted(pairs)}
    chances = corrected_chances_of_fall(list(counts.values()))
    for (label, each), chance in zip(counts.items(), chances, strict=True):
        if chance <= ALPHA_CLASSES / 2:
            figures = f"{each.broken:,} images became wrong, and {each.fixed:,} right."
            claim = f"Whether an image has {label!r} is answered worse"
            if not pairing.labelled:
                figures += " With no labels, the old model's answers count as right."
            yield Check.failure(f"label:{label}", claim, figures)


def _unmeasured(pairing: Pairing) -> Iterator[Check]:
    images = pairing.measured.images
    if failed := [each.name for each in images if each.new.error and not each.old.error]:
        yield Check.of_failed_images(failed)
    left_out = [each for each in images if each.old.error]
    if len(left_out) > MAX_UNUSABLE * len(images):
        claim = f"{len(left_out):,} of {len(images):,} images could not be compared"
        figures = (
            f"the gate needs {1 - MAX_UNUSABLE:.0%} of them. One is {left_out[0].name}: "
            f"{left_out[0].old.error}"
        )
        yield Check.failure("images compared", claim, figures)


def _new_values(pairing: Pairing) -> dict[str, list[float]]:
    """Gather each different image's value under each name that a minimum can have."""
    values = {}
    if pairing.labelled:
        classes = by_class(pairing.tested)
        groups = {ACCURACY: pairing.tested} | {f"{ACCURACY}:{c}": classes[c] for c in classes}
        values = {name: [float(i.is_right) for i in group] for name, group in groups.items()}
    for series in pairing.measured.scores:
        scores = [new for _, new in pairing.distinct_scores(series) if new is not None]
        values[score_name(series.method, series.benchmark)] = scores
    return values
