"""Testing each cue on images that did not form it, and giving it a verdict."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

from gradsight.app.analyses.discover.experiment import Experiment, distinct
from gradsight.app.analyses.discover.finding import CueMatches, contrast_for
from gradsight.app.analyses.discover.record import Cue, Effect, Sighting, TrialRecord, Verdict
from gradsight.app.analyses.discover.signs import signs_of
from gradsight.app.analyses.discover.sweep import score_of
from gradsight.explain.cues.evidence import ALPHA, FEWEST_SOURCES, MeanEffect, class_gap, holm
from gradsight.explain.cues.interventions import Outcome, Trial, run_trials

TRIALS = 36  #: Of pasting, and as many of removal.
_FIRST_TRIALS = 14
#: The least effect, as a share of the gap between the margins of a class's images and the others'.
MIN_SHARE = 0.04
# The mean of pasting and removal has to reach that effect, and each of the two this share of it.
_EACH_SHARE = 0.4


@dataclass(frozen=True)
class Tested:
    """A cue's trials, without those on which the network gave no answer."""

    results: list[tuple[Trial, Outcome]]

    @classmethod
    def run(cls, experiment: Experiment, group: int, trials: Sequence[Trial]) -> Self:
        outcomes = run_trials(
            trials, experiment.load, experiment.logits, score_of(experiment.served, group)
        )
        pairs = zip(trials, outcomes, strict=True)
        return cls([(trial, outcome) for trial, outcome in pairs if math.isfinite(outcome.effect)])

    def of_kind(self, *, pasted: bool) -> list[tuple[Trial, Outcome]]:
        return [pair for pair in self.results if (pair[0].host is not None) == pasted]

    def estimate(self, *, pasted: bool) -> MeanEffect:
        trials = self.of_kind(pasted=pasted)
        by_source = MeanEffect.of((t.source, o.effect) for t, o in trials)
        if not pasted:
            return by_source
        # Where hosts are few they are used again and again, and so may be what limits the evidence.
        return by_source.no_surer_than(MeanEffect.of((t.host, o.effect) for t, o in trials))

    def effect(self, *, pasted: bool) -> Effect:
        flips = [outcome.flipped for _, outcome in self.of_kind(pasted=pasted)]
        return as_effect(self.estimate(pasted=pasted), len(flips), sum(flips))

    @property
    def both(self) -> MeanEffect:
        """Pasting and removal together. Every source has as many trials of one as of the other."""
        return MeanEffect.of((trial.source, outcome.effect) for trial, outcome in self.results)

    @property
    def gap(self) -> float:
        """The control arms show the margins of images with the cue and of others."""
        sources = [outcome.with_cue for _, outcome in self.of_kind(pasted=False)]
        hosts = [outcome.without for _, outcome in self.of_kind(pasted=True)]
        return class_gap(sources, hosts)

    @property
    def min_effect(self) -> float:
        return MIN_SHARE * self.gap

    def verdict(self, p: float) -> tuple[Verdict, str]:
        paste, removal = self.estimate(pasted=True), self.estimate(pasted=False)
        if removal.images < FEWEST_SOURCES:
            return "unconfirmed", (
                f"Only {removal.images} of the images that did not form it have it, and a test "
                f"needs {FEWEST_SOURCES}."
            )
        if paste.images < FEWEST_SOURCES:
            return "unconfirmed", "Too few images are free of it to paste it on."
        if not paste.reaches(_EACH_SHARE * self.min_effect):
            return "unconfirmed", "Pasting it does not raise the margin enough."
        if not removal.reaches(_EACH_SHARE * self.min_effect):
            return "unconfirmed", "Removing it does not lower the margin enough."
        if not self.both.reaches(self.min_effect):
            return "unconfirmed", "Its effect is too small to matter."
        if p > ALPHA or paste.p > ALPHA / 2:
            return "unconfirmed", "Its effect varies too much to be sure of with so few images."
        if removal.p > ALPHA / 2:
            return (
                "relied_on",
                "Pasting it raises the margin. The effect of removing it is less sure.",
            )
        return "relied_on", "Pasting it raises the margin, and removing it lowers it."


def as_effect(estimate: MeanEffect, trials: int, flips: int = 0) -> Effect:
    return Effect(
        effect=estimate.mean, ci95=estimate.ci95, flips=flips, trials=trials, images=estimate.images
    )


