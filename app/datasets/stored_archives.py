"""Lists a WebDataset shard, or any other archive, where it lies.

A tar file has no index, so its headers are read in one pass that keeps none of the images. The
index that this makes is cached under the file's size and version, for a run that resumes.
"""

import hashlib
import io
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from gradsight.app.datasets.archive import BatchLimits, archive_files
from gradsight.app.datasets.entries import DamagedEntryError, Entry
from gradsight.app.datasets.files import AnnotationFile, Listing, is_sidecar
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable
from gradsight.app.datasets.packed import PackedSource, StoredSource
from gradsight.app.errors import image_too_large
from gradsight.app.imaging.formats import has_image_signature, has_image_suffix
from gradsight.app.settings import read_settings
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.sources import BLOCK_BYTES, RangeSource

_MOST_KEPT_BYTES = 256  # Of a sidecar. A label then takes no request of its own.


class _Member(NamedTuple):
    name: str
    number: int
    size: int
    offset: int | None
    is_image: bool
    kept: str | None = None  #: A small sidecar's content, as hexadecimal digits.


_INDEX = TypeAdapter(list[_Member])


def list_archive(file: StoredFile, limits: BatchLimits) -> Listing:
    """Give the images and sidecars of a tar, tar.gz or zip file, in its order."""
    listing = Listing([])
    for member in _index(file, limits):
        source: StoredSource = PackedSource(file, member.size, member.number)
        if member.offset is not None:
            source = RangeSource(file, member.size, member.offset)
        if member.is_image:
            most = limits.max_image_bytes
            error = str(image_too_large(most)) if member.size > most else None
            listing.images.append(Item(member.name, source, error=error))
        else:
            content = source if member.kept is None else bytes.fromhex(member.kept)
            listing.sidecars.append(AnnotationFile(member.name, content))
    return listing


def _index(file: StoredFile, limits: BatchLimits) -> list[_Member]:
    key = hashlib.sha256(repr([file.url, file]).encode()).hexdigest()
    path = read_settings().cache_dir / "archives" / f"{key}.json"
    with suppress(OSError, ValidationError):
        return _INDEX.validate_json(path.read_bytes())
    members = list(_members(file, limits))
    file.check_unchanged()
    if file.has_version:
        _save(path, _INDEX.dump_json(members))
    return members


def _save(path: Path, index: bytes) -> None:
    with suppress(OSError):  # The next run reads the headers again.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(index)
        draft.replace(path)


def _members(file: StoredFile, limits: BatchLimits) -> Iterator[_Member]:
    opened = io.BufferedReader(file.open(check=False), BLOCK_BYTES)
    most_bytes = max(file.size, limits.max_unpacked_bytes)
    advice = "split it or raise GRADSIGHT_MAX_UNPACKED_BYTES"
    with closing(archive_files(opened, limits.max_entries, most_bytes, advice)) as files:
        for number, (name, entry) in enumerate(files):
            member = _Member(presentable(name), number, entry.size, entry.offset, is_image=True)
            if has_image_suffix(name):
                yield member
            elif is_sidecar(name):
                head = _head(entry) if entry.size <= _MOST_KEPT_BYTES else None
                yield member._replace(is_image=False, kept=None if head is None else head.hex())
            elif (head := _head(entry)) is None or has_image_signature(head):
                yield member


def _head(entry: Entry) -> bytes | None:
    """Read an entry's first bytes. If it is damaged, whoever reads it later says so."""
    with suppress(DamagedEntryError), closing(entry.chunks()) as chunks:
        return next(chunks, b"")
    return None
