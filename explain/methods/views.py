"""Shifted and mirrored copies of an image, and the way back for their maps.

A network cuts each copy into patches at other places, so the mean of the maps is finer than the
grid, and loses what came from the grid and not from the image. A volume's slices all move
alike, each within its own plane.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Cell = tuple[float, float]  #: A grid cell's height and width in pixels.


@dataclass(frozen=True)
class View:
    down: float  #: The shift, in cells.
    right: float
    mirrored: bool

    def apply(self, images: Tensor, cell: Cell) -> Tensor:
        down, right = self.pixels(cell)
        planes = F.pad(images.flatten(1, -3), (right, 0, down, 0), mode="reflect")
        shifted = planes[..., : images.shape[-2], : images.shape[-1]].reshape(images.shape)
        return shifted.flip(-1) if self.mirrored else shifted

    def undo(self, maps: Tensor, cell: Cell) -> Tensor:
        """The maps in the image's own frame, and 0 where the shift had moved it out of view."""
        down, right = self.pixels(cell)
        maps = maps.flip(-1) if self.mirrored else maps
        return F.pad(maps[..., down:, right:], (0, right, 0, down))

    def weights(self, maps: Tensor, cell: Cell) -> Tensor:
        """(H, W) weights for the mean. They fade out where the view ends, so that no seam shows."""
        rows, columns = (
            ((side - shift - torch.arange(side).to(maps)) / max(shift, 1)).clamp(0, 1)
            for side, shift in zip(maps.shape[-2:], self.pixels(cell), strict=True)
        )
        return rows[:, None] * columns

    def pixels(self, cell: Cell) -> tuple[int, int]:
        return int(self.down * cell[0]), int(self.right * cell[1])


_SHIFTS = ((0, 0), (0.5, 0.5), (0, 0.5), (0.5, 0))
#: The image itself comes first. Mirrored views come last, since left and right may matter.
VIEWS = tuple(View(y, x, mirrored) for mirrored in (False, True) for y, x in _SHIFTS)
