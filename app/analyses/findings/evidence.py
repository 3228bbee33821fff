"""From observations to a verdict and a finding.

A change is measured on the margin of the class that it should favour. Where there is none, it is
measured in both directions, on each image's own class and on every class of the model. Either is
also measured within each class of images, so that a shortcut of one class is not averaged away.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from gradsight.app.analyses.findings.observation import AFTER, BEFORE, CONTROL, Observation
from gradsight.app.analyses.findings.record import (
    Accuracies,
    ClassResult,
    Finding,
    Flip,
    Pull,
    Verdict,
)
from gradsight.app.analyses.findings.tally import Outcome, OutcomeTally
from gradsight.app.analyses.findings.wording import Wording, cost, sentence
from gradsight.explain.cues.evidence import (
    ALPHA,
    FEWEST_SOURCES,
    MIN_SHARE,
    MOST_FLIPS,
    REVERSED_SHARE,
    SMALL_SHARE,
    MeanEffect,
    chance_of_excess,
    class_gap,
    decides_more,
)

MOST_PULLS = 10
_LEAST_FALL = 0.1  # A fall in accuracy that counts, whatever the margins do.
_STRAY_FLIPS = 0.05  # Any change tips a few images that lie on a boundary between classes.
_FAR_SHARE = 0.25  # Of the gap. A flip by so long a move is no tipping over a boundary.


@dataclass(frozen=True)
class Measure:
    """How far the change moves one margin: from where the control has it, and from before."""

    name: str  #: To begin a sentence with.
    over_control: MeanEffect
    over_before: MeanEffect
    whole: bool = True  #: Whether it covers all of the images, and not only one class's.

    @property
    def size(self) -> float:
        return abs(self.over_control.mean or 0)

    def __str__(self) -> str:
        low, high = self.over_control.ci95 or (0, 0)
        return (
            f"{self.name} moves by {self.over_control.mean:+.2f} against the control "
            f"({low:+.2f} to {high:+.2f})"
        )


def weigh(
    observations: Iterable[Observation],
    labels: Sequence[str] | None,
    *,
    independent: bool = False,
    least_share: float | None = None,
    either_way: bool = False,
    reversible: bool = False,
    has_origin: bool = True,
) -> "Evidence":
    """Gather the evidence on one change. `labels` is None where the outputs are one number.

    `independent` is for sigmoid outputs. `least_share` is the least effect that counts, as a share
    of the gap between the classes' margins. By default it is higher for a change with no direction,
    since the largest of many effects is then taken. With `either_way`, a move away from the class
    in `toward` counts just as much. If it is only `reversible`, as when another model may have
    learnt the opposite, such a move counts from 10% of the gap at the least. One number is scaled
    by its distance from 0, or by its spread if it has no such origin, like a regression's output.
    """
    tally = OutcomeTally(observations, independent=independent and bool(labels))
    own, other = [o.own for o in tally.outcomes], [o.other for o in tally.outcomes]
    if labels:
        gap = class_gap(own, other)
    else:
        gap = class_gap(list(map(abs, own)), other) if has_origin else class_gap(own, [])
    return Evidence(tally, labels, gap, least_share, either_way=either_way, reversible=reversible)


class Evidence:
    """`gap` is the scale of every bound, and `least` the least effect that counts."""

    def __init__(
        self,
        tally: OutcomeTally,
        labels: Sequence[str] | None,
        gap: float,
        least_share: float | None,
        *,
        either_way: bool,
        reversible: bool,
    ) -> None:
        self.outcomes, self._labels, self.gap = tally.outcomes, labels, gap
        self.images = len({each.image for each in self.outcomes})
        self._directed = any(each.directed for each in self.outcomes)
        self._expects_rise = self._directed and not either_way
        self._one_sided = self._expects_rise and not reversible
        self._pulls = tally.pulls() if labels else []
        self._groups: dict[int, list[Outcome]] = defaultdict(list)
        for outcome in self.outcomes:
            self._groups[outcome.group].append(outcome)
        self.least = (least_share or (MIN_SHARE if self._expects_rise else SMALL_SHARE)) * gap
        self._least_reversed = max(self.least, SMALL_SHARE * gap)
        name = (
            "The margin of the class in question" if self._directed else "The margin of its class"
        )
        self.followed = _measure(name if labels else "The score", self.outcomes)

    @cached_property
    def p(self) -> float:
        """The chance of such evidence if there is no effect, corrected for all of the measures."""
        return self._strongest[0]

    def verdict(self, p: float | None = None) -> tuple[Verdict, str]:
        """Decide, and say why. `p` replaces `self.p` once it is corrected for other findings."""
        if self.images < FEWEST_SOURCES:
            return "unconfirmed", (
                f"Only {self.images} images were tested, and a test needs {FEWEST_SOURCES}."
            )
        if (self.p if p is None else p) <= ALPHA and self.p <= ALPHA:
            return "relied_on", self._strongest[1]
        if doubt := self._doubt():
            return "unconfirmed", doubt
        lowest, highest = self._bounds
        return "no_effect", (
            f"{self.followed}. An effect between {lowest:+.2f} and {highest:+.2f} counts as small, "
            "and the change is shown to do no more."
        )

    def finding(
        self,
        finding_id: str,
        wording: Wording,
        verdict: tuple[Verdict, str] | None = None,
    ) -> Finding:
        """Make the record. A caller with a rule of its own gives the verdict and its reason."""
        decision, reason = verdict or self.verdict()
        flipped = self._flipped(self.outcomes)
        finding = Finding(
            id=finding_id,
            verdict=decision,
            reason=reason,
            tested=self.images,
            flips=len(flipped),
            accuracy=_accuracies(self.outcomes),
            classes=self._classes(),
            pulled_toward=self._pulled_toward(),
            flipped=flipped,
        )
        finding.sentence = sentence(finding, wording, self._figures(finding, wording))
        return finding

    @cached_property
    def _measures(self) -> list[Measure]:
        measures = [self.followed]
        if not self._labels:
            # Moves of one number in both directions would cancel, and no flips would show them.
            name = "The score's distance from where it was"
            return [*measures, _measure(name, list(map(_as_distances, self.outcomes)))]
        if len(self._groups) > 1:
            for group, outcomes in self._groups.items():
                name = f"On the images of “{self._labels[group]}”, the margin"
                within = _measure(name, outcomes, whole=False)
                if within.over_control.images >= FEWEST_SOURCES:
                    measures.append(within)
        if not self._directed:
            pulls = zip(self._labels, self._pulls, strict=False)
            measures += [Measure(f"The margin of “{label}”", *pull) for label, pull in pulls]
        return measures

    @cached_property
    def _strongest(self) -> tuple[float, str]:
        """The least p-value among effects that are large enough, by Bonferroni's correction."""
        tests = (len(self._measures) + 1) * (1 if self._one_sided else 2)
        candidates = [(1.0, "")]
        for measure in self._measures:
            specific, plain, least = measure.over_control, measure.over_before, self.least
            if not self._one_sided and (specific.mean or 0) < 0:
                specific, plain, least = specific.negated(), plain.negated(), self._least_reversed
            # Without the second condition, a control that does harm would count as an effect.
            if specific.reaches(least) and plain.reaches(least / 2):
                reason = f"{measure}, and an effect counts from {least:.2f}."
                candidates.append((tests * specific.p, reason))
        if fall := self._fall():
            candidates.append((tests * fall[0], fall[1]))
        if not self._one_sided:
            p, reason = self._flips_beyond(_FAR_SHARE * self.gap)
            candidates.append((tests * p, reason))
        return min(candidates)

    def _flips_beyond(self, distance: float) -> tuple[float, str]:
        """Test the flips of images that moved this far, which a mean hides if they are few."""
        moved = [each for each in self.outcomes if each.distance >= distance]

        def count(arm: int) -> int:
            """Trials that share a source count once, as do those of one image."""
            flipped = [each for each in moved if each.is_flipped_by(arm)]
            images = {each.image for each in flipped}
            return min(len(images), len({each.source or each.image for each in flipped}))

        flips, back = count(AFTER), count(CONTROL)
        return chance_of_excess(flips, back) if flips else 1.0, (
            f"The change flips at least {flips:,} of {self.images:,} images by moving a margin "
            f"{distance:.2f} or more, and its control {back:,}."
        )

    def _fall(self) -> tuple[float, str] | None:
        """Test a large fall in accuracy, on one trial of each image."""
        outcomes = {each.image: each for each in self.outcomes}.values()
        lost = sum(o.is_right(CONTROL) and not o.is_right(AFTER) for o in outcomes)
        gained = sum(o.is_right(AFTER) and not o.is_right(CONTROL) for o in outcomes)
        from_before = sum(o.is_right(BEFORE) - o.is_right(AFTER) for o in outcomes)
        if not lost or min(lost - gained, from_before) < _LEAST_FALL * len(outcomes):
            return None
        return chance_of_excess(lost, gained), (
            f"Of {len(outcomes):,} images, {lost:,} lose their class under the change alone, and "
            f"{gained:,} under the control alone."
        )

    @property
    def _bounds(self) -> tuple[float, float]:
        """The lower one is wide where only the control can be what lowers the effect."""
        falls = (self.followed.over_before.mean or 0) <= -self._least_reversed / 2
        is_wide = self._one_sided or (self._expects_rise and not falls)
        lowest = REVERSED_SHARE if is_wide else SMALL_SHARE
        return -lowest * self.gap, SMALL_SHARE * self.gap

    def _doubt(self) -> str | None:
        """Say why the effect is not shown to be small, or give None if it is."""
        trials = len(self.outcomes)
        p, reason = self._flips_beyond(SMALL_SHARE * self.gap)
        if p <= ALPHA and not self._one_sided:
            return reason
        altered = sum(o.is_altered[AFTER] for o in self.outcomes)
        if altered <= _STRAY_FLIPS * trials and all(
            self._is_small(each.over_before, each.whole) for each in self._measures
        ):
            return None  # The change does nothing at all, so its control does not matter.
        flips, back = (sum(o.is_flipped_by(arm) for o in self.outcomes) for arm in (AFTER, CONTROL))
        if flips - back > _STRAY_FLIPS * trials and decides_more(flips, back, trials):
            return f"It decides {flips} of {trials} answers, where its control decides {back}."
        lost = sum(o.is_right(CONTROL) - o.is_right(AFTER) for o in self.outcomes)
        if lost > _STRAY_FLIPS * trials:
            return f"It costs {lost} more of {trials} answers than its control, perhaps by chance."
        if large := [m for m in self._measures if not self._is_small(m.over_control, m.whole)]:
            lowest, highest = self._bounds
            return (
                f"{max(large, key=lambda measure: measure.size)}. That is neither sure to be an "
                f"effect of the change, nor sure to lie between {lowest:+.2f} and {highest:+.2f}."
            )
        masked = sum(o.is_altered[CONTROL] for o in self.outcomes)
        if masked > MOST_FLIPS * trials:
            return f"The control alters {masked} of {trials} answers, which could hide an effect."
        drift = fmean(abs(o.followed[CONTROL] - o.followed[BEFORE]) for o in self.outcomes)
        if not self._labels and drift > self._bounds[1]:
            return f"The control moves the score by {drift:.2f}, which could hide an effect."
        return None

    def _is_small(self, effect: MeanEffect, whole: bool) -> bool:
        """One class has too few images for a narrow interval, so only its mean has to be small."""
        lowest, highest = self._bounds
        if whole:
            return effect.lies_within(lowest, highest)
        return lowest <= (effect.mean or 0) <= highest

    def _flipped(self, outcomes: Sequence[Outcome]) -> list[Flip]:
        labels = self._labels or ()

        def named(present: Sequence[int], absent: Sequence[int]) -> str:
            names = [labels[each] for each in present] or [f"not {labels[each]}" for each in absent]
            return ", ".join(names)

        flipped = {o.image: o for o in outcomes if o.is_flipped_by(AFTER)}
        return [
            Flip(name=name, before=named(o.lost, o.gained), after=named(o.gained, o.lost))
            for name, o in flipped.items()
        ]

    def _classes(self) -> list[ClassResult]:
        if not self._labels:
            return []
        results = []
        for group, outcomes in sorted(self._groups.items()):
            accuracy = _accuracies(outcomes)
            result = ClassResult(
                label=self._labels[group],
                class_index=group,
                images=len({each.image for each in outcomes}),
                before=accuracy.before if accuracy else None,
                control=accuracy.control if accuracy else None,
                after=accuracy.after if accuracy else None,
                flips=len(self._flipped(outcomes)),
            )
            results.append(result)
        return results

    def _pulled_toward(self) -> list[Pull]:
        labels = self._labels or ()
        pulls = [
            Pull(label=labels[index], class_index=index, effect=effect.mean or 0, ci95=effect.ci95)
            for index, (effect, _) in enumerate(self._pulls)
        ]
        favoured = sorted((p for p in pulls if p.effect > 0), key=lambda pull: -pull.effect)
        return favoured[:MOST_PULLS]

    def _figures(self, finding: Finding, wording: Wording) -> str | None:
        """Give the figures for the sentence. A task with one number has no accuracy or flips."""
        if not self.outcomes:
            return None
        if self._labels:
            figures = cost(finding, wording)
            is_reversed = not self._one_sided and (self.followed.over_control.mean or 0) < 0
            is_news = is_reversed or not self._directed
            if finding.verdict == "relied_on" and finding.pulled_toward and is_news:
                favoured = f"“{finding.pulled_toward[0].label}”"
                return figures if favoured in figures else f"{figures}; it favours {favoured} most"
            return figures
        before, control, after = (fmean(o.followed[arm] for o in self.outcomes) for arm in range(3))
        return (
            f"its mean score on {self.images:,} images goes from {before:.3g} to {after:.3g} "
            f"({control:.3g} {wording.control})"
        )


def _measure(name: str, outcomes: Sequence[Outcome], *, whole: bool = True) -> Measure:
    def over(arm: int) -> MeanEffect:
        moves = [(o, o.followed[AFTER] - o.followed[arm]) for o in outcomes]
        by_image = MeanEffect.of((o.image, move) for o, move in moves)
        by_source = MeanEffect.of((o.source, move) for o, move in moves if o.source is not None)
        return by_image.no_surer_than(by_source)

    return Measure(name, over(CONTROL), over(BEFORE), whole)


def _as_distances(outcome: Outcome) -> Outcome:
    before = outcome.followed[BEFORE]
    return replace(outcome, followed=tuple(abs(each - before) for each in outcome.followed))


def _accuracies(outcomes: Sequence[Outcome]) -> Accuracies | None:
    """Average over the labelled images, each of which counts once however many trials it has."""
    by_image = defaultdict(list)
    for outcome in outcomes:
        if outcome.truths:
            by_image[outcome.image].append(outcome)
    if not by_image:
        return None
    before, control, after = (
        fmean(fmean(o.is_right(arm) for o in trials) for trials in by_image.values())
        for arm in range(3)
    )
    return Accuracies(before=before, control=control, after=after)
