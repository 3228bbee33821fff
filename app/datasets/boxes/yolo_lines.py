"""Works out whether the long lines of YOLO's files are boxes or polygons.

After the class, Ultralytics writes a box and any keypoints, or else a polygon's corners. A
confidence and a track's id may follow either. No line says which it holds, so all are weighed.
"""

import math
from collections.abc import Sequence

from gradsight.app.errors import UserError

Numbers = list[float]
"""A line's numbers after its class."""

_LONGEST_PLAIN_BOX = 5  # With a confidence or a track's id.
_OVERHANG = 0.02
_ROUNDING = 0.015
_KEYPOINT_REACH = 0.6  # Of a box's side, from its centre. Keypoints may lie a little outside it.


def shapes_in(lines: Sequence[Numbers], stated: str | None, *, may_be_pose: bool) -> list[Numbers]:
    """Cut each line to a box's four numbers, or to a polygon's corners.

    `stated` is "boxes" or "polygons" if that is known. Lines that fit both are refused.
    """
    long = [line for line in lines if len(line) > _LONGEST_PLAIN_BOX]
    has_ids = any(_is_id(line[-1]) and line[-1] > 1 for line in long)
    are_boxes = stated == "boxes"
    if long and not stated and 2 * sum(map(_is_rotated_box, long)) <= len(long):
        are_boxes = all(map(_is_tracked_box, long)) or (may_be_pose and _are_poses(long))
        if are_boxes and all(_is_polygon(_corners(line, has_ids)) for line in long):
            raise UserError(
                "YOLO's lines could be polygons, or boxes followed by keypoints or a track's id; "
                "set columns to yolo=boxes or yolo=polygons."
            )
    return [
        line[:4] if are_boxes or len(line) <= _LONGEST_PLAIN_BOX else _corners(line, has_ids)
        for line in lines
    ]


def are_fractions(numbers: Numbers) -> bool:
    return all(-0.1 <= number <= 1.1 for number in numbers)


def _corners(line: Numbers, has_ids: bool) -> Numbers:
    """Drop a track's id, and then a confidence, which leaves an odd count."""
    count = len(line) - (has_ids and _is_id(line[-1]))
    return line[: count - count % 2]


def _is_polygon(corners: Numbers) -> bool:
    return len(corners) >= 6 and are_fractions(corners)


def _is_rotated_box(line: Numbers) -> bool:
    """Tell whether a line is four corners whose diagonals halve each other, as a rectangle's do."""
    if len(line) not in (8, 9):  # A confidence may follow.
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = line[:8]
    return math.dist((x1 + x3, y1 + y3), (x2 + x4, y2 + y4)) < _ROUNDING


def _is_id(number: float) -> bool:
    return number >= 1 and number.is_integer()


def _is_tracked_box(line: Numbers) -> bool:
    return len(line) == 6 and _is_id(line[-1]) and _has_box(line)


def _has_box(line: Numbers) -> bool:
    x, y, width, height = line[:4]
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _OVERHANG


def _are_poses(lines: Sequence[Numbers]) -> bool:
    """Tell whether the lines are alike in length, and are boxes that hold most of their points."""
    lengths = set(map(len, lines))
    if max(lengths) - min(lengths) > 1 or 10 * sum(map(_has_box, lines)) < 9 * len(lines):
        return False
    return any(_hold_points(lines, step) for step in (2, 3))


def _hold_points(lines: Sequence[Numbers], step: int) -> bool:
    """`step` is 3 where each point has a visibility. A point that is not marked lies at 0, 0."""
    held = []
    for x, y, width, height, *rest in lines:
        for point in zip(rest[::step], rest[1::step], strict=False):
            is_across = abs(point[0] - x) <= _KEYPOINT_REACH * width
            is_down = abs(point[1] - y) <= _KEYPOINT_REACH * height
            if any(point):
                held.append(is_across and is_down)
    return 3 * sum(held) >= 2 * len(held)
