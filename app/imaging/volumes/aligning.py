"""Putting what lies on a network's grid back on a file's own voxels, in its own axis order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from gradsight.app.imaging.volumes.files import AS_GZIP
from gradsight.explain.geometry import Region
from gradsight.models.inputs.volumes.resampling import AxisSampler
from gradsight.models.inputs.voxel_grid import VoxelGrid

_SLAB_VOXELS = 2**21
_NO_EXTENSIONS = bytes(4)  # They follow a NIfTI header.


def onto_voxels(
    cells: int, region: Region, grid: VoxelGrid, axis: int, interpolation: str | None = None
) -> AxisSampler:
    """Sample the `cells` of the input along one upright axis at each of the volume's voxels."""
    step = cells / region.sides[2 - axis]
    start = -region.origin[2 - axis] * step
    # A voxel that spans several cells gets their mean, so that none of them is passed over.
    interpolation = interpolation or ("box" if step > 1 else "bilinear")
    return AxisSampler.of(cells, grid.upright_shape[axis], start, step, interpolation)


def aligned_slabs(
    values: NDArray[Any],
    region: Region,
    grid: VoxelGrid,
    interpolation: str | None = None,
    outside: float = np.nan,
) -> Iterator[NDArray[np.float32]]:
    """Yield (D, H, W) values on the file's voxels, in slabs along the file's first axis."""
    upright = [onto_voxels(n, region, grid, a, interpolation) for a, n in enumerate(values.shape)]
    turned = [
        sampler.part(slice(None, None, -1)) if is_flipped else sampler
        for sampler, is_flipped in zip(upright, grid.flipped, strict=True)
    ]
    order = np.argsort(grid.axes)
    first, second, third = (turned[axis] for axis in order)
    values = np.ascontiguousarray(values.transpose(order), np.float32)
    thickness = max(1, _SLAB_VOXELS // (grid.shape[1] * grid.shape[2]))
    for start in range(0, grid.shape[0], thickness):
        slab = first.part(slice(start, start + thickness)).apply(values, 0, outside)
        yield second.apply(third.apply(slab, 2, outside), 1, outside)


def aligned_volume(values: NDArray[Any], region: Region, grid: VoxelGrid) -> NDArray[np.float32]:
    """Give a map on the file's voxels, and NaN for those with a centre outside `region`."""
    whole, start = np.empty(grid.shape, np.float32), 0
    for slab in aligned_slabs(values, region, grid):
        whole[start : start + len(slab)] = slab
        start += len(slab)
    return whole


def aligned_classes(
    classes: NDArray[np.int64], region: Region, grid: VoxelGrid, kind: type[np.unsignedinteger]
) -> NDArray[Any]:
    """Give each voxel's class, and the largest number of `kind` where there is none."""
    slabs = aligned_slabs(classes, region, grid, "nearest", outside=-1)
    return np.concatenate([slab.astype(np.int32).astype(kind) for slab in slabs])


def aligned_nifti(
    values: NDArray[np.float32], region: Region, grid: VoxelGrid, placement: bytes
) -> Iterator[bytes]:
    """Yield `aligned_volume` as a .nii.gz file in pieces, since a CT's may take a gigabyte."""
    # In a NIfTI file the first axis changes fastest, so its voxels are those of the transpose.
    transposed = replace(grid, shape=grid.shape[::-1], axes=tuple(2 - axis for axis in grid.axes))
    compressor = isal_zlib.compressobj(1, wbits=AS_GZIP)
    yield compressor.compress(placement + _NO_EXTENSIONS)
    for slab in aligned_slabs(values, region, transposed):
        yield compressor.compress(slab.tobytes())
    yield compressor.flush()
