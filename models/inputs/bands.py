"""An image of bands: its samples as they are stored, their levels, and how they are drawn."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import ModelError
from gradsight.models.inputs.channel_axis import channel_axis
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.value_range import Levels

_DRAWN_DEVIATIONS = 3  # From a band's mean to its black, and to its white.
_EXAMINED_SAMPLES = 2**20  # Samples are checked this many at a time.
_ROUNDING = 1e-6  # Of a range's width.
_SCALED_BELOW = 0.005  # Of a range. Values that were scaled to run from 0 to 1 stay below this.


@dataclass(frozen=True)
class BandStack:
    """Bands in their own type, of which any part becomes levels from 0 to 1 when it is needed.

    What lies outside a band's range is clipped. NaN and `nodata` become 0.
    """

    samples: NDArray[Any]  #: (H, W, C), in any order in memory.
    ranges: NDArray[np.float64]  #: (C, 2)
    nodata: float | None = None

    @classmethod
    def of(
        cls,
        samples: NDArray[Any],
        spec: InputSpec,
        warnings: list[str],
        nodata: float | None = None,
    ) -> Self:
        """Take (H, W, C) samples in a model's ranges, and add to `warnings`."""
        if samples.dtype.kind not in "uif":
            raise ModelError(f"The bands have {samples.dtype.name} samples. Give real numbers.")
        if samples.dtype != np.uint8 and not spec.ranges:
            raise ModelError(
                f"The bands have {samples.dtype.name} samples, and the model does not say which "
                "values mean 0 and 1. Give its input a value_range, or one for each band."
            )
        stack = cls(samples, _ranges_of(spec), nodata)
        warnings += stack._doubts(spec)
        return stack

    @classmethod
    def of_levels(cls, levels: Levels) -> Self:
        """Hold (H, W, C) levels that run from 0 to 1 already."""
        return cls(levels, np.tile([0.0, 1.0], (levels.shape[2], 1)))

    @classmethod
    def in_units(cls, samples: NDArray[Any], spec: InputSpec) -> Self:
        """Hold (H, W, C) samples in the units of a model's files, without examining them."""
        return cls(samples, _ranges_of(spec))

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.samples.shape[1], self.samples.shape[0]

    def part(self, left: int, top: int, right: int, bottom: int) -> Self:
        """Cut out a rectangle, with no copy."""
        return replace(self, samples=self.samples[top:bottom, left:right])

    def plane(self, band: int) -> Levels:
        """Compute one band's (H, W) levels."""
        samples, (low, high) = self.samples[..., band], self.ranges[band]
        with np.errstate(invalid="ignore", over="ignore"):
            levels = samples.astype(np.promote_types(samples.dtype, np.float32))
            levels -= float(low)
            levels /= float(high - low)
            if (missing := self.missing(samples)) is not None:
                levels[missing] = 0
        return np.asarray(levels.clip(0, 1, out=levels), np.float32)

    def levels(self) -> Levels:
        """Compute all the (H, W, C) levels, as a new array."""
        return np.stack([self.plane(band) for band in range(len(self.ranges))], -1)

    def missing(self, samples: NDArray[Any]) -> NDArray[np.bool_] | None:
        """Mark those of its samples that are NaN or nodata, unless none can be."""
        missing = np.isnan(samples) if samples.dtype.kind == "f" else None
        if self.nodata is None:
            return missing
        with np.errstate(over="ignore"):
            marked: NDArray[np.bool_] = samples == self.nodata
        return marked if missing is None else marked | missing

    def _doubts(self, spec: InputSpec) -> list[str]:
        lows, highs = self.ranges.T
        slack = _ROUNDING * (highs - lows)
        outside, missing, highest = np.zeros(spec.channels, int), 0, -np.inf
        rows = max(1, _EXAMINED_SAMPLES // self.samples[0].size)
        for top in range(0, len(self.samples), rows):
            samples = self.samples[top : top + rows]
            least, most = float(samples.min()), float(samples.max())
            highest = np.fmax(highest, np.fmax.reduce(samples, None) if np.isnan(most) else most)
            may_be_nodata = self.nodata is not None and least <= self.nodata <= most
            if lows.max() <= least and most <= highs.min() and not may_be_nodata:
                continue  # This is the usual case, and is far quicker to tell. NaN does not pass.
            is_outside = (samples < lows - slack) | (samples > highs + slack)
            if (is_missing := self.missing(samples)) is not None:
                missing += int(np.count_nonzero(is_missing))
                is_outside &= ~is_missing
            if is_outside.any():
                outside += is_outside.sum((0, 1))
        doubts = []
        if outside.any():
            worst = int(outside.argmax())
            doubts.append(
                f"{100 * outside.sum() / self.samples.size:.3g}% of the samples lie outside the "
                f"model's value_range, and were clipped. Most are in {spec.bands[worst]}, whose "
                f"range is from {lows[worst]:g} to {highs[worst]:g}."
            )
        if missing:
            doubts.append(
                f"{100 * missing / self.samples.size:.3g}% of the samples are NaN or marked as "
                "nodata; they were taken for the low end of their band's range."
            )
        if self.samples.dtype.kind == "f" and 0 < highest < _SCALED_BELOW * highs.min():
            doubts.append(
                f"No sample is above {highest:g}, and the model's value_range reaches "
                f"{highs.min():g}. The bands may have been scaled already."
            )
        if self.samples.dtype == np.uint8 and highs.min() > 256:
            doubts.append(
                "The bands have 8 bits a sample, and the model's value_range is for deeper ones."
            )
        return doubts


def as_samples(levels: Levels, spec: InputSpec) -> NDArray[np.float32]:
    """Convert (H, W, C) levels back to the units of a model's files."""
    lows, highs = _ranges_of(spec).T
    return np.asarray(lows + levels * (highs - lows), np.float32)


def _ranges_of(spec: InputSpec) -> NDArray[np.float64]:
    return np.array(spec.ranges or [(0.0, 255.0)] * spec.channels)


def with_bands_last(array: NDArray[Any], channels: int) -> NDArray[Any]:
    """View an array as (H, W, C). It is refused unless just one of its ends has the bands."""
    if not array.size:
        raise ModelError("The image has no pixels. Give one of at least 1 by 1.")
    if array.ndim == 2 and channels == 1:
        return array[..., None]
    advice = 'Save it as a TIFF that says which, as with tifffile\'s planarconfig="separate".'
    return np.moveaxis(array, channel_axis(array.shape, channels, 2, advice), -1)


def drawn(displayed: Levels, spec: InputSpec) -> Levels:
    """Stretch the (..., 3) levels of the displayed bands into colours for people.

    The model's mean and std set the scale, so it is the same for every image and every change.
    """
    mean, std = (np.array(each, np.float32)[spec.displayed] for each in (spec.mean, spec.std))
    black = (mean - _DRAWN_DEVIATIONS * std).clip(0, 0.999)
    white = (mean + _DRAWN_DEVIATIONS * std).clip(black + 0.001, 1)
    return np.asarray(((displayed - black) / (white - black)).clip(0, 1), np.float32)
