"""A volume as its file has it, and how its axes are turned to become the network's."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.geometry import Region

#: The letters of the negative and the positive direction along NIfTI's x, y and z.
DIRECTIONS = ("LR", "PA", "IS")


def world_axis(letter: str) -> int:
    """Give the axis, among NIfTI's x, y and z, along which a direction such as "A" runs."""
    return next(axis for axis, letters in enumerate(DIRECTIONS) if letter in letters)


def is_orientation(codes: object) -> bool:
    """Tell whether it is three letters such as "RAS", one for each of the body's axes."""
    if not isinstance(codes, str) or len(codes) != 3:
        return False
    return all(set(letters) & set(codes) for letters in DIRECTIONS)


@dataclass(frozen=True)
class Volume:
    """A scan's values, in the units and the axis order of its file."""

    samples: NDArray[Any]  #: (C, ...) with three more axes, in any order in memory.
    spacing: tuple[float, ...] | None = None  #: Millimetres along each of those axes.
    affine: NDArray[np.float64] | None = None  #: From a voxel's indices to millimetres in RAS.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape[1:]

    @property
    def orientation(self) -> str | None:
        """The direction of the body that is closest to that in which each axis grows."""
        if self.affine is None:
            return None
        cosines, axes = _closest_axes(self.affine)
        return "".join(DIRECTIONS[to][int(cosines[to, n] > 0)] for n, to in enumerate(axes))

    @property
    def obliquity(self) -> float:
        """The largest angle between an axis and its direction in `orientation`, in degrees."""
        if self.affine is None:
            return 0.0
        cosines, axes = _closest_axes(self.affine)
        return float(np.degrees(np.arccos(np.abs(cosines[axes, range(3)]).min().clip(0, 1))))


def _closest_axes(affine: NDArray[np.float64]) -> tuple[NDArray[np.float64], tuple[int, ...]]:
    cosines = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    axes = max(permutations(range(3)), key=lambda each: np.abs(cosines[each, range(3)]).sum())
    return cosines, axes


@dataclass(frozen=True)
class VoxelGrid:
    """A file's voxels, and how they are turned upright: into the order of the network's axes."""

    shape: tuple[int, ...]  #: In the file's own axis order.
    axes: tuple[int, ...] = (0, 1, 2)  #: The file's axis that becomes each of D, H and W.
    flipped: tuple[bool, ...] = (False, False, False)  #: Whether each of those is reversed.
    spacing: tuple[float, ...] | None = None  #: Millimetres along each of the file's axes.
    orientation: str | None = None  #: The direction in which each of the file's axes grows.

    @classmethod
    def of(cls, volume: Volume, orientation: str | None) -> Self:
        """Turn a volume to `orientation`. It stays as it is unless both have one."""
        own = volume.orientation
        if own is None or orientation is None or not is_orientation(orientation):
            return cls(volume.shape, spacing=volume.spacing, orientation=own)
        places = [world_axis(letter) for letter in own]
        axes = tuple(places.index(world_axis(letter)) for letter in orientation)
        flipped = tuple(own[axis] != letter for axis, letter in zip(axes, orientation, strict=True))
        return cls(volume.shape, axes, flipped, volume.spacing, own)

    @property
    def upright_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def upright(self, values: NDArray[Any]) -> NDArray[Any]:
        """View an array that has the file's three axes in the network's order."""
        return np.flip(values.transpose(self.axes), self._flipped_axes)

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `upright`."""
        return np.flip(values, self._flipped_axes).transpose(np.argsort(self.axes))

    def stored_region(self, region: Region) -> Region:
        """Convert a region of the upright volume to one along the file's own axes."""
        origin, sides = np.array(region.origin[::-1]), np.array(region.sides[::-1])
        origin = np.where(self.flipped, self.upright_shape - origin - sides, origin)
        order = np.argsort(self.axes)[::-1]
        return Region.of(origin[order].tolist(), sides[order].tolist())

    @property
    def _flipped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, is_flipped in enumerate(self.flipped) if is_flipped)
