"""The mean and std: undoing them, and noticing ones that are written for values up to 255."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import ModelError
from gradsight.models.inputs.bands import drawn
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.remarks import Remark

_LEAST_MEAN_LEVEL = 16  # No dataset of photos is darker than this on average.
_MOST_STD = 4


def as_seen(inputs: NDArray[np.float32], spec: InputSpec) -> NDArray[np.float32]:
    """Normalised (..., C, H, W) inputs as (..., H, W, 3) RGB from 0 to 1."""
    pixels = as_pixels(inputs, spec)
    return drawn(pixels[..., spec.displayed], spec) if spec.has_bands else pixels


def as_pixels(inputs: NDArray[np.float32], spec: InputSpec) -> NDArray[np.float32]:
    """Do as `as_seen` does, but keep every band of an input that has bands."""
    values = np.moveaxis(inputs, -3, -1) * np.array(spec.std, "f4") + np.array(spec.mean, "f4")
    if spec.has_bands:
        return np.ascontiguousarray(values.clip(0, 1))
    pixels = values.clip(0, 1).repeat(3 // spec.channels, -1)
    return np.ascontiguousarray(pixels[..., ::-1] if spec.channel_order == "bgr" else pixels)


def as_input(pixels: NDArray[np.float32], spec: InputSpec) -> NDArray[np.float32]:
    """The inverse of `as_pixels`."""
    values = pixels[..., ::-1] if spec.channel_order == "bgr" else pixels
    values = values.mean(-1, keepdims=True) if spec.channels == 1 else values
    values = (values - np.array(spec.mean, "f4")) / np.array(spec.std, "f4")
    return np.ascontiguousarray(np.moveaxis(values, -1, -3), np.float32)


def in_unit_scale(spec: InputSpec) -> tuple[InputSpec, list[Remark]]:
    """`spec` for values from 0 to 1 where its units are certain, and notes on them."""
    if spec.intensity == "stored" or (max(spec.mean) <= 1 and max(spec.std) <= _MOST_STD):
        return spec, []
    in_levels = all(_LEAST_MEAN_LEVEL <= mean <= 255 for mean in spec.mean) and min(spec.std) >= 1
    # With a `value_range`, they might as well be in the image's stored units.
    if in_levels and spec.value_range is None:
        mean, std = (tuple(value / 255 for value in each) for each in (spec.mean, spec.std))
        note = "The mean and std are for values from 0 to 255, so both were divided by 255."
        return replace(spec, mean=mean, std=std), [Remark.note(note)]
    if spec.has_bands and max(spec.mean) > 1:
        raise ModelError(
            "The mean and std apply to values from 0 to 1, which the value_range's ends become. "
            "Take its low end off each band's mean, and divide the mean and the std by its width."
        )
    doubt = (
        f"The mean {list(spec.mean)} and std {list(spec.std)} are applied to values from 0 to 1, "
        "for which they seem too large. Divide both by the largest pixel value, such as 255."
    )
    return spec, [Remark.warning(doubt)]