def prove(experiment: Experiment, found: Iterable[CueMatches]) -> list[Cue]:
    """Test the cues. Within a class they are ranked by verdict, then by their lower bounds."""
    tests = [(cue, _tested(experiment, cue)) for cue in found if cue.sightings]
    p_values = holm([tested.both.p for _, tested in tests])
    order = list(dict.fromkeys(cue.group for cue, _ in tests))

    def standing(number: int) -> tuple[int, bool, float]:
        cue, tested = tests[number]
        low, _ = tested.both.ci95 or (-math.inf, math.inf)
        unconfirmed = tested.verdict(p_values[number])[0] != "relied_on"
        return order.index(cue.group), unconfirmed, -low

    cues, ranks = [], Counter[int]()
    for number in sorted(range(len(tests)), key=standing):
        cue, tested = tests[number]
        ranks[cue.group] += 1
        cues.append(_record(experiment, cue, tested, ranks[cue.group], p_values[number]))
    return cues


def _tested(experiment: Experiment, cue: CueMatches) -> Tested:
    """Test a cue. A hopeless one is given up early, which can only make a false verdict rarer."""
    rounds = _trials(experiment, cue)
    first = Tested.run(experiment, cue.group, [*chain(*rounds[:_FIRST_TRIALS])])
    if (interval := first.both.ci95) and (interval[1] < first.min_effect or sum(interval) < 0):
        return first
    rest = Tested.run(experiment, cue.group, [*chain(*rounds[_FIRST_TRIALS:])])
    return Tested(first.results + rest.results)


def _trials(experiment: Experiment, cue: CueMatches) -> list[list[Trial]]:
    """Draw the trials in pairs: the cue is removed from one source, and pasted on one host."""
    boxes = {position: box for position, _, box in cue.sightings}
    forming = {
        photo.sha256
        for photo in (*experiment.forming(cue.group), *contrast_for(experiment, cue.group))
    }
    own = experiment.held_out(cue.group)
    others = distinct(
        photo for photo in experiment.others(cue.group) if photo.sha256 not in forming
    )
    sources = [photo.position for photo in own if photo.position in boxes][:TRIALS]
    if len(sources) < FEWEST_SOURCES:
        sources += [photo.position for photo in others if photo.position in boxes][:FEWEST_SOURCES]
    hosts = [photo.position for photo in others if photo.position not in boxes]
    if len(hosts) < FEWEST_SOURCES:
        hosts += [photo.position for photo in own if photo.position not in boxes]
    draws, rounds = random.Random(experiment.seed), []
    for number in range(min(TRIALS, 4 * len(sources))):
        source = sources[number % len(sources)]
        targets = [None, hosts[number % len(hosts)]] if len(hosts) >= FEWEST_SOURCES else [None]
        rounds.append([Trial.drawn(source, boxes[source], host, draws) for host in targets])
    return rounds


def _record(experiment: Experiment, cue: CueMatches, tested: Tested, rank: int, p: float) -> Cue:
    photos, (verdict, reason) = experiment.by_position, tested.verdict(p)
    images = [
        Sighting(name=photos[n].item.name, box=photos[n].clipped(box), strength=strength)
        for n, strength, box in cue.sightings
    ]
    trials = [
        TrialRecord(
            source=photos[trial.source].item.name,
            host=None if trial.host is None else photos[trial.host].item.name,
            box=photos[trial.source].upright(trial.box),
            control=photos[trial.source].upright(trial.control),
            effect=outcome.effect,
        )
        for trial, outcome in tested.results
    ]
    return Cue(
        id=f"c{cue.group}-{rank}",
        label=experiment.served.labels[cue.group],
        class_index=cue.group,
        rank=rank,
        verdict=verdict,
        reason=reason,
        paste=tested.effect(pasted=True),
        removal=tested.effect(pasted=False),
        min_effect=tested.min_effect if tested.results else None,
        p=float(f"{p:.2g}"),
        signs=signs_of(experiment, cue),
        images=sorted(images, key=lambda image: (-image.strength, image.name)),
        in_class=sum(cue.group in photos[n].groups for n, _, _ in cue.sightings),
        trials=trials,
    )
