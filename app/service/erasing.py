"""Parts that are worth erasing: a map's brightest, and a random one to compare an erasure with."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import EraseSource, Erasure, mask_as_png, whole_pixels
from gradsight.explain.geometry import Frame, PixelBox

BRIGHTEST_SHARE = 0.1
_CELLS_A_SIDE = 20  # Single pixels would scatter, and a model reacts to scatter as to noise.
_TRIES = 24

_Edges = tuple[int, int, int, int]


class RandomPart(BaseModel):
    """What `control` erased."""

    boxes: list[PixelBox] | None = Field(description="None where `erase` was a mask.")
    overlap: float = Field(description="The share of it that `erase` covers too.")


def brightest_part(
    values: NDArray[np.float32],
    frame: Frame,
    share: float,
    without: EraseSource | None,
    *,
    signed: bool,
) -> list[_Edges]:
    """Cut what the model saw into a grid, and give the cells where the map's mean is highest.

    A cell that is no higher than the lowest, or on a signed map than zero, is not bright. So there
    may be fewer than `share` of them.
    """
    if not 0 < share <= 1:
        raise UserError(f"share is {share}; make it above 0 and at most 1.")
    left, top, right, bottom = _seen(frame)
    spans = product(_divided(left, right), _divided(top, bottom))
    cells = [(x0, y0, x1, y1) for (x0, x1), (y0, y1) in spans]
    # Summing in double precision and then rounding keeps a flat map flat.
    means = {
        cell: np.float32(values[frame.cells(PixelBox(*cell))].mean(dtype=float)) for cell in cells
    }
    floor = np.min(list(means.values()))  # NaN if any is, and then no cell is bright.
    if signed:
        floor = np.maximum(floor, 0)
    bright = [cell for cell in cells if means[cell] > floor]
    if erasure := Erasure.of(without):
        hidden = erasure.hidden(frame.picture, [])
        bright = [cell for cell in bright if _within(hidden, cell).mean() < 0.5]
    if not bright:
        raise UserError("This map has no bright part left to erase.")
    bright.sort(key=lambda cell: -means[cell])
    return bright[: max(1, round(share * len(cells)))]


def moved_elsewhere(erasure: Erasure, frame: Frame, seed: int) -> tuple[Erasure, RandomPart]:
    """Move the erased part that the model sees to a random place there that overlaps it least."""
    seen = _seen(frame)
    own = _within(erasure.hidden(frame.picture, []), seen)
    if not own.any():
        raise UserError("The model sees none of the erased part, so that has no control.")
    shift, shared = (0, 0), math.inf
    for tried in _shifts(own, np.random.default_rng(seed)):
        count = int(np.count_nonzero(own & np.roll(own, tried, (1, 0))))
        if count < shared:
            shift, shared = tried, count
        if not shared:
            break
    overlap = shared / int(np.count_nonzero(own))
    if erasure.mask:
        moved = np.zeros(frame.picture[::-1], bool)
        _within(moved, seen)[:] = np.roll(own, shift, (1, 0))
        return replace(erasure, mask=mask_as_png(moved)), RandomPart(boxes=None, overlap=overlap)
    boxes = _rolled(whole_pixels(erasure.boxes, frame.picture), seen, shift)
    return replace(erasure, boxes=tuple(boxes)), RandomPart(boxes=boxes, overlap=overlap)


def _shifts(shape: NDArray[np.bool_], rng: np.random.Generator) -> Iterator[tuple[int, int]]:
    """Draw moves right and down: first those that keep the shape whole, then any that wrap it."""
    height, width = shape.shape
    columns, rows = np.flatnonzero(shape.any(0)), np.flatnonzero(shape.any(1))
    fitting = (-columns[0], -rows[0]), (width - columns[-1], height - rows[-1])
    wrapping = (0, 0), (width, height)
    for low, high in (fitting, wrapping):
        yield from map(tuple, rng.integers(low, high, (_TRIES, 2)).tolist())


def _rolled(boxes: NDArray[np.int_], seen: _Edges, shift: tuple[int, int]) -> list[PixelBox]:
    """Move boxes within `seen`. What leaves at one edge returns at the other."""
    low, high = np.tile(seen[:2], 2), np.tile(seen[2:], 2)
    width, height = (high - low)[:2]
    right, down = shift[0] % width, shift[1] % height
    moves = product((right, right - width), (down, down - height))
    copies = [boxes.clip(low, high) + np.tile(move, 2) for move in moves]
    edges = np.concatenate(copies).clip(low, high)
    has_area = (edges[:, 2:] > edges[:, :2]).all(1)
    return [PixelBox(*box) for box in edges[has_area].tolist()]


def _seen(frame: Frame) -> _Edges:
    """Round the part of the picture that the model is given to whole pixels."""
    left, top, right, bottom = (math.floor(edge + 0.5) for edge in frame.seen)
    return left, top, right, bottom


def _within(pixels: NDArray[np.bool_], box: _Edges) -> NDArray[np.bool_]:
    left, top, right, bottom = box
    return pixels[top:bottom, left:right]


def _divided(start: int, end: int) -> Iterator[tuple[int, int]]:
    count = min(_CELLS_A_SIDE, end - start)
    return pairwise(np.linspace(start, end, count + 1).round().astype(int).tolist())
