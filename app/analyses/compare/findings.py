"""How a finding's effect differs between two models.

Each effect is taken as a share of its own model's gap between the classes' margins, so that a model
whose logits are merely smaller does not seem to rely on less.
"""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from gradsight.app.analyses.compare.measured import FindingTrials, ModelTrials
from gradsight.app.analyses.compare.record import FindingChange, FindingEffect, PairedFinding
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.evidence import Evidence, weigh
from gradsight.app.analyses.findings.observation import AFTER, BEFORE, CONTROL
from gradsight.app.analyses.findings.wording import Wording, cost_against
from gradsight.app.analyses.gate.counts import more_images
from gradsight.app.analyses.gate.traces import CueResponse
from gradsight.explain.cues.evidence import (
    FEWEST_SOURCES,
    MIN_SHARE,
    MOST_FLIPS,
    SMALL_SHARE,
    MeanEffect,
)

_OPENINGS: dict[FindingChange, str] = {
    "gone": "The new model no longer relies on",
    "reduced": "The new model relies less on",
    "unchanged": "The new model relies as much on",
    "grown": "The new model relies more on",
    "unclear": "These images cannot tell how much the new model relies on",
}
# Shares of the old effect: the least difference that counts, and the most that is no change.
_LEAST_DIFFERENCE, _SAME_WITHIN = 0.1, 0.25


def paired_finding(trials: FindingTrials, breakage: str | None) -> PairedFinding:
    """Weigh both models' trials. `breakage` says what is wrong with the new one, if anything is."""
    wording = _wording(trials)
    then, now = _weighed(trials, trials.old), _weighed(trials, trials.new)
    old, new = _effect(then, trials.id, wording), _effect(now, trials.id, wording)
    obstacle = trials.obstacle or _unanswered(then, now)
    if breakage and not obstacle:
        obstacle = f"{breakage}, so a small effect shows nothing."
    if obstacle and new.verdict != "relied_on":
        new = _effect(now, trials.id, wording, obstacle)
    strength, difference = _strengths(then, now)
    change, reason = _change(old, new, strength, difference)
    no_effect = new.verdict == "no_effect"
    if obstacle and new.verdict != "relied_on" and _shares(then) != _shares(now):
        change, reason = "unclear", obstacle
    is_cue = favoured_class(trials) and all(each.directed for each in now.outcomes)
    if is_cue and not (obstacle or no_effect) and (trace := _response(now).trace(old.share)):
        no_effect, reason = True, trace
        was_absent = old.verdict == "no_effect" or _response(then).trace(None)
        change = "unchanged" if was_absent else "gone"
    return PairedFinding(
        id=trials.id,
        change=change,
        sentence=_sentence(change, old, new, wording, no_effect=no_effect),
        reason=reason,
        old=old,
        new=new,
        difference=difference.mean,
        ci95=difference.ci95,
        no_effect=no_effect,
        images_needed=_images_needed(now)
        if new.verdict == "unconfirmed" and not (no_effect or obstacle)
        else None,
        discovered=trials.discovered,
    )


def favoured_class(trials: FindingTrials) -> str | None:
    """Name the class of which the finding is a cue, if it is one."""
    return trials.change.favours if isinstance(trials.change, Paste) else None


def _wording(trials: FindingTrials) -> Wording:
    if trials.change is None:
        return Wording(trials.id, "under its change", "under its control")
    if label := favoured_class(trials):
        return replace(trials.change.wording, subject=f"the cue {trials.id} for “{label}”")
    return trials.change.wording


def _weighed(finding: FindingTrials, trials: ModelTrials) -> Evidence:
    return weigh(
        trials.observations,
        trials.labels,
        independent=trials.independent,
        least_share=finding.change.least_share if finding.change else None,
        reversible=True,
        has_origin=trials.has_origin,
    )


def _effect(
    evidence: Evidence, finding_id: str, wording: Wording, obstacle: str | None = None
) -> FindingEffect:
    finding = evidence.finding(finding_id, wording, ("unconfirmed", obstacle) if obstacle else None)
    effect = evidence.followed.over_control
    share = None if effect.mean is None else effect.mean / evidence.gap
    return FindingEffect(**dict(finding), effect=effect.mean, ci95=effect.ci95, share=share)


def _unanswered(then: Evidence, now: Evidence) -> str | None:
    missing = {each.image for each in then.outcomes} - {each.image for each in now.outcomes}
    if not missing:
        return None
    return f"The new model gives no finite answer on {len(missing):,} of {then.images:,} trials."


def _shares(evidence: Evidence) -> dict[str, float]:
    """Give each image's effect as a share of the model's gap."""
    effects = defaultdict(list)
    for each in evidence.outcomes:
        effects[each.image].append(each.followed[AFTER] - each.followed[CONTROL])
    return {image: fmean(moves) / evidence.gap for image, moves in effects.items()}


