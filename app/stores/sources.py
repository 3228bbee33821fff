"""Images that stay in their store until they are needed, and are fetched a little before that."""

import hashlib
import io
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial

from gradsight.app.imaging.sources import Source
from gradsight.app.stores.cache import FetchCache
from gradsight.app.stores.files import StoredFile
from gradsight.models.stores import CONNECTIONS, StoreError

Fetch = Callable[[], bytes]

IMAGES_AHEAD = 128
_BYTES_AHEAD = 128_000_000

CACHE = FetchCache(1_000_000_000)
_THREADS = ThreadPoolExecutor(CONNECTIONS, "gradsight fetching")
_pending: dict["FetchedSource", Future[None]] = {}
_pending_lock = threading.RLock()


@dataclass(frozen=True)
class FetchedSource(Source):
    """An image in a `file` of a store. Reading it raises `StoreError` if the store has failed."""

    file: StoredFile
    size: int  #: Of the image, or an estimate of that.

    @abstractmethod
    def _fetcher(self) -> tuple[Executor, Fetch]:
        """Give the threads that read ahead for it, and what fetches it on any thread."""

    def open(self) -> io.BufferedIOBase:
        if pending := _pending.get(self):
            with suppress(CancelledError):
                pending.result()
        if self._faults:
            raise OSError(*self._faults[0])
        data = CACHE.get(self)
        return io.BytesIO(self._fetch_and_keep(self._fetcher()[1]) if data is None else data)

    def digest(self) -> bytes:
        """Digest its place and its file's size and version, which takes no request."""
        if not self.file.has_version:
            return self.file_digest()
        place = [getattr(self, each.name) for each in fields(self)]  # The file's has no URL.
        return hashlib.sha256(repr([self.file.shown, place]).encode()).digest()

    def stamp(self) -> Hashable:
        """Tell whether it has turned out to be missing or changed, as each fetch checks."""
        return bool(self._faults)

    def fetch_soon(self) -> None:
        with _pending_lock:
            if not (self in _pending or self in CACHE or self._faults):
                threads, fetch = self._fetcher()
                _pending[self] = future = threads.submit(self._fetch_ahead, fetch)
                future.add_done_callback(lambda _: _pending.pop(self))

    def _fetch_ahead(self, fetch: Fetch) -> None:
        with suppress(OSError):  # Opening it says why.
            self._fetch_and_keep(fetch)

    def _fetch_and_keep(self, fetch: Fetch) -> bytes:
        try:
            data = fetch()
        except StoreError:
            stop_reading_ahead()
            raise
        except OSError as error:
            self._faults.append((error.errno, error.strerror))
            raise
        CACHE.put(self, data)
        return data

    @cached_property
    def _faults(self) -> list[tuple[int | None, str | None]]:
        return []


@dataclass(frozen=True)
class RangeSource(FetchedSource):
    """A whole file, or `size` bytes of one, as a member of a tar file is."""

    start: int

    @classmethod
    def whole(cls, file: StoredFile) -> "RangeSource":
        return cls(file, file.size, 0)

    def _fetcher(self) -> tuple[Executor, Fetch]:
        return _THREADS, partial(self.file.read, self.start, self.start + self.size)


def read_ahead(sources: Iterable[object]) -> None:
    """Start to fetch those of these that are in a store, in their order and up to 128 MB."""
    ahead = 0
    for source in sources:
        if isinstance(source, FetchedSource):
            if ahead > _BYTES_AHEAD:
                return
            ahead += source.size
            source.fetch_soon()


def stop_reading_ahead() -> None:
    """Drop the fetches that have not begun. Whoever still needs one of them makes it then."""
    for future in list(_pending.values()):
        future.cancel()
