"""Making a scan into a network's input: turned, scaled, resampled, and cropped or padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.geometry import Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.channel_axis import channel_axis
from gradsight.models.inputs.layout import centred_start
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.volumes.intensity import IntensityScale, intensity_doubts
from gradsight.models.inputs.volumes.resampling import AxisSampler
from gradsight.models.inputs.voxel_grid import Volume, VoxelGrid

USUAL_ORIENTATION = "RAS"  #: That of the NIfTI standard's own axes.
_MOST_OBLIQUITY = 30  # Degrees. At 45, two orientations are equally close.


def scan_input(
    volume: Volume, spec: InputSpec, warnings: list[str]
) -> tuple[NDArray[np.float32], Region, VoxelGrid]:
    """Give the (C, D, H, W) input, the region of the upright volume that it shows, and the turn."""
    _check(volume, spec, warnings)
    grid = VoxelGrid.of(volume, spec.orientation or USUAL_ORIENTATION)
    starts, steps = zip(*(_placed(grid, spec, axis) for axis in range(3)), strict=True)
    samplers = [
        AxisSampler.of(old, new, start, step, spec.interpolation)
        for old, new, start, step in zip(grid.upright_shape, spec.size, starts, steps, strict=True)
    ]
    values = np.empty((spec.channels, *spec.size), np.float32)
    for channel, samples in enumerate(volume.samples):
        warnings += [w for w in intensity_doubts(samples, spec, channel) if w not in warnings]
        scale = IntensityScale.of(samples, spec, channel)
        ground = spec.pad_color[channel] / 255 if spec.pad_color else 0.0
        levels = _resampled(grid.upright(samples), scale, samplers, ground)
        values[channel] = (levels - spec.mean[channel]) / spec.std[channel]
    sides = [step * count for step, count in zip(steps, spec.size, strict=True)]
    return values, Region.of(starts[::-1], sides[::-1]), grid


def mask_input(voxels: NDArray[np.bool_], region: Region, size: Sequence[int]) -> NDArray[np.bool_]:
    """Give the input's voxels that touch any of these voxels of the upright volume."""
    axes = zip(voxels.shape, size, region.origin[::-1], region.sides[::-1], strict=True)
    samplers = [
        AxisSampler.of(old, new, start, side / new, "box") for old, new, start, side in axes
    ]
    return _resampled(voxels, IntensityScale(), samplers, 0) > 0


def volume_of_array(array: NDArray[Any], channels: int) -> Volume:
    """Take an array that has three axes, or a fourth for its channels at one of its ends."""
    if array.ndim == 3:
        return Volume(array[None])
    advice = "Save it as NIfTI, which has them last."
    return Volume(np.moveaxis(array, channel_axis(array.shape, channels, 3, advice), 0))


def _check(volume: Volume, spec: InputSpec, warnings: list[str]) -> None:
    samples = volume.samples
    if samples.dtype.kind not in "buif":
        raise ModelError(f"The volume's values are {samples.dtype.name}. Give real numbers.")
    if not samples.size:
        raise ModelError("The volume has no voxels.")
    if len(samples) != spec.channels:
        raise ModelError(
            f"The volume has {len(samples)} channel(s), and the model takes {spec.channels}. A "
            "NIfTI file's fourth axis is its channels."
        )
    if spec.orientation is None and volume.orientation:
        warnings.append(
            f"The model's input states no orientation, so this {volume.orientation} scan was given "
            f'to it as {USUAL_ORIENTATION}. State the one that it was trained on, or "stored" '
            "for each file's own."
        )
    if spec.orientation not in (None, "stored") and volume.affine is None:
        if volume.spacing is not None:  # It has a header, unlike an array.
            raise ModelError(
                "The NIfTI header has neither an sform nor a qform, so the scan cannot be turned "
                f'to {spec.orientation}. Set one of them, or state orientation="stored".'
            )
        warnings.append(
            "The volume does not say how it lies, so its axes were taken to be in the model's "
            f"orientation, {spec.orientation}."
        )
    if isinstance(spec.spacing, tuple) and volume.spacing is None:
        warnings.append(
            "The volume does not say how large its voxels are, so they were taken to have the "
            f"model's spacing, {list(spec.spacing)} mm."
        )
    if spec.orientation != "stored" and volume.obliquity > _MOST_OBLIQUITY:
        warnings.append(
            f"The volume is oblique by {volume.obliquity:.0f} degrees. It was taken as "
            f"{volume.orientation}, which is closest, and was not rotated."
        )


def _placed(grid: VoxelGrid, spec: InputSpec, axis: int) -> tuple[float, float]:
    """Along one upright axis, give where the input starts and the length of its voxels."""
    old, new = grid.upright_shape[axis], spec.size[axis]
    resized = new if spec.resize == "squash" else old
    if isinstance(spec.spacing, tuple) and grid.spacing is not None:
        resized = max(1, round(old * grid.spacing[grid.axes[axis]] / spec.spacing[axis]))
    return centred_start(resized - new, spec) * old / resized, old / resized


def _resampled(
    samples: NDArray[Any], scale: IntensityScale, samplers: Sequence[AxisSampler], ground: float
) -> NDArray[np.float32]:
    """Scale and resample only the planes that are needed, so that no copy is a whole scan's."""
    slowest = int(np.abs(samples.strides).argmax())
    rows, columns = (sampler for axis, sampler in enumerate(samplers) if axis != slowest)
    planes, through = np.moveaxis(samples, slowest, 0), samplers[slowest]
    needed, places = np.unique(through.indices, return_inverse=True)
    stack = np.stack(
        [columns.apply(rows.apply(scale(planes[n]), 0, ground), 1, ground) for n in needed]
    )
    through = through._replace(indices=places.reshape(through.indices.shape))
    return np.moveaxis(through.apply(stack, 0, ground), 0, slowest)
