"""Cutting a large picture into tiles, and blending their maps so that no seam shows.

Neighbours overlap by half. A tile's map counts fully at its centre, and not at all in its outer
eighth, where the network has seen its own padding. The weights sum to 1 at every pixel.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gradsight.app.imaging.decode import Picture
from gradsight.explain.geometry import PixelBox


@dataclass(frozen=True, eq=False)
class _Stretch:
    """A tile's place along one axis."""

    pixels: slice
    core: slice  #: The pixels that are nearer to its centre than to any other tile's.
    weights: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Tile:
    """A part of a picture. It is smaller than asked only where the whole picture is."""

    across: _Stretch
    down: _Stretch

    @property
    def box(self) -> PixelBox:
        return _box(self.across.pixels, self.down.pixels)

    @property
    def core(self) -> PixelBox:
        """The part that this tile stands for. The cores cover the picture without overlapping."""
        return _box(self.across.core, self.down.core)

    def own(self, box: PixelBox) -> PixelBox:
        """Convert a box on the picture to this tile's own pixels."""
        left, top, *_ = self.box
        return PixelBox(box.left - left, box.top - top, box.right - left, box.bottom - top)

    def cut_from(self, picture: Picture) -> Picture:
        rows, columns = self.down.pixels, self.across.pixels
        edges = columns.start, rows.start, columns.stop, rows.stop
        levels = None if picture.levels is None else picture.levels[rows, columns]
        bands = picture.bands and picture.bands.part(*edges)
        return replace(picture, image=picture.image.crop(edges), levels=levels, bands=bands)

    def blend_into(self, whole: NDArray[np.float32], values: NDArray[np.float32]) -> None:
        """Add this tile's map to the picture's. Any padding lies below it and to its right."""
        weights = np.outer(self.down.weights, self.across.weights)
        height, width = weights.shape
        whole[self.down.pixels, self.across.pixels] += weights * values[:height, :width]


@dataclass(frozen=True)
class Tiling:
    """Tiles of one size on a picture. Both sizes are a width and a height."""

    picture: tuple[int, ...]
    tile: tuple[int, ...]
    overlapping: bool = True

    def __len__(self) -> int:
        """Count the tiles without making them."""
        return (len(self._starts(0)) + 1) * (len(self._starts(1)) + 1)

    def tiles(self) -> list[Tile]:
        """List the tiles row by row."""
        columns, rows = self._stretches(0), self._stretches(1)
        return [Tile(across, down) for down in rows for across in columns]

    def _starts(self, axis: int) -> range:
        """Place all tiles but the last, which ends at the picture's edge."""
        side = self.tile[axis]
        return range(0, self.picture[axis] - side, max(1, side // 2) if self.overlapping else side)

    def _stretches(self, axis: int) -> list[_Stretch]:
        length = self.picture[axis]
        side = min(self.tile[axis], length)
        starts = [*self._starts(axis), length - side]
        borders = [0, *((a + b + side) // 2 for a, b in pairwise(starts)), length]
        windows = np.tile(_window(side) if self.overlapping else np.ones(side), (len(starts), 1))
        # No other tile reaches the picture's own edges.
        windows[0, : side // 2] = windows[-1, side // 2 :] = 1
        spans, totals = [slice(start, start + side) for start in starts], np.zeros(length)
        for pixels, window in zip(spans, windows, strict=True):
            totals[pixels] += window
        return [
            _Stretch(pixels, slice(*core), (window / totals[pixels]).astype(np.float32))
            for pixels, core, window in zip(spans, pairwise(borders), windows, strict=True)
        ]


def _window(side: int) -> NDArray[np.float64]:
    """Make a Hann window that leaves out an eighth at either end."""
    margin = side // 8
    inner = side - 2 * margin
    return np.pad(np.sin(np.pi * (np.arange(inner) + 0.5) / inner) ** 2, margin)


def _box(columns: slice, rows: slice) -> PixelBox:
    return PixelBox(columns.start, rows.start, columns.stop, rows.stop)
