"""Column maps, which say what each column of a table holds. `columns` gives a part of one."""

import json
from collections.abc import Mapping
from itertools import chain

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError

Columns = Mapping[str, str]
"""From a role to a column's heading, or to its number from 1."""

BOX_FORMS = {
    "xyxy": ("left", "top", "right", "bottom"),
    "xywh": ("left", "top", "width", "height"),
    "cxcywh": ("center_x", "center_y", "width", "height"),
}
"""The roles of a box's four columns. A form is itself the role of one column with all four."""
IMAGE_SIZE = ("image_width", "image_height")
_BOX_ROLES = (*dict.fromkeys(chain(*BOX_FORMS.values())), *BOX_FORMS)
_CHOICES = {
    "units": ("pixels", "percent", "fractions"),
    "folders": ("indices", "sorted", "none"),
    "numbers": ("model", "list"),
    "yolo": ("boxes", "polygons"),
}
"""The roles that name no column, but say how to read what could be read in several ways."""
_ROLES = ("image", "label", "box_image", "box_label", *_BOX_ROLES, *IMAGE_SIZE, *_CHOICES)
INPUT_ROLE = "input."
"""Comes before a further input's name, as in `input.age=years` or `input.clinical=age+sex`."""
COLUMNS_HELP = (
    "Names the columns of the label and box files, by heading or by number from 1, as in "
    f"image=id,label=dx. The roles are {', '.join(_ROLES)}, and {INPUT_ROLE}NAME."
)


def parse_columns(given: str | Mapping[str, str | int] | None) -> Columns:
    """Read a mapping, or text: JSON, or `role=heading,role=heading`."""
    if isinstance(given, str):
        try:
            pairs = list(dict(json.loads(given)).items())
        except (ValueError, TypeError, RecursionError):
            pairs = [part.partition("=")[::2] for part in given.split(",") if part.strip()]
    else:
        pairs = list((given or {}).items())
    columns: dict[str, str] = {}
    for role, column in ((str(r).strip(), str(c).strip()) for r, c in pairs):
        if not (role in _ROLES or role.startswith(INPUT_ROLE)) or not column or role in columns:
            raise UserError(
                f"columns cannot use {quoted(role)}; give each role once, as in "
                f"image=id,label=dx. The roles are {', '.join(_ROLES)}."
            )
        columns[role] = column
    for role, choices in _CHOICES.items():
        if role in columns and columns[role] not in choices:
            raise UserError(f"In columns, {role} must be one of {', '.join(choices)}.")
    return columns


def written(columns: Columns) -> str:
    """Write a column map as `parse_columns` reads it."""
    return ",".join(f"{role}={column}" for role, column in columns.items())


def box_form(columns: Columns) -> tuple[str, tuple[str, ...]] | None:
    """Give the form of the box that a column map names, and its roles in their order."""
    named = columns.keys() & set(_BOX_ROLES)
    for form, four in BOX_FORMS.items():
        for roles in (four, (form,)):
            if named == set(roles):
                return form, roles
    if named:
        raise UserError(
            f"columns has {', '.join(sorted(named))}, which do not make a box; name left, top, "
            "right and bottom, or width and height with left and top or with center_x and center_y."
        )
    return None
