"""All that a new model has to show before it may replace the old one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradsight.app.analyses.compare.differences import Pairing
from gradsight.app.analyses.compare.minimums import ACCURACY, minimum_checks, score_name
from gradsight.app.analyses.compare.record import ModelAnswer, PairedFinding
from gradsight.app.analyses.gate import Check
from gradsight.app.analyses.gate.accuracy import accuracy_checks, breakage, by_class
from gradsight.app.analyses.gate.counts import (
    ALPHA_CLASSES,
    FEWEST_IMAGES,
    PairedCounts,
    corrected_chances_of_fall,
    more_images,
)
from gradsight.app.analyses.gate.scores import score_checks
from gradsight.explain.benchmarks.verdicts import MAX_UNUSABLE
from gradsight.models.errors import some

_SAME = "The two are the same model, with the same weights, preprocessing and classes."
_OPPOSED = -0.5  # A correlation of two models' outputs that no retraining gives.
_ROUNDING = 0.01  # Of an output. Half precision alone can move it so far.


def checks_of(
    pairing: Pairing, findings: Sequence[PairedFinding], cured: Mapping[str, str | None]
) -> list[Check]:
    """`cured` has the id of each forbidden finding that is gone, with any class it favoured."""
    plan = pairing.measured.plan
    checks = [
        _forbidden(name, findings, len(pairing.distinct)) for name in dict.fromkeys(plan.forbid)
    ]
    if pairing.is_same_model and pairing.distinct:
        checks.append(Check(name="same model", passed=True, reason=_SAME))
    else:
        checks += _comparisons(pairing, cured)
    return checks + minimum_checks(plan.minimums, _new_values(pairing))


def breakage_of(pairing: Pairing, favoured: str | None = None) -> str | None:
    """Say how the new model is too broken for a change to show an effect, as on this class."""
    if not pairing.is_classifier:
        return _broken_outputs(pairing)
    if broken := breakage(pairing.tested):
        return broken
    old = _answered([each.old for each in pairing.distinct])
    new = _answered([each.new for each in pairing.distinct])
    if favoured is not None and favoured in old - new:
        return f"The model never answers {favoured!r}, the class that the cue favours"
    return None


def _answered(answers: Sequence[ModelAnswer]) -> set[str | None]:
    return {name for answer in answers for name in (answer.predicted, *(answer.present or ()))}


def _broken_outputs(pairing: Pairing) -> str | None:
    """Find outputs that are constant, or reversed. Neither need show in a map's scores."""
    images = [image for image in pairing.distinct if not image.new.error]
    old = {tuple(image.old.values.items()) for image in images}
    new = {tuple(image.new.values.items()) for image in images}
    if len(old) > 1 and len(new) == 1:
        return "The model gives the same output for every image"
    for output in pairing.outputs:
        if output.images >= FEWEST_IMAGES and (output.correlation or 0) <= _OPPOSED:
            return f"The output {output.name!r} falls where the old model's rises"
    return None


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
    elif broken := breakage_of(pairing):
        checks.append(Check.failure("outputs", broken))
    elif pairing.measured.models.new.task == "regression":
        checks += _distant_outputs(pairing)
    scores = {
        score_name(each.method, each.benchmark): pairing.distinct_scores(each)
        for each in pairing.measured.scores
    }
    checks += score_checks(scores, cured=bool(cured))
    if not checks:
        claim = "No score was measured, and this task has no accuracy"
        checks.append(Check.failure("scores", claim, "name a benchmark."))
    return [*checks, *_unmeasured(pairing)]


def _distant_outputs(pairing: Pairing) -> Iterator[Check]:
    """Fail for a quantity on which the models differ more than the images do, as in new units."""
    for output in pairing.outputs:
        values = [each.old.values.get(output.name, np.nan) for each in pairing.distinct]
        spread = float(np.nanstd(values))
        if output.mean_distance > max(spread, _ROUNDING * abs(output.old or 0)):
            figures = (
                f"they are {output.mean_distance:.3g} apart on average, and the old one's standard "
                f"deviation between images is {spread:.3g}."
            )
            claim = f"The output {output.name!r} is far from the old model's"
            yield Check.failure(f"output:{output.name}", claim, figures)


def _lacking_classes(pairing: Pairing) -> Iterator[Check]:
    """Fail for a class of these images that the new model cannot answer, which needs no test."""
    lacking = by_class(pairing.tested).keys() & set(pairing.measured.models.only_old)
    if lacking:
        claim = "Some of these images are of classes that only the old model has"
        yield Check.failure("classes", claim, f"{some(map(repr, sorted(lacking)))}.")


def _worse_labels(pairing: Pairing) -> Iterator[Check]:
    """Test each yes or no of a multi-label model, which its top answer alone would hide."""
    answers = [
        (set(image.truths), set(image.old.present), set(image.new.present))
        for image in pairing.distinct
        if image.truths and image.old.present is not None and image.new.present is not None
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
