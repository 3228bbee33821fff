"""Recognising a cue that has the same pixels in every image, such as a watermark or a ruler.

A network's cells are too coarse to tell a faint, thin mark from a twig, or to say where it ends.
But once its examples are aligned, the edges of their pictures cancel and its own remain. That mean
is a matched filter, which needs no pass through the network.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.cues.detectors import Match, Point
from gradsight.explain.geometry import UnitBox, clipped
from gradsight.explain.state import allow_interrupt

_LARGEST_SIDE = 256  # A larger input is pooled, which bounds time and memory.
_BRIGHTNESS = 0.25  # The weight of a step in brightness. Photos have far fewer steps in colour.
_STARTS = 3  # Examples that are each tried as the first template.
_ROUNDS = 2
_SHARE_OF_PEAK = 0.1  # A pixel is part of a stamp from this share of the best agreement,
_ABOVE_CHANCE = 2.5  # and from this many times the agreement that chance reaches.
_LARGEST_AREA = 0.2  # Of the input, which leaves room for a control beside it.

# These are shares of the input's side.
_FIRST_REACH = 0.12  # Of a first template, around the place at which the cue was seen.
_DRIFT = 0.3  # From that place to where the cue's pixels may be.
_GAP = 0.08  # Between the parts of one mark, such as its words.


@dataclass(frozen=True)
class Edges:
    """Images' steps from each pixel to the next, across and down, relative to those around them."""

    steps: Tensor  #: (N, 2C, H, W).

    @classmethod
    def of(cls, inputs: Tensor) -> Self:
        """Compute the edges of (N, C, H, W) inputs."""
        factor = math.ceil(max(inputs.shape[2:]) / _LARGEST_SIDE)
        pixels = F.avg_pool2d(inputs.float(), factor, ceil_mode=True)
        pixels = pixels - (1 - _BRIGHTNESS) * pixels.mean(1, keepdim=True)
        across, down = F.pad(pixels.diff(dim=3), (0, 1)), F.pad(pixels.diff(dim=2), (0, 0, 0, 1))
        steps = torch.cat([across, down], 1)
        energy = F.avg_pool2d(steps.square().sum(1, keepdim=True), 3, 1, 1)
        # Without this floor, the noise of flat ground would count as much as an edge.
        floor = energy.flatten(1).median(1).values.view(-1, 1, 1, 1) + 1e-6
        return cls(steps / (energy + floor).sqrt())

    @property
    def size(self) -> tuple[int, int]:
        return self.steps.shape[2], self.steps.shape[3]

    def correlated(self, templates: Tensor) -> Tensor:
        """Compute the (N, H, W) products with a template at every shift, which wraps around.

        There is one (2C, h, w) template for all images, or one for each.
        """
        spectra = torch.fft.rfft2(templates, self.size)
        products: Tensor = torch.fft.irfft2((self._spectra * spectra.conj()).sum(1), self.size)
        return products

    @cached_property
    def _spectra(self) -> Tensor:
        spectra: Tensor = torch.fft.rfft2(self.steps)
        return spectra


@dataclass(frozen=True)
class Stamp:
    """The mean edges of a cue's aligned examples, which match it with a strength of about 1."""

    template: Tensor  #: (2C, h, w), as large as the cue.

    @classmethod
    def learnt(cls, edges: Edges, places: Mapping[int, Point]) -> Self | None:
        """Learn from images that have a cue near these places, if they agree on a small region."""
        examples = _aligned_examples(edges, places)
        own = _own_pixels(_agreement(examples))
        if not own.any():
            return None
        ((rows, columns),) = scipy.ndimage.find_objects(own.int().numpy())
        if own[rows, columns].numel() > _LARGEST_AREA * own.numel():
            return None
        return cls((examples.mean(0) * own)[:, rows, columns].clone())

    def matches(self, edges: Edges) -> list[Match]:
        likeness = edges.correlated(self.template) / self.template.square().sum()
        return [self._match(each) for each in likeness]

    def _match(self, likeness: Tensor) -> Match:
        (height, width), (tall, wide) = likeness.shape, self.template.shape[1:]
        # From here on a place is the template's middle, so that a cue may cross any border.
        likeness = likeness.roll((tall // 2, wide // 2), (0, 1))
        row, column = divmod(int(likeness.argmax()), width)
        top, left = row - tall // 2, column - wide // 2
        box = UnitBox(left / width, top / height, (left + wide) / width, (top + tall) / height)
        away = likeness.roll((tall - row, wide - column), (0, 1))
        away[: 2 * tall, : 2 * wide] = 0
        return Match(
            strength=float(likeness.max()),
            peak=((column + 0.5) / width, (row + 0.5) / height),
            box=clipped(box, UnitBox(0, 0, 1, 1)),
            rival=float(away.max()),
        )


def _aligned_examples(edges: Edges, places: Mapping[int, Point]) -> Tensor:
    """Shift the images' edges so that the cue is at one place in all of them, near the middle."""
    height, width = edges.size
    shifts = [(int((0.5 - y) * height), int((0.5 - x) * width)) for x, y in places.values()]
    centred = Edges(_rolled(edges.steps[list(places)], shifts))
    allowed = torch.fft.ifftshift(_middle(edges.size, _DRIFT))

    def aligned(templates: Tensor) -> Tensor:
        allow_interrupt()
        best = (centred.correlated(templates) * allowed).flatten(1).argmax(1).tolist()
        return _rolled(centred.steps, [(-(n // width), -(n % width)) for n in best])

    def realigned(examples: Tensor, reach: float) -> Tensor:
        # An example is left out of its own template, or it would always stay where it is.
        weights = _agreement(examples).relu() * _middle(edges.size, reach)
        return aligned((examples.sum(0) - examples) * weights)

    first = _middle(edges.size, _FIRST_REACH)
    tries = (realigned(aligned(one * first), 1.5 * _FIRST_REACH) for one in centred.steps[:_STARTS])
    examples = max(tries, key=lambda each: float(_agreement(each).relu().square().sum()))
    for _ in range(_ROUNDS):
        examples = realigned(examples, 0.5)
    return examples


def _agreement(examples: Tensor) -> Tensor:
    """Sum the products of different examples at each pixel, which is about 0 where they differ."""
    products = examples.sum(0).square().sum(0) - examples.square().sum((0, 1))
    return F.avg_pool2d(products[None], 3, 1, 1)[0]


def _own_pixels(agreement: Tensor) -> Tensor:
    """Mark the largest cluster of the pixels on which the examples agree."""
    chance = -agreement.quantile(0.001)  # Only chance makes examples disagree.
    agreed = (agreement > max(_SHARE_OF_PEAK * agreement.max(), _ABOVE_CHANCE * chance)).numpy()
    joined = scipy.ndimage.maximum_filter(agreed, math.ceil(_GAP * max(agreed.shape)))
    labels, _ = scipy.ndimage.label(joined)
    largest = np.bincount(labels[agreed], minlength=1).argmax()
    return torch.from_numpy(agreed & (labels == largest))


def _middle(size: tuple[int, int], reach: float) -> Tensor:
    """Mark the pixels that are within this share of the side from the middle, on both axes."""
    rows, columns = ((torch.arange(side) - side // 2).abs() <= reach * side for side in size)
    return rows[:, None] & columns


def _rolled(steps: Tensor, shifts: list[tuple[int, int]]) -> Tensor:
    return torch.stack([one.roll(shift, (1, 2)) for one, shift in zip(steps, shifts, strict=True)])
