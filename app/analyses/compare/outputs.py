"""The gate on another task's outputs. They have no labels, so the old model's count as right."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gradsight.app.analyses.compare.differences import Pairing
from gradsight.app.analyses.gate import Check
from gradsight.app.analyses.gate.counts import (
    ALPHA_CLASSES,
    FEWEST_IMAGES,
    PairedCounts,
    corrected_chances_of_fall,
)
from gradsight.models.errors import some

_OPPOSED = -0.5  # A correlation of two models' outputs that no retraining gives.
_MOST_UNEXPLAINED = 0.5  # Of the variance of the old model's output. A constant leaves all of it.
_ROUNDING = 0.001  # Of an output. Half precision alone can move it so far.


def output_failures(pairing: Pairing) -> list[Check]:
    if broken := broken_outputs(pairing):
        return [Check.failure("outputs", broken)]
    if pairing.measured.models.new.task == "regression":
        return [*_missing_outputs(pairing), *_distant_outputs(pairing)]
    return list(_lost_classes(pairing))


def broken_outputs(pairing: Pairing) -> str | None:
    """Find outputs that are constant, or reversed. Neither need show in a map's scores."""
    images = pairing.answered
    old = Counter(tuple(image.old.values.items()) for image in images)
    new = Counter(tuple(image.new.values.items()) for image in images)
    # A sound detector can find one object in every image, but then the old one mostly does too.
    is_detector = pairing.measured.models.new.task == "detection"
    may_be_constant = is_detector and (old & new).total() > len(images) / 2
    if len(old) > 1 and len(new) == 1 and not may_be_constant:
        return "The model gives the same output for every image"
    for output in pairing.outputs:
        if output.images >= FEWEST_IMAGES and (output.correlation or 0) <= _OPPOSED:
            return f"The output {output.name!r} falls where the old model's rises"
    return None


def _missing_outputs(pairing: Pairing) -> Iterator[Check]:
    """Fail for a quantity that the new model lacks, or that is not finite where the old one is."""
    missing = [
        (name, image.name)
        for image in pairing.answered
        for name in image.old.values
        if name not in image.new.values
    ]
    if missing:
        names, images = (dict.fromkeys(each) for each in zip(*missing, strict=True))
        claim = f"Only the old model gives a finite {some(map(repr, names))}"
        yield Check.failure("outputs", claim, f"that is so on {some(images)}.")


def _distant_outputs(pairing: Pairing) -> Iterator[Check]:
    """Fail for a quantity that does not follow the old one: in new units, collapsed or noisy."""
    for name in (output.name for output in pairing.outputs):
        pairs = pairing.values_of(name)
        old, new = np.array([pair for pair in pairs if None not in pair], float).T
        distance, spread = np.sqrt(np.mean((new - old) ** 2)), old.std()
        if distance > max(_MOST_UNEXPLAINED**0.5 * spread, _ROUNDING * abs(old.mean())):
            figures = (
                f"their root mean square difference is {distance:.3g}, and the old one's standard "
                f"deviation between images is {spread:.3g}."
            )
            claim = f"The output {name!r} is far from the old model's"
            yield Check.failure(f"output:{name}", claim, figures)


def _lost_classes(pairing: Pairing) -> Iterator[Check]:
    """Fail for a class that is shown to be missed in most images where the old model finds it."""
    found, kept = Counter[str](), Counter[str]()
    for image in pairing.answered:
        found.update(image.old.present or ())
        kept.update(set(image.old.present or ()) & set(image.new.present or ()))
    labels = sorted(found)
    # McNemar's test is a sign test. Here it sets the images that lost a class against the rest.
    signs = [PairedCounts(0, found[label] - kept[label], kept[label], 0) for label in labels]
    for label, chance in zip(labels, corrected_chances_of_fall(signs), strict=True):
        if chance <= ALPHA_CLASSES:
            figures = (
                f"the new model finds it in {kept[label]:,} of the {found[label]:,} images in "
                "which the old one does."
            )
            yield Check.failure(f"class:{label}", f"The class {label!r} is mostly missed", figures)
