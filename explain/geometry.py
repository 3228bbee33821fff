"""Boxes, and how a network's input lies on its picture.

A box lists its low edge on each axis, and then its high edges. The functions here take any number
of axes, so a volume needs only a box type of its own.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar


class PixelBox(NamedTuple):
    """A rectangle in pixels, from the top left corner of an upright image."""

    left: float
    top: float
    right: float
    bottom: float


class UnitBox(NamedTuple):
    """A rectangle in fractions of an image's sides, from 0 to 1."""

    left: float
    top: float
    right: float
    bottom: float


Box = TypeVar("Box", PixelBox, UnitBox)


def spans(box: Sequence[float]) -> list[tuple[float, float]]:
    """Pair the low and the high edge of each axis."""
    axes = len(box) // 2
    return list(zip(box[:axes], box[axes:], strict=True))


def area(box: Box) -> float:
    return math.prod(high - low for low, high in spans(box))


def clipped(box: Box, bounds: Box) -> Box:
    """Move each edge that lies outside `bounds` onto them."""
    limits = zip(box, spans(bounds) * 2, strict=True)
    return type(box)(*(float(min(max(edge, low), high)) for edge, (low, high) in limits))


def overlap(first: Box, second: Box) -> float:
    """Compute the fraction of the smaller box that lies in the other."""
    return area(clipped(first, second)) / min(area(first), area(second))


def scaled(box: Sequence[float], factors: Sequence[float]) -> PixelBox:
    """Multiply each axis by its factor. For a `UnitBox`, those are the image's sides."""
    return PixelBox(*_mapped(box, [0] * len(factors), factors))


@dataclass(frozen=True)
class Region:
    """What the model saw, in the image's pixels. It reaches outside an image that was padded.

    The input's first column lies at `left`, and its last at `left + width`. So the width is
    negative for an input that is mirrored, and so is the height for one that is upside down.
    """

    left: float
    top: float
    width: float
    height: float

    @property
    def flipped_axes(self) -> tuple[int, ...]:
        """The axes of an (H, W) map that run against the image's."""
        return tuple(axis for axis, side in enumerate((self.height, self.width)) if side < 0)

    def unflipped(self) -> "Region":
        """Give the same part of the image, for a map that has been flipped along `flipped_axes`."""
        left, top, *_ = self.to_pixels(UnitBox(0, 0, 1, 1))
        return Region(left, top, abs(self.width), abs(self.height))

    def to_pixels(self, box: UnitBox) -> PixelBox:
        """Convert a box in fractions of the region to the image's pixels."""
        return PixelBox(*_mapped(box, (self.left, self.top), (self.width, self.height)))

    def to_unit(self, box: PixelBox) -> UnitBox:
        """Convert a box in the image's pixels to fractions of the region."""
        return UnitBox(*_unmapped(box, (self.left, self.top), (self.width, self.height)))


@dataclass(frozen=True)
class Frame:
    """How one input lies on its upright picture."""

    region: Region
    picture: tuple[int, int]  #: Width and height.
    size: tuple[int, int]  #: The input's height and width.

    @classmethod
    def plain(cls, height: int, width: int) -> Self:
        """Make the frame of an input that is its own picture."""
        return cls(Region(0, 0, width, height), (width, height), (height, width))

    @property
    def pixel(self) -> tuple[float, float]:
        """An input pixel's width and height on the picture."""
        return abs(self.steps[0]), abs(self.steps[1])

    @property
    def steps(self) -> tuple[float, float]:
        """The same, but negative along an axis that is flipped."""
        return self.region.width / self.size[1], self.region.height / self.size[0]

    @property
    def seen(self) -> PixelBox:
        """The part of the picture that the input shows."""
        return self.to_picture(PixelBox(0, 0, self.size[1], self.size[0]))

    def to_picture(self, box: PixelBox) -> PixelBox:
        """Convert a box on the input to one on the picture, and clip it to that."""
        moved = PixelBox(*_mapped(box, (self.region.left, self.region.top), self.steps))
        return clipped(moved, PixelBox(0, 0, *self.picture))

    def cells(self, box: PixelBox) -> tuple[slice, slice]:
        """Find the input's rows and columns whose centres lie in a box within `seen`.

        There is always at least one of each.
        """
        across, down = spans(_unmapped(box, (self.region.left, self.region.top), self.steps))
        height, width = self.size
        return _centres_between(*down, height), _centres_between(*across, width)


def _mapped(edges: Iterable[float], origin: Sequence[float], steps: Sequence[float]) -> list[float]:
    axes = list(zip(origin, steps, strict=True))
    pairs = zip(edges, axes * 2, strict=True)
    return _low_first([start + edge * step for edge, (start, step) in pairs], steps)


def _unmapped(
    edges: Iterable[float], origin: Sequence[float], steps: Sequence[float]
) -> list[float]:
    axes = list(zip(origin, steps, strict=True))
    pairs = zip(edges, axes * 2, strict=True)
    return _low_first([(edge - start) / step for edge, (start, step) in pairs], steps)


def _low_first(edges: list[float], steps: Sequence[float]) -> list[float]:
    """Swap the two edges of each axis whose step is negative."""
    pairs = zip(spans(edges), steps, strict=True)
    lows, highs = zip(*(span[::-1] if step < 0 else span for span, step in pairs), strict=True)
    return [*lows, *highs]


def _centres_between(low: float, high: float, count: int) -> slice:
    first, end = int(low + 0.5), min(int(high + 0.5), count)
    if first < end:
        return slice(first, end)
    middle = min(int((low + high) / 2), count - 1)
    return slice(middle, middle + 1)
