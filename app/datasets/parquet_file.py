"""Reads parts of a Parquet file in a store. pyarrow is an extra, and is imported only here."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from gradsight.app.datasets.names import presentable
from gradsight.app.errors import UnsupportedFormatError, UserError
from gradsight.app.stores.files import StoredFile

_CELLS_AT_A_TIME = 8


def require_pyarrow() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise UnsupportedFormatError(
            "Parquet files need an extra: pip install 'gradsight[parquet]'."
        ) from None


@lru_cache(maxsize=4)
def metadata_of(file: StoredFile) -> Any:
    """Read the footer, which has the schema and the place of each row group's columns."""
    import pyarrow.parquet

    with _reporting_damage():
        return pyarrow.parquet.read_metadata(file.open())


def small_columns(file: StoredFile, columns: list[str], group: int) -> dict[str, list[Any]]:
    """Read some columns of a row group. Call `check_unchanged` before they are used."""
    with _reporting_damage():
        table = _opened(file, check=False).read_row_group(group, columns, use_threads=False)
        return dict(table.flatten().to_pydict())


def cells_of(file: StoredFile, column: str, group: int, block_bytes: int) -> Iterator[bytes | None]:
    """Yield a binary column of a row group, of which only a page is in memory at a time."""
    with _reporting_damage():
        batches = _opened(file, block_bytes=block_bytes).iter_batches(
            _CELLS_AT_A_TIME, [group], [column], use_threads=False
        )
        for batch in batches:
            [cells] = batch.columns
            yield from (cells.flatten()[0] if cells.type.num_fields else cells).to_pylist()


def _opened(file: StoredFile, *, check: bool = True, block_bytes: int = 0) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        file.open(check=check),
        metadata=metadata_of(file),
        buffer_size=block_bytes,
        pre_buffer=False,
    )


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Turn pyarrow's errors into a `UserError`. An `OSError` with a number is the store's own."""
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        cause = presentable(str(error).partition("\n")[0][:150]).rstrip(".")
        raise UserError(f"The Parquet file is damaged or cut short ({cause}).") from None
