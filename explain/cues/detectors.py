"""Recognising a cue in an image's features.

Features are whitened first, which turns a plain mean of examples into a linear discriminant
against ordinary image content (Hariharan et al. 2012).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.geometry import UnitBox

#: Across and down, as fractions of the network's input. So are the boxes here.
Point = tuple[float, float]

_SHRINKAGE = 0.05  # Of the mean variance, added to every direction.
_FINE_GRID = 14  # From this many cells a side, a descriptor covers 3 by 3 of them.
_REACH = 0.22  # A box ends this far from its peak, which leaves room for a control beside it.
_SHARE_OF_LEAD = 0.4
_ABOVE_RIVALS = 1.2
_MIDDLE = 0.5  # A cue's middle is that of where its examples agree by this share of their most.
_EDGE = 0.35  # A box reaches to where the likeness has fallen to this share of its peak.


def smoothed(grids: Tensor) -> Tensor:
    """(N, C, h, w) averaged over the cells that one descriptor covers."""
    if min(grids.shape[2:]) < _FINE_GRID:
        return grids
    return F.avg_pool2d(grids, 3, stride=1, padding=1, count_include_pad=False)


@dataclass(frozen=True)
class Whitening:
    """Turns one depth's features into descriptors of length 1, whose product is their likeness."""

    mean: Tensor
    matrix: Tensor

    @classmethod
    def fitted(cls, features: Tensor) -> Self:
        total, products, count = torch.zeros(()), torch.zeros(()), 0
        for part in features.split(8):
            cells = _cells(part).flatten(0, 1)
            total, products = total + cells.sum(0).double(), products + (cells.T @ cells).double()
            count += len(cells)
        mean = total / count
        variances, axes = torch.linalg.eigh(products / count - mean.outer(mean))
        floor = _SHRINKAGE * variances.mean().clamp(min=1e-20)
        return cls(mean.float(), (axes / (variances.clamp(min=0) + floor).sqrt() @ axes.T).float())

    def descriptors(self, features: Tensor) -> Tensor:
        """(N, h, w, C), from (N, C, h, w)."""
        white = F.normalize((_cells(features) - self.mean) @ self.matrix, dim=-1)
        return white.view(len(features), *features.shape[2:], -1)


@dataclass(frozen=True)
class Detector:
    """The mean descriptor of a cue's examples, at each depth.

    A depth at which they agree has a longer mean, and so more of a say.
    """

    templates: tuple[Tensor, ...]
    offset: Point = (0.0, 0.0)  #: From where the templates match to the middle of the cue.

    @classmethod
    def learnt(
        cls, descriptors: Sequence[Tensor], places: Mapping[int, Point]
    ) -> tuple[Self, list["Match"]]:
        """Also its match in each image, for which that image's own example is left out."""
        images, points = list(places), torch.tensor(list(places.values())).float()
        sums, templates = [], []
        for depth in descriptors:
            sides = torch.tensor([depth.shape[2], depth.shape[1]])
            columns, rows = (points * sides).long().minimum(sides - 1).T
            examples = depth[images, rows, columns]
            templates.append(examples.mean(0))
            sums.append(templates[-1].repeat(len(depth), 1))
            sums[-1][images] = (examples.sum(0) - examples) / (len(images) - 1)
        return cls(tuple(templates)), [Match.of(each) for each in _likeness(descriptors, sums)]

    def matches(self, descriptors: Sequence[Tensor]) -> list["Match"]:
        templates = [each.expand(len(descriptors[0]), -1) for each in self.templates]
        return [Match.of(each).moved(self.offset) for each in _likeness(descriptors, templates)]


