"""Boxes, and how a network's input lies on its picture.

A box lists its low edge on each axis, and then its high edges. Boxes, regions and pictures have
their axes in the order x, y and, for a volume, z. That is the reverse of a tensor's (D, H, W).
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


class VoxelBox(NamedTuple):
    """A block of a volume, in voxels. `front` and `back` are along its slices or frames."""

    left: float
    top: float
    front: float
    right: float
    bottom: float
    back: float


Box = TypeVar("Box", bound=PixelBox | UnitBox | VoxelBox)


def box_of(edges: Sequence[float]) -> PixelBox | VoxelBox:
    """Make a rectangle of four edges, or a block of six."""
    return VoxelBox(*edges) if len(edges) == len(VoxelBox._fields) else PixelBox(*edges)


def spans(box: Sequence[float]) -> list[tuple[float, float]]:
    """Pair the low and the high edge of each axis."""
    axes = len(box) // 2
    return list(zip(box[:axes], box[axes:], strict=True))


def area(box: Sequence[float]) -> float:
    """Compute a rectangle's area, or a block's volume."""
    return math.prod(high - low for low, high in spans(box))


def clipped(box: Box, bounds: Sequence[float]) -> Box:
    """Move each edge that lies outside `bounds` onto them."""
    limits = zip(box, spans(bounds) * 2, strict=True)
    return _like(box, [float(min(max(edge, low), high)) for edge, (low, high) in limits])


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

    @staticmethod
    def of(origin: Sequence[float], sides: Sequence[float]) -> "Region":
        """Make the region of two axes, or the `VolumeRegion` of three."""
        plane = (*origin[:2], *sides[:2])
        return VolumeRegion(*plane, *origin[2:], *sides[2:]) if origin[2:] else Region(*plane)

    @property
    def origin(self) -> tuple[float, ...]:
        return self.left, self.top

    @property
    def sides(self) -> tuple[float, ...]:
        return self.width, self.height

    @property
    def flipped_axes(self) -> tuple[int, ...]:
        """The axes of an (H, W) or a (D, H, W) map that run against the image's."""
        return tuple(axis for axis, side in enumerate(self.sides[::-1]) if side < 0)

    def unflipped(self) -> "Region":
        """Give the same part of the image, for a map that has been flipped along `flipped_axes`."""
        lows = [start + min(side, 0) for start, side in zip(self.origin, self.sides, strict=True)]
        return Region.of(lows, [abs(side) for side in self.sides])

    def to_pixels(self, box: UnitBox) -> PixelBox:
        """Convert a box in fractions of the region to the image's pixels."""
        return PixelBox(*_mapped(box, self.origin, self.sides))

    def to_unit(self, box: PixelBox) -> UnitBox:
        """Convert a box in the image's pixels to fractions of the region."""
        return UnitBox(*_unmapped(box, self.origin, self.sides))


@dataclass(frozen=True)
class VolumeRegion(Region):
    """What the model saw of a volume or a clip. Its first slice or frame lies at `front`."""

    front: float
    depth: float

    @property
    def origin(self) -> tuple[float, ...]:
        return self.left, self.top, self.front

    @property
    def sides(self) -> tuple[float, ...]:
        return self.width, self.height, self.depth


@dataclass(frozen=True)
class Frame:
    """How one input lies on its upright picture, or on its volume."""

    region: Region
    picture: tuple[int, ...]  #: Width and height, and then a volume's depth.
    size: tuple[int, ...]  #: The input's (H, W) or (D, H, W).

    @classmethod
    def plain(cls, *size: int) -> Self:
        """Make the frame of an input of this (H, W) or (D, H, W) that is its own picture."""
        return cls(Region.of([0] * len(size), size[::-1]), size[::-1], size)

    @property
    def pixel(self) -> tuple[float, ...]:
        """An input pixel's sides on the picture, in the order of `picture`."""
        return tuple(abs(step) for step in self.steps)

    @property
    def steps(self) -> tuple[float, ...]:
        """The same, but negative along an axis that is flipped."""
        pairs = zip(self.region.sides, self.size[::-1], strict=True)
        return tuple(side / count for side, count in pairs)

    @property
    def seen(self) -> PixelBox | VoxelBox:
        """The part of the picture that the input shows."""
        return self.to_picture(_from_the_origin(self.size[::-1]))

    def to_picture(self, box: Box) -> Box:
        """Convert a box on the input to one on the picture, and clip it to that."""
        moved = _like(box, _mapped(box, self.region.origin, self.steps))
        return clipped(moved, _from_the_origin(self.picture))

    def to_input(self, box: Box) -> Box:
        """Convert a box on the picture to one on the input, and clip it to that."""
        moved = _like(box, _unmapped(box, self.region.origin, self.steps))
        return clipped(moved, _from_the_origin(self.size[::-1]))

    def cells(self, box: Sequence[float]) -> tuple[slice, ...]:
        """Find the input's pixels whose centres lie in a box within `seen`, as an index of it.

        There is always at least one along each axis.
        """
        on_input = spans(_unmapped(box, self.region.origin, self.steps))
        axes = zip(on_input[::-1], self.size, strict=True)
        return tuple(_centres_between(low, high, count) for (low, high), count in axes)


def _like(box: Box, edges: Sequence[float]) -> Box:
    return type(box)(*edges)


def _from_the_origin(sides: Sequence[int]) -> PixelBox | VoxelBox:
    return box_of([*[0] * len(sides), *sides])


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
