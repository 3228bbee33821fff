"""Drawing a map on a volume's slices, each in its true proportions and as viewers turn it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.imaging.draw import Canvas
from gradsight.app.imaging.volumes.aligning import onto_voxels
from gradsight.explain.geometry import Region
from gradsight.models.inputs.normalisation import as_seen
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.volumes.resampling import AxisSampler
from gradsight.models.inputs.voxel_grid import DIRECTIONS, VoxelGrid, world_axis

_MOST_SLICES = 256  # Along each axis of a scan.
_FRAME_SIDE = 320
_SHOWN_PERCENTILES = (0.5, 99.5)
#: By the body's axis that it cuts: a plane's name, and the directions down and to the right on it.
#: The patient's left is on the right, as radiologists have it.
_PLANES = (("sagittal", "I", "P"), ("coronal", "I", "L"), ("axial", "P", "L"))


@dataclass(frozen=True)
class GrayVolume:
    """An upright volume in gray, with few enough voxels to draw, and the model's region on it."""

    gray: NDArray[np.uint8]
    grid: VoxelGrid
    region: Region  #: In the upright volume's own voxels.
    frames: NDArray[np.intp] | None = None  #: Of a clip, the frames that `gray` has.
    asked: NDArray[np.bool_] | None = None  #: The input's voxels that a question is about.

    @classmethod
    def of_scan(
        cls,
        samples: NDArray[Any],
        window: tuple[float, float] | None,
        grid: VoxelGrid,
        region: Region,
    ) -> Self:
        """Take one channel as its file has it. `window` is the values of black and of white."""
        values = grid.upright(samples)
        for axis in np.argsort(-np.abs(values.strides)):
            if values.shape[axis] > _MOST_SLICES:
                values = values[(slice(None),) * axis + (_spread(values.shape[axis]),)]
        return cls((255 * _windowed(values, window)).round().astype(np.uint8), grid, region)

    @staticmethod
    def frame_of(picture: Image.Image) -> NDArray[np.uint8]:
        """Reduce a clip's frame to what is kept of it."""
        gray = picture.convert("L")
        gray.thumbnail((_FRAME_SIDE, _FRAME_SIDE), Image.Resampling.BILINEAR)
        return np.asarray(gray)

    def indices(self, axis: int) -> NDArray[np.intp]:
        """Give the place in the upright volume of each slice of `gray` along an axis."""
        if axis == 0 and self.frames is not None:
            return self.frames
        return _spread(self.grid.upright_shape[axis])

    def planes(self) -> list["Plane"]:
        """List the ways to slice it, with the usual one first."""
        if self.frames is not None:
            return [Plane(self, 0)]
        planes = [Plane(self, axis) for axis in range(3)]
        return sorted(planes, key=lambda plane: plane.name)


