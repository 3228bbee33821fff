"""Reads a row's classes: from columns of indices, ids or names, or from one-hot columns."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from gradsight.app.datasets.headings import ANY_CLASS, CLASS, CLASS_INDEX, PREDICTION
from gradsight.app.datasets.names import quoted, some
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark
from gradsight.models.tables import SAMPLE_ROWS, Row, heading, whole_number

Classes = tuple[int, ...]
"""An image's classes, the main one first. Most have one."""

_NOTHING = frozenset({"na", "n/a", "#n/a", "nan", "none", "null", "no finding", "[]"})
_SEPARATORS = [re.compile(mark) for mark in (r"""['"],? *['"]""", r"\|", ";", ",", r"[/+&\n]", " ")]
_INDEX_LIST = re.compile(r"[0-9]+(,[0-9]+)+")
_FLAGS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0}
_UNSURE = -1  # As in CheXpert. A blank is the same: it neither gives the class nor denies it.


def classes_in(cell: str, classes: Labels) -> Classes | None:
    """The classes that a cell names, alone or in a list. None if it is not understood."""
    cell = cell.replace("\N{NO-BREAK SPACE}", " ")
    if (only := _class_named(cell, classes)) is not None:
        return (only,)
    if cell.casefold() in _NOTHING:
        return ()
    listed = cell.strip("[](){}, ").strip("'\"")
    # A list of one has no separator, and any will do for it.
    for separator in [each for each in _SEPARATORS if each.search(listed)] or _SEPARATORS[:1]:
        parts = [part.strip() for part in separator.split(listed) if part.strip()]
        bits = [whole_number(part.removesuffix(".")) for part in parts]  # numpy writes 1.0 as "1.".
        if len(bits) == len(classes) > 1 and set(bits) <= {0, 1}:
            # It is a one-hot vector, unless there are two classes, where "0 1" may also be both.
            flagged = tuple(n for n, bit in enumerate(bits) if bit)
            return flagged if len(parts) > 2 else None
        found = [_class_named(part, classes) for part in parts]
        if found and None not in found and len(set(found)) == len(found):
            return tuple(index for index in found if index is not None)
    return None


def _class_named(text: str, classes: Labels) -> int | None:
    found = classes.find(text)
    if found is None and (number := whole_number(text)) is not None and str(number) != text:
        return classes.find(str(number))
    return found


@dataclass
class ClassColumns:
    """Columns that each give a row's class, and are checked against each other.

    Comparing the columns settles a name that two classes share, such as "crane", and catches
    indices that count from 1 or come from another model.
    """

    sheet: Sheet
    columns: list[int]
    classes: Labels
    _known: dict[tuple[str, ...], tuple[Classes, bool]] = field(default_factory=dict)
    _doubts: list[Row] = field(default_factory=list)

    @cached_property
    def is_by_index(self) -> bool:
        """Whether the class is given by numbers alone, which no name confirms."""
        values = (value for column in self.columns for value in self.sheet.values[column])
        return not any(
            any(map(str.isalpha, value)) and classes_in(value, self.classes) for value in values
        )

    def check_numbering(self) -> None:
        """Refuse classes that count from 1, even if the batch has no image of the last."""
        if self.is_by_index:
            values = (value for column in self.columns for value in self.sheet.values[column])
            numbers = {whole_number(part) for v in values for part in re.findall(r"[0-9.]+", v)}
            _refuse_counting_from_one(self.sheet, numbers, self.classes)

    def understands(self, row: Row) -> bool:
        """False if the row has classes, and the model knows none of them."""
        cells = [self._spelled_out(n, cell) for n in self.columns if (cell := row.cell(n))]
        return not cells or any(classes_in(cell, self.classes) is not None for cell in cells)

    def read(self, row: Row) -> Classes:
        cells = tuple(map(row.cell, self.columns))
        if cells not in self._known:
            self._known[cells] = self._vote(row)
        found, is_doubtful = self._known[cells]
        if is_doubtful:
            self._doubts.append(row)
        return found

    def _vote(self, row: Row) -> tuple[Classes, bool]:
        """The row's classes, and whether one of its columns fails to confirm them."""
        answers = {
            column: classes_in(self._spelled_out(column, cell), self.classes)
            for column in self.columns
            if (cell := row.cell(column))
        }
        given = {column: answer for column, answer in answers.items() if answer}
        unknown = [column for column, answer in answers.items() if answer is None]
        if not given:
            if unknown:
                text = self._spelled_out(unknown[0], row.cell(unknown[0]))
                raise self.sheet.error(row, " ".join(self.classes.refusal(text).split())[:400])
            return (), False

        votes = list(given.values())
        winner = max(votes, key=votes.count)
        if 2 * votes.count(winner) <= len(votes):
            readings = (f"{quoted(row.cell(c))} is class {found[0]}" for c, found in given.items())
            options = " or ".join(self.sheet.option("label", column) for column in given)
            problem = f"for this model {' but '.join(readings)}; set columns to {options}"
            raise self.sheet.error(row, problem)
        only_a_number = len(votes) == 1 and row.cell(next(iter(given)))[0].isdigit()
        return winner, votes.count(winner) < len(votes) or (bool(unknown) and only_a_number)

    def warnings(self) -> list[Remark]:
        if not self._doubts:
            return []
        places = some([self.sheet.place(row) for row in self._doubts[:3]], len(self._doubts))
        return [
            Remark.warning(
                f"The model does not confirm the class names in the {self.sheet.title}, so the "
                f"index or id beside them was used: {places}."
            )
        ]

    @cached_property
    def _with_lists(self) -> set[int]:
        """The columns in which "2,0" is two classes, and not a number with a decimal comma."""

        def shows_lists(cell: str) -> bool:
            if whole_number(cell) is None:
                return _INDEX_LIST.fullmatch(cell) is not None
            return cell.isdigit() and self.sheet.delimiter == ","

        return {n for n in self.columns if any(map(shows_lists, self.sheet.values[n]))}

    def _spelled_out(self, column: int, cell: str) -> str:
        if _INDEX_LIST.fullmatch(cell) and column in self._with_lists:
            return cell.replace(",", ", ")
        if self.sheet.headings[column] in CLASS_INDEX and whole_number(cell) is not None:
            return f"index:{whole_number(cell)}"
        return cell


