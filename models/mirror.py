"""Local copies of files in a store, for code that needs them on disk.

A copy is fetched again only when the store gives another size or version. Copies lie in the cache
folder as they do in the store, so a relative path means the same in both.
"""

import filecmp
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from gradsight.models.stores import (
    S3_VERSION,
    StoreError,
    deadline,
    filesystem,
    is_url,
    is_web,
    reaching,
    redacted,
    store_error,
    version_of,
)

Entry = Mapping[str, Any]
"""What fsspec says of a file or a folder."""

_NO_HOST = "-no-host-"
_PARTS = re.compile(r"(?:\w+::)*([^:]+)://([^/]*?)(/.*?)?(?:::.*)?")


class Mirror:
    """The copies that were asked for by one URL. `path` is that of the URL's own file or folder."""

    def __init__(self, url: str) -> None:
        parts = _PARTS.fullmatch(redacted(url))
        assert parts is not None
        scheme, host, key = parts.groups("")
        # What stands before and after the key may hold secrets, which each request needs.
        around = re.fullmatch(rf"(.*?://.*?){re.escape(key)}((?:\?|::).*)?", url)
        assert around is not None
        self.url, (self._before, self._after) = url, around.groups("")
        self._own = _copies() / hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:16]
        self._top = self._own / scheme / (host if host.strip(".") else _NO_HOST)
        self.path = self._top / os.path.normpath(f"/{key.lstrip('/')}").lstrip("/")

    def covers(self, path: Path) -> bool:
        """Tell whether a path stands for something in the same bucket or on the same host."""
        return Path(os.path.normpath(path)).is_relative_to(self._top)

    def locked(self) -> FileLock:
        """Give the lock by which processes with one cache folder take turns to fetch."""
        self._own.mkdir(mode=0o700, parents=True, exist_ok=True)
        return FileLock(self._own / "lock")

    def entry(self, path: Path) -> Entry | None:
        """Ask the store about a file or a folder, which may be missing."""
        if is_web(self.url) and path == self.path and redacted(self.url).endswith("/"):
            return {"type": "directory"}  # A web server calls everything a file.
        with suppress(FileNotFoundError), self._opened(path) as (store, name):
            return dict(store.info(name, **deadline(store)))
        return None

    def entries(self, folder: Path) -> dict[Path, Entry] | None:
        """List a folder. A web server cannot, nor can a key that may only read objects."""
        if is_web(self.url):
            return None
        with self._opened(folder) as (store, name):
            try:
                found = store.ls(name, detail=True, **deadline(store))
            except FileNotFoundError:
                return {}
            except PermissionError:
                return None
        # A store may keep an object that only marks the folder, under the folder's own name.
        inside = (each for each in found if each["name"].strip("/") != name.strip("/"))
        names = {each["name"].rstrip("/").rpartition("/")[2]: each for each in inside}
        return {folder / name: each for name, each in names.items() if name.strip(".")}

    def fetch(self, path: Path, entry: Entry | None = None) -> None:
        """Bring a file's copy up to date, or remove it if the store has no such file."""
        entry = entry or self.entry(path)
        if entry is None or entry["type"] == "directory":
            with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                path.unlink()
        elif not self.is_current(path, entry):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._download(path, entry)
            self.remember(path, entry)

    def outline(self, entries: Mapping[Path, Entry]) -> None:
        """Show what a store has without fetching it, by an empty file for each that has no copy."""
        for path, entry in entries.items():
            if path.exists():
                continue
            if entry["type"] == "directory":
                path.mkdir(parents=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()

    def upload(self, path: Path) -> None:
        with self._opened(path, "written") as (store, name):
            if not store.async_impl:  # Object stores have no folders, and would make a bucket.
                store.makedirs(name.rpartition("/")[0], exist_ok=True)
            store.put_file(str(path), name, **deadline(store, path.stat().st_size))

    def delete(self, path: Path) -> None:
        with suppress(FileNotFoundError), self._opened(path, "written") as (store, name):
            store.rm_file(name)

    def is_current(self, path: Path, entry: Entry) -> bool:
        """Tell whether a copy is of this version, and has not been touched since it was made."""
        with suppress(OSError):
            return bool(version_of(entry)) and self._record(path).read_text() == _stamp(path, entry)
        return False

    def remember(self, path: Path, entry: Entry) -> None:
        """Record that a local file is what the store has as `entry`."""
        self._record(path).parent.mkdir(exist_ok=True)
        self._record(path).write_text(_stamp(path, entry))

    def _download(self, path: Path, entry: Entry) -> None:
        # The lock keeps other processes away, so this name also replaces a killed one's draft.
        draft = self._record(path).with_suffix(".draft")
        draft.parent.mkdir(exist_ok=True)
        try:
            with self._opened(path) as (store, name):
                store.get_file(name, str(draft), **deadline(store, entry["size"] or 0))
            if entry["size"] not in (None, draft.stat().st_size):
                raise StoreError(f"{as_urls(str(path))} changed while it was fetched; try again.")
            # A file with no version is fetched every time, and must not then look changed.
            if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _record(self, path: Path) -> Path:
        return self._own / "versions" / hashlib.sha256(self._key(path).encode()).hexdigest()

    def _key(self, path: Path) -> str:
        parts = Path(os.path.normpath(path)).relative_to(self._top).parts
        return "".join(f"/{part}" for part in parts)

    @contextmanager
    def _opened(self, path: Path, use: str = "read") -> Iterator[tuple[Any, str]]:
        """Give the store and the path within it. Only a missing file's error stays an `OSError`."""
        key, after = self._key(path), self._after
        if S3_VERSION in key:  # s3fs would end the name there, and so use another object.
            raise StoreError(f"A store cannot take the name {path.name!r}; rename its source.")
        if after.startswith(S3_VERSION) and path != self.path:  # A version is of one object.
            after = ""
        url = f"{self._before}{key}{after}"
        try:
            with reaching(url):
                yield filesystem(url)
        except PermissionError as error:
            raise store_error(url, f"refuses to let it be {use} ({error.strerror})") from None


def local_path(location: str | Path) -> Path:
    """Give a path as it is, or the path of a URL's copy. This fetches nothing."""
    return Mirror(location).path if is_url(location) else Path(location).expanduser()


def copy_of(location: str | Path) -> Path:
    """Give a path as it is, or fetch a URL's file and give its copy."""
    if not is_url(location):
        return Path(location)
    with (mirror := Mirror(location)).locked():
        mirror.fetch(mirror.path)
    if not mirror.path.is_file():
        raise StoreError(f"There is no file {redacted(location)}; check how it is spelled.")
    return mirror.path


def as_urls(text: str) -> str:
    """Replace each copy's path in a text by its URL, without secrets."""
    return re.sub(rf"{re.escape(str(_copies()))}/\w+/([^/]+)/(?:{_NO_HOST})?", r"\1://", text)


def _copies() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradsight")
    return Path(os.environ.get("GRADSIGHT_CACHE_DIR") or usual).expanduser().resolve() / "copies"


def _stamp(path: Path, entry: Entry) -> str:
    local = path.stat()
    return json.dumps([entry["size"], version_of(entry), local.st_size, local.st_mtime_ns])
