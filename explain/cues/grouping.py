"""From the places that push a class in its images to a few detectors, one for each cue."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.cues.detectors import (
    Detector,
    Match,
    Point,
    least_strength,
    offset_to_middle,
    smoothed,
)
from gradsight.explain.cues.stamps import Edges, Stamp
from gradsight.explain.geometry import UnitBox, overlap
from gradsight.explain.state import allow_interrupt

FEWEST_IMAGES = 4  #: That must share a cue for it to be formed.
_PEAKS = 4  # Of each image at each depth.
_QUERIES = 16  # Images whose every cell is looked for in the others.
_SEEDS = 5  # That go on from each depth, for each way of ranking them.
_CANDIDATES = 4  # Likewise, of the groups.
_ROUNDS = 3
_MOST_UNLIKE = 0.5  # Two groups are one cue if they meet on half of the smaller one's images.
_STAMP_EXAMPLES = 14
_STAMP_LEADS = (2, 4)  # By round, the least ratio of a stamp's typical strength to its rivals'.
_STAMP_REACH = 0.9  # A stamp replaces a group if it has this many members for each sure member.
_SURE = 0.75  # A member is sure from this share of its group's typical strength.


@dataclass(frozen=True)
class Examples:
    """A class's images, and some of other classes. Each sequence has an entry for each depth."""

    descriptors: Sequence[Tensor]  #: (N, h, w, C).
    pushes: Sequence[Tensor]  #: (N, h, w).
    others: Sequence[Tensor]  #: (M, h, w, C), where M may be 0.
    edges: Edges  #: Of the N images and then of the M.


@dataclass(frozen=True)
class Group:
    """A cue among the images that formed it. `members` has its place in those that have it."""

    detector: Detector | Stamp
    members: dict[int, Match]
    typical: float  #: The median member's strength.
    push: float  #: The members' mean push inside their boxes.
    clarity: float  #: How far `typical` stands above what the same images reach elsewhere.
    rarity: float  #: How far it stands above what other classes' images reach.


def find_groups(examples: Examples) -> list[Group]:
    """The distinct things that recur in a class, and push it most or are most its own.

    The second kind is needed because a transformer's gradient can have the wrong sign on a cue.
    """
    if len(examples.pushes[0]) < FEWEST_IMAGES:
        return []
    depths = zip(examples.descriptors, examples.pushes, examples.others, strict=True)
    grown = (_grown(seed, examples) for depth in depths for seed in _seeds(*depth))
    groups = _distinct([group for group in grown if group and group.clarity > 0])
    chosen: dict[int, Group] = {}
    for merits in ([g.push * g.clarity for g in groups], [g.rarity for g in groups]):
        weighted = np.multiply(merits, [len(group.members) ** 0.5 for group in groups])
        best = np.argsort(-weighted, kind="stable")[:_CANDIDATES]
        chosen |= {int(place): groups[place] for place in best if weighted[place] > 0}
    return _with_stamps([_centred(group, examples) for group in chosen.values()], examples)


