"""The rows of a pandas or Polars DataFrame as samples."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

from gradsight.app.datasets.samples import ListingOptions, id_as_name
from gradsight.app.datasets.table_columns import choose_columns
from gradsight.app.datasets.table_labels import truths_in
from gradsight.app.errors import UserError
from gradsight.models.remarks import Remark
from gradsight.models.tables import heading


def is_frame(images: object) -> bool:
    """Tell a table from a Hugging Face dataset, which has columns too, and is read by its rows."""
    features = getattr(images, "features", None)  # A DataFrame may have a column of that name.
    return hasattr(images, "columns") and not isinstance(features, Mapping)


def rows_of(
    frame: Any, options: ListingOptions, warnings: list[Remark]
) -> Iterator[dict[str, Any]]:
    """Yield each row's `image`, `id` and classes as `label`, and a `name` for want of another.

    The columns of further inputs come too, under their own names.
    """
    headings = {str(column): column for column in frame.columns}
    if hasattr(type(frame), "column_names") or len(headings) < len(frame.columns):
        raise UserError(
            f"This {type(frame).__name__} cannot be read by its columns' names; give a DataFrame "
            "whose columns have different names, or the path of a Parquet file."
        )
    columns = choose_columns(list(headings), options, warnings)
    images, ids, names = (
        _cells(frame[headings[column]]) if column else repeat(None)
        for column in (columns.image, columns.id, columns.file_name)
    )
    labels = {key: list(_cells(frame[headings[key]])) for key in columns.labels + columns.one_hot}
    truths = truths_in(labels, columns, "DataFrame", options, warnings) or repeat(())
    index = getattr(frame, "index", None)
    if index is not None and not columns.id and heading(str(index.name)) in ("id", "imageid"):
        ids = _cells(index)
    if index is not None and not columns.file_name:
        names = map(_as_name, index.tolist())
    inputs = {key: iter(_cells(frame[headings[key]])) for key in headings if options.input_in(key)}
    for image, classes, own_id, name in zip(images, truths, ids, names, strict=False):
        cells = {key: next(column) for key, column in inputs.items()}
        yield {"image": image, "label": classes, "id": own_id, "name": id_as_name(name), **cells}


def _as_name(key: object) -> object:
    """Name a row by its index, in which a filtered frame keeps its rows' numbers."""
    if isinstance(key, tuple):  # Of a MultiIndex. Slashes would make class folders of its levels.
        return "-".join(map(str, key))
    return f"{key:06d}" if isinstance(key, int) else key


def _cells(column: Any) -> Iterable[Any]:
    """Give a column's values, with None for an empty text and for one that is missing."""
    gaps = column.isna() if hasattr(column, "isna") else repeat(False)
    return (
        None if is_gap or (isinstance(value, str) and not value) else value
        for value, is_gap in zip(column, gaps, strict=False)
    )
