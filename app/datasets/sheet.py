"""A label or box file as a header and rows."""

import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from gradsight.app.datasets.context import Context, reporting_on
from gradsight.app.datasets.headings import ANY_CLASS, Claim, claim
from gradsight.app.datasets.matching import group_by_image, normalised
from gradsight.app.datasets.names import quoted, some
from gradsight.app.datasets.roles import Columns, written
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.models.tables import SAMPLE_ROWS, Row, Table, heading, whole_number

_PLAIN_HEADING = re.compile(r"\w[\w .()-]{0,48}")


@dataclass(frozen=True)
class Sheet:
    """`title` names it in messages. `header` is as written, and is empty if there is none."""

    title: str
    delimiter: str | None
    header: list[str]
    rows: list[Row]
    width: int

    @cached_property
    def headings(self) -> list[str]:
        """One for each column, in the form in which headings are compared."""
        return [heading(cell) for cell in self.header] or [""] * self.width

    @cached_property
    def values(self) -> list[list[str]]:
        """Each column's different values, in their order."""
        values: list[dict[str, None]] = [{} for _ in range(self.width)]
        for row in self.rows:
            for column, cell in zip(values, row.cells, strict=False):
                column[cell] = None
        return [list(filter(None, column)) for column in values]

    def find(self, text: str) -> int | None:
        """Find the column under a heading, if the sheet has it."""
        if self.headings.count(text) > 1:
            raise UserError(f"The {self.title} has two columns called {quoted(text)}; remove one.")
        return self.headings.index(text) if text in self.headings else None

    def named(self, name: str) -> int:
        """Find the column that a heading means, or else a number from 1, as `2` or `#2`."""
        if self.header.count(name) == 1:
            return self.header.index(name)
        if (number := whole_number(name.removeprefix("#"))) and number <= self.width:
            return number - 1
        if heading(name) and (column := self.find(heading(name))) is not None:
            return column
        known = some([self.shown(column) for column in range(self.width)], most=12)
        raise UserError(f"The {self.title} has no column {quoted(name)}; it has {known}.")

    def all_named(self, names: str) -> list[int]:
        """Find one column, or several that are joined as in `class_index+label`."""
        return [
            self.named(name) for name in ([names] if names in self.header else names.split("+"))
        ]

    def name_of(self, *columns: int) -> str:
        """Name columns as a column map does, so that `all_named` finds them again."""
        names = []
        for column in columns:
            name = self.header[column] if self.header else ""
            if not _PLAIN_HEADING.fullmatch(name) or self.header.count(name) > 1:
                name = f"#{column + 1}" if str(column + 1) in self.header else str(column + 1)
            names.append(name)
        return "+".join(names)

    def shown(self, column: int) -> str:
        name = self.header[column] if self.header else ""
        return quoted(name) if name else f"column {column + 1}"

    def option(self, role: str, column: int) -> str:
        """Give what a user adds to `columns` so that the column has that role."""
        return shlex.quote(f"{role}={self.name_of(column)}")

    def place(self, row: Row) -> str:
        return f"{'line' if self.delimiter else 'entry'} {row.line}"

    def error(self, row: Row, problem: str) -> UserError:
        place = self.place(row).capitalize()
        return UserError(f"{place} of the {self.title}: {problem.rstrip('.')}.")

    def by_image(self, column: int, context: Context) -> dict[int, list[Row]]:
        """Each image's rows, by its position."""
        groups, strays = group_by_image(
            self.rows, lambda row: row.cell(column), context.index, self.error
        )
        if strays:
            examples = [f"{self.place(row)} ({quoted(row.cell(column))})" for row in strays[:3]]
            context.warn(
                f"Rows of the {self.title} name no image of the batch: "
                f"{some(examples, len(strays))}."
            )
        return groups

    def summary(self, noun: str, columns: Columns, groups: dict[int, list[Row]]) -> str:
        """Say how the table was read, in a form that can be pasted back."""
        return (
            f"{noun} are from the {self.title} (columns {shlex.quote(written(columns))}): "
            f"{sum(map(len, groups.values())):,} of {len(self.rows):,} rows matched."
        )