def _seeds(descriptors: Tensor, pushes: Tensor, others: Tensor) -> Iterator[dict[int, Point]]:
    """Sets of alike places at one depth. Each starting cell gathers its nearest, one an image."""
    count, height, width = pushes.shape
    cells, pushes = descriptors.flatten(1, 2), smoothed(pushes[:, None])[:, 0]
    size = max(FEWEST_IMAGES, count // 7)
    is_peak = pushes == F.max_pool2d(pushes, 3, 1, 1)
    peaks = (pushes * is_peak).flatten(1).topk(_PEAKS)
    pushing = cells[torch.arange(count)[:, None], peaks.indices][peaks.values > 0]
    templates = torch.cat([pushing, _recurring(descriptors, others, size)])
    for _ in range(_ROUNDS):
        allow_interrupt()
        best = [(templates @ image.T).max(1) for image in cells]
        images = torch.stack([each.values for each in best], 1).topk(size).indices
        places = torch.stack([each.indices for each in best], 1).gather(1, images)
        members = cells[images, places]
        templates = F.normalize(members.sum(1), dim=-1)
    likeness = (F.normalize(members.sum(1, keepdim=True) - members, dim=-1) * members).sum(-1)
    # Flat ground and plain edges are alike everywhere, even in many cells of one image.
    many = max(3, height * width // 25)
    usual = torch.stack([(templates @ image.T).topk(many).values[:, -1] for image in cells], 1)
    clarity = likeness.mean(1) - usual.gather(1, images).mean(1)
    rarity = clarity.minimum(likeness.mean(1) - _reach(templates, others, size))
    push = pushes.flatten(1)[images, places].mean(1)
    taken: list[int] = []
    for merit in (clarity * push, rarity):
        most = len(taken) + _SEEDS
        for seed in merit.argsort(descending=True, stable=True).tolist():
            if len(taken) < most and not (templates[taken] @ templates[seed] > 0.5).any():
                taken.append(seed)
    for seed in taken:
        rows, columns = np.divmod(places[seed].numpy(), width)
        centres = zip((columns + 0.5) / width, (rows + 0.5) / height, strict=True)
        yield dict(zip(images[seed].tolist(), centres, strict=True))


def _recurring(descriptors: Tensor, others: Tensor, size: int) -> Tensor:
    """The cells of a few images that the class's other images match best, and other classes not."""
    step = 1 + descriptors.shape[1] // 20  # On a fine grid, neighbours share most of their cells.
    found = []
    for number, image in enumerate(descriptors[:_QUERIES]):
        allow_interrupt()
        queries = image[::step, ::step].flatten(0, 1)
        rest = [each for place, each in enumerate(descriptors) if place != number]
        lead = _reach(queries, rest, size - 1) - _reach(queries, others, size - 1)
        found.append(queries[lead.topk(_PEAKS).indices])
    return torch.cat(found)


def _reach(templates: Tensor, images: Iterable[Tensor], size: int) -> Tensor:
    """Each template's mean likeness in the `size` images that match it best."""
    best = [(templates @ image.flatten(0, 1).T).amax(1) for image in images]
    if not best:
        return torch.zeros(len(templates))
    return torch.stack(best, 1).topk(min(size, len(best))).values.mean(1)


def _grown(places: dict[int, Point], examples: Examples) -> Group | None:
    """Learn a detector from every depth at these places, and again from what it then finds."""
    allow_interrupt()
    for _ in range(_ROUNDS):
        detector, matches = Detector.learnt(examples.descriptors, places)
        typical = float(np.median([matches[image].strength for image in places]))
        members = _members(matches, typical)
        if len(members) < FEWEST_IMAGES:
            return None
        places = {image: match.peak for image, match in members.items()}
    return _group(detector, typical, matches, detector.matches(examples.others), examples)


def _members(matches: Sequence[Match], typical: float) -> dict[int, Match]:
    least = least_strength(typical, [match.rival for match in matches])
    return {image: match for image, match in enumerate(matches) if match.strength >= least}


def _group(
    detector: Detector | Stamp,
    typical: float,
    matches: Sequence[Match],
    others: Sequence[Match],
    examples: Examples,
) -> Group:
    """Describe a cue by its matches in the class's images and in those of other classes."""
    members = _members(matches, typical)
    pushes = [_inside(depth[n], m.box) for n, m in members.items() for depth in examples.pushes]
    usual = float(np.median([match.rival for match in matches]))
    rarity = typical - float(np.quantile([match.strength for match in others] or [usual], 0.9))
    return Group(detector, members, typical, float(np.mean(pushes)), typical - usual, rarity)


def _with_stamps(groups: Sequence[Group], examples: Examples) -> list[Group]:
    """Put a stamp in place of the groups that are one mark with the same pixels, or parts of it."""
    kept = list(groups)
    for group in sorted(groups, key=lambda group: -group.rarity):
        if not any(group is each for each in kept):
            continue
        if (stamped := _stamped(group, examples)) is None:
            continue
        same = {n for n, each in enumerate(kept) if _shared(stamped, each) >= 1 - _MOST_UNLIKE}
        # A stamp misses many examples of a mark that varies in size or angle.
        if all(len(stamped.members) >= _STAMP_REACH * _sure_members(kept[n]) for n in same):
            kept = [stamped, *(each for n, each in enumerate(kept) if n not in same)]
    return kept


def _sure_members(group: Group) -> int:
    return sum(match.strength >= _SURE * group.typical for match in group.members.values())


def _stamped(group: Group, examples: Examples) -> Group | None:
    """Learn a stamp from a group's strongest members, and again from what it then finds."""
    count = len(examples.pushes[0])
    for lead in _STAMP_LEADS:
        members = group.members
        best = sorted(members, key=lambda image: -members[image].strength)[:_STAMP_EXAMPLES]
        stamp = Stamp.learnt(examples.edges, {image: members[image].peak for image in best})
        if stamp is None:
            return None
        matches = stamp.matches(examples.edges)
        own, others = matches[:count], matches[count:]
        typical = float(np.median([own[image].strength for image in best]))
        is_clear = typical >= lead * np.median([match.rival for match in own])
        if not is_clear or len(_members(own, typical)) < FEWEST_IMAGES:
            return None
        group = _group(stamp, typical, own, others, examples)
    return group


def _centred(group: Group, examples: Examples) -> Group:
    assert isinstance(group.detector, Detector)
    finest, boxes = examples.descriptors[0], [match.box for match in group.members.values()]
    offset = offset_to_middle(finest[list(group.members)], boxes, examples.others[0])
    members = {image: match.moved(offset) for image, match in group.members.items()}
    return replace(group, detector=replace(group.detector, offset=offset), members=members)


def _inside(pushes: Tensor, box: UnitBox) -> float:
    """The sum over a box, of which a cell counts by the share that lies in it."""

    def covered(n: int, start: float, end: float) -> Tensor:
        return (
            torch.arange(1, n + 1).clamp(max=end * n) - torch.arange(n).clamp(min=start * n)
        ).relu()

    height, width = pushes.shape
    return float(
        covered(height, box.top, box.bottom) @ pushes @ covered(width, box.left, box.right)
    )


def _distinct(groups: list[Group]) -> list[Group]:
    """Of the groups that mark the same places, the clearest."""
    if len(groups) < 2:
        return groups
    unlike = [1 - _shared(first, second) for first, second in combinations(groups, 2)]
    tree = scipy.cluster.hierarchy.linkage(np.array(unlike), "average")
    clusters = scipy.cluster.hierarchy.fcluster(tree, _MOST_UNLIKE, "distance")
    return [
        max(
            (group for group, own in zip(groups, clusters, strict=True) if own == cluster),
            key=lambda group: (group.clarity + group.rarity) * len(group.members) ** 0.5,
        )
        for cluster in np.unique(clusters)
    ]


def _shared(first: Group, second: Group) -> float:
    """On how many images they overlap, or lie close at a fixed offset, as parts of a mark do."""
    both = sorted(first.members.keys() & second.members.keys())
    if not both:
        return 0.0
    pairs = [(first.members[image], second.members[image]) for image in both]
    offsets = np.array([np.subtract(one.peak, other.peak) for one, other in pairs])
    usual = np.median(offsets, 0)
    steady = (np.abs(offsets - usual).max(1) <= 0.06) & (np.abs(usual).max() <= 0.25)
    met = steady | np.array([overlap(one.box, other.box) > 0.25 for one, other in pairs])
    return float(met.sum()) / min(len(first.members), len(second.members))
