"""Naming a run's cues, so that an id keeps its meaning in every later recheck."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import count
from statistics import fmean

from gradsight.app.analyses.discover.earlier import Earlier, EarlierCue, class_of, trials_on
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.finding import CueMatches
from gradsight.explain.cues.interventions import padded
from gradsight.explain.geometry import PixelBox, area, clipped

_LEAST_AGREEMENT = 0.4
_NESTED_NUMBERS = range(10_000, 100_000)


def ids_of(
    experiment: Experiment,
    cues: Sequence[CueMatches],
    earlier: Earlier | None,
    *,
    is_nested: bool,
) -> list[str]:
    """Give a cue that was found again its earlier id, and any other its class's next unused one.

    A search that is nested in a repair or a comparison cannot know every id that the user's
    discoveries have given out. So its numbers follow from the cue, and are far above theirs.
    """
    known = _found_again(experiment, cues, earlier) if earlier else {}
    taken = {cue.id for cue in [*earlier.cues, *(earlier.recheck or ())]} if earlier else set()
    ids = []
    for number, cue in enumerate(cues):
        first = _number_from_places(experiment, cue) if is_nested else 1
        unused = (name for n in count(first) if (name := f"c{cue.group}-{n}") not in taken)
        ids.append(known.get(number) or next(unused))
        taken.add(ids[-1])
    return ids


def _number_from_places(experiment: Experiment, cue: CueMatches) -> int:
    places = sorted((experiment.by_position[n].sha256, *box) for n, _, box in cue.sightings)
    return _NESTED_NUMBERS[zlib.crc32(repr(places).encode()) % len(_NESTED_NUMBERS)]


def _found_again(
    experiment: Experiment, cues: Sequence[CueMatches], earlier: Earlier
) -> dict[int, str]:
    """Pair cues, by their places in the list, with earlier ids. The likest are paired first."""
    photos = earlier.photos(experiment)
    pairs = [
        (_agreement(cue, old, photos), number, old.id)
        for old in earlier.all_cues
        for number, cue in enumerate(cues)
        if cue.group == class_of(old, experiment.served.labels)
    ]
    known: dict[int, str] = {}
    for agreement, number, name in sorted(pairs, reverse=True):
        if agreement >= _LEAST_AGREEMENT and number not in known and name not in known.values():
            known[number] = name
    return known


def _agreement(cue: CueMatches, old: EarlierCue, photos: Mapping[str, Photo]) -> float:
    """Give the boxes' mean IoU where the old cue was, less the share of its hosts with the new."""
    boxes = {position: padded(box) for position, _, box in cue.sightings}
    trials = trials_on(old.trials, {None, *photos})
    sources = [(photos[trial.source], trial.box) for trial in trials]
    shared = [
        _iou(photo.upright(boxes[photo.position]), box) if photo.position in boxes else 0
        for photo, box in sources
    ]
    stray = [photos[trial.host].position in boxes for trial in trials if trial.host is not None]
    return fmean(shared or [0]) - fmean(stray or [0])


def _iou(first: PixelBox, second: PixelBox) -> float:
    both = area(clipped(first, second))
    return both / (area(first) + area(second) - both) if both else 0
