"""Class names in plain text: one a line, numbered, or in a table with a column of indices."""

import csv
import re
from collections.abc import Sequence

from .errors import LabelError, shorten, some
from .labels import fold

_NAME_HEADING = re.compile(r"((class|label|category) ?)?names?|labels?|class(es)?|category")
_INDEX_HEADING = re.compile(r"((class|label|category) ?)?(index|idx|id)")
_NUMBER = re.compile(r"([0-9]{1,9})(\.0+)?")
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:\s*:\s*|\s+)(\S.*)")


def names_in_text(text: str) -> list[str]:
    lines = [line.strip() for line in re.split(r"[\r\n]", text.replace("\x1a", ""))]
    lines = [line for line in lines if line.strip(',;\t" ') and not line.startswith(("# ", "```"))]
    for delimiter in "\t;,":
        rows = [_cells(line, delimiter) for line in lines]
        if names := _from_table(rows):
            return names
        if len(rows) == 1 and len(rows[0]) > 1:
            return rows[0]
    if lines and _NAME_HEADING.fullmatch(fold(_unquoted(lines[0]))):
        del lines[0]
    if not lines:
        raise LabelError("There are no labels. Write one class name a line.")
    return _from_numbered(lines) or [_unquoted(line) for line in lines]


def in_order(pairs: Sequence[tuple[object, str]]) -> list[str]:
    """The names of (index, name) pairs, whose indices must be exactly 0 to n - 1."""
    if not pairs:
        raise LabelError("There are no labels. List the class names in the order of the outputs.")
    names = {int(m[1]): name for key, name in pairs if (m := _NUMBER.fullmatch(str(key).strip()))}
    if absent := [index for index in range(len(pairs)) if index not in names]:
        raise LabelError(
            f"No label has the index {some(absent)}. "
            f"Number the {len(pairs)} classes from 0 to {len(pairs) - 1}, as the outputs are."
        )
    return [names[index] for index in range(len(pairs))]


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _unquoted(line: str) -> str:
    line = line.rstrip(",;\t ")
    return line[1:-1].replace('""', '"') if re.fullmatch(r'".+"', line) else line


def _from_table(rows: list[list[str]]) -> list[str] | None:
    """The names in a table with a column of indices, below any title and heading."""
    numbered = [len(row) > 1 and any(map(_NUMBER.fullmatch, row)) for row in rows]
    start = numbered.index(True) if any(numbered) else min(len(rows), 1)
    heading = [fold(cell) for cell in rows[start - 1]] if start else []
    index, name = _column(heading, _INDEX_HEADING), _column(heading, _NAME_HEADING)
    body, width = rows[start:], len(heading)
    if index is None or name is None:
        if sum(numbered) < 2 or 2 * sum(numbered) <= len(body):
            return None
        index = 0 if all(_NUMBER.fullmatch(row[0]) for row in body if len(row) > 1) else 1
        name, width = 1 - index, 2
    if odd := [row for row in body if len(row) != width]:
        raise LabelError(
            f"The row {shorten(', '.join(odd[0]))!r} does not have {width} values. "
            "Give each class an index and a name, under the headings index and name."
        )
    return in_order([(row[index], row[name]) for row in body])


def _column(heading: list[str], pattern: re.Pattern[str]) -> int | None:
    found = [column for column, cell in enumerate(heading) if pattern.fullmatch(cell)]
    return found[0] if len(found) == 1 else None


def _from_numbered(lines: list[str]) -> list[str] | None:
    """The names in lines such as `0 cat`, unless the numbers are part of them, as in `5 stars`."""
    pairs = [(int(m[1]), m[2]) for line in lines if (m := _NUMBERED_LINE.fullmatch(line))]
    indices = [index for index, _ in pairs]
    if sorted(indices) != list(range(len(lines))):
        return None
    repeats = len({name for _, name in pairs}) < len(pairs)
    return None if repeats and indices == sorted(indices) else in_order(pairs)
