"""From a scan's values to those that its network was trained on, one channel at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import ModelError
from gradsight.models.inputs.spec import InputSpec


@dataclass(frozen=True)
class IntensityScale:
    """Takes `offset` off each value and divides it by `width`. What is not finite becomes 0."""

    offset: float = 0.0
    width: float = 1.0
    clips: bool = False  #: Whether the result is kept between 0 and 1.
    keeps_zeros: bool = False

    @classmethod
    def of(cls, samples: NDArray[Any], spec: InputSpec, channel: int) -> Self:
        """Measure one channel of a whole scan, where the spec's `intensity` depends on that."""
        if spec.intensity == "stored":
            return cls()
        if spec.intensity in ("zscore", "zscore_nonzero"):
            keeps_zeros = spec.intensity == "zscore_nonzero"
            mean, std = _mean_and_std(samples, without_zeros=keeps_zeros)
            return cls(mean, std or 1.0, keeps_zeros=keeps_zeros)
        low, high = spec.ranges[channel] if spec.ranges else _ends(samples, spec.percentiles)
        return cls(low, (high - low) or 1.0, clips=True)

    def __call__(self, samples: NDArray[Any]) -> NDArray[np.float32]:
        levels = samples.astype(np.promote_types(samples.dtype, np.float32))
        levels -= self.offset
        levels /= self.width
        if samples.dtype.kind == "f":
            levels[~np.isfinite(samples)] = 0
        if self.keeps_zeros:
            levels[samples == 0] = 0
        return np.asarray(levels.clip(0, 1, out=levels) if self.clips else levels, np.float32)


def intensity_doubts(samples: NDArray[Any], spec: InputSpec, channel: int) -> list[str]:
    """Say what suggests that one channel's values are not those that the model expects."""
    doubts = []
    low, high = float(samples.min()), float(samples.max())
    if not math.isfinite(low + high):
        doubts.append("Some voxels are NaN or infinite; the network is given 0 for their level.")
        low, high = _ends(samples, None)
    if spec.ranges:
        # Clipping is no cause for doubt, since a CT's window is meant to clip most of it.
        start, end = spec.ranges[channel]
        if min(high, end) - max(low, start) < 0.01 * (end - start):
            doubts.append(
                f"The volume's values run from {low:g} to {high:g}, which hardly reach into the "
                f"model's value_range of {start:g} to {end:g}. They may be in other units."
            )
    return doubts


def _finite_planes(samples: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the finite values a plane at a time, in the order in which they lie in memory."""
    for plane in np.moveaxis(samples, int(np.abs(samples.strides).argmax()), 0):
        yield plane[np.isfinite(plane)] if samples.dtype.kind == "f" else plane


def _mean_and_std(samples: NDArray[Any], *, without_zeros: bool) -> tuple[float, float]:
    planes = (each[each != 0] if without_zeros else each for each in _finite_planes(samples))
    moments = [(p.size, p.mean(dtype=float), p.var(dtype=float)) for p in planes if p.size]
    if not moments:
        return 0.0, 1.0
    counts, means, variances = np.transpose(moments)
    mean = float(np.average(means, weights=counts))
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))


def _ends(samples: NDArray[Any], percentiles: tuple[float, ...] | None) -> tuple[float, float]:
    """Find the values at two percentiles, or else the least and the greatest."""
    planes = (plane for plane in _finite_planes(samples) if plane.size)
    kept = [plane.ravel() if percentiles else (plane.min(), plane.max()) for plane in planes]
    if not kept:
        raise ModelError("Every voxel of the volume is NaN or infinite.")
    # The least and the greatest of 16-bit values may differ by more than their type holds.
    values = np.concatenate(kept, dtype=np.promote_types(samples.dtype, np.float32))
    low, high = np.percentile(values, percentiles or (0, 100), overwrite_input=True)
    return float(low), float(high)
