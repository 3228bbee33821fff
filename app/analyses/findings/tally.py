"""Reducing observations as they come, so that no image's logits are kept."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from gradsight.app.analyses.findings.observation import (
    AFTER,
    BEFORE,
    CONTROL,
    Observation,
    altered,
    flipped_by,
    margins,
)
from gradsight.explain.cues.evidence import MeanEffect

_Vector = NDArray[np.float64]
_RIVALS = 5  # Most of a thousand classes are so far off that they would make any effect look small.


@dataclass(frozen=True, slots=True)
class Outcome:
    """What is kept of an observation. Each triple is before, control and after."""

    image: str
    source: str | None
    truths: tuple[int, ...]
    answers: tuple[int, ...]  #: The top classes.
    is_altered: tuple[bool, ...]  #: Whether the answer differs from that before.
    gained: tuple[int, ...]  #: The classes that the change alone adds to the answer.
    lost: tuple[int, ...]  #: Those that it alone takes from it.
    flips_back: bool  #: Whether the control alters what the change does not.
    #: How far apart the change and the control put the margin of `toward`, or else of what flips.
    distance: float
    group: int  #: The class that the image counts under.
    directed: bool  #: Whether it had a class to go `toward`.
    followed: tuple[float, ...]  #: The margins of that class, or else of the image's own.
    own: float  #: The margin of the image's own class, before.
    other: float  #: That of the class to go toward, or else the mean of its nearest rivals.

    def is_right(self, arm: int) -> bool:
        """With no label, the answer for the image as it is counts as right."""
        return self.answers[arm] in (self.truths or self.answers[:1])

    def is_flipped_by(self, arm: int) -> bool:
        """Whether this arm alters the answer, and the other arm does not."""
        return bool(self.gained or self.lost) if arm == AFTER else self.flips_back


class Moments:
    """The running mean and spread of vectors (Welford 1962)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: _Vector = np.zeros(1)
        self._squares: _Vector = np.zeros(1)

    def add(self, vector: _Vector) -> None:
        self.count += 1
        step = vector - self.mean
        self.mean = self.mean + step / self.count
        self._squares = self._squares + step * (vector - self.mean)

    def effects(self) -> list[MeanEffect]:
        deviations = np.sqrt(self._squares / max(self.count - 1, 1))
        return MeanEffect.of_moments(self.mean, deviations, self.count)


class OutcomeTally:
    """A stream has to bring the trials of one image together. Those with no answer are dropped."""

    def __init__(self, observations: Iterable[Observation], *, independent: bool) -> None:
        self.outcomes: list[Outcome] = []
        self._over_control, self._over_before = Moments(), Moments()
        self._source_sums: dict[str, _Vector] = defaultdict(lambda: np.zeros(1))
        self._source_counts = Counter[str]()
        if isinstance(observations, Sequence):
            observations = sorted(observations, key=attrgetter("image"))
        for _, trials in groupby(observations, attrgetter("image")):
            answered = (each for each in trials if np.isfinite(each.outputs()).all())
            if arms := [self._add(each, independent) for each in answered]:
                mean = np.mean(arms, 0)
                self._over_control.add(mean[AFTER] - mean[CONTROL])
                self._over_before.add(mean[AFTER] - mean[BEFORE])

    def pulls(self) -> list[tuple[MeanEffect, MeanEffect]]:
        """Estimate the change in each class's margin: from the control, and from before."""
        if not self.outcomes:
            return []
        over_control = self._over_control.effects()
        if len(self._source_counts) > 1:
            by_source = Moments()
            for source, count in self._source_counts.items():
                by_source.add(self._source_sums[source] / count)
            pairs = zip(over_control, by_source.effects(), strict=True)
            over_control = [by_image.no_surer_than(other) for by_image, other in pairs]
        return list(zip(over_control, self._over_before.effects(), strict=True))

    def _add(self, observation: Observation, independent: bool) -> _Vector:
        logits = observation.outputs()
        arms = margins(logits, independent=independent)
        answers, toward = logits.argmax(1).tolist(), observation.toward
        group = observation.truths[0] if observation.truths else answers[BEFORE]
        if answers[BEFORE] in observation.truths:
            group = answers[BEFORE]
        others = arms[:1, toward]
        if toward in (None, group):
            others = np.sort(np.delete(arms[BEFORE], group))[-_RIVALS:]
        flips, back = (flipped_by(arm, logits, independent=independent) for arm in (AFTER, CONTROL))
        gained = tuple(
            each
            for each in flips
            if (arms[AFTER, each] > 0 if independent else each == answers[AFTER])
        )
        deciding = [*flips, *back] if toward is None else [toward]
        outcome = Outcome(
            image=observation.image,
            source=observation.source,
            truths=observation.truths,
            answers=tuple(answers),
            is_altered=tuple(bool(arm.any()) for arm in altered(logits, independent=independent)),
            gained=gained,
            lost=tuple(each for each in flips if each not in gained),
            flips_back=bool(back),
            distance=float(np.abs(arms[AFTER] - arms[CONTROL])[deciding].max(initial=0)),
            group=group,
            directed=toward is not None,
            followed=tuple(arms[:, group if toward is None else toward].tolist()),
            own=float(arms[BEFORE, group]),
            other=float(others.mean()) if others.size else 0.0,
        )
        self.outcomes.append(outcome)
        if (source := observation.source) is not None:
            self._source_sums[source] = self._source_sums[source] + arms[AFTER] - arms[CONTROL]
            self._source_counts[source] += 1
        return arms
