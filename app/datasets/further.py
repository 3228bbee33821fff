"""Attaches to each image of a batch its own values of a model's further inputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradsight.app.datasets.context import Context
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.formats import parsed, sheet_of, tables_among
from gradsight.app.datasets.input_columns import input_columns
from gradsight.app.datasets.input_values import values_in, view_in, without_array_file
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import quoted, some, some_named
from gradsight.app.datasets.proposal import image_column
from gradsight.app.datasets.roles import INPUT_ROLE
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.datasets.sidecars import Sidecars
from gradsight.app.datasets.sources import Annotations
from gradsight.app.errors import UserError
from gradsight.models.errors import QuestionError, suggestion
from gradsight.models.inputs.further import check_names, plain_numbers
from gradsight.models.tables import Row

_Table = tuple[Sheet, Context]
_DECIMAL_COMMA = re.compile(r"\A(-?[0-9]+),([0-9]+)\Z")


def with_inputs(items: Sequence[Item], given: Annotations, sidecars: Sidecars) -> list[Item]:
    """Give the images with their values, and without those that are only another's second view.

    An input is taken from the first that has it: `inputs`, the labels' table, the items themselves,
    or the tables among the images. An image whose value is missing or wrong gets an error.
    """
    context = sidecars.context
    stated = [
        role.removeprefix(INPUT_ROLE) for role in given.columns if role.startswith(INPUT_ROLE)
    ]
    for_all = values_in(given.inputs[0].read()) if given.inputs else {}
    check_names([*(for_all or ()), *stated], context.inputs)
    if for_all is None and not context.inputs:
        raise UserError("The model takes no further inputs; leave inputs out.")
    if not context.inputs:
        return list(items)
    reader = _InputReader(items, context)
    reader.take_for_all(for_all or {})
    if for_all is None:
        reader.take(_given_tables(given.inputs, "inputs file", context))
    if reader.missing and given.labels:
        reader.take(_given_tables(tables_among(given.labels), "labels file", context))
    reader.missing -= {name for item in items for name in item.inputs}
    if reader.missing:
        tables = sidecars.sheets()
        reader.take(list(tables.values()))
        sidecars.used.update(name for name, table in tables.items() if input_columns(*table))
    reader.check_missing()
    return reader.items()


class _InputReader:
    """Gathers each image's values, or the reason why it has none."""

    def __init__(self, items: Sequence[Item], context: Context) -> None:
        self._items, self._context = items, context
        self.missing = set(context.inputs)  #: The inputs that nothing has given so far.
        self._values: list[dict[str, Any]] = [{} for _ in items]
        self._views: list[dict[str, int]] = [{} for _ in items]
        self._errors: dict[int, str] = {}
        self._sheets: list[Sheet] = []
        self._from_tables: list[str] = []
        self._with_rows: set[int] = set()

    def take_for_all(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            about = self._context.inputs[name]
            if not (about.is_view and view_in(name, value)):
                value = plain_numbers(about.checked(name, without_array_file(name, value)))
            for values in self._values:
                values[name] = value
        self.missing -= given.keys()

    def take(self, tables: Sequence[_Table]) -> None:
        """Read the missing inputs from these tables, which must not contradict each other."""
        wanted = set(self.missing)
        for sheet, context in tables:
            self._sheets.append(sheet)
            found = input_columns(sheet, context)
            if columns := {name: each for name, each in found.items() if name in wanted}:
                self._read(sheet, columns, context)
                self._from_tables += columns
                self.missing -= columns.keys()

    def check_missing(self) -> None:
        """Refuse a table that lacks an input, which may be misspelt there. With none, warn."""
        names = sorted(self.missing)
        if names and self._sheets:
            headings = (cell for sheet in self._sheets for cell in sheet.header)
            raise UserError(
                f"The model takes the input {names[0]}, and the {self._sheets[0].title} has no "
                f"column of that name.{suggestion(names[0], headings)} Set columns to "
                f"{INPUT_ROLE}{names[0]}=HEADING, give another table as inputs, or for one value "
                f"on all images, set inputs to {names[0]}=VALUE."
            )
        if names:
            self._context.warn(
                f"Every image has the model's default for {some(names)}. For each image's own, "
                "give a table with those columns as inputs."
            )

    def items(self) -> list[Item]:
        views = {position for each in self._views for position in each.values()} - self._with_rows
        if views:
            named = some_named([self._items[position] for position in sorted(views)])
            self._context.note(f"Second views are not among the images: {named}.")
        items = [self._item(n) for n in range(len(self._items)) if n not in views]
        if failed := [self._errors[n] for n in sorted(self._errors.keys() - views)]:
            if all(item.error for item in items):
                raise UserError(failed[0])
            self._context.warn(
                f"{len(failed):,} of {len(items):,} images fail for their inputs. {failed[0]}"
            )
        return items

    def _item(self, position: int) -> Item:
        item, values = self._items[position], self._values[position]
        own = {**item.inputs, **values}
        needed = (name for name in self._context.inputs if name not in self.missing)
        if lacking := [name for name in needed if name not in own]:
            problem = f"No row gives {quoted(item.name)} its input {lacking[0]}; add one."
            self._errors.setdefault(position, problem)
        views = {name: source for name, source in item.views.items() if name not in values}
        views |= {name: self._items[n].source for name, n in self._views[position].items()}
        return replace(
            item, inputs=own, views=views, error=item.error or self._errors.get(position)
        )

    def _read(self, sheet: Sheet, columns: Mapping[str, list[int]], context: Context) -> None:
        if "image" in context.columns:
            image = sheet.named(context.columns["image"])
        else:
            taken = [n for each in input_columns(sheet, context).values() for n in each]
            image = image_column(sheet, context, taken)
        groups = sheet.by_image(image, context)
        self._with_rows |= groups.keys()
        for position, rows in groups.items():
            for row in rows:
                # A row is read on past a wrong cell, or its second view would count as an image.
                for name, cells in _cells(sheet, row, columns):
                    try:
                        self._put(position, name, cells)
                    except (UserError, QuestionError) as error:
                        self._errors.setdefault(position, str(sheet.error(row, str(error))))
        read = ", ".join(
            f"{name} in {some(list(map(sheet.shown, each)))}" for name, each in columns.items()
        )
        context.note(
            f"Inputs are from the {sheet.title} ({read}): {len(groups):,} images matched by "
            f"{sheet.shown(image)}."
        )

    def _put(self, position: int, name: str, cells: Sequence[str]) -> None:
        about, index = self._context.inputs[name], self._context.index
        if not all(cells):
            raise UserError(f"The input {name} has an empty cell; fill it in.")
        if about.is_view:
            if len(found := index.find(cells[0])[0]) != 1:
                raise UserError(
                    f"The view {name} is {quoted(cells[0])}, which fits {len(found)} of the "
                    "batch's images; put it among them, under a name of its own."
                )
            value, self._views[position][name] = index.names[found[0]], found[0]
        else:
            value = plain_numbers(about.checked(name, cells[0] if len(cells) == 1 else cells))
        if self._values[position].setdefault(name, value) != value:
            raise UserError(f"The image has another {name} in an earlier row; keep one of them.")


def _cells(
    sheet: Sheet, row: Row, columns: Mapping[str, list[int]]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each input's cells. A spreadsheet saves with semicolons where 0.5 is written 0,5."""
    for name, each in columns.items():
        cells = [row.cell(column) for column in each]
        if sheet.delimiter == ";":
            cells = [_DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in cells]
        yield name, cells


def _given_tables(files: Sequence[AnnotationFile], title: str, context: Context) -> list[_Table]:
    return [(sheet_of(parsed(file, title), title, context), context) for file in files]
