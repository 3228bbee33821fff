"""Whether a trained model counts as a repair, from its comparison with the original.

The comparison's own gate would refuse most good repairs. It fails whatever few images cannot show,
and the original has its shortcut to help it on the images as they are. So a check here fails on
what was measured, and is inconclusive where that looks right but is not shown.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import scipy

from gradsight.app.analyses.compare.differences import paired_image
from gradsight.app.analyses.compare.record import CompareRecord, FindingEffect, PairedFinding
from gradsight.app.analyses.gate.accuracy import PairedImage, breakage, by_class, counts_of
from gradsight.app.analyses.gate.counts import ALPHA_CLASSES, LARGE_FALL
from gradsight.app.analyses.repair.record import RepairCheck
from gradsight.explain.cues.evidence import ALPHA, SMALL_SHARE
from gradsight.models.errors import some

_MOST_LEFT = 0.5  # Of a finding's effect, and the least that is left of a class's accuracy.
_HARMLESS_FALL = 0.02  # In accuracy, where the repair is not seen to gain anything.


def checks_of(comparison: CompareRecord) -> list[RepairCheck]:
    """Judge a comparison in which the findings to remove are the forbidden ones."""
    removed = [each for each in comparison.findings if each.id in comparison.plan.forbid]
    if all(each.old.verdict == "no_effect" for each in removed):
        reason = (
            f"On the held-out images the original is shown not to rely on "
            f"{some(comparison.plan.forbid)}, so there is nothing to remove."
        )
        return [RepairCheck(name="need", verdict="fail", reason=reason)]
    answered = [each for each in comparison.images if not each.old.error]
    labelled = [each for each in answered if each.truths]
    images = list(map(paired_image, labelled or answered))
    checks = [*map(_removal, removed), *_losses(images)]
    checks.append(_accuracy(images, max(map(_gain, removed))))
    if failed := [each.name for each in answered if each.new.error]:
        reason = f"The trained model gives no answer for {some(failed)}."
        checks.append(RepairCheck(name="images", verdict="fail", reason=reason))
    return checks


def grown_findings(comparison: CompareRecord) -> list[PairedFinding]:
    """Find those that were not to be removed, and that the new model relies on more."""
    return [
        each
        for each in comparison.findings
        if each.id not in comparison.plan.forbid
        and each.new.verdict == "relied_on"
        and (each.change == "grown" or each.id in comparison.new_findings)
    ]


def _removal(found: PairedFinding) -> RepairCheck:
    name, old, new = f"remove {found.id}", found.old, found.new
    if found.no_effect:
        return RepairCheck(name=name, verdict="pass", reason=found.sentence)
    if old.share is None or new.share is None:
        reason = f"{found.id} could not be tested on the held-out images. {found.reason}"
        return RepairCheck(name=name, verdict="fail", reason=reason)
    figures = (
        f"its effect goes from {abs(old.share):.0%} to {abs(new.share):.0%} of the gap between the "
        f"classes, and the images that it flips from {old.flips:,} to {new.flips:,} of "
        f"{new.tested:,}."
    )
    is_small = abs(new.share) <= max(SMALL_SHARE, _MOST_LEFT * abs(old.share))
    decides_less = found.change == "reduced" and new.flips < _MOST_LEFT * old.flips
    decides_as_much = new.verdict == "relied_on" and 0 < old.flips <= new.flips
    if found.change == "grown" or decides_as_much or not (is_small or decides_less):
        reason = f"Too much is left of {found.id}: {figures}"
        return RepairCheck(name=name, verdict="fail", reason=reason)
    state = "seems to be weaker, but these images are too few to show it"
    if found.change == "reduced":
        state = "is shown to be weaker, but not to be gone"
    if new.verdict == "relied_on":
        state = "is weaker, but some of it is left"
    return RepairCheck(name=name, verdict="inconclusive", reason=f"{found.id} {state}: {figures}")


def _gain(found: PairedFinding) -> float:
    """Give the share of answers that the change cost the original, and no longer costs."""

    def cost(effect: FindingEffect) -> float:
        if effect.accuracy:
            return effect.accuracy.control - effect.accuracy.after
        return effect.flips / max(effect.tested, 1)

    return cost(found.old) - cost(found.new)


def _losses(images: Sequence[PairedImage]) -> Iterator[RepairCheck]:
    """Find a model that ignores a finding only because it no longer tells the classes apart."""
    advice = "It finds too little else in these images that tells the classes apart."
    counts, classes = counts_of(images), by_class(images)
    if counts.difference < -LARGE_FALL and len(classes) > 1 and not _beats_guessing(images):
        claim = breakage(images) or (
            f"Its accuracy falls from {counts.old:.0%} to {counts.new:.0%}, which on "
            f"{len(images):,} images a guess could reach"
        )
        yield RepairCheck(name="classes", verdict="fail", reason=f"{claim}. {advice}")
    for label, members in classes.items():
        own = counts_of(members)
        if own.new < _MOST_LEFT * own.old and own.chance_of_fall <= ALPHA_CLASSES:
            claim = f"The accuracy on “{label}” falls from {own.old:.0%} to {own.new:.0%}"
            yield RepairCheck(name=f"accuracy:{label}", verdict="fail", reason=f"{claim}. {advice}")


def _beats_guessing(images: Sequence[PairedImage]) -> bool:
    """Test the new answers against the same answers in a random order."""
    answers, count = Counter(each.predicted for each in images), len(images)
    chance = sum(answers[label] for each in images for label in each.classes) / count**2
    right = sum(each.is_right for each in images)
    return bool(scipy.special.bdtrc(right - 1, count, min(chance, 1)) <= ALPHA)


def _accuracy(images: Sequence[PairedImage], gain: float) -> RepairCheck:
    """Allow a fall on the images as they are, up to what the repair gains under the change."""
    counts = counts_of(images)
    fall, (lowest, _) = -counts.difference, counts.ci95()
    figures = f"On the {len(images):,} images as they are, "
    if images[0].labelled:
        figures += f"the accuracy goes from {counts.old:.0%} to {counts.new:.0%}"
    else:
        figures += f"which have no labels, {counts.new:.0%} of the answers stay the same"
    if fall > max(gain, _HARMLESS_FALL):
        reason = f"{figures}. That costs more than the {100 * max(gain, 0):.0f} points it gains."
        return RepairCheck(name="accuracy", verdict="fail", reason=reason)
    if counts.rules_out_large_fall() and counts.chance_of_fall > ALPHA:
        return RepairCheck(name="accuracy", verdict="pass", reason=f"{figures}.")
    reason = f"{figures}; a true fall of up to {-100 * lowest:.0f} points is not ruled out."
    if fall > _HARMLESS_FALL:
        reason += (
            f" The shortcut may have helped the original there, and under the change the repair "
            f"gains {100 * gain:.0f} points."
        )
    return RepairCheck(name="accuracy", verdict="inconclusive", reason=reason)
