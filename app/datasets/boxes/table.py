"""Reads boxes, one a row, from the columns of a table that a column map names."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from gradsight.app.datasets.boxes.shapes import (
    Drawing,
    Drawings,
    Shape,
    checked_box,
    edges_of,
    fractional_box,
)
from gradsight.app.datasets.classes import ClassColumns
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.items import FRACTIONS
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.roles import IMAGE_SIZE, Columns, box_form
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.explain.geometry import PixelBox
from gradsight.models.tables import Row

_NUMBER = re.compile(r"[-+]?(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS = re.compile(r"(?<=^\d)(?:[ '](?=\d{3}\b)|,(?=\d{3}\.)|\.(?=\d{3},))")
_NO_BOX = frozenset({"", "[]", "nan", "na", "n/a", "none", "null"})


def read_box_table(sheet: Sheet, columns: Columns, context: Context) -> Drawings:
    """Read `box_image`, a box and `units`, and any `box_label` and size of the image."""
    named = box_form(columns)
    assert named
    form, roles = named
    box = [sheet.named(columns[role]) for role in roles]
    size = [sheet.named(columns[role]) for role in IMAGE_SIZE if role in columns]
    reader = BoxReader(sheet, box, form, columns["units"], size)
    label = sheet.all_named(columns["box_label"]) if "box_label" in columns else []
    classes = ClassColumns(sheet, label, context.classes)

    def shape(row: Row) -> Shape:
        edges = reader.read(row)
        # Boxes may have classes of their own, and `read` would spend time on a reason for each.
        with suppress(UserError):
            if classes.understands(row):
                return Shape(edges, sheet.place(row), truth=next(iter(classes.read(row)), None))
        return Shape(edges, sheet.place(row), max(map(row.cell, label), key=len))

    groups = sheet.by_image(sheet.named(columns["box_image"]), context)
    drawings = {}
    for position, group in groups.items():
        if drawn := [row for row in group if has_box(row, box)]:
            drawings[position] = Drawing(list(map(shape, drawn)), reader.drawn_on(drawn))
    context.note(sheet.summary("Boxes", columns, groups))
    context.remarks.extend(classes.warnings())
    return drawings


def has_box(row: Row, box: list[int]) -> bool:
    return any(row.cell(column).casefold() not in _NO_BOX for column in box)


@dataclass(frozen=True)
class BoxReader:
    """Reads a row's box. `box` has four columns, or one with four numbers to a cell."""

    sheet: Sheet
    box: list[int]
    form: str
    units: str
    image_size: list[int]

    def read(self, row: Row) -> PixelBox:
        whole = 100 if self.units == "percent" else 1
        edges = edges_of([number / whole for number in self.numbers(row)], self.form)
        try:
            return checked_box(*edges) if self.units == "pixels" else fractional_box(*edges)
        except UserError as error:
            raise self.sheet.error(row, str(error)) from None

    def numbers(self, row: Row) -> list[float]:
        if len(self.box) > 1:
            return [self._number(row, column) for column in self.box]
        cell = row.cell(self.box[0])
        parts = re.split(r"[,;\s]+", cell.replace("%", "").strip("[]() "))
        if len(parts) != 4 or not all(map(_NUMBER.fullmatch, parts)):
            found = f"{self.sheet.shown(self.box[0])} is {quoted(cell)}"
            raise self.sheet.error(row, f"{found}; give four numbers, a box a row")
        return list(map(float, parts))

    def drawn_on(self, rows: list[Row]) -> tuple[int, int] | None:
        """Give the size of the image that one image's rows were drawn on, if they have it."""
        if self.units != "pixels":
            return FRACTIONS
        size = None
        for row in rows:
            if any(map(row.cell, self.image_size)):
                width, height = (round(self._number(row, column)) for column in self.image_size)
                if min(width, height) < 1 or size not in (None, (width, height)):
                    raise self.sheet.error(
                        row,
                        f"{width} x {height} cannot be the image's size; beside a box's corners, "
                        "width and height are the whole image's, and the same on each of its rows",
                    )
                size = width, height
        return size

    def _number(self, row: Row, column: int) -> float:
        """Read a decimal point or comma, and a thousands separator if that is clear."""
        text = unicodedata.normalize("NFKC", row.cell(column)).removesuffix("px").rstrip("% ")
        # Semicolons suggest a locale that groups digits with points.
        if _AMBIGUOUS.fullmatch(text) and ("," in text or self.sheet.delimiter == ";"):
            advice = (
                "it may be thousands or a fraction, so write it with no separator or 2 decimals"
            )
        elif _NUMBER.fullmatch(plain := _THOUSANDS.sub("", text).replace(",", ".")):
            return float(plain)
        else:
            advice = "give a number"
        raise self.sheet.error(row, f"{self.sheet.shown(column)} is {quoted(text)}; {advice}")
