"""Drawing a map where it belongs on its photo."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.imaging.png import mark_as_map
from gradsight.explain.geometry import PixelBox, Region

LONGEST_SIDE = 1024
# The colour scale ends at this quantile. Otherwise a gradient's few largest pixels would leave all
# the rest dark.
CLIP = 0.995
# A photo is first shrunk by a whole factor, which is fast, to at least this times its final size.
_REDUCING_GAP = 1.25
_BAND_PIXELS = 2**19
_OUTLINE = "#00ff87"  # Neither palette has a green.
_DIMMED = [level // 4 for level in range(256)]


@dataclass(frozen=True)
class Canvas:
    """A photo in gray at the size of its overlay, with the model's region in those pixels."""

    gray: Image.Image
    region: Region
    asked: NDArray[np.bool_] | None = None  #: The photo's pixels that a question is about.

    @classmethod
    def of(cls, photo: Image.Image, region: Region) -> "Canvas":
        gray = photo.convert("L")
        shrink(gray)
        return cls.of_shrunk(gray, photo.size, region)

    @classmethod
    def of_shrunk(cls, gray: Image.Image, size: tuple[int, int], region: Region) -> "Canvas":
        """`size` and `region` are in the pixels of the photo that `gray` was made from."""
        x, y = gray.width / size[0], gray.height / size[1]
        return cls(
            gray, Region(region.left * x, region.top * y, region.width * x, region.height * y)
        )

    def marked(
        self, size: tuple[int, int], box: PixelBox | None, pixels: NDArray[np.bool_] | None
    ) -> "Canvas":
        """With a `box` on a photo of this `size`, or else `pixels` of the map's grid, outlined."""
        if box is None and pixels is None:
            return self
        asked = Image.new("L", self.gray.size)
        if box is not None:
            x, y = self.gray.width / size[0], self.gray.height / size[1]
            left, right, *_ = _span(box[0] * x, (box[2] - box[0]) * x or 1, asked.width, 1)
            top, bottom, *_ = _span(box[1] * y, (box[3] - box[1]) * y or 1, asked.height, 1)
            asked.paste(255, (left, top, right, bottom))
        elif pixels is not None:
            asked.paste(*self._placed(pixels * np.uint8(255)))
        return replace(self, asked=np.asarray(asked) > 127)

    def overlay(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        """The photo under the map's colours. What the model did not see is dimmed."""
        return self.overlay_of_levels(levels(saliency, signed=signed), signed=signed)

    def overlay_of_levels(self, scaled: NDArray[np.uint8], *, signed: bool) -> Image.Image:
        heat, box = self._placed(scaled)
        heat.putpalette(palette(signed=signed), "RGBA")
        colours = heat.convert("RGBA")
        background = self.gray.point(_DIMMED)
        background.paste(self.gray.crop(box), box)
        picture = background.convert("RGB")
        picture.paste(colours, box, colours)
        if self.asked is not None:
            _outline(picture, self.asked)
        return mark_as_map(picture)

    def heatmap(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        """The map alone, in the overlay's geometry. Zero is black, or mid-gray if it is signed."""
        return self.heatmap_of_levels(levels(saliency, signed=signed), signed=signed)

    def heatmap_of_levels(self, scaled: NDArray[np.uint8], *, signed: bool) -> Image.Image:
        picture = self.unseen(self.gray, signed=signed, bare=True)
        picture.paste(*self._placed(scaled))
        return mark_as_map(picture)

    @staticmethod
    def unseen(gray: Image.Image, *, signed: bool, bare: bool) -> Image.Image:
        """Draw the overlay, or if `bare` the heat map, of a picture that the model did not see."""
        if bare:
            return Image.new("L", gray.size, 128 if signed else 0)
        return gray.point(_DIMMED).convert("RGB")

    def _placed(self, grid: NDArray[np.uint8]) -> tuple[Image.Image, tuple[int, int, int, int]]:
        """The part of the map that lies on the photo, at the photo's scale, and its box there."""
        grid, region = np.flip(grid, self.region.flipped_axes), self.region.unflipped()
        height, width = grid.shape
        left, right, x0, x1 = _span(region.left, region.width, self.gray.width, width)
        top, bottom, y0, y1 = _span(region.top, region.height, self.gray.height, height)
        size = (right - left, bottom - top)
        heat = Image.fromarray(grid).resize(size, Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        return heat, (left, top, right, bottom)


def _outline(picture: Image.Image, pixels: NDArray[np.bool_]) -> None:
    """A line just inside the pixels' edge, with a dark one around it for a bright photo."""
    from scipy import ndimage  # Slow to import, and needed only here.

    width = max(1, round(max(picture.size) / 400))
    line = pixels & ~ndimage.binary_erosion(pixels, np.ones((3, 3)), width)
    picture.paste("black", mask=Image.fromarray(ndimage.binary_dilation(pixels) & ~pixels))
    picture.paste(_OUTLINE, mask=Image.fromarray(line))


def aligned(
    saliency: NDArray[np.float32], region: Region, size: tuple[int, int]
) -> NDArray[np.float32]:
    """The raw map in the pixels of its photo, and NaN for those with a centre outside `region`."""
    return np.concatenate(list(aligned_strips(saliency, region, size)))


def aligned_npy(
    saliency: NDArray[np.float32], region: Region, size: tuple[int, int]
) -> Iterator[bytes]:
    """`aligned` as a .npy file in pieces, since a large photo's takes hundreds of megabytes."""
    return npy_pieces(aligned_strips(saliency, region, size), size[::-1])


def npy_pieces(parts: Iterable[NDArray[np.float32]], shape: tuple[int, ...]) -> Iterator[bytes]:
    """Write an array as a .npy file, from its parts along the first axis."""
    header = io.BytesIO()
    form = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, form)
    yield header.getvalue()
    yield from (part.tobytes() for part in parts)


def aligned_strips(
    saliency: NDArray[np.float32], region: Region, size: tuple[int, int]
) -> Iterator[NDArray[np.float32]]:
    """Give `aligned` a few rows at a time."""
    rows = max(1, _BAND_PIXELS // size[0])
    if saliency.shape == size[::-1] and region == Region.of((0, 0), size):  # As one of tiles is.
        yield from (saliency[start : start + rows] for start in range(0, size[1], rows))
        return
    saliency, region = np.flip(saliency, region.flipped_axes), region.unflipped()
    height, width = saliency.shape
    left, right, *_ = _span(region.left, region.width, size[0], width)
    top, bottom, *_ = _span(region.top, region.height, size[1], height)
    x, y = width / region.width, height / region.height
    # The outermost pixels may reach past the map, and Pillow takes no box that leaves its image.
    margin = math.ceil(max(x, y))
    padded = Image.fromarray(np.pad(saliency, margin, mode="edge"))
    x0, x1 = (margin + (edge - region.left) * x for edge in (left, right))
    for start in range(0, size[1], rows):
        band = np.full((min(rows, size[1] - start), size[0]), np.nan, np.float32)
        first, end = max(top, start), min(bottom, start + rows)
        if first < end:
            y0, y1 = (margin + (edge - region.top) * y for edge in (first, end))
            shape, box = (right - left, end - first), (x0, y0, x1, y1)
            seen = padded.resize(shape, Image.Resampling.BILINEAR, box)
            band[first - start : end - start, left:right] = np.asarray(seen)
        yield band


def shrink(picture: Image.Image) -> None:
    """Bring a photo to the size of its overlay, in place."""
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BILINEAR, _REDUCING_GAP)


def _span(start: float, length: float, pixels: int, cells: int) -> tuple[int, int, float, float]:
    """Along one axis: the whole pixels that the region covers, and the same span in map cells."""
    first = min(max(round(start), 0), pixels - 1)
    end = max(min(round(start + length), pixels), first + 1)
    low, high = (min(max((edge - start) / length * cells, 0), cells) for edge in (first, end))
    return first, end, low, high


def levels(saliency: NDArray[np.float32], *, signed: bool) -> NDArray[np.uint8]:
    """The map scaled to levels from 0 to 255. A map that is not finite is drawn as empty."""
    values = saliency if np.isfinite(saliency).all() else np.zeros_like(saliency)
    values = values if signed else values - values.min()
    magnitudes = np.abs(values).ravel()
    rank = int(CLIP * magnitudes.size)
    limit = np.partition(magnitudes, rank)[rank] or magnitudes.max() or 1
    return levels_within(values, limit, signed=signed)


def levels_within(values: NDArray[np.float32], limit: float, *, signed: bool) -> NDArray[np.uint8]:
    """Scale values from 0, or if `signed` from `-limit`, up to `limit` to levels from 0 to 255."""
    unit = np.clip(values, -limit, limit) / limit
    scaled = 128.5 + 127 * unit if signed else 0.5 + 255 * unit
    return scaled.astype(np.uint8)


@cache
def palette(*, signed: bool) -> bytes:
    """256 RGBA colours, perceptually ordered, and more opaque as the magnitude grows.

    Unsigned maps go from dark through red to yellow. Signed ones are red above 0, blue below.
    """
    from matplotlib import colormaps  # Slow to import, and needed only once.

    ramp = np.linspace(0, 1, 256)
    strength = np.abs(2 * ramp - 1) if signed else ramp
    if signed:  # The pale middle of a diverging map is narrowed, or fine-grained maps wash out.
        colours = colormaps["RdBu_r"](0.5 + 0.42 * np.sign(ramp - 0.5) * strength**0.6)
        colours[:, 3] = 0.4 + 0.55 * strength**0.6
    else:
        colours = colormaps["inferno"](ramp)
        colours[:, 3] = 0.45 + 0.4 * strength
    return bytes((255 * colours).round().astype(np.uint8))


def colour_scale(*, signed: bool) -> Image.Image:
    """A legend: one pixel for each level, as an overlay shows it on a mid-gray photo."""
    colours = Image.frombytes("RGBA", (256, 1), palette(signed=signed))
    scale = Image.new("RGB", colours.size, "gray")
    scale.paste(colours, mask=colours)
    return scale


def npy_bytes(values: NDArray[np.float32]) -> bytes:
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()
