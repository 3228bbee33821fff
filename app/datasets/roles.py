"""The `columns` option, by which a user says what each column of a table holds."""

import json
from collections.abc import Mapping

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError

Columns = Mapping[str, str]
"""From a role to a column's heading, or to its number from 1."""

BOX_ROLES = ("left", "top", "right", "bottom", "width", "height", "center_x", "center_y")
PACKED_ROLES = ("xywh", "xyxy", "cxcywh")
_ROLES = (
    *("image", "label", "box_image", "box_label", *BOX_ROLES, *PACKED_ROLES),
    *("image_width", "image_height", "units", "folders", "numbers", "yolo"),
)
_CHOICES = {
    "units": ("pixels", "percent", "fractions"),
    "folders": ("indices", "sorted", "none"),
    "numbers": ("model", "list"),
    "yolo": ("boxes", "polygons"),
}
"""The roles that name no column, but say how to read what could be read in several ways."""
COLUMNS_HELP = (
    "Names the columns of the label and box files, by heading or by number from 1, as in "
    f"image=id,label=dx. The roles are {', '.join(_ROLES)}."
)


def parse_columns(given: str | Mapping[str, str | int] | None) -> Columns:
    """Text is `role=heading,role=heading`, or JSON where a heading has a comma."""
    if not isinstance(given, str):
        pairs = list((given or {}).items())
    elif given.lstrip().startswith("{"):
        try:
            pairs = list(json.loads(given).items())
        except (ValueError, RecursionError) as error:
            raise UserError(f"columns is not valid JSON ({error}).") from None
    else:
        pairs = [part.partition("=")[::2] for part in given.split(",") if part.strip()]
    columns: dict[str, str] = {}
    for role, column in ((str(r).strip(), str(c).strip()) for r, c in pairs):
        if role not in _ROLES or not column or role in columns:
            raise UserError(
                f"columns cannot use {quoted(role)}; give each role once, as in "
                f"image=id,label=dx. The roles are {', '.join(_ROLES)}."
            )
        columns[role] = column
    for role, choices in _CHOICES.items():
        if role in columns and columns[role] not in choices:
            raise UserError(f"In columns, {role} must be one of {', '.join(choices)}.")
    return columns
