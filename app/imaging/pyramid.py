"""Drawing a map that was put together from tiles: whole, and in pieces to zoom into.

Such a map may take hundreds of megabytes, so it is never copied, and is read in strips.
"""

import base64
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.imaging.draw import CLIP, LONGEST_SIDE, Canvas, levels_within
from gradsight.app.imaging.png import png_bytes
from gradsight.explain.geometry import PixelBox

_STRIP_PIXELS = 2**21
_JPEG_QUALITY = 85


@dataclass(frozen=True)
class TiledCanvas(Canvas):
    """A canvas for a map at the photo's own size, which was made from tiles of this many pixels."""

    tile_pixels: int = field(kw_only=True)

    @classmethod
    def like(cls, canvas: Canvas, tile: list[int]) -> "TiledCanvas":
        return cls(canvas.gray, canvas.region, canvas.asked, tile_pixels=math.prod(tile))

    def overlay(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        return self.overlay_of_levels(self._overview(saliency, signed=signed), signed=signed)

    def heatmap(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        return self.heatmap_of_levels(self._overview(saliency, signed=signed), signed=signed)

    def _overview(self, saliency: NDArray[np.float32], *, signed: bool) -> NDArray[np.uint8]:
        factor = max(1, max(saliency.shape) // LONGEST_SIDE)
        values = _reduced(saliency, factor)
        scale = _scale(values, self.tile_pixels / factor**2, signed=signed)
        return _levels(values, scale, signed=signed)


@dataclass(frozen=True)
class Piece:
    """A part of the photo and of its map, in which a pixel stands for `factor` by `factor`."""

    factor: int
    box: PixelBox  #: In the photo's pixels.
    image_jpeg: bytes
    heatmap_png: bytes

    def to_dict(self) -> dict[str, Any]:
        return {
            "factor": self.factor,
            "box": list(self.box),
            "image_jpeg": base64.b64encode(self.image_jpeg).decode(),
            "heatmap_png": base64.b64encode(self.heatmap_png).decode(),
        }


def pyramid(
    photo: Image.Image, saliency: NDArray[np.float32], tile_pixels: int, *, signed: bool
) -> Iterator[Piece]:
    """Cut both into pieces at full size, at half of that, and so on until one piece holds all."""
    (width, height), factor, side = photo.size, 1, LONGEST_SIDE
    while True:
        scale = _scale(saliency, tile_pixels / factor**2, signed=signed)
        for top, left in product(range(0, photo.height, side), range(0, photo.width, side)):
            right, bottom = min(left + side, photo.width), min(top + side, photo.height)
            heat = _levels(saliency[top:bottom, left:right], scale, signed=signed)
            part, file = photo.crop((left, top, right, bottom)), io.BytesIO()
            part.save(file, "JPEG", quality=_JPEG_QUALITY)
            far = min(right * factor, width), min(bottom * factor, height)
            box = PixelBox(left * factor, top * factor, *far)
            yield Piece(factor, box, file.getvalue(), png_bytes(Image.fromarray(heat)))
        if max(photo.size) <= side:
            return
        photo, saliency, factor = photo.reduce(2), _reduced(saliency, 2), 2 * factor


def _strips(values: NDArray[np.float32], multiple: int = 1) -> Iterator[NDArray[np.float32]]:
    rows = multiple * max(1, _STRIP_PIXELS // values.shape[1] // multiple)
    return (_finite(values[top : top + rows]) for top in range(0, len(values), rows))


def _finite(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """A tile whose map is not finite is drawn as empty, and leaves the others as they are."""
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, np.float32(0))


def _reduced(values: NDArray[np.float32], factor: int) -> NDArray[np.float32]:
    """Average over squares of this side."""
    parts = (Image.fromarray(strip).reduce(factor) for strip in _strips(values, factor))
    return np.concatenate([np.asarray(part) for part in parts])


def _scale(values: NDArray[np.float32], tile_pixels: float, *, signed: bool) -> tuple[float, float]:
    """Find the colour scale's zero and its length, beyond which lie as few pixels as in one tile.

    A share of the whole picture would be far more. A small finding would then lie wholly beyond
    the scale, and the faint ground around it would look just as bright.
    """
    zero = 0.0 if signed else min(float(strip.min()) for strip in _strips(values))
    count = math.ceil((1 - CLIP) * min(tile_pixels, values.size))

    def largest(magnitudes: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.partition(magnitudes, -min(count, magnitudes.size), None)[-count:].copy()

    top = largest(np.concatenate([largest(np.abs(strip - zero)) for strip in _strips(values)]))
    return zero, float(top.min() or top.max() or 1)


def _levels(
    values: NDArray[np.float32], scale: tuple[float, float], *, signed: bool
) -> NDArray[np.uint8]:
    zero, length = scale
    return levels_within(_finite(values) - zero, length, signed=signed)