@dataclass(frozen=True)
class OneHotColumns:
    """Columns that are headed by a class, and say whether each image has it."""

    sheet: Sheet
    class_of: dict[int, int]
    classes: Labels

    @property
    def is_by_index(self) -> bool:
        return all(_number_in(self.sheet.header[n]) == c for n, c in self.class_of.items())

    def check_numbering(self) -> None:
        if self.is_by_index:
            numbers = set(map(_number_in, self.sheet.header))
            _refuse_counting_from_one(self.sheet, numbers, self.classes)

    def read(self, row: Row) -> Classes:
        flags = {column: _flag(row.cell(column)) for column in self.class_of}
        if odd := [column for column, flag in flags.items() if flag is None]:
            cell = f"{self.sheet.shown(odd[0])} is {quoted(row.cell(odd[0]))}"
            raise self.sheet.error(row, f"{cell}; under a class's name, give 1 or 0")
        if list(flags.values()) == [0] and len(self.classes) == 2:  # It is of the other class.
            return (1 - min(self.class_of.values()),)
        return tuple(sorted({self.class_of[column] for column, flag in flags.items() if flag == 1}))

    def warnings(self) -> list[Remark]:
        if not self.is_by_index or 0 in self.class_of.values():
            return []
        column, index = min(self.class_of.items())
        return [
            Remark.warning(
                f"In the {self.sheet.title}, no column is numbered 0, and a 1 under "
                f"{self.sheet.shown(column)} was read as class {index}, "
                f"{quoted(self.classes[index])}."
            )
        ]


def _number_in(written: str) -> int | None:
    """The number of a heading such as `3` or `class_3`."""
    return whole_number(written.replace(" ", "_").rpartition("_")[2])


def _refuse_counting_from_one(sheet: Sheet, numbers: set[int | None], classes: Labels) -> None:
    last = len(classes)
    is_past_the_end = max(filter(None, numbers), default=0) == last
    if is_past_the_end and 0 not in numbers and classes.find(str(last)) is None:
        raise UserError(
            f"The {sheet.title} has a class {last} and no class 0, so it seems to count from 1, "
            f"and the model counts from 0 to {last - 1}; subtract 1, or give the classes' names."
        )


@lru_cache(maxsize=256)
def _flag(cell: str) -> int | None:
    """1, 0 or `_UNSURE`, and None for anything else."""
    if not cell or cell.casefold() in _NOTHING:
        return _UNSURE
    with suppress(ValueError):
        return {1.0: 1, 0.0: 0, -1.0: _UNSURE}.get(float(cell.replace(",", ".")))
    return _FLAGS.get(cell.casefold())


def one_hot_columns(sheet: Sheet, classes: Labels) -> dict[int, int]:
    """Give the class of each column that a class heads, and that holds flags."""
    # A row of totals, or a slip in one cell, must not hide a whole class.
    sample = sheet.rows[:SAMPLE_ROWS]
    flags = {
        column: name
        for column, name in enumerate(sheet.header)
        if sheet.headings[column] not in CLASS
        if 2 * sum(_flag(row.cell(column)) is not None for row in sample) > len(sample)
    }
    headed = {column: class_in_heading(name, classes) for column, name in flags.items()}
    class_of = {column: index for column, index in headed.items() if index is not None}
    # A lone "0" is what pandas calls a column that has no name.
    if len(class_of) == 1 and sheet.header[min(class_of)].isdigit():
        return {}
    return class_of or _dummies(flags, classes)


def class_in_heading(written: str, classes: Labels) -> int | None:
    """Find the class of a heading such as `cat`, `is_cat` or `label_cat`."""
    if (found := classes.find(written)) is not None:
        return found
    prefix, _, rest = written.replace(" ", "_").partition("_")
    return classes.find(rest) if heading(prefix) in ANY_CLASS | {"is", "has"} else None


def may_be_one_hot(written: str, classes: Labels) -> bool:
    """Tell whether `one_hot_columns` could take a column with this heading, if it held flags."""
    return any(find(written, classes) is not None for find in (_dummy_class, class_in_heading))


def _dummy_class(written: str, classes: Labels) -> int | None:
    """Find the class that a heading names after any prefix, as in `kind_cat`."""
    name = written.partition("_")[2]
    return None if name.isdigit() else classes.find(name)


def _dummies(flags: dict[int, str], classes: Labels) -> dict[int, int]:
    """Find the classes of headings that share any one prefix, as pandas' `get_dummies` writes."""
    class_of, prefixes = {}, set()
    for column, written in flags.items():
        if (index := _dummy_class(written, classes)) is not None:
            class_of[column] = index
            prefixes.add(written.partition("_")[0].casefold())
    is_shared = len(class_of) > 1 and len(prefixes) == 1
    return class_of if is_shared and not PREDICTION.search(prefixes.pop()) else {}
