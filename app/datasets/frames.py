"""The rows of a pandas or Polars DataFrame as samples."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from gradsight.app.datasets.samples import ListingOptions, id_as_name
from gradsight.app.datasets.table_columns import choose_columns
from gradsight.app.errors import UserError
from gradsight.models.remarks import Remark


def is_frame(images: object) -> bool:
    """Tell a table from a Hugging Face dataset, which has columns too, and is read by its rows."""
    return hasattr(images, "columns") and not hasattr(images, "features")


def rows_of(
    frame: Any, options: ListingOptions, warnings: list[Remark]
) -> Iterator[dict[str, Any]]:
    """Yield each row's `image`, `label` and `id`, and a `name` for an image that has no other.

    The columns of further inputs come too, under their own names.
    """
    headings = {str(column): column for column in frame.columns}
    if hasattr(frame, "column_names") or len(headings) < len(frame.columns):
        raise UserError(
            f"This {type(frame).__name__} cannot be read by its columns' names; give a DataFrame "
            "whose columns have different names, or the path of a Parquet file."
        )
    columns = choose_columns(list(headings), options, warnings)
    images, labels, ids, names = (
        _cells(frame[headings[column]]) if column else repeat(None) for column in columns
    )
    index = getattr(frame, "index", None)
    if index is not None and not columns.id and index.name in ("id", "image_id"):
        ids = index
    if index is not None and not columns.file_name:  # A filtered frame keeps its rows' numbers.
        names = (f"{each:06d}" if isinstance(each, int) else each for each in index.tolist())
    inputs = {key: iter(_cells(frame[headings[key]])) for key in headings if options.input_in(key)}
    for image, label, own_id, name in zip(images, labels, ids, names, strict=False):
        cells = {key: next(column) for key, column in inputs.items()}
        yield {"image": image, "label": label, "id": own_id, "name": id_as_name(name), **cells}


def _cells(column: Any) -> Iterable[Any]:
    """Give a column's values, with None for each of pandas's ways to mark a missing one."""
    gaps = column.isna() if hasattr(column, "isna") else repeat(False)
    return (None if is_gap else value for value, is_gap in zip(column, gaps, strict=False))
