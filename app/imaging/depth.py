"""Brings 16-bit, 32-bit and floating-point samples down to 8 bits.

Pillow's own conversion clips them at 255, which turns most scans pure white. A scale
that followed each image's content would let one hot pixel darken it, so the scale is the type's.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsight.app.errors import UserError
from gradsight.models.inputs.value_range import ValueRange

Samples = NDArray[Any]

_EXAMINED = 2**18  # About as many samples show which part of its range an image uses.


class UnstatedRangeError(UserError):
    """A deep image that does not say which values are black and white."""

    def __init__(self, cause: str, example: tuple[int, int], used: ValueRange) -> None:
        low, high = example
        super().__init__(
            f"{cause} Where the model is loaded, state the values that were black and white in "
            f"training, in place of this example: value_range = [{low}, {high}] under [input] in "
            f"its manifest or in an InputSpec, or --input value_range={low},{high} on the command "
            "that loads it. For a model on a server, that is the server's own command."
        )
        self.used = used  #: A range in which people can see the image.


def to_8_bits(samples: Samples, bits: int = 16) -> NDArray[np.uint8]:
    """Scale unsigned samples of up to 16 bits by their type's range, and refuse all others.

    Sensors often store 10 to 14 bits in 16, which that would leave nearly black or flat, so such an
    image is refused too. Pure black and white do not count toward this, nor does a bright label.
    """
    if samples.dtype.kind != "u" or bits > 16:
        raise unstated_range(samples, f"The image has {samples.dtype.name} samples")
    full = 2**bits - 1
    examined = _examined(samples)
    if (grays := examined[(examined > 0) & (examined < full)]).size:
        if used := _used_within(grays, 0, full // 4):
            depth = max(8, 2 * math.ceil(used[1].bit_length() / 2))  # Sensors have even depths.
            raise _too_narrow(bits, *used, example=(0, 2**depth - 1))
        used = _used_within(grays, int(np.quantile(grays, 0.01)), full // 8)
        if used and used[0] < used[1]:
            raise _too_narrow(bits, *used, example=used)
    return scale(samples, 0, full)


def _used_within(grays: Samples, start: int, width: int) -> tuple[int, int] | None:
    """Find the range of most of an image's values, if it ends within `width` above `start`.

    A dark photo goes on past that limit, and a sensor's values stop. So only the values just past
    it are looked at, and brighter ones make no difference.
    """
    near = grays[grays <= start + width * 4 / 3]
    if 2 * near.size <= grays.size:
        return None
    low, high = map(int, np.quantile(near, [0.01, 0.99]))
    return (low, high) if high <= start + width else None


def _too_narrow(bits: int, low: int, high: int, example: tuple[int, int]) -> UnstatedRangeError:
    return UnstatedRangeError(
        f"The image has {bits}-bit samples, but most are from {low} to {high}, so it may use fewer "
        "bits than it stores.",
        example,
        used=(min(low, high - 1), high),
    )


def unstated_range(samples: Samples, subject: str) -> UnstatedRangeError:
    """Make the refusal of samples that have no range of their own. `subject` begins it."""
    examined = _examined(samples)
    finite = examined[np.isfinite(examined)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    return UnstatedRangeError(
        f"{subject}, so nothing says how bright its values from {low:g} to {high:g} are.",
        example=(math.floor(low), max(math.ceil(high), math.floor(low) + 1)),
        used=(low, high if high > low else low + 1),
    )


def _examined(samples: Samples) -> Samples:
    step = max(1, math.isqrt(samples.size // _EXAMINED))
    return samples[::step, ::step]


def for_display(levels: Samples) -> NDArray[np.uint8]:
    """Levels from 0 to 1 as a picture for people, stretched if they are too alike to be seen."""
    low, high = float(levels.min()), float(levels.max())
    return scale(levels, low, high) if 0 < high - low < 1 / 4 else scale(levels, 0, 1)


def scale(samples: Samples, low: float, high: float) -> NDArray[np.uint8]:
    """Map `low` to 0 and `high` to 255, clipping what lies outside. NaN becomes 0."""
    levels = np.empty(samples.shape, np.uint8)
    # Convert in bands of rows, because a float64 copy is eight times the size of the result.
    rows = max(1, 2**20 // samples[0].size)
    for top in range(0, len(samples), rows):
        with np.errstate(invalid="ignore", over="ignore"):
            band = (samples[top : top + rows].astype(np.float64) - low) * (255 / (high - low))
        levels[top : top + rows] = np.rint(np.nan_to_num(band.clip(0, 255)))
    return levels
