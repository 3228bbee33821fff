"""How far two models' maps of one image disagree, whatever size and crop each model takes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.drawing import fitted
from gradsight.explain.axes import pooled_to
from gradsight.explain.geometry import Frame, PixelBox, Region, VoxelBox, area, clipped, spans
from gradsight.models.inputs.voxel_grid import VoxelGrid

# Every image's maps are kept until the report knows which ones it shows.
_KEPT_SIDE, _KEPT_VOLUME_SIDE = 64, 32
_CELLS = 12  # On a finer grid, the grain of a gradient would count as disagreement.


@dataclass(frozen=True)
class SmallMap:
    """A map at a reduced size, scaled so that its largest magnitude is 1.

    A volume's has the axes of its file, since two models may turn that differently.
    """

    values: NDArray[np.float32]
    region: Region  #: Where it lies on the upright photo, or on the volume.
    photo: tuple[int, ...]  #: That photo's width and height, and then a volume's depth.
    signed: bool

    @classmethod
    def of(
        cls, saliency: Tensor, frame: Frame, grid: VoxelGrid | None = None, *, signed: bool
    ) -> Self:
        """Reduce a map of one channel. An unsigned one counts from its lowest value, as drawn."""
        sides = saliency.shape[1:]
        if grid is None:
            size: Sequence[int] = fitted(sides, min(_KEPT_SIDE, max(sides)))
        else:
            size = [min(side, _KEPT_VOLUME_SIDE) for side in sides]
        values = pooled_to(saliency[None].float(), size)[0, 0].cpu().numpy()
        values = values if signed else values - values.min()
        values = np.flip(values, frame.region.flipped_axes) / (np.abs(values).max() or 1)
        region = frame.region.unflipped()
        if grid is None:
            return cls(values, region, frame.picture, signed)
        return cls(grid.as_stored(values), grid.stored_region(region), grid.shape[::-1], signed)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = np.load(io.BytesIO(data))
        region, photo = Region.of(*stored["region"].tolist()), tuple(stored["photo"].tolist())
        return cls(stored["values"].astype(np.float32), region, photo, bool(stored["signed"]))

    def to_bytes(self) -> bytes:
        file, values = io.BytesIO(), self.values.astype(np.float16)
        region = self.region.origin, self.region.sides
        np.savez(file, values=values, region=region, photo=self.photo, signed=self.signed)
        return file.getvalue()

    @property
    def frame(self) -> Frame:
        return Frame(self.region, self.photo, self.values.shape)

    def cells(self, box: PixelBox | VoxelBox) -> NDArray[np.float64]:
        """Resample the part that lies in this box of the image to the common grid."""
        values = self.values
        for low, high in spans(self.frame.to_input(box)):
            # The last axis is resampled, and then becomes the first.
            rows = Image.fromarray(values.reshape(-1, values.shape[-1]))
            part = low, 0, high, rows.height
            rows = rows.resize((_CELLS, rows.height), Image.Resampling.BILINEAR, part)
            values = np.asarray(rows).T.reshape(_CELLS, *values.shape[:-1])
        return values.astype(float)


def disagreement(first: SmallMap, second: SmallMap) -> float | None:
    """Compute the share of one map's weight that the other puts elsewhere, from 0 to 1.

    That is their total variation distance, on the part of the image that both models see. There
    is none if both maps are empty there.
    """
    shared = clipped(first.frame.seen, second.frame.seen)
    if not area(shared):
        return None
    one, other = first.cells(shared), second.cells(shared)
    totals = np.abs(one).sum(), np.abs(other).sum()
    if not all(totals):
        return 1.0 if any(totals) else None
    return min(1.0, float(np.abs(one / totals[0] - other / totals[1]).sum() / 2))
