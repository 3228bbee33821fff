"""Choosing a clip's frames. Each is then preprocessed as any image is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import ModelError
from gradsight.models.inputs.volumes.resampling import AxisSampler

NOT_A_CLIP = (
    "The model takes clips of 8-bit frames, since its input does not say how other values are "
    'scaled. For scans, state a value_range, or an intensity such as "zscore" or "stored".'
)
_COLOUR_CHANNELS = (1, 3)


def chosen_frames(count: int, wanted: int) -> list[int]:
    """Cut a clip of `count` frames into `wanted` equal parts, and give the middle of each."""
    indices: list[int] = (
        AxisSampler.of(count, wanted, 0, count / wanted, "nearest").indices[:, 0].tolist()
    )
    return indices


def frames_of_array(array: NDArray[Any]) -> NDArray[np.uint8]:
    """View a clip as (T, H, W) or (T, H, W, 3). Its colours may be its first or second axis too."""
    if array.dtype != np.uint8:
        raise ModelError(f"The array's values are {array.dtype.name}. {NOT_A_CLIP}")
    shape = array.shape
    if len(shape) == 3 and 0 not in shape and shape[2] != 3:
        return array
    axes = [axis for axis in (3, 1, 0) if len(shape) == 4 and shape[axis] in _COLOUR_CHANNELS]
    if not axes or 0 in shape or (len(axes) > 1 and axes[0] != 3):
        raise ModelError(
            f"The array's shape is {shape}, and the model takes clips. Give one as (T, H, W, 3), "
            "or as (T, H, W) if it is gray."
        )
    frames = np.moveaxis(array, axes[0], 3)
    return frames[..., 0] if frames.shape[3] == 1 else frames
