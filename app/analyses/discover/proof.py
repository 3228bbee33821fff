"""Testing each cue on images that did not form it, alone and with others, for a verdict."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from gradsight.app.analyses.discover.earlier import Earlier
from gradsight.app.analyses.discover.experiment import Experiment, distinct
from gradsight.app.analyses.discover.finding import CueMatches, contrast_for
from gradsight.app.analyses.discover.ids import ids_of
from gradsight.app.analyses.discover.record import Cue, Sighting
from gradsight.app.analyses.discover.signs import signs_of
from gradsight.app.analyses.discover.trials import CueTest, Tested
from gradsight.app.analyses.findings.record import Finding
from gradsight.explain.cues.evidence import FEWEST_SOURCES, holm
from gradsight.explain.cues.interventions import Trial, padded
from gradsight.explain.geometry import overlap

TRIALS = 36  #: Of pasting, and as many of removal.
_FIRST_TRIALS = 14
_QUICK_TRIALS, _MOST_SUSPECTS = 6, 3
_MOST_OVERLAP = 0.5  # A partner that covers more of a cue would take the cue along.


@dataclass(frozen=True)
class _Candidate:
    cue: CueMatches
    test: CueTest
    partners: list[int]  #: By their places among the run's cues.


def prove(
    experiment: Experiment,
    found: Iterable[CueMatches],
    earlier: Earlier | None,
    *,
    is_nested: bool,
) -> list[Cue]:
    """Test the cues. Within a class they are ranked by verdict, then by their lower bounds."""
    alone = [(cue, _tested(experiment, cue)) for cue in found if cue.sightings]
    candidates = [_with_partners(experiment, cue, tested, alone) for cue, tested in alone]
    p_values = holm([each.test.p for each in candidates])
    classes = list(dict.fromkeys(cue.group for cue, _ in alone))

    def standing(number: int) -> tuple[int, bool, float]:
        test = candidates[number].test
        low, _ = test.deciding.both.ci95 or (-math.inf, math.inf)
        return classes.index(test.group), not test.deciding.reliance(p_values[number]).passed, -low

    order = sorted(range(len(candidates)), key=standing)
    ranked = [candidates[number].cue for number in order]
    ids = dict(zip(order, ids_of(experiment, ranked, earlier, is_nested=is_nested), strict=True))
    cues, ranks = [], Counter[int]()
    for number in order:
        candidate = candidates[number]
        ranks[candidate.cue.group] += 1
        partners = sorted(ids[partner] for partner in candidate.partners)
        rank = ranks[candidate.cue.group]
        cues.append(_record(experiment, candidate, ids[number], partners, rank, p_values[number]))
    return cues


def suspects(experiment: Experiment, found: Iterable[CueMatches]) -> list[Finding]:
    """Paste each cue a few times, and give the strongest of those that flip an image, unproven."""
    tried = []
    for cue in (cue for cue in found if cue.sightings):
        trials = chain(*_trials(experiment, cue)[:_QUICK_TRIALS])
        pastes = [trial for trial in trials if trial.host is not None]
        results = Tested.run(experiment, cue.group, pastes).results
        if any(each.outcome.flipped for each in results):
            # The crops are cut from the first trials.
            tried.append((cue, Tested(sorted(results, key=lambda each: -each.outcome.effect))))
    tried = sorted(tried, key=lambda each: -(each[1].both.mean or 0))[:_MOST_SUSPECTS]
    ids = ids_of(experiment, [cue for cue, _ in tried], None, is_nested=True)
    tests = [CueTest(cue.group, tested) for cue, tested in tried]
    return [
        test.finding(experiment, name, test.wording(experiment, name, ()), ("unconfirmed", ""))
        for test, name in zip(tests, ids, strict=True)
    ]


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


def _with_partners(
    experiment: Experiment,
    cue: CueMatches,
    tested: Tested,
    cues: Sequence[tuple[CueMatches, Tested]],
) -> _Candidate:
    """Where only one kind of trial shows an effect, repeat the other with the class's other cues.

    The partners are those for which the first kind shows an effect too.
    """
    unaided = _Candidate(cue, CueTest(cue.group, tested), [])
    clear = [pasted for pasted in (True, False) if tested.is_clear(pasted=pasted)]
    if len(clear) != 1 or tested.reliance(tested.both.p).passed:
        return unaided
    places = {
        number: {position: padded(box) for position, _, box in other.sightings}
        for number, (other, its) in enumerate(cues)
        if other is not cue and other.group == cue.group and its.is_clear(pasted=clear[0])
    }
    trials, partners = [], set[int]()
    for trial in (each.trial for each in tested.of_kind(pasted=not clear[0])):
        beside = {
            number: boxes[trial.source]
            for number, boxes in places.items()
            if trial.source in boxes and overlap(boxes[trial.source], trial.box) < _MOST_OVERLAP
        }
        trials.append(replace(trial, partners=tuple(beside.values())))
        partners.update(beside)
    if len({trial.source for trial in trials if trial.partners}) < FEWEST_SOURCES:
        return unaided
    test = CueTest(cue.group, tested, Tested.run(experiment, cue.group, trials))
    return _Candidate(cue, test, sorted(partners))


def _record(
    experiment: Experiment,
    candidate: _Candidate,
    cue_id: str,
    partners: Sequence[str],
    rank: int,
    p: float,
) -> Cue:
    photos, cue, test = experiment.by_position, candidate.cue, candidate.test
    signs = signs_of(experiment, cue)
    wording = test.wording(experiment, cue_id, signs)
    images = [
        Sighting(name=photos[n].item.name, box=photos[n].clipped(box), strength=strength)
        for n, strength, box in cue.sightings
    ]
    return Cue(
        **dict(test.finding(experiment, cue_id, wording, test.verdict(p))),
        **dict(test.alone.effects),
        label=experiment.served.labels[cue.group],
        class_index=cue.group,
        rank=rank,
        together=test.together_record(experiment, partners),
        min_effect=test.deciding.min_effect if test.alone.results else None,
        p=float(f"{p:.2g}"),
        signs=signs,
        images=sorted(images, key=lambda image: (-image.strength, image.name)),
        in_class=sum(cue.group in photos[n].groups for n, _, _ in cue.sightings),
        trials=test.alone.records(experiment),
    )
