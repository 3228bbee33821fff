"""Results that go to a store, by way of a local copy of their folder.

The copy is an ordinary `OutputFolder`, so the same rules keep other files from being replaced, and
an interrupted run waits in it. It is matched with the store before each save, and what the save
has changed is then uploaded.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gradsight.app.errors import UserError
from gradsight.app.runs.output import BOOKKEEPING, RECORDS, Ledger, OutputFolder
from gradsight.models.mirror import Entry, Mirror, as_urls
from gradsight.models.stores import CONNECTIONS, StoreError, is_url, redacted

_Stamps = dict[Path, tuple[int, int]]


def output_folder(
    out: str | Path, overwrite: bool = False, reads: Collection[Path] = ()
) -> OutputFolder:
    """Give the folder at a path or a URL. A store that cannot be written to is refused now."""
    if not is_url(out):
        if Path(out).is_file():
            raise _not_a_folder(str(out))
        return OutputFolder(Path(out), overwrite, reads)
    mirror = Mirror(out)
    folder = StoredOutput(mirror.path, overwrite, reads, mirror=mirror)
    folder.try_writing()
    return folder


def folder_of(out: str | Path) -> Path:
    """Give the local folder in which the results for a path or a URL are written."""
    return Mirror(out).path if is_url(out) else Path(out)


@dataclass(frozen=True)
class StoredOutput(OutputFolder):
    mirror: Mirror = field(kw_only=True)

    def try_writing(self) -> None:
        mirror, mark = self.mirror, self.path / BOOKKEEPING / "writable"
        if mirror.entries(mark.parent) is None:
            raise UserError(
                f"{redacted(mirror.url)} cannot be listed, so results could replace other files "
                "there; give a store such as s3://, with a key that may list it."
            )
        if (entry := mirror.entry(self.path)) and entry["type"] != "directory":
            raise _not_a_folder(redacted(mirror.url))
        with mirror.locked():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
            mirror.upload(mark)

    def check(self, names: Iterable[str], request: str | None) -> None:
        with self.saving():
            super().check(names, request)

    @contextmanager
    def saving(self) -> Iterator[Ledger]:
        with self.mirror.locked(), super().saving() as ledger:
            self._match_the_store()
            before = self._stamps()
            try:
                yield ledger
            except UserError as error:  # The results may have been put aside, in a subfolder.
                self._upload_changes(before)
                raise type(error)(as_urls(str(error))) from None
            self._upload_changes(before)

    def is_read(self, name: str) -> bool:
        return as_urls(str(self.path / name)) in self._read_urls

    @cached_property
    def _read_urls(self) -> set[str]:
        return {as_urls(str(path)) for path in self.reads}

    def _match_the_store(self) -> None:
        """Fetch the ledger and the files in it. Any other file need only be seen to be there."""
        mirror, bookkeeping = self.mirror, self.path / BOOKKEEPING
        records = {k: v for k, v in self._entries(bookkeeping).items() if k.match(RECORDS)}
        entries = {k: v for k, v in self._entries(self.path).items() if _is_shown(k)} | records
        for path in (*filter(_is_shown, self.path.iterdir()), *bookkeeping.glob(RECORDS)):
            if path.is_dir():
                shutil.rmtree(path)
            elif not (path in entries and mirror.is_current(path, entries[path])):
                path.unlink()
        _each(lambda path: mirror.fetch(path, entries[path]), records)
        written = {self.path / name for name in Ledger(self.path).names()}
        _each(lambda path: mirror.fetch(path, entries[path]), written & entries.keys())
        mirror.outline(entries)

    def _upload_changes(self, before: _Stamps) -> None:
        """Upload the ledger first, so that a kill leaves no file unknown."""
        mirror, after = self.mirror, self._stamps()
        changed = {path for path in after if after[path] != before.get(path)}
        records = {path for path in changed if path.parent.name == BOOKKEEPING}
        try:
            _each(mirror.upload, records)
            _each(mirror.delete, before.keys() - after.keys())
            _each(mirror.upload, changed - records)
            for folder in {path.parent for path in changed}:
                for path, entry in self._entries(folder).items():
                    if path in changed:
                        mirror.remember(path, entry)
        except StoreError as error:
            raise StoreError(f"{error} Repeat the request, which has kept its work.") from None

    def _entries(self, folder: Path) -> dict[Path, Entry]:
        if (entries := self.mirror.entries(folder)) is None:
            raise StoreError(f"The store of {redacted(self.mirror.url)} refuses to list it.")
        return entries

    def _stamps(self) -> _Stamps:
        shown = list(filter(_is_shown, self.path.iterdir()))
        aside = (path for folder in filter(Path.is_dir, shown) for path in folder.iterdir())
        paths = (*shown, *aside, *(self.path / BOOKKEEPING).glob(RECORDS))
        found = {path: path.stat() for path in paths if path.is_file()}
        return {path: (each.st_ino, each.st_mtime_ns) for path, each in found.items()}


def _is_shown(path: Path) -> bool:
    """Tell a file or folder of results from those in which unfinished runs wait."""
    return path.name != BOOKKEEPING and not path.name.startswith(".unfinished-")


def _each(request: Callable[[Path], object], paths: Iterable[Path]) -> None:
    threads = ThreadPoolExecutor(CONNECTIONS, "gradsight results")
    try:
        list(threads.map(request, paths))
    finally:
        threads.shutdown(cancel_futures=True)


def _not_a_folder(out: str) -> UserError:
    return UserError(f"{out} is a file; give a folder as --out (out= in Python).")
