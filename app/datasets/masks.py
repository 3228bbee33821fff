"""Which pixels belong to an object, kept in COCO's run-length code."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco

from gradsight.app.errors import TooLargeError, UserError

MAX_PIXELS = 120_000_000
_MAX_OUTLINE = 1_000_000  # Pixels. Filling a polygon takes memory for each step along its outline.
_MAX_IMAGE_OUTLINES = 5_000_000
_MAX_BATCH_OUTLINES = 20_000_000
_MORE_FOR_EACH_IMAGE = 200_000
_MERGED_AT_ONCE = 16
_RUN = re.compile(r"[P-o]{0,6}[0-O]")


class Mask(NamedTuple):
    """It covers the whole upright image, at a resolution of its own.

    pycocotools trusts what it is given, so everything from a file is checked here first.
    """

    width: int
    height: int
    counts: str

    @classmethod
    def of_pixels(cls, pixels: NDArray[np.bool_]) -> "Mask":
        return cls._of(coco.encode(np.asfortranarray(pixels, np.uint8)))

    @classmethod
    def of_polygons(cls, polygons: Sequence[Sequence[float]], size: tuple[int, int]) -> "Mask":
        """Each polygon is x, y, x, y and so on, for three points or more."""
        width, height = checked_size(size)
        codes = []
        for polygon in polygons:
            if len(polygon) < 6 or len(polygon) % 2:
                raise UserError("a polygon must have x and y for three points or more")
            points = np.array(polygon, float).reshape(-1, 2)
            outline = np.abs(np.diff(points, axis=0, prepend=[[0, 0]], append=points[:1])).sum()
            if not outline < _MAX_OUTLINE:
                raise UserError("a polygon is far too long; give its corners in pixels")
            codes += coco.frPyObjects([points.ravel().tolist()], height, width)
        return cls._of(_merged(codes))

    @classmethod
    def of_runs(cls, counts: str | Sequence[int], size: tuple[int, int]) -> "Mask":
        """COCO's runs go down the columns, and are a list or a compressed string."""
        width, height = checked_size(size)
        runs = _checked_runs(counts, size)
        return cls._of(coco.frPyObjects({"size": [height, width], "counts": runs}, height, width))

    @classmethod
    def union(cls, masks: Sequence["Mask"]) -> "Mask":
        if len({(mask.width, mask.height) for mask in masks}) > 1:
            raise UserError("The masks of one image have different sizes; export them again.")
        return cls._of(_merged([mask.as_coco() for mask in masks]))

    def as_coco(self) -> dict[str, Any]:
        return {"size": [self.height, self.width], "counts": self.counts}

    def pixels(self) -> NDArray[np.bool_]:
        runs = _checked_runs(self.counts, checked_size((self.width, self.height)))
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(self.width, self.height).T

    def bounds(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom. All are 0 for an empty mask."""
        left, top, width, height = coco.toBbox(self.as_coco()).tolist()
        return left, top, left + width, top + height

    @classmethod
    def _of(cls, code: dict[str, Any]) -> "Mask":
        height, width = code["size"]
        return cls(width, height, code["counts"].decode())


def check_outlines(images: Iterable[Iterable[Sequence[float]]], subject: str) -> None:
    """Refuse polygons that would take long to fill, before any is filled.

    `images` has each image's polygons. The time and the memory grow with their lengths.
    """
    lengths = [sum(map(_length, polygons)) for polygons in images]
    most = _MAX_BATCH_OUTLINES + _MORE_FOR_EACH_IMAGE * len(lengths)
    if max(lengths, default=0) > _MAX_IMAGE_OUTLINES or sum(lengths) > most:
        raise TooLargeError(
            f"{subject} are longer than the limit of {_MAX_IMAGE_OUTLINES:,} pixels for one "
            f"image, or {most:,} for this batch; give masks or plain boxes. For COCO's boxes "
            "alone, set columns to xywh=bbox."
        )


def _length(polygon: Sequence[float]) -> float:
    points = list(zip(polygon[::2], polygon[1::2], strict=False))
    return sum(map(math.dist, points, points[1:] + points[:1]))


def _merged(codes: list[dict[str, Any]]) -> dict[str, Any]:
    """Unite masks in rounds, since pycocotools goes over all earlier runs for each further one."""
    while len(codes) > 1:
        starts = range(0, len(codes), _MERGED_AT_ONCE)
        codes = [coco.merge(codes[start : start + _MERGED_AT_ONCE]) for start in starts]
    return dict(coco.merge(codes))


def checked_size(size: tuple[int, int]) -> tuple[int, int]:
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise UserError(
            f"a mask of {size[0]} x {size[1]} is empty or past the limit of "
            f"{MAX_PIXELS // 10**6} megapixels"
        )
    return size


def _checked_runs(counts: str | Sequence[int], size: tuple[int, int]) -> list[int]:
    """`pycocotools.decode` fills a mask whose runs fall short with whatever memory held before.

    In the compressed form a run is a signed number in groups of five bits, the lowest first. From
    the fourth on, it is the difference from the run two places earlier.
    """
    runs = [] if isinstance(counts, str) else list(counts)
    for code in _RUN.findall(counts) if isinstance(counts, str) else ():
        groups = [(ord(letter) - ord("0")) & 0b11111 for letter in code]
        run = sum(group << 5 * place for place, group in enumerate(groups))
        run -= (groups[-1] >> 4) << 5 * len(groups)
        runs.append(run + (runs[-2] if len(runs) > 2 else 0))
    if not all(type(run) is int and run >= 0 for run in runs) or sum(runs) != math.prod(size):
        raise UserError("a mask's runs do not add up to its size")
    return runs
