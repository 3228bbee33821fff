"""The one reader of tables: class names, labels and boxes, as spreadsheets and programs save them.

It turns bytes into rows of text. What each column means is for its callers to work out.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import chardetng_py

from gradsight.models.errors import shorten

MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 5_000_000
SAMPLE_ROWS = 100
"""How far into a file its delimiter and header are looked for."""

_MAX_LATER_KEYS = 100  # Of those that a JSON file's first record lacks.
_WESTERN_DOMAIN = b"fr"
"""The detector is Firefox's, and settles doubts by a site's country. This favours Windows-1252."""
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_PADDED_QUOTE = re.compile(r'" +(?=[,;\t|\r\n]|\Z)')
_HEADING_NOISE = re.compile(r"[(\[][^()\[\]]*[)\]]|[\W_]")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(?:[.,]0+)?")


class TableError(ValueError):
    """A file that cannot be read as rows. The message continues a sentence that names the file."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class NotTextError(TableError):
    """A workbook, or another binary file."""


class TooLongError(TableError):
    """A file past `MAX_LINES` or `MAX_LINE_LENGTH`."""


class Row(NamedTuple):
    """A row that is not blank: its line, and its trimmed cells up to the last filled one."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """`delimiter` is None for JSON, whose first row is the header and whose lines are entries."""

    rows: list[Row]
    delimiter: str | None

    @classmethod
    def of_text(
        cls,
        text: str,
        evidence: Callable[[str], int],
        delimiters: str = ",;\t|",
        last: str = " ",
    ) -> "Table":
        """Delimited text. `evidence` is above 0 for a cell that is a known heading or value.

        The delimiter chosen is the one that yields the most evidence over the rows, because
        `csv.Sniffer` is misled by title rows and by commas in class names. `last` is used if none
        does: spaces also occur in titles and names, so they never compete with the others.
        """
        lines = lines_of(text)

        def score(delimiter: str) -> int:
            fitting = 0
            with suppress(TableError):
                for row in islice(_rows(lines, delimiter), SAMPLE_ROWS):
                    fitting += max(map(evidence, row.cells[:100])) if len(row.cells) > 1 else 0
            return fitting

        scores = {mark: score(mark) for mark in delimiters}
        delimiter = max(scores, key=scores.__getitem__) if any(scores.values()) else last
        return cls(list(_rows(lines, delimiter)), delimiter)

    @classmethod
    def of_json(
        cls, data: Any, pair: tuple[str, str], is_heading: Callable[[str], bool]
    ) -> "Table":
        """Records, also under one key; pairs; a map; or the other forms that pandas writes.

        `pair` has the headings for a map's keys and for its values, unless those are records.
        """
        match data:
            case {"columns": [*headings], "data": [*rows]} if _all(rows, list):
                return cls._of_values([headings, *rows])
            case [*rows] if _all(rows, list):
                has_header = all(isinstance(cell, str) and is_heading(cell) for cell in rows[0])
                return cls._of_values(rows if has_header else [pair, *rows])
            case [*records] if _all(records, dict):
                keys = list(dict.fromkeys(k for record in records[:SAMPLE_ROWS] for k in record))
                keys = keys[: len(records[0]) + _MAX_LATER_KEYS]
                values = ([record.get(key) for key in keys] for record in records)
                return cls._of_values([keys, *values])
            case dict() if len(lists := [v for v in data.values() if _all(v, dict)]) == 1:
                return cls.of_json(lists[0], pair, is_heading)
            case dict() if sum(map(is_heading, data)) > 1 and (rows := _rows_of_columns(data)):
                return cls._of_values([list(data), *rows])
            case dict() if sum(map(is_heading, data)) > 1:  # JSON Lines with a single line.
                return cls.of_json([data], pair, is_heading)
            case dict() if _all(list(data.values()), dict):
                # The keys are ids, unless the records have their own: then they may number rows.
                return cls.of_json(
                    [{"": key, **each} for key, each in data.items()], pair, is_heading
                )
            case dict() if data:
                return cls._of_values([pair, *data.items()])
        raise TableError("is JSON, but neither a map from names to values nor a list of records")

    @classmethod
    def _of_values(cls, rows: Sequence[Sequence[object]]) -> "Table":
        texts = (_trimmed([_as_cell(value) for value in row]) for row in rows)
        return cls([Row(n, cells) for n, cells in enumerate(texts) if cells], None)


def decode(data: bytes) -> str:
    """Give the text of a file in Unicode or in one of Windows' code pages."""
    encoding = json.detect_encoding(data)  # This tells the forms of Unicode apart.
    if encoding == "utf-8":
        encoding = chardetng_py.detect(data, allow_utf8=True, tld=_WESTERN_DOMAIN)
    with suppress(UnicodeDecodeError, LookupError):
        if "\0" not in (text := data.decode(encoding)):
            return text
    raise NotTextError('is a workbook or is not text; save it as "CSV UTF-8"')


