"""How far two models' maps of one photo disagree, whatever size and crop each model takes."""

import io
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.drawing import fitted
from gradsight.explain.geometry import Frame, PixelBox, Region, UnitBox, area, clipped, scaled

_KEPT_SIDE = 64  # Every image's maps are kept until the report knows which ones it shows.
_CELLS = 12  # On a finer grid, the grain of a gradient would count as disagreement.


@dataclass(frozen=True)
class SmallMap:
    """A map at a reduced size, scaled so that its largest magnitude is 1."""

    values: NDArray[np.float32]
    region: Region  #: Where it lies on the upright photo.
    photo: tuple[int, ...]  #: That photo's width and height.
    signed: bool

    @classmethod
    def of(cls, saliency: Tensor, frame: Frame, *, signed: bool) -> Self:
        """Reduce a (1, H, W) map. An unsigned one is measured from its lowest value, as drawn."""
        sides = saliency.shape[1:]
        size = fitted(sides, min(_KEPT_SIDE, max(sides)))
        values = F.adaptive_avg_pool2d(saliency.float(), size)[0].cpu().numpy()
        values = values if signed else values - values.min()
        return cls(values / (np.abs(values).max() or 1), frame.region, frame.picture, signed)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = np.load(io.BytesIO(data))
        region, photo = Region(*stored["region"].tolist()), tuple(stored["photo"].tolist())
        return cls(stored["values"].astype(np.float32), region, photo, bool(stored["signed"]))

    def to_bytes(self) -> bytes:
        file, values, region = io.BytesIO(), self.values.astype(np.float16), astuple(self.region)
        np.savez(file, values=values, region=region, photo=self.photo, signed=self.signed)
        return file.getvalue()

    @property
    def box(self) -> PixelBox:
        return self.region.to_pixels(UnitBox(0, 0, 1, 1))

    def cells(self, box: PixelBox) -> NDArray[np.float64]:
        """Resample the part that lies in this box of the photo to the common grid."""
        grid = Image.fromarray(self.values)
        part = scaled(clipped(self.region.to_unit(box), UnitBox(0, 0, 1, 1)), grid.size)
        return np.asarray(grid.resize((_CELLS, _CELLS), Image.Resampling.BILINEAR, part), float)


def disagreement(first: SmallMap, second: SmallMap) -> float | None:
    """Compute the share of one map's weight that the other puts elsewhere, from 0 to 1.

    That is their total variation distance, on the part of the photo that both models see. There
    is none if both maps are empty there.
    """
    shared = clipped(clipped(first.box, second.box), PixelBox(0, 0, *first.photo))
    if not area(shared):
        return None
    one, other = first.cells(shared), second.cells(shared)
    totals = np.abs(one).sum(), np.abs(other).sum()
    if not all(totals):
        return 1.0 if any(totals) else None
    return min(1.0, float(np.abs(one / totals[0] - other / totals[1]).sum() / 2))
