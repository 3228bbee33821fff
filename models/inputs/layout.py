"""The arithmetic of a spec's crops, pads and sizes, for a picture of one size."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gradsight.explain.geometry import Region
from gradsight.models.inputs.spec import InputSpec

Size = tuple[int, int]  #: A width and a height.

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "down": math.floor,
    "truncate": math.floor,
    "up": math.ceil,
}


class Cut(NamedTuple):
    """A rectangle that is taken from an image. What lies outside the image is padding."""

    left: int
    top: int
    width: int
    height: int

    def is_within(self, width: int, height: int) -> bool:
        right, bottom = self.left + self.width, self.top + self.height
        return min(self.left, self.top) >= 0 and right <= width and bottom <= height


class InputLayout(NamedTuple):
    """The input is the `cut` of the picture's `window`, after that has been `resized`."""

    window: Cut
    resized: Size
    cut: Cut
    region: Region


def layout_of(spec: InputSpec, width: int, height: int) -> InputLayout:
    window = _anchored(_window_size(spec, width, height), (width, height), spec)
    if spec.varies:
        resized, size = _fitted(spec, window.width, window.height)
    else:
        resized, size = _resized(spec, window.width, window.height), (spec.size[1], spec.size[0])
    cut = _anchored(size, resized, spec)
    x, y = window.width / resized[0], window.height / resized[1]
    across = window.left + cut.left * x, cut.width * x
    down = window.top + cut.top * y, cut.height * y
    if spec.flip in ("horizontal", "both"):
        across = _flipped(*across, width, spec)
    if spec.flip in ("vertical", "both"):
        down = _flipped(*down, height, spec)
    return InputLayout(window, resized, cut, Region(across[0], down[0], across[1], down[1]))


def _window_size(spec: InputSpec, width: int, height: int) -> Size:
    if spec.window is None:
        return width, height
    if isinstance(spec.window, tuple):
        return spec.window[1], spec.window[0]
    side = min(width, height) if spec.window == "crop" else max(width, height)
    return side, side


def _resized(spec: InputSpec, width: int, height: int) -> Size:
    """Give the size before the cut. By default it is rounded as torchvision and timm each do."""
    to_height, to_width = spec.resize_to or (
        math.floor(side / spec.crop_fraction) or 1 for side in spec.size
    )
    if spec.resize == "none":
        return width, height
    if spec.resize == "squash":
        return to_width, to_height
    is_narrower = width * to_height <= height * to_width
    by_width = is_narrower == (spec.resize == "crop")
    side, to_side = (width, to_width) if by_width else (height, to_height)
    usual = "down" if spec.resize == "crop" and to_width == to_height else None
    return _scaled((width, height), side, to_side, spec.size_rounding or usual)


def _fitted(spec: InputSpec, width: int, height: int) -> tuple[Size, Size]:
    """Give the resized size and the input's, where those follow the picture's."""
    (short, long), (most_short, most_long) = sorted((width, height)), sorted(spec.size)
    by_short = most_short * long <= most_long * short
    side, to_side = (short, most_short) if by_short else (long, most_long)
    if spec.resize == "limit" and to_side >= side:
        resized = width, height
    elif spec.size_rounding:
        resized = _scaled((width, height), side, to_side, spec.size_rounding)
    else:  # DETR's rounding.
        scaled = min(most_short, most_long * short / long)
        if round(scaled) != short:
            short, long = max(1, round(scaled)), int(scaled * long / short)
        resized = (short, long) if width < height else (long, short)
    rounding = {"pad": "up", "crop": "down", "resize": spec.crop_rounding}[spec.stride_by]
    across, down = (spec.stride * (_ROUNDINGS[rounding](n / spec.stride) or 1) for n in resized)
    return (across, down) if spec.stride_by == "resize" else resized, (across, down)


def _scaled(size: Size, side: int, to_side: int, rounding: str | None) -> Size:
    """Scale a size so that `side` becomes `to_side`.

    The order of the operations decides a result that is close to a whole number, so each rounding
    keeps that of the code that it stands for.
    """
    if rounding is None:
        sides = [round(n / (side / to_side)) for n in size]
    elif rounding == "down":
        sides = [to_side * n // side for n in size]
    else:
        sides = [_ROUNDINGS[rounding](n * (to_side / side)) for n in size]
    return sides[0] or 1, sides[1] or 1


def _anchored(size: Size, within: Size, spec: InputSpec) -> Cut:
    left = _start(within[0] - size[0], spec, "left", "right")
    top = _start(within[1] - size[1], spec, "top", "bottom")
    return Cut(left, top, *size)


def _start(spare: int, spec: InputSpec, first: str, last: str) -> int:
    """Give where a cut starts along one axis, which is negative if the image is padded."""
    if first in spec.anchor:
        return 0
    if last in spec.anchor:
        return spare
    return centred_start(spare, spec)


def centred_start(spare: int, spec: InputSpec) -> int:
    """Give where a cut starts if it is centred on an axis that is `spare` longer than it."""
    if spare > 0:
        return _ROUNDINGS[spec.crop_rounding](spare / 2)
    return -_ROUNDINGS[spec.pad_rounding](-spare / 2)


def _flipped(start: float, length: float, side: int, spec: InputSpec) -> tuple[float, float]:
    return side - start if spec.flip_first else start + length, -length