def lines_of(text: str) -> list[str]:
    """The lines, each with its end. Unlike `splitlines`, this leaves form feeds in their cells."""
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise TooLongError(f"has more than {MAX_LINES:,} lines; keep only the rows that are needed")
    return io.StringIO(_INVISIBLE.sub("", text), newline=None).readlines()


def parse(data: bytes, file_name: str) -> object:
    """Give the content of JSON or JSON Lines, and the text of any other file."""
    text = decode(data)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    try:
        first, end = decoder.raw_decode(trimmed := text.strip())
        if not isinstance(first, dict | list):  # A quoted heading or a number is JSON too.
            return text
        if end == len(trimmed):
            return first
        return [decoder.decode(line) for line in lines_of(text) if line.strip()]
    except TableError:
        raise
    except (ValueError, RecursionError) as error:
        if not file_name.lower().endswith((".json", ".jsonl")):
            return text
        raise TableError(f"is not valid JSON ({shorten(str(error))}); export it again") from None


def heading(cell: str) -> str:
    """The form in which headings are compared: lower case, with no spaces, marks or "(unit)"."""
    return _HEADING_NOISE.sub("", cell[:100].casefold())


def whole_number(cell: str) -> int | None:
    """pandas writes 3 as 3.0 in a column that has blanks, and a spreadsheet may make that 3,0."""
    match = _WHOLE_NUMBER.fullmatch(cell if cell.isascii() else unicodedata.normalize("NFKC", cell))
    return int(match[1]) if match else None


def _rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    def tidied() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_LENGTH:
                raise TooLongError(
                    f"it has more than {MAX_LINE_LENGTH:,} characters; send CSV, a row a line",
                    number,
                )
            yield _PADDED_QUOTE.sub('"', line) if '" ' in line else line

    # Without `strict`, a quote that is never closed swallows the rest of the file.
    reader = csv.reader(tidied(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if cells := _trimmed([cell.strip() for cell in record]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = "a quotation mark is unpaired; close or remove it"
        if "field limit" in str(error):
            problem = f"a cell has more than {csv.field_size_limit():,} characters, or {problem}"
        raise TableError(problem, line) from error


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _all(values: object, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, kind) for v in values)


def _rows_of_columns(columns: dict[str, Any]) -> list[Any]:
    """The rows of columns that are lists of one length, or maps with the same keys."""
    values = list(columns.values())
    if _all(values, dict) and all(each.keys() == values[0].keys() for each in values):
        return [[each[key] for each in values] for key in values[0]]
    if _all(values, list) and len(set(map(len, values))) == 1:
        return list(zip(*values, strict=True))
    return []


def _as_cell(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None or value == [] else json.dumps(value, ensure_ascii=False)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    unique: dict[str, object] = {}
    for key, value in pairs:
        if key in unique:
            raise TableError(f"has the key {shorten(key)!r} twice; give it once")
        unique[key] = value
    return unique
