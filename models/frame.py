"""Between a picture's pixels and those of the network's input."""

import math
from dataclasses import dataclass
from typing import Any, Self

from gradsight.models.errors import QuestionError
from gradsight.models.inputs.preprocessing import Region

Box = tuple[float, float, float, float]  #: Left, top, right and bottom.


@dataclass(frozen=True)
class Frame:
    """How one input lies on its upright picture."""

    region: Region
    picture: tuple[int, int]  #: Width and height.
    size: tuple[int, int]  #: The input's height and width.

    @classmethod
    def plain(cls, height: int, width: int) -> Self:
        """For an input that is its own picture."""
        return cls(Region(0, 0, width, height), (width, height), (height, width))

    @property
    def pixel(self) -> tuple[float, float]:
        """An input pixel's width and height on the picture."""
        return self.region.width / self.size[1], self.region.height / self.size[0]

    @property
    def seen(self) -> Box:
        """The part of the picture that the input shows."""
        return self.to_picture((0, 0, self.size[1], self.size[0]))

    def to_picture(self, box: Box) -> Box:
        """A box on the input, as one on the picture and clipped to it."""
        (x, y), left, top = self.pixel, self.region.left, self.region.top
        moved = left + box[0] * x, top + box[1] * y, left + box[2] * x, top + box[3] * y
        return clipped(moved, (0, 0, *self.picture))

    def cells(self, box: Box) -> tuple[slice, slice]:
        """The input's rows and columns whose centres lie in a box within `seen`; one at least."""
        (x, y), (height, width) = self.pixel, self.size
        left, right = ((edge - self.region.left) / x for edge in box[0::2])
        top, bottom = ((edge - self.region.top) / y for edge in box[1::2])
        return _centres_between(top, bottom, height), _centres_between(left, right, width)


def checked_box(given: Any) -> Box:
    try:
        left, top, right, bottom = map(float, () if isinstance(given, str) else given)
    except (TypeError, ValueError, OverflowError):
        raise QuestionError("box must be four numbers: [left, top, right, bottom].") from None
    if not (math.isfinite(left + top + right + bottom) and left < right and top < bottom):
        raise QuestionError(
            f"box is [{left:g}, {top:g}, {right:g}, {bottom:g}], which has no area; give [left, "
            "top, right, bottom], not a width and a height."
        )
    return left, top, right, bottom


def clipped(box: Box, to: Box) -> Box:
    left, right = (float(min(max(edge, to[0]), to[2])) for edge in box[0::2])
    top, bottom = (float(min(max(edge, to[1]), to[3])) for edge in box[1::2])
    return left, top, right, bottom


def _centres_between(low: float, high: float, count: int) -> slice:
    first, end = int(low + 0.5), min(int(high + 0.5), count)
    if first < end:
        return slice(first, end)
    middle = min(int((low + high) / 2), count - 1)
    return slice(middle, middle + 1)
