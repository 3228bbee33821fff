"""Lists the images of a Parquet file, with their names and labels, without reading the images.

The Hub keeps an image as a struct of `bytes` and `path`, and its class names in the schema. A
column of bare bytes is read too, as is one of URLs or of paths from the file's folder.
"""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.own_labels import label_reader
from gradsight.app.datasets.packed import PackedSource
from gradsight.app.datasets.parquet_file import cells_of, metadata_of, small_columns
from gradsight.app.datasets.samples import ListingOptions, Sample, id_as_name
from gradsight.app.datasets.table_columns import choose_columns
from gradsight.app.datasets.table_labels import truths_in
from gradsight.app.errors import UserError
from gradsight.app.imaging.sources import Source
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import joined
from gradsight.app.stores.sources import BLOCK_BYTES
from gradsight.models.errors import LabelError
from gradsight.models.remarks import Remark
from gradsight.models.stores import CONNECTIONS, is_url, redacted

_NO_LABEL = -1  # As the Hub marks the rows of a test split.
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # As Spark and pyarrow write a missing value.


class ParquetTable:
    """A file's columns. Making it reads only the footer. `name` is the file's in its batch."""

    def __init__(
        self, name: str, file: StoredFile, options: ListingOptions, warnings: list[Remark]
    ) -> None:
        self._name, self._file, self._options, self._warnings = name, file, options, warnings
        self._metadata = metadata_of(file)
        schema = self._metadata.schema.to_arrow_schema()
        features = {k: v for k, v in _features(schema.metadata or {}).items() if k in schema.names}
        self._class_names = {k: kind["names"] for k, kind in features.items() if "names" in kind}
        self._partitions = {k: v for k, v in _partitions(file).items() if k not in schema.names}
        names = [*schema.names, *self._partitions]
        images = [k for k, kind in features.items() if kind.get("_type") == "Image"]
        self._columns = choose_columns(
            names, options, warnings, images=images, labels=self._class_names
        )
        self._inputs = [n for n in names if (of := options.input_in(n)) and not of.is_view]
        image = self._columns.image
        if image in self._partitions:
            raise UserError(f"{quoted(image)} is a folder's name; set columns to image=NAME.")
        self._bytes, self._path = _parts(image, schema.field(image).type)

    def samples(self, sidecars: Sequence[AnnotationFile]) -> list[Sample]:
        columns = self._columns
        cells = self._cells(
            [self._path, columns.id, columns.file_name, *columns.labels, *self._inputs]
        )
        paths, ids, file_names = (
            cells.get(column or "", [None] * self._metadata.num_rows)
            for column in (self._path, columns.id, columns.file_name)
        )
        truths = self._truths({column: cells[column] for column in columns.labels}, sidecars)
        found = []
        for row, packed in enumerate(self._packed()):
            name = id_as_name(ids[row]) or id_as_name(paths[row]) or id_as_name(file_names[row])
            source = packed or (self._location(paths[row]) if paths[row] else None)
            inputs = {column: cells[column][row] for column in self._inputs}
            found.append(
                Sample(redacted(name or f"{self._name}/{row:06d}"), source, truths[row], inputs)
            )
        self._file.check_unchanged()
        return found

    def _cells(self, wanted: Sequence[str | None]) -> dict[str, list[Any]]:
        """Read whole columns, of which none has the images' bytes."""
        cells: dict[str, list[Any]] = {column: [] for column in wanted if column}
        stored = [column for column in cells if column not in self._partitions]
        read = partial(small_columns, self._file, stored)
        groups = range(self._metadata.num_row_groups)
        with ThreadPoolExecutor(CONNECTIONS, "gradsight listing") as threads:
            for group, found in enumerate(threads.map(read, groups)):
                count = self._metadata.row_group(group).num_rows
                for column, values in cells.items():
                    values += found.get(column) or [self._partitions.get(column)] * count
        return cells

    def _truths(
        self, labels: Mapping[str, list[Any]], sidecars: Sequence[AnnotationFile]
    ) -> list[tuple[int, ...]]:
        options, title = self._options, f"file {quoted(self._name)}"
        if not labels:
            return [()] * self._metadata.num_rows
        first = next(iter(labels))
        if not (names := self._class_names.get(first)):
            return truths_in(labels, title, options, self._warnings, sidecars)
        trusts_order = options.columns.get("numbers") == "model"
        truths_of = label_reader(
            list(map(str, names)), options.classes, self._warnings, trusts_order=trusts_order
        )
        truths = []
        for row, cell in enumerate(labels[first], 1):
            numbers = [n for n in (cell if isinstance(cell, list) else [cell]) if n != _NO_LABEL]
            try:
                truths.append(tuple(dict.fromkeys(c for n in numbers for c in truths_of(n))))
            except (UserError, LabelError) as error:
                raise UserError(f"Entry {row} of the {title}: {error}") from error
        return truths

    def _packed(self) -> Iterator[Source | None]:
        """Yield each row's image, or None for a row that has a path at most."""
        for number in range(self._metadata.num_row_groups):
            group = self._metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            chunk = next((each for each in chunks if each.path_in_schema == self._bytes), None)
            gaps = chunk and chunk.statistics and chunk.statistics.null_count
            if not (self._bytes and chunk) or gaps == group.num_rows:
                yield from [None] * group.num_rows
                continue
            size = chunk.total_uncompressed_size // max(1, group.num_rows) + 1
            has_bytes = [True] * group.num_rows
            if gaps and self._path:  # Only reading them tells which rows have a path instead.
                has_bytes = list(map(bool, cells_of(self._file, self._bytes, number, BLOCK_BYTES)))
            for row, is_here in enumerate(has_bytes):
                yield PackedSource(self._file, size, row, self._bytes, number) if is_here else None

    def _location(self, path: str) -> str:
        if is_url(path) or Path(path).is_absolute():
            return path
        folder, path = self._file.url.rpartition("/")[0], posixpath.normpath(path)
        # A store takes `..` for a name. No path leaves the bucket or the host.
        while is_url(folder) and path.startswith("../") and "/" in folder.partition("://")[2]:
            folder, path = folder.rpartition("/")[0], path.removeprefix("../")
        return joined(folder, path)