@dataclass(frozen=True)
class Plane:
    """The slices across one upright axis of a volume. They are counted as its `gray` has them."""

    volume: GrayVolume
    axis: int

    @property
    def name(self) -> str:
        if letters := self._letters():
            return _PLANES[world_axis(letters[self.axis])][0]
        return "slice" if self.volume.frames is None else "frame"

    @property
    def file_axis(self) -> int:
        return self.volume.grid.axes[self.axis]

    @property
    def file_indices(self) -> list[int]:
        """The index of each slice in the file."""
        grid, indices = self.volume.grid, self.volume.indices(self.axis)
        last = grid.shape[self.file_axis] - 1
        found: list[int] = (last - indices if grid.flipped[self.axis] else indices).tolist()
        return found

    @property
    def edges(self) -> str:
        """The body's directions at a slice's left, top, right and bottom, if they are known."""
        if not (letters := self._letters()):
            return ""
        _, down, right = _PLANES[world_axis(letters[self.axis])]
        return _opposite(right) + _opposite(down) + right + down

    def strengths(self, saliency: NDArray[np.float32], *, signed: bool) -> NDArray[np.float32]:
        """Give each slice's sum of the map's squares, from 0 to 1, or -1 if it was not seen."""
        values = np.nan_to_num(saliency, nan=0, posinf=0, neginf=0).astype(np.float64)
        squares = np.square(values if signed else values - values.min())
        sums = squares.sum(self._other_axes)
        sampler = self._sampler(len(sums)).part(self.volume.indices(self.axis))
        found = sampler.apply(sums / (sums.max() or 1), 0, outside=np.nan)
        return np.nan_to_num(found / (np.nan_to_num(found).max() or 1), nan=-1)

    def image(self, place: int, side: int) -> Image.Image:
        """Draw a slice. The volume's longest side would be `side` pixels long."""
        return self._turned(self._gray(place, side))

    def drawn(
        self, place: int, side: int, levels: NDArray[np.uint8], *, signed: bool, bare: bool
    ) -> Image.Image:
        """Draw a map's `levels` over a slice, or with `bare` as a heat map."""
        volume, (down, across) = self.volume, self._other_axes
        index = volume.indices(self.axis)[place : place + 1]
        sampler = self._sampler(levels.shape[self.axis]).part(index)
        gray = self._gray(place, side)
        if not sampler.inside[0]:
            return self._turned(Canvas.unseen(gray, signed=signed, bare=bare))

        def cut(values: NDArray[Any]) -> NDArray[np.float32]:
            return sampler.apply(values, self.axis, 0).squeeze(self.axis)

        origin, sides, shape = volume.region.origin, volume.region.sides, volume.grid.upright_shape
        region = Region(origin[2 - across], origin[2 - down], sides[2 - across], sides[2 - down])
        size, heat = (shape[across], shape[down]), cut(levels).round().astype(np.uint8)
        canvas = Canvas.of_shrunk(gray, size, region)
        if bare:
            return self._turned(canvas.heatmap_of_levels(heat, signed=signed))
        asked = None if volume.asked is None else cut(volume.asked) >= 0.5
        return self._turned(canvas.marked(size, None, asked).overlay_of_levels(heat, signed=signed))

    @property
    def _other_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(3) if axis != self.axis)

    def _sampler(self, cells: int) -> AxisSampler:
        volume = self.volume
        is_a_seen_frame = volume.frames is not None and cells <= volume.grid.shape[0]
        interpolation = "nearest" if is_a_seen_frame else None
        return onto_voxels(cells, volume.region, volume.grid, self.axis, interpolation)

    def _gray(self, place: int, side: int) -> Image.Image:
        grid = self.volume.grid
        extents = np.multiply(grid.shape, grid.spacing or 1)[list(grid.axes)]
        longest = extents.max() if self.volume.frames is None else extents[1:].max()
        height, width = (max(1, round(side * extents[a] / longest)) for a in self._other_axes)
        gray = Image.fromarray(self.volume.gray.take(place, self.axis))
        return gray.resize((width, height), Image.Resampling.BILINEAR)

    def _letters(self) -> str:
        """The direction in which each upright axis grows, if that is known."""
        grid = self.volume.grid
        if grid.orientation is None:
            return ""
        own = (grid.orientation[axis] for axis in grid.axes)
        pairs = zip(own, grid.flipped, strict=True)
        return "".join(_opposite(letter) if flipped else letter for letter, flipped in pairs)

    def _turned(self, picture: Image.Image) -> Image.Image:
        if not (letters := self._letters()):
            return picture
        _, wanted_down, wanted_right = _PLANES[world_axis(letters[self.axis])]
        down, right = (letters[axis] for axis in self._other_axes)
        if world_axis(down) != world_axis(wanted_down):
            picture, down, right = picture.transpose(Image.Transpose.TRANSPOSE), right, down
        if down != wanted_down:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        if right != wanted_right:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return picture


def shown(inputs: NDArray[np.float32], spec: InputSpec) -> NDArray[np.float32]:
    """Give a network's (C, D, H, W) input as (D, H, W, 3) colours from 0 to 1, for people."""
    if not spec.is_scan:
        return as_seen(np.moveaxis(inputs, 0, 1), spec)
    return _windowed(inputs[spec.displayed[0]], None)[..., None].repeat(3, -1)


def _windowed(values: NDArray[Any], window: tuple[float, float] | None) -> NDArray[np.float32]:
    levels = np.nan_to_num(values.astype(np.float32, order="C"), copy=False, posinf=0, neginf=0)
    low, high = window or np.percentile(
        levels.ravel()[:: 1 + levels.size // 2**18 * 2], _SHOWN_PERCENTILES
    )
    if low == high:
        low, high = levels.min(), levels.max()
    levels -= low
    levels /= (high - low) or 1
    return levels.clip(0, 1, out=levels)


def _spread(count: int) -> NDArray[np.intp]:
    kept = min(count, _MOST_SLICES)
    return ((np.arange(kept) + 0.5) * count / kept).astype(np.intp)


def _opposite(letter: str) -> str:
    return DIRECTIONS[world_axis(letter)].replace(letter, "")
