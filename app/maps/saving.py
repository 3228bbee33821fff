"""From `maps.zip` into the user's folder, where a map replaces no file unless it is told to.

`index.csv` says whose map each file is, so it also keeps the lines of earlier runs.
"""

import csv
import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from zipfile import ZipFile

from gradsight.app.datasets import Item, csv_lines
from gradsight.app.datasets.names import presentable
from gradsight.app.maps.index import (
    ARCHIVE,
    COLUMNS,
    INDEX,
    OVERLAY,
    SUFFIXES,
    Drawn,
    FileNames,
    MapRow,
    first_name,
    in_archive,
    index_line,
    suffix_of,
)
from gradsight.app.runs import files
from gradsight.app.runs.folder import Results
from gradsight.app.runs.output import Ledger, OutputFolder, Written

log = logging.getLogger("gradsight")


def unpacked(results: Results) -> Iterator[Drawn]:
    """A finished run's maps, one at a time."""
    with ZipFile(results.file(ARCHIVE)) as archive:
        npy = any(name.endswith(".npy") for name in archive.namelist())
        for row, names in in_archive(map(MapRow.model_validate_json, results.rows()), npy=npy):
            yield Drawn(row, {suffix_of(name): archive.read(name) for name in names})


def save_maps(
    maps: Iterable[Drawn],
    out: OutputFolder,
    items: Sequence[Item],
    asked: Mapping[str, object],
    on_map: Callable[[MapRow, list[Path]], object],
) -> Path:
    """Write the maps into `out`, and give the path of their index.

    `items` are the images by the rows' `position`, or none if they came from an archive. `asked`
    has the `question_cells`.
    """
    by_name = {item.name: item for item in items}
    locations = (item.source.location for item in items)
    out = replace(out, reads=[*out.reads, *filter(None, locations)])
    with out.saving() as ledger:
        folder = _Destination(out, ledger)

        def new_lines() -> Iterator[dict[str, object]]:
            for row, contents in maps:
                item = items[row.position] if items else None
                if item and item.name != row.name:  # A run's positions skip second views.
                    item = by_name.get(row.name, item)
                path = _lasting_path(item) if item else None
                names = folder.put(row, path, contents)
                on_map(row, [out.path / name for name in names])
                yield index_line(row, names, asked, path)

        return folder.write_index(new_lines())


def _lasting_path(item: Item) -> str | None:
    location = item.source.location
    return presentable(str(location.absolute())) if location else None