@dataclass(frozen=True)
class Match:
    """A cue's best place in one image. `rival` is the best likeness away from that place."""

    strength: float
    peak: Point
    box: UnitBox
    rival: float

    @classmethod
    def of(cls, likeness: Tensor) -> Self:
        values, (height, width) = likeness.numpy(), likeness.shape
        row, column = divmod(int(values.argmax()), width)
        strength = float(values[row, column])
        labels, _ = scipy.ndimage.label(values >= strength - (1 - _EDGE) * abs(strength))
        rows, columns = scipy.ndimage.find_objects(labels)[labels[row, column] - 1]
        away = np.ones(values.shape, bool)
        away[_widened(rows, height), _widened(columns, width)] = False
        x, y = (column + 0.5) / width, (row + 0.5) / height
        left, right = max(columns.start / width, x - _REACH), min(columns.stop / width, x + _REACH)
        top, bottom = max(rows.start / height, y - _REACH), min(rows.stop / height, y + _REACH)
        rival = float(values[away].max(initial=0))
        return cls(strength, (x, y), UnitBox(left, top, right, bottom), rival)

    def moved(self, offset: Point) -> Self:
        """With its box moved. An edge on the border stays there, since the cue may reach it."""
        left, top, right, bottom = self.box
        x, y = min(max(offset[0], -left), 1 - right), min(max(offset[1], -top), 1 - bottom)
        edges = (
            edge if edge in (0, 1) else edge + shift
            for edge, shift in zip(self.box, (x, y, x, y), strict=True)
        )
        return replace(self, box=UnitBox(*edges))


def offset_to_middle(examples: Tensor, boxes: Sequence[UnitBox], others: Tensor) -> Point:
    """From the middles of a cue's boxes to that of the region in which its examples agree.

    A cell sees far, so templates may match best beside a cue. `examples` and `others` are the
    (N, h, w, C) descriptors of the finest depth, in images with the cue and of other classes.
    """
    # All images agree near the border, where features hold the network's padding.
    usual = others.mean(0) if len(others) >= len(examples) / 2 else 0
    steps = [
        torch.arange(-int(_REACH * n), int(_REACH * n) + 1) / n for n in examples.shape[2:0:-1]
    ]
    offsets = torch.stack(torch.meshgrid(*steps, indexing="xy"), -1)
    middles = torch.tensor(boxes).float().view(-1, 2, 2).mean(1)
    places = 2 * (middles[:, None, None] + offsets) - 1
    around = F.grid_sample((examples - usual).permute(0, 3, 1, 2), places, align_corners=False)
    # The sum of the products of different examples, which is about 0 where they do not agree.
    agreement = around.sum(0).square().sum(0) - around.square().sum((0, 1))
    weights = (agreement - _MIDDLE * agreement.max()).relu()
    x, y = ((weights[..., None] * offsets).sum((0, 1)) / weights.sum()).nan_to_num().tolist()
    return x, y


def least_strength(typical: float, rivals: Sequence[float]) -> float:
    """The strength from which an image has a cue. Rivals show what images reach without it."""
    usual, high = np.quantile(rivals, [0.5, 0.95])
    return float(max(usual + _SHARE_OF_LEAD * (typical - usual), _ABOVE_RIVALS * high))


def _likeness(descriptors: Sequence[Tensor], templates: Sequence[Tensor]) -> Tensor:
    """(N, h, w) at twice the finest grid, from a template for each image and depth."""
    size = [2 * side for side in descriptors[0].shape[1:3]]
    total = torch.zeros(len(descriptors[0]), 1, *size)
    for depth, template in zip(descriptors, templates, strict=True):
        cells = (depth.flatten(1, 2) @ template[:, :, None]).view(len(depth), 1, *depth.shape[1:3])
        total += F.interpolate(cells, size, mode="bilinear")
    lengths = torch.stack([template.norm(dim=1) for template in templates]).sum(0)
    return (total / lengths.clamp(min=1e-12)[:, None, None, None])[:, 0]


def _widened(span: slice, side: int) -> slice:
    return slice(max(0, span.start - side // 10), span.stop + side // 10)


def _cells(features: Tensor) -> Tensor:
    return smoothed(features.float()).flatten(2).transpose(1, 2)
