"""One version of a file in a store, and reading parts of it."""

import errno
import hashlib
import io
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from gradsight.models.stores import (
    changed_error,
    deadline,
    filesystem,
    is_url,
    reaching,
    redacted,
    store_error,
    version_of,
)

_UNVERSIONED = "unversioned "
_MOST_WITNESSES = 16
_ORIGIN = re.compile(r".*://[^/]*")

#: For each bucket or host, the URL of the object that was last reached in it.
_last_reached: dict[str, str] = {}


@dataclass(frozen=True, slots=True)
class StoredFile:
    """A file as it was when it was listed. `url` may be a local path, and may hold secrets."""

    url: str = field(repr=False)
    size: int
    version: str

    @classmethod
    def of(cls, url: str, info: Mapping[str, Any]) -> Self:
        """Describe a file by fsspec's `info`. With no version, it equals no other sight of it."""
        return cls(url, info["size"], version_of(info) or _UNVERSIONED + uuid.uuid4().hex)

    @classmethod
    def at(cls, url: str) -> Self:
        """Ask the store about a file. It raises `OSError` if that file alone cannot be read."""
        with _one_object(url):
            info = describe(url)
            if info["type"] != "directory" and info["size"] is None:  # HTTP need not state it.
                store, path = filesystem(url)
                info = {"type": "file", "size": len(store.cat_file(path, **deadline(store)))}
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "It is a folder")
        return cls.of(url, info)

    @property
    def shown(self) -> str:
        """Its URL without secrets."""
        return redacted(self.url)

    @property
    def name(self) -> str:
        return self.shown.partition("::")[0].rpartition("/")[2] or self.shown.rpartition("/")[2]

    @property
    def has_version(self) -> bool:
        return not self.version.startswith(_UNVERSIONED)

    def read(self, start: int, stop: int, *, check: bool = True) -> bytes:
        """Fetch some bytes. Without `check`, call `check_unchanged` before they are used."""
        if start >= stop:
            return b""
        with _one_object(self.url):
            store, path = filesystem(self.url)
            options: dict[str, Any] = {**deadline(store, stop - start)}
            if self.url.startswith("hf://"):  # Its library would add 5 MB to each range.
                options["cache_type"] = "none"
            data: bytes = store.cat_file(path, start=start, end=stop, **options)
        if len(data) == self.size:  # An HTTP server may ignore the range.
            data = data[start:stop]
        if len(data) != stop - start:
            raise changed_error()
        if check and not self._is_whole(data):
            self.check_unchanged()
        return data

    def check_unchanged(self) -> None:
        """Raise `OSError` unless the store still has this version, which all reads then had."""
        if self.has_version and self.at(self.url) != self:
            raise changed_error()

    def open(self, *, check: bool = True) -> io.RawIOBase:
        """Open it as a file of which each read is a request."""
        return _Ranges(self, check=check)

    def _is_whole(self, data: bytes) -> bool:
        """Tell whether its version is the MD5 of these bytes, as most of S3's are."""
        if len(data) != self.size:
            return False
        return self.version.strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest()


class _Ranges(io.RawIOBase):
    def __init__(self, file: StoredFile, *, check: bool) -> None:
        self._file, self._check, self._position = file, check, 0

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        data = self._file.read(self._position, stop, check=self._check)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def describe(url: str) -> dict[str, Any]:
    """Give fsspec's `info` of a file or a folder. Call it while `reaching` the URL."""
    store, path = filesystem(url)
    return dict(store.info(path, **deadline(store)))


@contextmanager
def _one_object(url: str) -> Iterator[None]:
    """Blame a refusal on the object only if the store still serves another one.

    A store gives the same answer for an object that is private as for a key that is revoked.
    """
    origin = _ORIGIN.match(redacted(url))
    try:
        with reaching(url):
            yield
    except PermissionError as refusal:
        if origin and not any(map(_is_served, _witnesses(url, origin[0]))):
            raise store_error(url, f"refuses the key ({refusal.strerror})") from None
        raise
    if origin and is_url(url):
        _last_reached[origin[0]] = url


def _witnesses(url: str, origin: str) -> Iterator[str]:
    """Yield the URLs of a store's other objects: the last one reached, and some neighbours."""
    if (last := _last_reached.get(origin, url)) != url:
        yield last
    folder, _, name = url.rpartition("/")
    paths: list[str] = []
    if url == redacted(url):  # A signature is for one object.
        with suppress(OSError), reaching(url):
            store, path = filesystem(f"{folder}/")
            paths = [each["name"] for each in store.ls(path) if each["type"] == "file"]
    others = [other for path in paths if (other := path.rpartition("/")[2]) != name]
    yield from (f"{folder}/{other}" for other in others[:: len(others) // _MOST_WITNESSES + 1])


def _is_served(url: str) -> bool:
    try:
        with reaching(url):
            store, path = filesystem(url)
            store.cat_file(path, start=0, end=1, **deadline(store))
    except OSError:
        return False
    return True
