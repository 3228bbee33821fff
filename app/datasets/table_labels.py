"""Reads the label columns of a DataFrame or a Parquet file by the rules of a label file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradsight.app.datasets.classes import ClassColumns, Classes, OneHotColumns, one_hot_columns
from gradsight.app.datasets.context import Context, IndexNote
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.samples import ListingOptions
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.datasets.sidecars import Sidecars
from gradsight.app.datasets.table_columns import TableColumns
from gradsight.models.remarks import Remark
from gradsight.models.tables import Row


def truths_in(
    cells: Mapping[str, Sequence[Any]],
    columns: TableColumns,
    title: str,
    options: ListingOptions,
    warnings: list[Remark],
    sidecars: Sequence[AnnotationFile] = (),
) -> list[Classes] | None:
    """Give each row's classes, if any column has them. Several are checked against each other.

    Labels that are only numbers are checked against any list of classes among the `sidecars`.
    """
    if options.classes is None:
        return None
    reader: ClassColumns | OneHotColumns
    # A column of arrays may have a class's name, as `mask` is one of ImageNet's.
    plain = [name for name in columns.one_hot if not any(map(_holds_many, cells[name]))]
    flags = _sheet(title, {name: cells[name] for name in plain}, are_indices=False)
    if class_of := one_hot_columns(flags, options.classes):
        reader = OneHotColumns(flags, class_of, options.classes)
    elif columns.labels:
        are_indices = options.columns.get("numbers") == "model"
        sheet = _sheet(
            title, {name: cells[name] for name in columns.labels}, are_indices=are_indices
        )
        reader = ClassColumns(sheet, list(range(sheet.width)), options.classes)
    else:
        return None
    truths = dict(enumerate(map(reader.read, reader.sheet.rows)))
    reader.check_numbering()
    warnings += reader.warnings()
    if reader.is_by_index:
        context = Context(NameIndex({}), options.classes, options.columns, [IndexNote.note(title)])
        truths = Sidecars.of(sidecars, [], context).renumbered(truths)
    return list(truths.values())


def _sheet(title: str, columns: Mapping[str, Sequence[Any]], *, are_indices: bool) -> Sheet:
    rows = [
        Row(number, [_as_text(cell, are_indices=are_indices) for cell in cells])
        for number, cells in enumerate(zip(*columns.values(), strict=True), 1)
    ]
    return Sheet(title, None, list(columns), rows, len(columns))


def _holds_many(cell: Any) -> bool:
    return isinstance(cell, list) or getattr(cell, "ndim", 0) > 0


def _as_text(cell: Any, *, are_indices: bool) -> str:
    """Write a cell as a label file would have it. A missing one is blank."""
    if hasattr(cell, "tolist"):  # An array or a tensor, or one of their numbers.
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return "|".join(_as_text(each, are_indices=are_indices) for each in cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, int) or (isinstance(cell, float) and cell.is_integer()):
        return f"index:{int(cell)}" if are_indices else str(int(cell))
    return str(cell).strip()
