"""Measured signs that a cue is a shortcut. None of them is proof."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy
import torch.nn.functional as F
from torch import Tensor

from gradsight.app.analyses.discover.experiment import Experiment, distinct
from gradsight.app.analyses.discover.finding import CueMatches
from gradsight.app.analyses.discover.record import Sign
from gradsight.explain.cues.grouping import FEWEST_IMAGES
from gradsight.explain.geometry import UnitBox, overlap

_COMPARED = 16
_SAME_PIXELS = 0.65
_NEAR = 0.08  # As a share of the side.
_MOST = 0.75


def signs_of(experiment: Experiment, cue: CueMatches) -> list[Sign]:
    """Copies of a file count once, since anything has the same pixels and place in all of them."""
    once = {experiment.by_position[each[0]].sha256: each for each in cue.sightings}
    if len(once) < FEWEST_IMAGES:
        return []
    return list(_signs(experiment, CueMatches(cue.group, list(once.values()))))


def _signs(experiment: Experiment, cue: CueMatches) -> Iterator[Sign]:
    boxes = np.array([box for _, _, box in cue.sightings])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    if (alike := _pixel_likeness(experiment, cue)) >= _SAME_PIXELS:
        text = f"Its pixels are nearly the same from image to image (correlation {alike:.2f})."
        yield Sign(name="same_pixels", value=alike, text=text)
    if (fixed := np.mean(np.abs(centres - np.median(centres, 0)).max(1) <= _NEAR)) >= _MOST:
        text = f"It is in the same place in {fixed:.0%} of its images."
        yield Sign(name="fixed_place", value=fixed, text=text)
    if (outer := np.mean(np.abs(centres - 0.5).max(1) >= 0.5 - 2 * _NEAR)) >= _MOST:
        text = f"It is at the border of what the model sees in {outer:.0%} of its images."
        yield Sign(name="at_border", value=outer, text=text)
    yield from _outside_boxes(experiment, cue)
    yield from _on_errors(experiment, cue)


def _pixel_likeness(experiment: Experiment, cue: CueMatches) -> float:
    """The median correlation of fine detail between consecutive sightings, at the best shift."""
    sightings = [(_detail(experiment.load(n)), box) for n, _, box in cue.sightings[:_COMPARED]]
    found = []
    for (image, box), (other, other_box) in pairwise(sightings):
        patch, area = _crop(image, box, 0), _crop(other, other_box, 1.5 * _NEAR)
        # The middle of a box is the likeliest to be all cue. Small patches would match by chance.
        height, width = (
            min(max(round(0.7 * a), 12), a, b) for a, b in zip(patch.shape, area.shape, strict=True)
        )
        top, left = (patch.shape[0] - height) // 2, (patch.shape[1] - width) // 2
        patch = patch[top : top + height, left : left + width]
        windows = F.unfold(area[None, None], patch.shape)[0]
        found.append(float(F.cosine_similarity(windows, patch.reshape(-1, 1), dim=0).max()))
    return float(np.median(found))


def _detail(image: Tensor) -> Tensor:
    gray = image.mean(0, keepdim=True)
    return (gray - F.avg_pool2d(gray, 3, 1, 1, count_include_pad=False))[0]


def _crop(image: Tensor, box: UnitBox, margin: float) -> Tensor:
    height, width = image.shape
    top, left = max(0, int((box[1] - margin) * height)), max(0, int((box[0] - margin) * width))
    return image[
        top : int((box[3] + margin) * height) + 1, left : int((box[2] + margin) * width) + 1
    ]


def _outside_boxes(experiment: Experiment, cue: CueMatches) -> Iterator[Sign]:
    outside = []
    for position, _, box in cue.sightings:
        photo = experiment.by_position[position]
        if objects := photo.item.boxes_on(photo.size):
            outside.append(all(overlap(photo.upright(box), o) < 0.5 for o in objects))
    if len(outside) >= FEWEST_IMAGES and (share := float(np.mean(outside))) >= _MOST:
        text = f"It lies outside the object's boxes in {share:.0%} of the images that have boxes."
        yield Sign(name="outside_boxes", value=share, text=text)


def _on_errors(experiment: Experiment, cue: CueMatches) -> Iterator[Sign]:
    """Among the images of other classes, whether those that have it are taken for this one more."""
    having = {experiment.by_position[position].sha256 for position, _, _ in cue.sightings}
    counts = np.zeros((2, 2), int)
    for photo in distinct(experiment.others(cue.group)):
        counts[int(photo.predicted != cue.group), int(photo.sha256 not in having)] += 1
    if counts[0, 0] and scipy.stats.fisher_exact(counts, "greater").pvalue < 0.01:
        text = (
            f"It is on {counts[0, 0]} of the {counts[0].sum()} images wrongly taken for this "
            f"class, and on {counts[1, 0]} of the {counts[1].sum()} other images of other classes."
        )
        yield Sign(name="on_errors", value=counts[0, 0] / counts[0].sum(), text=text)