class _Destination:
    """The user's folder, and what its index says of the files that are there already."""

    def __init__(self, out: OutputFolder, ledger: Ledger) -> None:
        self._out, self._ledger, self._names = out, ledger, FileNames()
        self._present = {path.name.casefold() for path in out.path.iterdir()}
        indexes = chain([INDEX], (f"index-{number}.csv" for number in count(2)))
        self._index = next(n for n in indexes if not self._exists(n) or self._is_replaceable(n))
        #: The lines of the earlier maps that stay, by their files' name with no suffix.
        self._earlier = dict(self._listed())
        #: Their names by their first name and the image's path, or else the image's content.
        self._of_image: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, line in self._earlier.items():
            is_in_place = line["path"] and Path(line["path"]).exists()
            image = str(Path(line["path"]).resolve()) if is_in_place else line["image_sha256"]
            self._of_image[re.sub(r"-[0-9]+\Z", "", name), image].append(name)
        self._taken = {name.casefold() for name in self._earlier}
        self._written = Written(analysis="maps")

    def put(self, row: MapRow, path: str | None, contents: Mapping[str, bytes]) -> list[str]:
        """Write the overlay and any other files, and give their names."""
        if not contents:
            return []
        name = self._own_name(row, path, contents) or self._names.take(
            row, lambda name: self._is_free(name, contents)
        )
        self._taken.add(name.casefold())
        line = self._earlier.pop(name, None)
        is_same_map = line is not None and self._is_same(name, line, row, contents)
        for suffix, data in contents.items():
            if not self._holds(file := name + suffix, data):
                (draft := self._ledger.drafts / "map").write_bytes(data)
                draft.replace(self._out.path / file)
                self._written.sha256[file] = hashlib.sha256(data).hexdigest()
        earlier = self._other_files(name, contents)
        for file in () if is_same_map else earlier:
            (self._out.path / file).unlink(missing_ok=True)  # It was of the overwritten map.
        kept = {name + suffix for suffix in contents}.union(earlier if is_same_map else ())
        return [name + suffix for suffix in SUFFIXES if name + suffix in kept]

    def write_index(self, new_lines: Iterable[Mapping[str, object]]) -> Path:
        def lines() -> Iterator[Mapping[str, object]]:
            yield from new_lines
            yield from self._earlier.values()

        table = files.for_excel(csv_lines(COLUMNS, lines()))
        self._written.sha256[self._index] = self._ledger.draft(self._index, table)
        self._ledger.record(self._written)
        index = (self._ledger.drafts / self._index).replace(self._out.path / self._index)
        if self._index != INDEX:
            log.warning("%s is left as it is, so the index is %s.", index.with_name(INDEX), index)
        return index

    def _own_name(self, row: MapRow, path: str | None, contents: Mapping[str, bytes]) -> str | None:
        """Find an earlier map of this image that is the same as the new one, or gives way to it."""
        images = [str(Path(path).resolve()) if path else "", row.image_sha256 or ""]
        listed = (name for image in images for name in self._of_image[first_name(row), image])
        names = [name for name in listed if name in self._earlier]
        for name in names:
            if self._is_same(name, self._earlier[name], row, contents):
                return name
        for name in names if self._out.overwrite else ():
            if all(map(self._is_replaceable, self._files_of(name))):
                return name
        return None

    def _is_same(
        self, name: str, line: Mapping[str, str], row: MapRow, contents: Mapping[str, bytes]
    ) -> bool:
        """Equal overlays are not enough, since an overlay does not show its map's scale."""
        about = {"target_index": row.target, "value": row.value, "sha256": row.sha256}
        is_alike = all(line[column] == _cell(value) for column, value in about.items())
        return (
            is_alike
            and self._holds(name + OVERLAY, contents[OVERLAY])
            and self._fits(name, contents)
        )

    def _is_free(self, name: str, contents: Mapping[str, bytes]) -> bool:
        """Whether no file has this name but this very map, as a kill while saving leaves it."""
        has_no_more = not self._other_files(name, contents)
        return name.casefold() not in self._taken and has_no_more and self._fits(name, contents)

    def _fits(self, name: str, contents: Mapping[str, bytes]) -> bool:
        """Whether writing the map under this name would change no file."""
        new = ((name + suffix, data) for suffix, data in contents.items())
        return all(self._holds(file, data) for file, data in new if self._exists(file))

    def _other_files(self, name: str, contents: Mapping[str, bytes]) -> list[str]:
        """List the files of this name that are of a kind which the new map does not have."""
        return [file for file in self._files_of(name) if suffix_of(file) not in contents]

    def _files_of(self, name: str) -> list[str]:
        return [name + suffix for suffix in SUFFIXES if self._exists(name + suffix)]

    def _exists(self, name: str) -> bool:
        """Names that differ only in letter case count as one, as they do on some file systems."""
        return name.casefold() in self._present or os.path.lexists(self._out.path / name)

    def _holds(self, name: str, data: bytes) -> bool:
        path = self._out.path / name
        try:
            is_regular = path.is_file() and not path.is_symlink()
            return is_regular and path.stat().st_size == len(data) and path.read_bytes() == data
        except OSError:
            return False

    def _is_replaceable(self, name: str) -> bool:
        return bool(self._ledger.runs(name)) and not self._out.is_read(name)

    def _listed(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Read each line of the index that still has a file, with that file's name."""
        if self._exists(self._index):
            with (self._out.path / self._index).open(encoding="utf-8-sig", newline="") as file:
                for line in csv.DictReader(file):
                    if any(map(self._exists, names := json.loads(line["files"]))):
                        yield names[0].removesuffix(".png"), line


def _cell(value: object) -> str:
    return "" if value is None else str(value)
