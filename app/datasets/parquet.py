"""Lists the images of a Parquet file, with their names and labels, without reading the images.

The Hub keeps an image as a struct of `bytes` and `path`, and its class names in the schema. A
column of bare bytes is read too, as is one of URLs or of paths from the file's folder.
"""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gradsight.app.datasets.own_labels import label_reader
from gradsight.app.datasets.packed import PackedSource
from gradsight.app.datasets.parquet_file import metadata_of, small_columns
from gradsight.app.datasets.samples import ListingOptions, Sample, id_as_name
from gradsight.app.datasets.table_columns import choose_columns
from gradsight.app.errors import UserError
from gradsight.app.imaging.sources import Source
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import joined
from gradsight.models.errors import LabelError
from gradsight.models.remarks import Remark
from gradsight.models.stores import CONNECTIONS, is_url, redacted

_NO_LABEL = -1  # As the Hub marks the rows of a test split.


class ParquetTable:
    """A file's columns. Making it reads only the footer."""

    def __init__(self, file: StoredFile, options: ListingOptions, warnings: list[Remark]) -> None:
        self._file, self._metadata = file, metadata_of(file)
        schema = self._metadata.schema.to_arrow_schema()
        features = _features(schema.metadata or {})
        images = [name for name, kind in features.items() if kind.get("_type") == "Image"]
        class_names = {name: kind["names"] for name, kind in features.items() if "names" in kind}
        self._columns = columns = choose_columns(
            schema.names,
            options,
            warnings,
            images=[name for name in images if name in schema.names],
            labels=[name for name in class_names if name in schema.names],
        )
        self._inputs = [n for n in schema.names if (of := options.input_in(n)) and not of.is_view]
        self._bytes, self._path = _parts(columns.image, schema.field(columns.image).type)
        names = class_names.get(columns.label or "")
        self._has_class_names = bool(names)
        self._truths_of = label_reader(names and list(map(str, names)), options.classes, warnings)

    def samples(self) -> list[Sample]:
        columns, groups = self._columns, range(self._metadata.num_row_groups)
        wanted = filter(
            None, (self._path, columns.label, columns.id, columns.file_name, *self._inputs)
        )
        read = partial(small_columns, self._file, list(dict.fromkeys(wanted)))
        found: list[Sample] = []
        with ThreadPoolExecutor(CONNECTIONS, "gradsight listing") as threads:
            for group, cells in enumerate(threads.map(read, groups)):
                found += self._samples_in(group, cells, len(found))
        self._file.check_unchanged()
        return found

    def _samples_in(
        self, group: int, cells: Mapping[str, list[Any]], first: int
    ) -> Iterator[Sample]:
        about = self._metadata.row_group(group)
        size, columns = self._mean_size(about), self._columns
        paths, labels, ids, file_names = (
            cells.get(column or "", [None] * about.num_rows)
            for column in (self._path, columns.label, columns.id, columns.file_name)
        )
        for row, path in enumerate(paths):
            name = id_as_name(ids[row]) or id_as_name(path) or id_as_name(file_names[row])
            name = redacted(name or f"{Path(self._file.name).stem}/{first + row:06d}")
            try:
                is_unlabelled = self._has_class_names and labels[row] == _NO_LABEL
                truths = () if is_unlabelled else self._truths(labels[row])
            except (UserError, LabelError) as error:
                raise UserError(f"Row {first + row} of {self._file.name}: {error}") from error
            source: Source | str | None
            if self._bytes and size:
                source = PackedSource(self._file, size, row, self._bytes, group)
            else:
                source = self._location(path) if path else None
            yield Sample(name, source, truths, {each: cells[each][row] for each in self._inputs})

    def _truths(self, label: Any) -> tuple[int, ...]:
        """Read a cell. Without class names, a list may as well be one-hot, and is refused."""
        several = label if isinstance(label, list) and self._has_class_names else [label]
        return tuple(dict.fromkeys(truth for each in several for truth in self._truths_of(each)))

    def _mean_size(self, group: Any) -> int:
        """Estimate the bytes of an image in a row group. It is 0 if the group has only paths."""
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == self._bytes:
                if column.statistics and column.statistics.null_count == group.num_rows:
                    return 0
                return int(column.total_uncompressed_size // max(1, group.num_rows)) + 1
        return 0

    def _location(self, path: str) -> str:
        if is_url(path) or Path(path).is_absolute():
            return path
        return joined(self._file.url.rpartition("/")[0], path)


def _features(metadata: Mapping[bytes, bytes]) -> dict[str, Mapping[str, Any]]:
    """Read the Hub's description of each column. That of a list is its members'."""
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        return {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            for name, kind in features
        }
    return {}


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
