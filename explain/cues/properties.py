"""Properties of a whole image, which have no place: how to measure each, and how to change it."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

#: (H, W, 3) RGB, or (H, W, C) bands, from 0 to 1.
Pixels = NDArray[Any]
BAND_PREFIX = "band_"

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_RED_GREEN = np.array([1, -1, 0], np.float32) / 2
_BLUE_YELLOW = np.array([-1, -1, 2], np.float32) / 3
_LEVEL = 1 / 255


@dataclass(frozen=True)
class Property:
    """`change(pixels, amount)` moves `measure` one way, and further with each of `amounts`.

    `more` and `less` describe images with a higher and a lower measure. A property that is
    `lost_in_resizing` is measured and changed before the image is brought to the network's size.
    """

    name: str
    more: str
    less: str
    measure: Callable[[Pixels], float]
    change: Callable[[Pixels, float], Pixels]
    amounts: Sequence[float]
    raises: bool = True  #: Whether `change` raises the measure.
    lost_in_resizing: bool = False
    needs_colours: bool = False  #: Whether it means nothing for bands.

    def changed(self, pixels: Pixels, amount: float) -> Pixels:
        return self.change(pixels, amount).clip(0, 1).astype(np.float32)


def _gray(pixels: Pixels) -> Pixels:
    return pixels @ _LUMA if pixels.shape[-1] == 3 else pixels.mean(-1)


def _cast(axis: Pixels, pixels: Pixels) -> float:
    """Of the mean colour and of the extremes, which a scene's own colours move less."""
    planes = pixels.reshape(-1, 3)
    extremes = np.quantile(planes[::5], [0.02, 0.98], axis=0).mean(0)
    return float((planes.mean(0) + extremes) @ axis / 2)


def _tinted(axis: Pixels, pixels: Pixels, amount: float) -> Pixels:
    return np.asarray(pixels + amount * axis / (axis @ axis))


def _saturation(pixels: Pixels) -> float:
    return float(np.abs(pixels - _gray(pixels)[..., None]).mean())


def _faded(pixels: Pixels, amount: float) -> Pixels:
    return np.asarray(pixels + amount * (_gray(pixels)[..., None] - pixels))


def _flattened(pixels: Pixels, amount: float) -> Pixels:
    return np.asarray(pixels + amount * (pixels.mean((0, 1)) - pixels))


def _sharpness(pixels: Pixels) -> float:
    """The finest detail over somewhat coarser detail, so that contrast cancels."""
    gray = _gray(pixels)
    fine, coarse = (np.std(gray - scipy.ndimage.gaussian_filter(gray, sigma)) for sigma in (0.7, 3))
    return float(np.log((fine + _LEVEL / 10) / (coarse + _LEVEL)))


def _blurred(pixels: Pixels, amount: float) -> Pixels:
    return np.asarray(scipy.ndimage.gaussian_filter(pixels, (amount, amount, 0)))


def _noise(pixels: Pixels) -> float:
    """Second differences cancel shading and straight edges, and the median ignores other edges."""
    residue = np.diff(np.diff(_gray(pixels), 2, 0), 2, 1)
    return float(np.log(np.median(np.abs(residue)) + _LEVEL)) if residue.size else 0.0


def _noisy(pixels: Pixels, amount: float) -> Pixels:
    noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    return np.asarray(pixels + amount * noise)


def _blockiness(pixels: Pixels) -> float:
    """How much larger the steps are at every eighth pixel, where JPEG's blocks meet."""
    gray, ratios = _gray(pixels), []
    for steps in (np.abs(np.diff(each, axis=0)).mean(1) for each in (gray, gray.T)):
        if len(steps) >= 8:
            phases = np.array([steps[phase::8].mean() for phase in range(8)]) + _LEVEL / 10
            ratios.append(np.log(phases.max() / np.median(phases)))
    return float(np.mean(ratios or [0]))


def _compressed(pixels: Pixels, quality: float) -> Pixels:
    picture = Image.fromarray((pixels * 255).round().astype(np.uint8))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file), np.float32) / 255


def _border(pixels: Pixels) -> float:
    """The mean width of the black bands at the four edges, as a share of the side."""
    dark = _gray(pixels) < 0.06
    lines = [dark.mean(axis) > 0.95 for axis in (0, 1)]
    return float(np.mean([np.cumprod(each[::way]).mean() for each in lines for way in (1, -1)]))


def _framed(pixels: Pixels, amount: float) -> Pixels:
    top, left = (max(1, round(amount * side)) for side in pixels.shape[:2])
    framed = np.zeros_like(pixels)
    framed[top:-top, left:-left] = pixels[top:-top, left:-left]
    return framed


def band_level(index: int, name: str) -> Property:
    """Make the property of how high one band is."""

    def raised(pixels: Pixels, amount: float) -> Pixels:
        pixels = pixels.copy()
        pixels[..., index] += amount
        return pixels

    return Property(
        BAND_PREFIX + name,
        f"higher in band {name}",
        f"lower in band {name}",
        lambda pixels: float(pixels[..., index].mean()),
        raised,
        (0.001, 0.002, *_SHIFTS),  # Data often fills only a small part of its range.
    )


_SHIFTS = (0.005, 0.01, 0.02, 0.03, 0.045, 0.065, 0.09, 0.13, 0.2)
_SHARES = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1)

PROPERTIES = (
    *(
        Property(
            name,
            more,
            less,
            partial(_cast, axis),
            partial(_tinted, axis),
            _SHIFTS,
            needs_colours=True,
        )
        for name, more, less, axis in (
            ("colour_red_green", "redder", "greener", _RED_GREEN),
            ("colour_blue_yellow", "bluer", "yellower", _BLUE_YELLOW),
        )
    ),
    Property(
        "saturation",
        "more vivid",
        "grayer",
        _saturation,
        _faded,
        _SHARES,
        raises=False,
        needs_colours=True,
    ),
    Property(
        "brightness",
        "brighter",
        "darker",
        lambda pixels: float(_gray(pixels).mean()),
        lambda pixels, amount: pixels + amount,
        _SHIFTS,
    ),
    Property(
        "contrast",
        "higher in contrast",
        "lower in contrast",
        lambda pixels: float(_gray(pixels).std()),
        _flattened,
        _SHARES[:-1],
        raises=False,
    ),
    Property(
        "sharpness",
        "sharper",
        "more blurred",
        _sharpness,
        _blurred,
        (0.4, 0.55, 0.75, 1, 1.5, 2, 3),
        raises=False,
    ),
    Property("noise", "noisier", "smoother", _noise, _noisy, (0.002, *_SHIFTS[:-2])),
    Property(
        "compression",
        "more compressed",
        "less compressed",
        _blockiness,
        _compressed,
        (85, 70, 50, 30, 20, 10, 5),
        lost_in_resizing=True,
        needs_colours=True,
    ),
    Property(
        "border",
        "more widely framed in black",
        "less framed in black",
        _border,
        _framed,
        _SHIFTS[1:],
    ),
)
