"""A batch of images and its options as a multipart body, which is read from disk as it is sent."""

import os
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradsight.app.analyses.provenance import file_digest
from gradsight.app.datasets import Item, Listing, list_folder
from gradsight.app.imaging.sources import FileSource
from gradsight.app.remote.service import as_fields
from gradsight.app.runs.changes import FileWatch
from gradsight.app.service.identity import digest


@dataclass(frozen=True)
class Upload:
    """An archive goes as it is, and a folder's `items` as a tar archive.

    With no `source`, each item is a part of its own. The server then keeps every one, in its place
    and under its name, where it would take some entries of an archive for hidden or unsafe.
    """

    source: Path | None
    items: Sequence[Item]
    fields: Mapping[str, bytes]
    sidecars: Sequence[Item] = ()

    @classmethod
    def of(
        cls, source: Path | None, fields: Mapping[str, Any], listing: Listing | None = None
    ) -> Self:
        """With no `listing`, it has all of the source's images and sidecars."""
        if listing is None:
            listing = list_folder(source) if source and not source.is_file() else Listing([])
        return cls(source, listing.images, as_fields(fields), listing.sidecars_on_disk())

    def watch(self) -> FileWatch:
        return FileWatch(self._on_disk)

    def signature(self) -> str:
        """Digest the fields, and the files' names and contents."""
        fields = {name: value.hex() for name, value in self.fields.items()}
        return digest([[(item.name, file_digest(item)) for item in self._on_disk], fields])

    def older_signature(self) -> str:
        """Digest the request as it is in the receipts of earlier releases."""
        stamps: list[object]
        if self.source is None:
            stamps = [file_digest(item) for item in self._files]
        else:
            in_place = [] if self.source.is_file() else [i.file for i in self._files if not i.error]
            paths = in_place or [self.source]
            stamps = [(str(p.absolute()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
        fields = {name: value.hex() for name, value in self.fields.items()}
        return digest([stamps, [item.name for item in self._files], fields])

    def body(self, boundary: str) -> Iterator[bytes]:
        def opening(name: str, filename: str | None = None) -> bytes:
            named = f'name="{name}"'
            if filename is not None:
                escaped = filename.replace("\\", "\\\\").replace('"', '\\"')
                # Without `verbatim`, the server reads %22 as a quotation mark, as forms mean it.
                named += f'; filename="{escaped}"; verbatim=true'
            return f"--{boundary}\r\nContent-Disposition: form-data; {named}\r\n\r\n".encode()

        for name, value in self.fields.items():
            yield opening(name) + value + b"\r\n"
        if self.source is None:
            yield opening("keep_overlays") + b"true\r\n"
            for field, items in ("images", self.items), ("sidecars", self.sidecars):
                for item in items:
                    yield opening(field, item.name)
                    yield from _blocks(item) if _is_readable(item) else ()
                    yield b"\r\n"
        else:
            yield opening("archive")
            yield from _tar(self._files) if self.items else _blocks(self._on_disk[0])
            yield b"\r\n"
        yield f"--{boundary}--\r\n".encode()

    @property
    def _files(self) -> list[Item]:
        return [*self.items, *self.sidecars]

    @property
    def _on_disk(self) -> list[Item]:
        return (
            [Item("archive", FileSource(self.source))]
            if self.source and not self.items
            else self._files
        )


def _is_readable(item: Item) -> bool:
    """A file that is not is sent empty, so that it fails its own rows."""
    path = item.source.location
    return item.error is None and (path is None or (path.is_file() and os.access(path, os.R_OK)))


def _blocks(item: Item) -> Iterator[bytes]:
    with item.source.open() as file:
        yield from iter(partial(file.read, 2**20), b"")


def _tar(items: Sequence[Item]) -> Iterator[bytes]:
    for item in items:
        entry = tarfile.TarInfo(item.name)
        if _is_readable(item):
            entry.size = item.file.stat().st_size
        yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if entry.size:
            yield from _blocks(item)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
