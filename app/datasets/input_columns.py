"""Which columns of a table hold a model's further inputs."""

import math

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
    """All such columns count, so that one too many or too few is an error of the value's shape."""
    first = 0 if f"{name}0" in sheet.headings else 1
    columns: list[int] = []
    while count > 1 and (column := sheet.find(f"{name}{first + len(columns)}")) is not None:
        columns.append(column)
    return columns
