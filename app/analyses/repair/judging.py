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
from gradsight.app.analyses.gate.counts import LARGE_FALL
from gradsight.app.analyses.repair.record import RepairCheck
from gradsight.explain.cues.evidence import ALPHA, SMALL_SHARE
from gradsight.models.errors import some

_MOST_LEFT = 0.5  # Of a finding's effect, and the least that is left of a class's accuracy.
_HARMLESS_FALL = 0.02  # In accuracy.
_FEW_IMAGES = 3  # Any retraining changes the answer on an image or two.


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
    checks.append(_accuracy(images, removed))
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
        reason = f"“{found.id}” could not be tested on the held-out images. {found.reason}"
        return RepairCheck(name=name, verdict="fail", reason=reason)
    figures = (
        f"its effect goes from {abs(old.share):.0%} to {abs(new.share):.0%} of the gap between the "
        f"classes, and the images that it flips from {old.flips:,} to {new.flips:,} of "
        f"{new.tested:,}."
    )
    is_halved = abs(new.share) <= _MOST_LEFT * abs(old.share) or (
        found.change == "reduced" and new.flips < _MOST_LEFT * old.flips
    )
    is_slight = abs(new.share) <= SMALL_SHARE and (
        new.verdict != "relied_on" or _strongest_pull(new) <= _MOST_LEFT * _strongest_pull(old)
    )
    decides_as_much = found.change != "reduced" and new.flips >= max(old.flips, _FEW_IMAGES)
    if found.change == "grown" or decides_as_much or not (is_halved or is_slight):
        reason = f"Too much is left of “{found.id}”: {figures}"
        return RepairCheck(name=name, verdict="fail", reason=reason)
    state = "seems to have little effect now, but these images are too few to show that"
    if found.change == "reduced":
        state = "is shown to be weaker, though these images are too few to show that it is gone"
    if new.verdict == "relied_on":
        state = "is weaker, but some of it is left"
    reason = f"The finding “{found.id}” {state}: {figures}"
    return RepairCheck(name=name, verdict="inconclusive", reason=reason)


def _strongest_pull(effect: FindingEffect) -> float:
    """Give the pull toward any one class, which need not lower an image's own."""
    return max((pull.effect for pull in effect.pulled_toward), default=0)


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
        is_lost = not own.new and own.broken >= _FEW_IMAGES
        if is_lost or (own.new < _MOST_LEFT * own.old and own.chance_of_fall <= ALPHA):
            claim = f"The accuracy on “{label}” falls from {own.old:.0%} to {own.new:.0%}"
            yield RepairCheck(name=f"accuracy:{label}", verdict="fail", reason=f"{claim}. {advice}")


def _beats_guessing(images: Sequence[PairedImage]) -> bool:
    """Test the new answers against the same answers in a random order."""
    answers, count = Counter(each.predicted for each in images), len(images)
    chance = sum(answers[label] for each in images for label in each.classes) / count**2
    right = sum(each.is_right for each in images)
    return bool(scipy.special.bdtrc(right - 1, count, min(chance, 1)) <= ALPHA)


def _accuracy(images: Sequence[PairedImage], removed: Sequence[PairedFinding]) -> RepairCheck:
    """Allow a fall on the images as they are, up to what the repair gains under the change.

    A larger one may be chance. It gets that doubt only if the original had something to lose.
    """
    counts, gain = counts_of(images), max(0, *map(_gain, removed))
    was_needed = any(
        each.old.verdict == "relied_on" or abs(each.old.share or 0) >= SMALL_SHARE
        for each in removed
    )
    fall, (lowest, _) = -counts.difference, counts.ci95()
    figures = f"On the {len(images):,} images as they are, "
    if images[0].labelled:
        figures += f"the accuracy goes from {counts.old:.0%} to {counts.new:.0%}"
    else:
        figures += f"which have no labels, {counts.new:.0%} of the answers stay the same"
    is_large = fall - gain > LARGE_FALL and counts.broken - counts.fixed >= _FEW_IMAGES
    may_be_chance = was_needed and not is_large and counts.chance_of_fall > ALPHA
    if fall > max(gain, _HARMLESS_FALL) and not may_be_chance:
        reason = f"{figures}. That costs more than the {100 * gain:.0f} points it gains."
        return RepairCheck(name="accuracy", verdict="fail", reason=reason)
    if counts.rules_out_large_fall() and counts.chance_of_fall > ALPHA:
        return RepairCheck(name="accuracy", verdict="pass", reason=f"{figures}.")
    reason = f"{figures}; a true fall of up to {-100 * lowest:.0f} points is not ruled out."
    if _HARMLESS_FALL < fall <= gain:
        reason += (
            f" The shortcut may have helped the original there, and under the change the repair "
            f"gains {100 * gain:.0f} points."
        )
    return RepairCheck(name="accuracy", verdict="inconclusive", reason=reason)