def read_sheet(
    content: str | object, title: str, context: Context, known: Collection[str] = ()
) -> Sheet:
    """Find the header of delimited text or of parsed JSON, below any title rows.

    `known` holds the headings to expect beside those of images and classes.
    """
    named = (name for names in context.columns.values() for name in names.split("+"))
    expected = {*ANY_CLASS, *known, *map(heading, (*named, *context.inputs))}

    def is_heading(cell: str) -> bool:
        text = heading(cell)
        return (text in expected and bool(text) and not text.isdigit()) or claim(text) >= Claim.ID

    def evidence(cell: str) -> int:
        if is_heading(cell) or context.index.find(cell)[0]:
            return 3
        return 2 if has_image_suffix(cell) else int(context.classes.find(cell) is not None)

    with reporting_on(title):
        if isinstance(content, str):
            table = Table.of_text(content, evidence)
        else:
            table = Table.of_json(_by_image(content, context), ("file", "label"), is_heading)
    if table.delimiter == " ":
        table = Table([_rejoined(row, context) for row in table.rows], " ")
    if not table.rows:
        raise UserError(f"The {title} is empty; add a row for each image.")
    wide = [row for row in table.rows[:SAMPLE_ROWS] if len(row.cells) > 1]
    if not wide:
        raise UserError(
            f"The {title} has no row that gives an image's name and a value; send CSV that "
            f"starts with a header, and names images such as {context.index.example()}."
        )

    if table.delimiter is None:
        header: Row | None = table.rows[0]
    else:
        header = _known_header(wide, is_heading, context) or _unknown_header(wide, context)
    if header:
        # Joining two files leaves a second header behind.
        rows = [row for row in table.rows if row.line > header.line and row.cells != header.cells]
    else:
        width = max(len(row.cells) for row in wide)
        first = next(r for r in wide if len(r.cells) == width or _names_an_image(r, context))
        rows = [row for row in table.rows if row.line >= first.line]
    if not rows:
        raise UserError(f"The {title} has a header but no rows; add a row for each image.")
    sheet = Sheet(
        title, table.delimiter, header.cells if header else [], rows, len((header or rows[0]).cells)
    )
    if long := next((row for row in rows if len(row.cells) > sheet.width), None):
        raise sheet.error(
            long,
            f"it has {len(long.cells)} cells where {sheet.width} are expected; put quotes "
            f"around text that contains {table.delimiter!r}, or add a heading",
        )
    return sheet


def _rejoined(row: Row, context: Context) -> Row:
    """Join the words of an image's name and of a class's, as in `my pets/1.jpg guinea pig`."""
    end = next((n for n, cell in enumerate(row.cells, 1) if has_image_suffix(cell)), 0)
    if not end or len(row.cells) <= 2:
        return row
    head, tail = row.cells[:end], row.cells[end:]
    name, label = " ".join(head), " ".join(tail)
    fitting = (context.index.names[n] for n in context.index.find(name)[0])
    is_image = any(normalised(each).endswith(normalised(name)) for each in fitting)
    is_class = context.classes.find(label) is not None
    return Row(row.line, ([name] if is_image else head) + ([label] if is_class else tail))


def _by_image(content: object, context: Context) -> object:
    """JSON that lists each class's images becomes pairs of image and class."""
    if isinstance(content, dict) and all(
        isinstance(names, list)
        and context.classes.find(label) is not None
        and all(isinstance(name, str) and context.classes.find(name) is None for name in names)
        for label, names in content.items()
    ):
        return [[name, label] for label, names in content.items() for name in names]
    return content


def _known_header(
    rows: list[Row], is_heading: Callable[[str], bool], context: Context
) -> Row | None:
    """The row with the most headings, above the first that surely names an image."""

    def is_data(row: Row) -> bool:
        # The heading "image" is still a heading when the batch has an image called `image.jpg`,
        # and so is the class "cat" beside it.
        has_headings = any(map(is_heading, row.cells))
        return any(
            has_image_suffix(cell) or context.index.find(cell)[0]
            for cell in row.cells
            if not is_heading(cell) and whole_number(cell) is None
            if not has_headings or context.classes.find(cell) is None
        )

    def count(row: Row) -> int:
        headings = [c for c in row.cells if is_heading(c) and context.classes.find(c) is None]
        numbers = [cell for cell in row.cells if whole_number(cell) is not None]
        if not numbers or len(headings) > 1:
            return len(headings)
        # Numbers can head one-hot columns, and the columns that pandas has no names for.
        counting = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
        is_named = row.cells == ["", *numbers] or any(
            claim(heading(c)) >= Claim.ID for c in headings
        )
        return int(row is rows[0] and is_named and (counting or bool(headings)))

    above = list(takewhile(lambda row: not is_data(row), rows))
    best = max(reversed(above), key=count, default=None)
    if best is None or not count(best):
        return None
    return next(row for row in above if row.cells == best.cells)


def _unknown_header(rows: list[Row], context: Context) -> Row | None:
    """The last row of plain words above the data, if it is as wide as the data."""
    above = list(takewhile(lambda row: not _names_an_image(row, context), rows))
    below = rows[len(above) :] or rows[-1:]

    def is_value(column: int, cell: str) -> bool:
        if context.classes.find(cell) is None or whole_number(cell) is not None:
            return whole_number(cell) is not None
        # A class's name is a heading above flags, and a value above other names.
        under = (row.cell(column) for row in below)
        return any(whole_number(c) is None and context.classes.find(c) is not None for c in under)

    candidates = above[::-1] if len(above) < len(rows) else above
    for row in candidates:
        if len(row.cells) >= len(below[0].cells) and not any(
            is_value(column, cell) for column, cell in enumerate(row.cells)
        ):
            return row
    return None


def _names_an_image(row: Row, context: Context) -> bool:
    return any(has_image_suffix(cell) or context.index.find(cell)[0] for cell in row.cells)
