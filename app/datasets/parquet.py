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
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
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


class _ImageColumn(NamedTuple):
    """The columns with some images' bytes and with their paths, of which one may be missing."""

    content: str | None
    path: str | None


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
        inputs = {name: about for name in names if (about := options.input_in(name))}
        images = [k for k, kind in features.items() if kind.get("_type") == "Image"]
        self._columns = choose_columns(
            names,
            options,
            warnings,
            images=[name for name in images if name not in inputs],
            labels=self._class_names,
        )
        self._image = _image_column(self._columns.image, schema)
        self._views = {k: _image_column(k, schema) for k in inputs if inputs[k].is_view}
        self._inputs = [name for name in inputs if name not in self._views]

    def samples(self, sidecars: Sequence[AnnotationFile]) -> list[Sample]:
        """Give a sample for each row, and then one for each of their second views."""
        columns = self._columns
        naming = (columns.id, self._image.path, columns.file_name)
        of_views = (view.path for view in self._views.values())
        cells = self._cells([*naming, *columns.labels, *columns.one_hot, *self._inputs, *of_views])
        truths = self._truths(cells, sidecars)
        view_sources = {name: self._sources(view, cells) for name, view in self._views.items()}
        rows, views = [], []
        for row, source in enumerate(self._sources(self._image, cells)):
            place = f"{self._name}/{row:06d}"
            names = (id_as_name(cells[column][row]) for column in naming if column)
            inputs = {column: cells[column][row] for column in self._inputs}
            for column, sources in view_sources.items():
                inputs[column] = f"{place}-{column}" if sources[row] else None
                if sources[row]:
                    views.append(Sample(inputs[column], sources[row]))
            name = redacted(next(filter(None, names), place))
            rows.append(Sample(name, source, truths[row], inputs))
        self._file.check_unchanged()
        return [*rows, *views]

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
        self, cells: Mapping[str, list[Any]], sidecars: Sequence[AnnotationFile]
    ) -> list[tuple[int, ...]]:
        options, title = self._options, f"file {quoted(self._name)}"
        first = next(iter(self._columns.labels), "")
        if not (names := self._class_names.get(first)):
            found = truths_in(cells, self._columns, title, options, self._warnings, sidecars)
            return found or [()] * self._metadata.num_rows
        trusts_order = options.columns.get("numbers") == "model"
        truths_of = label_reader(
            list(map(str, names)), options.classes, self._warnings, trusts_order=trusts_order
        )
        truths = []
        for row, cell in enumerate(cells[first], 1):
            numbers = [n for n in (cell if isinstance(cell, list) else [cell]) if n != _NO_LABEL]
            try:
                truths.append(tuple(dict.fromkeys(c for n in numbers for c in truths_of(n))))
            except (UserError, LabelError) as error:
                raise UserError(f"Entry {row} of the {title}: {error}") from error
        return truths

    def _sources(
        self, column: _ImageColumn, cells: Mapping[str, list[Any]]
    ) -> list[Source | str | None]:
        """Give each row's image: its bytes, or else its path or URL, or else None."""
        paths = cells[column.path] if column.path else repeat(None)
        return [
            packed or (self._location(path) if path else None)
            for packed, path in zip(self._packed(column), paths, strict=False)
        ]

    def _packed(self, column: _ImageColumn) -> Iterator[Source | None]:
        file, content = self._file, column.content
        for number in range(self._metadata.num_row_groups):
            group = self._metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            chunk = next((each for each in chunks if each.path_in_schema == content), None)
            gaps = chunk.statistics.null_count if chunk and chunk.statistics else 0
            if not (content and chunk) or gaps == group.num_rows:
                yield from [None] * group.num_rows
                continue
            size = chunk.total_uncompressed_size // max(1, group.num_rows) + 1
            has_bytes = [True] * group.num_rows
            if gaps and column.path:  # Only reading them tells which rows have a path instead.
                has_bytes = list(map(bool, cells_of(file, content, number, BLOCK_BYTES)))
            for row, is_here in enumerate(has_bytes):
                yield PackedSource(file, size, row, content, number) if is_here else None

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


def _image_column(column: str, schema: Any) -> _ImageColumn:
    if column not in schema.names:
        raise UserError(f"{quoted(column)} is a folder's name; set columns to image=NAME.")
    kind = schema.field(column).type
    parts = [kind.field(n).name for n in range(kind.num_fields)]
    if "bytes" in parts:
        return _ImageColumn(f"{column}.bytes", f"{column}.path" if "path" in parts else None)
    if not parts and "binary" in str(kind):
        return _ImageColumn(column, None)
    if not parts and "string" in str(kind):
        return _ImageColumn(None, column)
    raise UserError(
        f"The column {column!r} holds {kind}, and not files' bytes, paths or URLs; set columns to "
        "image=NAME."
    )
