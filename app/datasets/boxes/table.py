"""Boxes from a table, one row a box."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from gradsight.app.datasets.boxes.layout import FORMS, BoxColumns, Form
from gradsight.app.datasets.boxes.shapes import (
    Drawing,
    Drawings,
    Shape,
    checked_box,
    edges_of,
    fractional_box,
)
from gradsight.app.datasets.classes import ClassColumns
from gradsight.app.datasets.columns import image_columns, two_image_columns
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.items import FRACTIONS
from gradsight.app.datasets.labels import columns_of_classes, headed_class_columns
from gradsight.app.datasets.names import quoted, some
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.explain.geometry import PixelBox
from gradsight.models.tables import Row, heading

_NUMBER = re.compile(r"[-+]?(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS = re.compile(r"(?<=^\d)(?:[ '](?=\d{3}\b)|,(?=\d{3}\.)|\.(?=\d{3},))")
_PERCENT = re.compile(r"%|percent|pct", re.IGNORECASE)
_RELATIVE = re.compile(r"(norm(ali[sz]ed)?|rel(ative)?|frac(tion)?s?)\W*\Z", re.IGNORECASE)
_NO_BOX = frozenset({"", "[]", "nan", "na", "n/a", "none", "null"})
_WHOLE = {"percent": 100, "fractions": 1}

_Numbers = dict[int, list[float]]
"""The four numbers on each line."""


def read_box_table(sheet: Sheet, layout: BoxColumns, context: Context) -> Drawings:
    image = _image_column(sheet, layout, context)
    groups = sheet.by_image(image, context)
    rows = [row for group in groups.values() for row in group if _has_box(row, layout)]
    numbers = {row.line: _numbers(sheet, layout, row) for row in rows}
    units = context.columns.get("units") or _units(sheet, layout, rows, numbers)
    form = _form(sheet, layout, rows, numbers, units, context)
    classes = _class_columns(sheet, [image, *layout.box, *layout.image_size], context)

    def shape(row: Row) -> Shape:
        try:
            box = _box(numbers[row.line], form, units)
        except UserError as error:
            raise sheet.error(row, str(error)) from None
        # Boxes may have classes of their own, and `read` would spend time on a reason for each.
        with suppress(UserError):
            if classes.understands(row):
                return Shape(box, sheet.place(row), truth=next(iter(classes.read(row)), None))
        return Shape(box, sheet.place(row), max(map(row.cell, classes.columns), key=len))

    drawings = {}
    for position, group in groups.items():
        if drawn := [row for row in group if row.line in numbers]:
            size = _size(sheet, layout, drawn) if units == "pixels" else FRACTIONS
            drawings[position] = Drawing(list(map(shape, drawn)), size)
    shown = some([sheet.shown(column) for column in layout.box], most=4)
    used = f"the box in {shown} ({FORMS[form]}, in {units})"
    used += f", its class in {classes}" if classes.columns else ""
    context.remarks.extend([sheet.note("Boxes", groups, image, used), *classes.warnings()])
    return drawings


def _image_column(sheet: Sheet, layout: BoxColumns, context: Context) -> int:
    if (named := _named(sheet, "image", context)) is not None:
        return named
    columns = image_columns(sheet, context, layout.box + layout.image_size)
    if len(columns) > 1:
        raise two_image_columns(sheet, columns, "box_image")
    return columns[0]


def _class_columns(sheet: Sheet, taken: list[int], context: Context) -> ClassColumns:
    free = [column for column in range(sheet.width) if column not in taken]
    if (named := _named(sheet, "label", context)) is not None:
        columns = [named]
    else:
        columns = headed_class_columns(sheet, context.classes, free)
        columns = columns or columns_of_classes(sheet, context.classes, free)
    return ClassColumns(sheet, columns, context.classes)


def _named(sheet: Sheet, role: str, context: Context) -> int | None:
    """A heading that is given for the label file serves here too, if this file has it."""
    if name := context.columns.get(f"box_{role}"):
        return sheet.named(name)
    name = context.columns.get(role, "")
    return sheet.named(name) if heading(name) and heading(name) in sheet.headings else None


def _has_box(row: Row, layout: BoxColumns) -> bool:
    return any(row.cell(column).casefold() not in _NO_BOX for column in layout.box)


def _numbers(sheet: Sheet, layout: BoxColumns, row: Row) -> list[float]:
    if len(layout.box) > 1:
        return [_number(sheet, row, column) for column in layout.box]
    cell = row.cell(layout.box[0])
    parts = re.split(r"[,;\s]+", cell.replace("%", "").strip("[]() "))
    if len(parts) != 4 or not all(map(_NUMBER.fullmatch, parts)):
        problem = f"{sheet.shown(layout.box[0])} is {quoted(cell)}; give four numbers, a box a row"
        raise sheet.error(row, problem)
    return list(map(float, parts))


def _number(sheet: Sheet, row: Row, column: int) -> float:
    """A number with a decimal point or comma, and a thousands separator if that is clear."""
    text = unicodedata.normalize("NFKC", row.cell(column)).removesuffix("px").rstrip("% ")
    # A point is ambiguous only if the file is delimited by semicolons, which suggests a locale that
    # groups digits with points.
    if _AMBIGUOUS.fullmatch(text) and ("," in text or sheet.delimiter == ";"):
        problem = (
            ", which may be thousands or a fraction; write it without a thousands separator, or "
            "with two decimals"
        )
    elif _NUMBER.fullmatch(plain := _THOUSANDS.sub("", text).replace(",", ".")):
        return float(plain)
    else:
        problem = "; give a number"
    raise sheet.error(row, f"{sheet.shown(column)} is {quoted(text)}{problem}")


def _units(sheet: Sheet, layout: BoxColumns, rows: list[Row], numbers: _Numbers) -> str:
    """Percent where the file says so. No real object fits within the first pixel or so."""
    signs = {"%" in row.cell(column) for row in rows for column in layout.box}
    said = {bool(sheet.header and _PERCENT.search(sheet.header[n])) for n in layout.box}
    tiny = bool(numbers) and all(max(four) <= 1.5 for four in numbers.values())
    if signs == {True} or (said == {True} and not tiny):
        return "percent"
    is_relative = sheet.header and any(_RELATIVE.search(sheet.header[n]) for n in layout.box)
    # Label Studio gives x, y, width and height in percent, beside "original_width" in pixels.
    may_be_percent = "originalwidth" in sheet.headings and all(
        max(four) <= 100 for four in numbers.values()
    )
    if True in signs or True in said or (numbers and not tiny and (is_relative or may_be_percent)):
        raise UserError(
            f"The {sheet.title} leaves open whether its boxes are in percent; set columns to "
            "units=percent, units=fractions or units=pixels."
        )
    return "fractions" if tiny else "pixels"


def _form(
    sheet: Sheet,
    layout: BoxColumns,
    rows: list[Row],
    numbers: _Numbers,
    units: str,
    context: Context,
) -> Form:
    """The one meaning of the four numbers that puts every box within its image."""
    # By custom, x and y are a centre only in YOLO's fractions.
    forms = [form for form in layout.forms if form != "cxcywh" or units == "fractions"]

    def fits(form: Form, row: Row) -> bool:
        size = _size(sheet, layout, [row]) if units == "pixels" else None
        try:
            box = _box(numbers[row.line], form, units)
        except UserError:
            return False
        return size is None or (box.right <= size[0] + 2 and box.bottom <= size[1] + 2)

    if len(forms) > 1 and rows:
        forms = [form for form in forms if all(fits(form, row) for row in rows)] or forms[:1]
    if len(forms) > 1 and rows:
        if len(layout.box) == 1:
            options = [sheet.option(form, layout.box[0]) for form in forms]
        else:
            points = (
                ("left", "top", "width", "height"),
                ("center_x", "center_y", "width", "height"),
            )
            options = [",".join(map(sheet.option, roles, layout.box)) for roles in points]
        raise UserError(
            f"The boxes in the {sheet.title} could be {', or '.join(FORMS[f] for f in forms)}; "
            f"set columns to {' or '.join(options)}."
        )
    form = forms[0] if forms else layout.forms[0]
    if len(layout.forms) == 2 and form == "xywh":
        context.warn(
            f"In the {sheet.title}, x and y were read as a box's top left, not its centre."
        )
    return form


def _box(numbers: Sequence[float], form: Form, units: str) -> PixelBox:
    edges = edges_of([number / _WHOLE.get(units, 1) for number in numbers], form)
    return (checked_box if units == "pixels" else fractional_box)(*edges)


def _size(sheet: Sheet, layout: BoxColumns, rows: list[Row]) -> tuple[int, int] | None:
    size = None
    for row in rows:
        if any(map(row.cell, layout.image_size)):
            width, height = (round(_number(sheet, row, column)) for column in layout.image_size)
            if min(width, height) < 1 or size not in (None, (width, height)):
                raise sheet.error(
                    row,
                    f"{width} x {height} cannot be the image's size; beside a box's corners, "
                    "width and height are the whole image's, and the same on each of its rows",
                )
            size = width, height
    return size
