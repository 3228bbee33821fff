"""The pictures that both the reports and the gallery show."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from gradsight.app.imaging.volumes.planes import shown
from gradsight.explain.geometry import PixelBox
from gradsight.models import InputSpec
from gradsight.models.inputs.normalisation import as_seen

_T = TypeVar("_T")
_CROP_MARGIN = 1.2


def fitted(size: Sequence[int], side: int) -> tuple[int, int]:
    """Scale a width and a height so that the longer one is `side`."""
    scale = side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def input_picture(tensor: Tensor, spec: InputSpec, side: int, at: int = 0) -> Image.Image:
    """Draw a network's input, or a volume's slice `at`, with its longer side `side` pixels long."""
    values = tensor.float().cpu().numpy()
    pixels = 255 * (shown(values, spec)[at] if spec.is_volume else as_seen(values, spec))
    picture = Image.fromarray(pixels.round().astype(np.uint8))
    return picture.resize(fitted(picture.size, side), Image.Resampling.LANCZOS)


def outline(picture: Image.Image, box: PixelBox, width: int) -> None:
    """Draw a yellow box with a black edge, which shows on any ground."""
    draw = ImageDraw.Draw(picture)
    draw.rectangle(box, outline="black", width=width + 1)
    draw.rectangle(box, outline="yellow", width=width)


def square_around(picture: Image.Image, box: PixelBox, side: int) -> Image.Image:
    """Crop a square a little larger than the box, and scale it to `side` pixels."""
    left, top, right, bottom = box
    length = min(max(_CROP_MARGIN * max(right - left, bottom - top), 1), *picture.size)
    x = min(max((left + right - length) / 2, 0), picture.width - length)
    y = min(max((top + bottom - length) / 2, 0), picture.height - length)
    area = x, y, min(x + length, picture.width), min(y + length, picture.height)
    return picture.resize((side, side), Image.Resampling.BICUBIC, area)


def spread(ranked: Sequence[_T], most: int) -> list[_T]:
    """Pick examples evenly from the first to the last, so that they do not flatter the list."""
    places = np.linspace(0, len(ranked) - 1, min(most, len(ranked))).round()
    return [ranked[int(place)] for place in places]
