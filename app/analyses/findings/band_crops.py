"""What a patch holds of an image's bands: a .npy file of (H, W, C) samples.

They are in the units of the images' files, so that they suit a model with any `value_range`.
"""

import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.analyses.findings.pictures import Edges, pixels_of
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.draw import npy_bytes
from gradsight.explain.cues.properties import Pixels
from gradsight.explain.cues.swapping import resampled
from gradsight.models import InputSpec
from gradsight.models.inputs.bands import BandStack, as_samples

_MOST_SAMPLES = 2**16  # A larger crop is scaled down, since the crops are most of a findings file.


def crop_of(picture: Picture, spec: InputSpec, edges: Edges) -> bytes:
    """Cut a cue or its control out of a picture, with all of its bands."""
    levels = pixels_of(picture, spec, edges)
    scale = min(1, math.sqrt(_MOST_SAMPLES / levels.size))
    height, width = (max(1, int(scale * side)) for side in levels.shape[:2])
    return npy_bytes(as_samples(resampled(levels, (width, height), Image.Resampling.BOX), spec))


def samples_in(crop: bytes) -> NDArray[np.float32]:
    """Read a crop, or raise `ValueError`."""
    try:
        samples: NDArray[np.float32] = np.load(io.BytesIO(crop))
        if samples.ndim == 3 and samples.size and samples.dtype == np.float32:
            return samples
    except Exception as error:  # A damaged file raises nearly every type.
        raise ValueError("the stored bands are not a .npy file") from error
    raise ValueError("the stored bands are not (H, W, C) values in float32")


def levels_in(crop: bytes, spec: InputSpec, size: tuple[int, int]) -> Pixels:
    """Give a crop's levels for a model, at this width and height."""
    levels = BandStack.in_units(samples_in(crop), spec).levels()
    return resampled(levels, size, Image.Resampling.BICUBIC)
