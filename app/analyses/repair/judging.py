"""Whether a trained model counts as a repair, from its comparison with the original.

The comparison's own gate would refuse most good repairs. It fails whatever few images cannot show,
and the original has its shortcut to help it on the images as they are. So a check here fails on
what was measured, and is inconclusive where that looks right but is not shown.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import scipy

from gradsight.app.analyses.compare.differences import paired_image
from gradsight.app.analyses.compare.record import (
    ComparedImage,
    CompareRecord,
    FindingEffect,
    PairedFinding,
)
from gradsight.app.analyses.gate.accuracy import PairedImage, breakage, by_class, counts_of
from gradsight.app.analyses.gate.counts import LARGE_FALL, PairedCounts
from gradsight.app.analyses.repair.record import RepairCheck
from gradsight.explain.cues.evidence import ALPHA, MOST_FLIPS, SMALL_SHARE, chance_of_excess
from gradsight.models.errors import some

_MOST_LEFT = 0.5  # Of a finding's effect, and the least that is left of a class's accuracy.
_HARMLESS_FALL = 0.02  # In accuracy.
_FEW_IMAGES = 3  # Any retraining changes the answer on an image or two.


def checks_of(
    comparison: CompareRecord, covered: Callable[[], PairedCounts | None] = lambda: None
) -> list[RepairCheck]:
    """Judge a comparison in which the findings to remove are the forbidden ones.

    `covered` counts right answers with their cues covered. It is called only after a large fall.
    """
    removed = [each for each in comparison.findings if each.id in comparison.plan.forbid]
    if all(each.old.verdict == "no_effect" for each in removed):
        reason = (
            f"On the held-out images the original is shown not to rely on "
            f"{some(comparison.plan.forbid)}, so there is nothing to remove."
        )
        return [RepairCheck(name="need", verdict="fail", reason=reason)]
    answered = [each for each in comparison.images if not each.old.error]
    judged = [each for each in answered if each.truths] or answered
    images = list(map(paired_image, judged))
    checks = [*map(_removal, removed), *_losses(images), *_lost_labels(answered)]
    checks.append(_accuracy(images, removed))
    if counts_of(images).difference < -LARGE_FALL and (counts := covered()):
        checks += _real_loss(counts)
    if failed := [each.name for each in answered if each.new.error]:
        reason = f"The trained model gives no answer for {some(failed)}."
        checks.append(RepairCheck(name="images", verdict="fail", reason=reason))
    return checks


def needed_cues(by_class: Mapping[str, PairedCounts]) -> Iterator[RepairCheck]:
    """Fail a model that knows a class only with the cue. Pasting it on others cannot show that.

    The counts are of its right answers with the removed cues shown, and with them covered.
    """
    for label, counts in sorted(by_class.items()):
        if _is_lost(counts):
            reason = (
                f"The trained model still needs the cue to recognise “{label}”: covering it takes "
                f"the accuracy on {counts.images:,} images from {counts.old:.0%} to "
                f"{counts.new:.0%}."
            )
            yield RepairCheck(name=f"without the cue:{label}", verdict="fail", reason=reason)


def grown_findings(comparison: CompareRecord) -> list[PairedFinding]:
    """Find those that were not to be removed, and that sway the new model more."""
    return [
        each
        for each in comparison.findings
        if each.id not in comparison.plan.forbid
        and each.new.verdict == "relied_on"
        and _has_grown(each, is_new=each.id in comparison.new_findings)
    ]


def _has_grown(found: PairedFinding, *, is_new: bool) -> bool:
    """Count what decides more answers than it did, and a larger effect unless it is slight."""
    old, new = ({each.name for each in side.flipped} for side in (found.old, found.new))
    if chance_of_excess(len(new - old), len(old - new)) <= ALPHA:
        return True
    is_slight = abs(found.new.share or 0) <= SMALL_SHARE
    is_larger = found.change == "grown" or (is_new and (found.difference or 0) > 0)
    return is_larger and not is_slight and len(new) >= len(old)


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
    is_obeyed = (
        new.verdict == "relied_on"
        and new.flips >= _FEW_IMAGES
        and new.flips > MOST_FLIPS * new.tested
    )
    if found.change == "grown" or decides_as_much or is_obeyed or not (is_halved or is_slight):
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

    return cost(found.old) - max(cost(found.new), 0)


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
        if _is_lost(own := counts_of(members)):
            claim = f"The accuracy on “{label}” falls from {own.old:.0%} to {own.new:.0%}"
            yield RepairCheck(name=f"accuracy:{label}", verdict="fail", reason=f"{claim}. {advice}")


def _lost_labels(images: Sequence[ComparedImage]) -> Iterator[RepairCheck]:
    """Judge a multi-label model's yes and no for each label, which its top answer does not show."""
    answers = [
        (each.truths or each.old.present, each.old.present, each.new.present)
        for each in images
        if each.old.present is not None and each.new.present is not None
    ]
    for label in sorted({label for truths, _, _ in answers for label in truths}):
        for has, word in ((True, "with"), (False, "without")):
            counts = PairedCounts.of(
                ((label in old) == has, (label in new) == has)
                for truths, old, new in answers
                if (label in truths) == has
            )
            if counts.images and _is_lost(counts):
                reason = (
                    f"On the images {word} “{label}”, the right answers for that label fall from "
                    f"{counts.old:.0%} to {counts.new:.0%}."
                )
                yield RepairCheck(name=f"label:{label}", verdict="fail", reason=reason)


def _is_lost(counts: PairedCounts) -> bool:
    if not counts.new and counts.broken >= _FEW_IMAGES:
        return True
    return counts.new < _MOST_LEFT * counts.old and counts.chance_of_fall <= ALPHA


def _real_loss(counts: PairedCounts) -> Iterator[RepairCheck]:
    if counts.difference < -LARGE_FALL and counts.chance_of_fall <= ALPHA:
        reason = (
            f"With the cue covered for both models, the accuracy on {counts.images:,} images still "
            f"falls from {counts.old:.0%} to {counts.new:.0%}, so the shortcut does not explain "
            "that loss. Repair on more images, or on some that are more like these."
        )
        yield RepairCheck(name="accuracy without the cue", verdict="fail", reason=reason)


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
