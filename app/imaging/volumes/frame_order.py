"""Putting a clip's frames, or a scan's slices, in order by the numbers in their names."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import PurePosixPath

from gradsight.app.errors import UserError

_NUMBER = re.compile(r"([0-9]{1,30})")
_DECIMAL = re.compile(r"(?<![0-9.])[0-9]+\.[0-9]+(?!\.?[0-9])")
_ADVICE = "name them as in frame_1.png and frame_2.png, in a folder for each clip"


def in_order(names: Sequence[str]) -> list[str]:
    """Sort names by their numbers. They have to be alike in all else, and to have one order."""
    for name in names:
        if _pattern(name) != _pattern(names[0]):
            raise UserError(
                f"{_both(names[0], name)} are not numbered frames of one clip; {_ADVICE}."
            )
    if len(set(names)) < len(names):
        raise UserError("Several frames have one name; give each clip a folder of its own.")
    ordered = sorted(names, key=_numbers)
    _check_decimals(ordered)
    _check_one_count(ordered)
    return ordered


def _check_decimals(ordered: Sequence[str]) -> None:
    """Refuse names such as 0.5 and 0.25, which sort one way as decimals and another as counts."""
    for first, second in pairwise(ordered):
        decimals = [[float(part) for part in _DECIMAL.findall(name)] for name in (first, second)]
        if decimals[0] > decimals[1] and _DECIMAL.split(first) == _DECIMAL.split(second):
            raise UserError(f"Either of {_both(first, second)} may come first; {_ADVICE}.")


def _check_one_count(ordered: Sequence[str]) -> None:
    """Refuse a count that starts again, as in v1_1, v1_2, v2_1 and v2_2. Those are two clips."""
    columns = zip(*map(_numbers, ordered), strict=True)
    last = max((n for n, column in enumerate(columns) if len(set(column)) > 1), default=0)
    runs = [list(run) for _, run in groupby(ordered, lambda name: _numbers(name)[:last])]
    if len(runs) > 1 and len({_numbers(run[0])[last] for run in runs}) == 1:
        raise UserError(
            f"{_both(runs[0][0], runs[1][0])} each begin a count, so the files may be of several "
            f"clips or channels; {_ADVICE}."
        )


def _pattern(name: str) -> tuple[PurePosixPath, list[str]]:
    return PurePosixPath(name).parent, _NUMBER.split(name)[::2]


def _numbers(name: str) -> list[int]:
    return [int(part) for part in _NUMBER.findall(name)]


def _both(first: str, second: str) -> str:
    return f"{first[-80:]!r} and {second[-80:]!r}"
