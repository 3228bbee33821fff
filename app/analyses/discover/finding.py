"""Forming each class's cues from half of its images, and then searching every image for them."""

import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.sweep import pushes_toward, score_of
from gradsight.explain import Batch
from gradsight.explain.cues.detectors import Detector, Whitening, least_strength
from gradsight.explain.cues.features import Depths
from gradsight.explain.cues.grouping import Examples, Group, find_groups
from gradsight.explain.cues.interventions import Trial, run_trials
from gradsight.explain.cues.stamps import Edges, Stamp
from gradsight.explain.geometry import UnitBox

MOST_CUES = 4  #: Of a class. Each one that is tested makes the others harder to confirm.
PILOT_TRIALS = 8
MOST_CONTRAST = 32
_WHITENING_IMAGES = 64


@dataclass(frozen=True)
class CueCandidates:
    """The cues to search for. Each list has an entry for each cue."""

    whitenings: list[Whitening]  #: One for each depth.
    groups: list[int]
    detectors: list[Detector | Stamp]
    typical: list[float]

    def saved(self) -> bytes:
        whitenings = [(each.mean, each.matrix) for each in self.whitenings]
        detectors = [
            each.template if isinstance(each, Stamp) else (each.templates, each.offset)
            for each in self.detectors
        ]
        torch.save((whitenings, self.groups, detectors, self.typical), file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def restored(cls, data: bytes) -> Self:
        whitenings, groups, detectors, typical = torch.load(io.BytesIO(data), weights_only=True)
        return cls(
            whitenings=[Whitening(*each) for each in whitenings],
            groups=groups,
            detectors=[Stamp(d) if isinstance(d, Tensor) else Detector(*d) for d in detectors],
            typical=typical,
        )


@dataclass(frozen=True)
class CueMatches:
    """A cue's place in each image that has it: rows of position, strength and a `UnitBox`."""

    group: int
    sightings: list[tuple[int, float, UnitBox]]


def contrast_for(experiment: Experiment, group: int) -> list[Photo]:
    """The images of other classes that help to form this class's cues, and so never test them."""
    others = experiment.others(group)
    return others[: min(len(others) // 2, MOST_CONTRAST)]


def form(experiment: Experiment, depths: Depths | None, classes: Sequence[int]) -> CueCandidates:
    found = CueCandidates([], [], [], [])
    if depths is None or not classes:
        return found
    known: dict[int, list[Tensor]] = {}

    def features(photos: Sequence[Photo]) -> list[Tensor]:
        new = [photo for photo in photos if photo.position not in known]
        rows = (
            row for batch in experiment.features(depths, new) for row in zip(*batch, strict=True)
        )
        known.update({p.position: list(row) for p, row in zip(new, rows, strict=True)})
        return [
            torch.stack(each) for each in zip(*(known[p.position] for p in photos), strict=True)
        ]

    # The first images in the seeded order, which are forming images of whichever class they are.
    sample = experiment.photos[: min(max(len(experiment.photos) // 2, 1), _WHITENING_IMAGES)]
    found.whitenings.extend(map(Whitening.fitted, features(sample)))
    for group in classes:
        own, contrast = experiment.forming(group), contrast_for(experiment, group)
        both = _described(found.whitenings, features([*own, *contrast]))
        # Keeping every class's features would take memory in proportion to the classes.
        for position in known.keys() - {photo.position for photo in sample}:
            del known[position]
        pushes = depths.split(_pushes(experiment, depths, group, own))
        steps = [Edges.of(batch).steps for _, batch in experiment.batches([*own, *contrast])]
        examples = Examples(
            descriptors=[depth[: len(own)] for depth in both],
            pushes=pushes,
            others=[depth[len(own) :] for depth in both],
            edges=Edges(torch.cat(steps)),
        )
        for each in _most_effective(experiment, group, find_groups(examples)):
            found.groups.append(group)
            found.detectors.append(each.detector)
            found.typical.append(each.typical)
    return found


def search(
    experiment: Experiment, depths: Depths | None, candidates: CueCandidates
) -> Iterator[CueMatches]:
    if depths is None or not candidates.detectors:
        return
    # For each cue and image: the strength, the rival, and the box.
    table: NDArray[np.float32] = np.empty(
        (len(candidates.detectors), len(experiment.photos), 6), "f4"
    )
    done = 0
    for runner, batch in experiment.batches(experiment.photos):
        descriptors = _described(
            candidates.whitenings, depths.features(runner, runner.place(batch))
        )
        edges = Edges.of(batch)
        rows = slice(done, done + len(batch))
        done = rows.stop
        for cue, detector in zip(table, candidates.detectors, strict=True):
            if isinstance(detector, Stamp):
                matches = detector.matches(edges)
            else:
                matches = detector.matches(descriptors)
            cue[rows] = [(match.strength, match.rival, *match.box) for match in matches]
    for cue, group, typical in zip(table, candidates.groups, candidates.typical, strict=True):
        least = least_strength(typical, cue[:, 1].tolist())
        sightings = [
            (photo.position, strength, UnitBox(*box))
            for photo, (strength, _, *box) in zip(experiment.photos, cue.tolist(), strict=True)
            if strength >= least
        ]
        yield CueMatches(group, sightings)


def _described(whitenings: Sequence[Whitening], features: Sequence[Tensor]) -> list[Tensor]:
    return [w.descriptors(each) for w, each in zip(whitenings, features, strict=True)]


def _pushes(experiment: Experiment, depths: Depths, group: int, photos: Sequence[Photo]) -> Tensor:
    """Gather the pushes toward a class. The sweep has only those toward an image's first label."""
    wanted = {photo.position for photo in photos}
    cells = {s.position: s.push_cells() for s in experiment.run.artefacts() if s.position in wanted}
    for photo in (photo for photo in photos if photo.group != group):
        batch = Batch(experiment.runner(photo.position), experiment.load(photo.position)[None])
        pushes = pushes_toward(experiment.served, depths, batch, [group])
        cells[photo.position] = pushes[0].nan_to_num(0, 0, 0)
    return torch.stack([cells[photo.position] for photo in photos])


def _most_effective(experiment: Experiment, group: int, groups: list[Group]) -> list[Group]:
    """Choose the cues that are worth a full test, by a few pastes among the forming images."""
    if len(groups) <= MOST_CUES:
        return groups
    own, score = experiment.forming(group), score_of(experiment.served, group)
    hosts = (contrast_for(experiment, group) or own)[:PILOT_TRIALS]

    def merit(cue: Group) -> float:
        draws, members = random.Random(experiment.seed), cycle(cue.members.items())
        trials = [
            Trial.drawn(own[image].position, match.box, host.position, draws)
            for host, (image, match) in zip(hosts, members, strict=False)
        ]
        effects = [
            each.effect for each in run_trials(trials, experiment.load, experiment.logits, score)
        ]
        return float(np.nan_to_num(effects).mean())

    # So few trials are noisy, so the cue that is most the class's own is kept whatever they say.
    rarest = max(groups, key=lambda cue: cue.rarity)
    rest = sorted((cue for cue in groups if cue is not rarest), key=merit, reverse=True)
    return [rarest, *rest[: MOST_CUES - 1]]
