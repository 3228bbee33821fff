"""Which columns of a table hold a model's further inputs."""

import math
import re

from gradsight.app.datasets.context import Context
from gradsight.app.datasets.roles import INPUT_ROLE
from gradsight.app.datasets.sheet import Sheet
from gradsight.models.tables import heading


def input_columns(sheet: Sheet, context: Context) -> dict[str, list[int]]:
    """Find the inputs that a table has: by `columns`, by name, or as `name_0`, `name_1` and on."""
    found = {}
    for name, about in context.inputs.items():
        if stated := context.columns.get(INPUT_ROLE + name):
            parts = [stated] if stated in sheet.header else stated.split("+")
            if any(part.lstrip("#").isdigit() or heading(part) in sheet.headings for part in parts):
                found[name] = sheet.all_named(stated)
        elif heading(name) and (column := sheet.find(heading(name))) is not None:
            found[name] = [column]
        elif numbered := _numbered(sheet, heading(name), math.prod(about.shape)):
            found[name] = numbered
    return found


def _numbered(sheet: Sheet, name: str, count: int) -> list[int]:
    """Find the columns that count up from 0 or from 1, with or without leading zeros.

    All of them count, so that one too many or too few is an error of the value's shape.
    """
    matches = map(re.compile(re.escape(name) + "([0-9]+)").fullmatch, sheet.headings)
    headings = {int(match[1]): match[0] for match in matches if match}
    first = 0 if 0 in headings else 1
    columns: list[int] = []
    while count > 1 and first + len(columns) in headings:
        column = sheet.find(headings[first + len(columns)])
        assert column is not None
        columns.append(column)
    return columns