def _partitions(file: StoredFile) -> dict[str, str | None]:
    """Read the columns that Spark and pyarrow write as folders, such as `label=cat/`."""
    pairs = (folder.partition("=") for folder in file.shown.split("/")[:-1])
    return {
        name: None if value == _NO_PARTITION else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def _features(metadata: Mapping[bytes, bytes]) -> dict[str, Mapping[str, Any]]:
    """Read the Hub's description of each column. That of a list is its members'."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        return {name: _of_members(kind) for name, kind in features}
    return {}


def _of_members(kind: Any) -> Mapping[str, Any]:
    if isinstance(kind, list):
        kind = next(iter(kind), None)
    elif isinstance(kind, dict):
        kind = kind.get("feature", kind)
    # A struct is a dict too, of its fields' kinds, and one of those may be called `names`.
    return kind if isinstance(kind, dict) and not isinstance(kind.get("names"), dict) else {}


def _parts(column: str, kind: Any) -> tuple[str | None, str | None]:
    """Find the columns with the images' bytes and with their paths, of which one may be missing."""
    parts = [kind.field(n).name for n in range(kind.num_fields)]
    if "bytes" in parts:
        return f"{column}.bytes", f"{column}.path" if "path" in parts else None
    if not parts and "binary" in str(kind):
        return column, None
    if not parts and "string" in str(kind):
        return None, column
    raise UserError(
        f"The column {column!r} holds {kind}, and not files' bytes, paths or URLs; set columns to "
        "image=NAME."
    )
