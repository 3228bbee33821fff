"""Finding where a transform puts a picture's pixels, by structured light.

The transform is shown stripes at three phases. Together they give each pixel of its result a phase,
which tells where on the picture that pixel came from. A change of colours or a blur leaves the
phase as it is, and plain padding has none.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.geometry import Region
from gradsight.models.errors import TransformError
from gradsight.models.inputs.layout import Size
from gradsight.models.inputs.transforms.calling import TransformCall
from gradsight.models.inputs.transforms.pictures import stripes

_PHASES = (0, 2 * math.pi / 3, 4 * math.pi / 3)
_MOST_CYCLES = 10
_PIXELS_A_CYCLE = 8
# The stripes' common period in picture lengths. Above 1, the picture's two ends differ in phase.
_PERIOD = 1.25
_MOST_BEND = 1.25  # In the input's pixels.
_MOST_PHASE_ERROR = 0.3  # In radians. A curve of tones causes up to this much.

Floats = NDArray[np.float64]


class UnlocatedError(TransformError):
    """A transform does more to the pixels' places than a `Region` can say."""

    def __init__(self, call: TransformCall, cause: str) -> None:
        super().__init__(
            f"The transform {call.name} {cause}, so a map cannot be placed on the photo. It may "
            "resize, crop, pad and flip. Apply any other such step to the images beforehand."
        )


class _Line(NamedTuple):
    """The phase of stripes along one axis of the input, as `start + slope * place`."""

    start: float
    slope: float
    middle: float  #: Of the places that were measured.

    def at(self, place: float) -> float:
        return self.start + self.slope * place


def located(call: TransformCall, size: Size, shape: tuple[int, ...]) -> Region:
    """Find the region that an input of this (C, H, W) `shape` shows of any picture of this size."""
    least_scale = min(shape[2] / size[0], shape[1] / size[1], 1)
    (left, width), (top, height) = (_span(call, size, shape, axis, least_scale) for axis in (0, 1))
    return Region(left, top, width, height)


def _span(
    call: TransformCall, size: Size, shape: tuple[int, ...], axis: int, least_scale: float
) -> tuple[float, float]:
    """Give the region's start and length along one axis.

    Fine stripes give a precise place, but only up to whole stripes. Their beat with stripes of one
    more cycle says which stripe it is.
    """
    cycles = min(max(int(size[axis] * least_scale / _PIXELS_A_CYCLE), 1), _MOST_CYCLES)
    unit = 2 * math.pi / (_PERIOD * size[axis])
    coarse, fine = (
        _line(call, _phases(call, size, shape, axis, frequency), frequency)
        for frequency in (cycles * unit, (cycles + 1) * unit)
    )
    margin = unit * size[axis] * (_PERIOD - 1) / 2
    beat = (fine.at(fine.middle) - coarse.at(fine.middle) + margin) % (2 * math.pi) - margin
    # Half turns count, since a transform that inverts the picture adds one.
    half_turns = round(((cycles + 1) * beat - fine.at(fine.middle)) / math.pi)
    frequency = (cycles + 1) * unit
    start, step = (fine.start + half_turns * math.pi) / frequency, fine.slope / frequency
    return _tidied(start, step, size[axis], shape[2 - axis])


def _phases(
    call: TransformCall, size: Size, shape: tuple[int, ...], axis: int, frequency: float
) -> NDArray[np.complex64]:
    """Give the stripes' amplitude and phase at the input's pixels, with `axis` last."""
    total = np.zeros(shape, np.complex64)
    for phase in _PHASES:
        planes = call(stripes(size, axis, frequency, phase))
        if planes.shape != shape:
            raise UnlocatedError(call, "gives a size that depends on the image's content")
        total += planes * np.complex64(np.exp(-1j * phase))
    total = np.nan_to_num(total if axis == 0 else total.transpose(0, 2, 1))
    clearest: NDArray[np.complex64] = total[np.abs(total).sum((1, 2)).argmax()]
    return clearest


def _line(call: TransformCall, waves: NDArray[np.complex64], frequency: float) -> _Line:
    """Fit a line to the phases of the columns that show the picture itself."""
    columns, strength = waves.mean(0), np.abs(waves)
    places = np.flatnonzero(np.abs(columns) > np.abs(columns).max() / 2)
    phases = np.unwrap(np.angle(columns[places]).astype(np.float64))
    own = _longest_sweep(phases) if len(places) > 2 else slice(0)
    places, phases = places[own], phases[own]
    if len(places) < 2:
        raise UnlocatedError(call, "turns the image, or keeps too little of it")
    slope, start = np.polyfit(places + 0.5, phases, 1)
    expected = start + slope * (places + 0.5)
    errors = np.abs(np.angle(waves[:, places] * np.exp(-1j * expected).astype(np.complex64)))
    lit = strength[:, places] > strength[:, places].max() / 2
    # An enlarged picture is known only to one of its own pixels, whose phase is `frequency`.
    allowed = max(_MOST_PHASE_ERROR, _MOST_BEND * abs(slope), frequency)
    if np.quantile(errors[lit], 0.9) > allowed:
        raise UnlocatedError(call, "turns, bends or rearranges the image")
    return _Line(float(start), float(slope), float(places.mean() + 0.5))


def _longest_sweep(phases: Floats) -> slice:
    """Find the stretch that crosses the picture once, without any mirrored or repeated border."""
    rising, falling = (each - np.minimum.accumulate(each) for each in (phases, -phases))
    gains = rising if rising.max() >= 0.9 * falling.max() else falling
    end = int(np.argmax(gains >= 0.97 * gains.max()))
    start = int(np.flatnonzero(gains[: end + 1] <= 0.03 * gains.max())[-1])
    # The outermost pixels are left out if others remain, since a filter is cut off there.
    trimmed = 1 if end - start > 5 else 0
    return slice(start + trimmed, end + 1 - trimmed)


def _tidied(start: float, step: float, length: int, pixels: int) -> tuple[float, float]:
    """Move the picture's edges to the input's, or to whole pixels, where they are near."""

    def tidied(edge: float) -> float:
        for whole, reach in ((0, 0.75), (pixels, 0.75), (round(edge), 0.2)):
            if abs(edge - whole) < reach:
                return whole
        return edge

    first, last = tidied(-start / step), tidied((length - start) / step)
    step = length / (last - first) if first != last else step
    return -first * step + 0.0, pixels * step
