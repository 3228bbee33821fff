"""Which voxels of a scan belong to an object, kept small enough for a run's record."""

import base64
import gzip
import itertools
import math
import zlib
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gradsight.app.errors import UserError
from gradsight.app.imaging.volumes.files import from_extra
from gradsight.models.inputs.voxel_grid import Volume, VoxelGrid


class LabelVolume(NamedTuple):
    shape: tuple[int, ...]
    affine: tuple[float, ...] | None  #: Row by row, from its indices to millimetres in RAS.
    bits: str  #: One for each voxel, compressed and in base64.

    @classmethod
    def of(cls, volume: Volume) -> Self:
        """Take every voxel that is not 0 in some channel."""
        bits = base64.b64encode(zlib.compress(np.packbits(volume.samples.any(0)).tobytes()))
        affine = None if volume.affine is None else tuple(volume.affine.ravel().tolist())
        return cls(volume.shape, affine, bits.decode())

    def on(self, grid: VoxelGrid, affine: NDArray[np.float64] | None) -> NDArray[np.bool_]:
        """Give it on a scan's upright voxels, whatever its own axis order. Raise if it is not."""
        voxels, own = self._unpacked()
        voxels = VoxelGrid.of(Volume(voxels[None], affine=own), grid.orientation).upright(voxels)
        if voxels.shape != grid.shape:
            raise UserError(
                f"The label volume's shape is {voxels.shape}, and its scan's {grid.shape}; "
                "resample it onto the scan's voxels."
            )
        if own is not None and affine is not None:
            apart = _corners(self.shape, own)[:, None] - _corners(grid.shape, affine)
            distance = np.linalg.norm(apart, axis=2).min(1).max()
            if distance > min(grid.spacing or (1,)) / 2:
                raise UserError(
                    f"By their headers, the label volume lies {distance:.3g} mm from its scan; "
                    "resample it onto the scan's voxels, or save it with the scan's affine."
                )
        return grid.upright(voxels)

    def as_nifti(self) -> bytes:
        """Make a .nii.gz file that is read as this label volume again."""
        voxels, affine = self._unpacked()
        image = from_extra("nibabel").Nifti1Image(voxels.view(np.uint8), affine)
        return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)

    def _unpacked(self) -> tuple[NDArray[np.bool_], NDArray[np.float64] | None]:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        voxels = np.unpackbits(packed, count=math.prod(self.shape)).view(bool).reshape(self.shape)
        return voxels, None if self.affine is None else np.reshape(self.affine, (4, 4))


def _corners(shape: tuple[int, ...], affine: NDArray[np.float64]) -> NDArray[np.float64]:
    indices = np.array(list(itertools.product(*((0, side - 1) for side in shape))))
    return np.asarray(indices @ affine[:3, :3].T + affine[:3, 3], np.float64)