def _strengths(then: Evidence, now: Evidence) -> tuple[float, MeanEffect]:
    """Give the strength of the old effect, and how much stronger the new one is, image by image.

    A change with no direction may help one class and harm another. So each class's effects are
    turned to the side on which the two models' lie together, which favours neither model.
    """
    old, new = _shares(then), _shares(now)
    paired = {each.image: each for each in then.outcomes if each.image in new}
    sides = {image: None if each.directed else each.group for image, each in paired.items()}
    totals = defaultdict[int | None, float](float)
    for image, side in sides.items():
        totals[side] += old[image] + new[image]
    signs = {image: math.copysign(1, totals[side]) for image, side in sides.items()}
    moves = {image: sign * (new[image] - old[image]) for image, sign in signs.items()}
    by_source = MeanEffect.of((o.source, moves[image]) for image, o in paired.items() if o.source)
    strength = fmean(sign * old[image] for image, sign in signs.items()) if signs else 0.0
    return abs(strength), MeanEffect.of(moves.items()).no_surer_than(by_source)


def _change(
    old: FindingEffect, new: FindingEffect, strength: float, difference: MeanEffect
) -> tuple[FindingChange, str]:
    if new.verdict == "no_effect":
        return "unchanged" if old.verdict == "no_effect" else "gone", new.reason
    if difference.mean is None or difference.ci95 is None:
        return "unclear", new.reason
    low, high = difference.ci95
    figures = (
        f"Its effect differs by {difference.mean:+z.0%} of the gap between the classes' margins "
        f"({low:+z.0%} to {high:+z.0%}). {new.reason}"
    )
    if math.isclose(low, high, abs_tol=1e-6) and math.isclose(low, 0, abs_tol=1e-6):
        return "unchanged", f"It moves both models alike on every image. {new.reason}"
    if difference.images < FEWEST_SOURCES:
        return "unclear", new.reason
    shares = (old.share or 0, new.share or 0)
    if min(shares) <= -SMALL_SHARE and max(shares) >= SMALL_SHARE:
        return "unclear", f"It moves the two models in opposite directions. {new.reason}"
    if abs(difference.mean) >= max(MIN_SHARE, _LEAST_DIFFERENCE * strength) and low * high > 0:
        change: FindingChange = "grown" if low > 0 else "reduced"
        if doubt := _doubt(change, old, new):
            return "unclear", f"{doubt} {figures}"
        if (abs(shares[1]) > abs(shares[0])) != (change == "grown"):
            figures = f"In the mean the classes offset each other, so each counts alone. {figures}"
        return change, figures
    bound = max(SMALL_SHARE, _SAME_WITHIN * strength)
    if difference.lies_within(-bound, bound) and old.verdict == new.verdict:
        return "unchanged", figures
    return "unclear", figures


def _doubt(change: FindingChange, old: FindingEffect, new: FindingEffect) -> str | None:
    """Say why a larger or a smaller effect does not show more or less reliance."""
    if change == "reduced":
        return "Its effect is smaller, but more images flip." if new.flips > old.flips else None
    if new.flips < old.flips:
        return "Its effect is larger, but fewer images flip."
    if new.verdict != "relied_on":
        return "Its effect is larger, but the new model is not shown to rely on it."
    return None


def _response(evidence: Evidence) -> CueResponse:
    def misled(arm: int) -> int:
        flipped = (each for each in evidence.outcomes if each.is_flipped_by(arm))
        return sum(each.is_right(BEFORE) or not each.is_right(arm) for each in flipped)

    altered = sum(each.is_altered[CONTROL] for each in evidence.outcomes)
    return CueResponse(
        effect=evidence.followed.over_control,
        gap=evidence.gap,
        margins=[(each.followed[CONTROL], each.followed[AFTER]) for each in evidence.outcomes],
        misled=misled(AFTER),
        misled_by_control=misled(CONTROL),
        is_masked=altered > MOST_FLIPS * len(evidence.outcomes),
    )


def _images_needed(evidence: Evidence) -> int:
    """Estimate on how many the interval would lie well to one side of a small effect's bound."""
    effect, bound = evidence.followed.over_control, SMALL_SHARE * evidence.gap
    if effect.mean is None or effect.ci95 is None:
        return more_images(0, evidence.images)
    room = max(abs(bound - abs(effect.mean)), bound / 4)
    width = effect.ci95[1] - effect.ci95[0]
    return more_images(evidence.images * max((width / room) ** 2, 2), evidence.images)


def _sentence(
    change: FindingChange,
    old: FindingEffect,
    new: FindingEffect,
    wording: Wording,
    *,
    no_effect: bool,
) -> str:
    opening = _OPENINGS[change]
    if no_effect and change == "unchanged":
        opening = "Neither model relies on"
    elif change == "unchanged" and new.verdict == "unconfirmed":
        opening = "These images cannot tell whether either model relies on"
    elif change == "gone" and old.verdict == "unconfirmed":
        opening = "The new model does not rely on"
    elif change == "unclear" and new.verdict == "relied_on":
        opening = "The new model relies on"
    if not new.tested:
        return f"{opening} {wording.subject}: it could not be tested."
    if new.classes:
        figures = cost_against(new, old.flips, old.tested, old.accuracy)
        if change in ("grown", "reduced") and new.flips == old.flips:
            figures += f"; the margins move {'more' if change == 'grown' else 'less'}"
    else:
        figures = (
            f"its score moves by {new.effect or 0:+.3g}, where it did by {old.effect or 0:+.3g}"
        )
    return f"{opening} {wording.subject}: {wording.condition}, {figures}."
