"""Comparing a picture with the input that a transform made of it, on one coarse grid."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.explain.geometry import Frame, PixelBox, Region
from gradsight.models.inputs.transforms.calling import Planes

_MOST_CELLS = 96
_FEWEST_CELLS = 12
_LEAST_DETAIL = 1 / 255

Floats = NDArray[np.float64]


class CommonPart(NamedTuple):
    """The part that both a picture and an input show, the picture's way up."""

    picture: Floats  #: (h, w, 3) from 0 to 1. Each cell is the mean of its pixels.
    sampled: Floats  #: The same, but each cell is one of its pixels.
    values: Floats  #: (h, w, C), of the input.

    @classmethod
    def of(cls, picture: Image.Image, planes: Planes, region: Region) -> Self:
        frame = Frame(region.unflipped(), picture.size, (planes.shape[1], planes.shape[2]))
        rows, columns = frame.cells(frame.seen)
        box = frame.to_picture(PixelBox(columns.start, rows.start, columns.stop, rows.stop))
        part = np.flip(np.moveaxis(planes, 0, -1), region.flipped_axes)[rows, columns]
        cell = max(1, max(part.shape[:2]) / _MOST_CELLS, 1 / min(frame.pixel))
        grid = max(1, round(part.shape[1] / cell)), max(1, round(part.shape[0] / cell))
        bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(part, -1, 0))
        values = np.stack([np.asarray(band.resize(grid, Image.Resampling.BOX)) for band in bands])
        means, samples = (
            np.asarray(picture.resize(grid, resample, box).convert("RGB")) / 255
            for resample in (Image.Resampling.BOX, Image.Resampling.NEAREST)
        )
        return cls(means, samples, np.moveaxis(values, 0, -1).astype(np.float64))

    def is_misplaced(self) -> bool:
        """Tell whether the input's edges plainly lie elsewhere than the picture's.

        A picture proves nothing if it has no detail, or mostly such as is finer than the grid.
        """
        if min(self.picture.shape[:2]) < _FEWEST_CELLS:
            return False
        own, seen = _edges(self.picture), _edges(np.nan_to_num(self.values))
        if own.std() < max(_LEAST_DETAIL, _edges(self.sampled).std() / 2):
            return False
        shifts = [(down, right) for down in (-2, 0, 2) for right in (-2, 0, 2)]
        fits = {shift: _explained(np.roll(own, shift, (0, 1)), seen) for shift in shifts}
        return fits[0, 0] < max(0.2, 0.8 * max(fits.values()))


def _edges(values: Floats) -> Floats:
    """Give the differences across two cells, down and right, stacked along the first axis."""
    down, right = values[2:, 1:-1] - values[:-2, 1:-1], values[1:-1, 2:] - values[1:-1, :-2]
    return np.concatenate([down - down.mean((0, 1)), right - right.mean((0, 1))])


def _explained(colours: Floats, channels: Floats) -> float:
    """Give the share of the best channel's variance that a mix of the colours explains."""
    known, wanted = (each.reshape(-1, each.shape[-1]) for each in (colours, channels))
    fitted = known @ np.linalg.lstsq(known, wanted, rcond=None)[0]
    return float(((fitted**2).sum(0) / ((wanted**2).sum(0) + 1e-30)).max())
