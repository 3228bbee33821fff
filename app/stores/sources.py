"""Images that stay in their store until they are needed, and are fetched a little before that."""

import hashlib
import io
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Self

from gradsight.app.imaging.sources import Source
from gradsight.app.stores.cache import FetchCache
from gradsight.app.stores.files import StoredFile
from gradsight.models.stores import CONNECTIONS, StoreError

Fetch = Callable[[Sequence[Any]], list[bytes]]
"""Reads some images of one kind that lie together in one file."""

IMAGES_AHEAD = 128
BLOCK_BYTES = 4 * 2**20
_BYTES_AHEAD = 128_000_000
_LONGEST_GAP = 32_000  # Between two members of a tar file that are fetched as one.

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
    def fetcher(self) -> tuple[Executor, Fetch]:
        """Give the threads that read ahead for it, and what fetches it on any thread."""

    def joins(self, others: Sequence["FetchedSource"]) -> bool:
        """Tell whether the request for these should fetch it too."""
        return False

    def open(self) -> io.BufferedIOBase:
        if pending := _pending.get(self):
            with suppress(CancelledError):
                pending.result()
        if self.faults:
            raise OSError(*self.faults[0])
        data = CACHE.get(self)
        return io.BytesIO(_fetch_and_keep([self], self.fetcher()[1])[0] if data is None else data)

    def digest(self) -> bytes:
        """Digest its place and its file's size and version, which takes no request."""
        if not self.file.has_version:
            return self.file_digest()
        place = [getattr(self, each.name) for each in fields(self)]  # The file's repr has no URL.
        return hashlib.sha256(repr([self.file.shown, place]).encode()).digest()

    def stamp(self) -> Hashable:
        """Tell whether it has turned out to be missing or changed, as each fetch checks."""
        return bool(self.faults)

    @cached_property
    def faults(self) -> list[tuple[int | None, str | None]]:
        """The number and text of the error with which it failed, if it has."""
        return []


@dataclass(frozen=True)
class RangeSource(FetchedSource):
    """A whole file, or `size` bytes of one, as a member of a tar file is."""

    start: int

    @classmethod
    def whole(cls, file: StoredFile) -> Self:
        return cls(file, file.size, 0)

    @property
    def stop(self) -> int:
        return self.start + self.size

    def fetcher(self) -> tuple[Executor, Fetch]:
        return _THREADS, _fetch_ranges

    def joins(self, others: Sequence[FetchedSource]) -> bool:
        first, last = others[0], others[-1]
        return (
            isinstance(first, RangeSource)
            and isinstance(last, RangeSource)
            and last.file == self.file
            and 0 <= self.start - last.stop <= _LONGEST_GAP
            and self.stop - first.start <= BLOCK_BYTES
        )


def read_ahead(sources: Iterable[object], max_bytes: int = _BYTES_AHEAD) -> None:
    """Start to fetch those of these that are in a store, in their order and up to `max_bytes`."""
    requests: list[list[FetchedSource]] = []
    with _pending_lock:
        for source in dict.fromkeys(each for each in sources if isinstance(each, FetchedSource)):
            if max_bytes < 0:
                break
            max_bytes -= source.size
            if source in _pending or source in CACHE or source.faults:
                continue
            if requests and source.joins(requests[-1]):
                requests[-1].append(source)
            else:
                requests.append([source])
        for together in requests:
            threads, fetch = together[0].fetcher()
            future = threads.submit(_fetch_ahead, together, fetch)
            _pending.update(dict.fromkeys(together, future))
            future.add_done_callback(partial(_forget, together))


def stop_reading_ahead() -> None:
    """Drop the fetches that have not begun. Whoever still needs one of them makes it then."""
    for future in _pending.copy().values():
        future.cancel()


def _forget(sources: Sequence[FetchedSource], _: Future[None]) -> None:
    for source in sources:
        del _pending[source]


def _fetch_ahead(sources: Sequence[FetchedSource], fetch: Fetch) -> None:
    with suppress(OSError):  # Opening them says why.
        _fetch_and_keep(sources, fetch)


def _fetch_and_keep(sources: Sequence[FetchedSource], fetch: Fetch) -> list[bytes]:
    try:
        contents = fetch(sources)
    except StoreError:
        stop_reading_ahead()
        raise
    except OSError as error:
        for source in sources:
            source.faults.append((error.errno, error.strerror))
        raise
    for source, data in zip(sources, contents, strict=True):
        CACHE.put(source, data)
    return contents


def _fetch_ranges(sources: Sequence[RangeSource]) -> list[bytes]:
    start = sources[0].start
    block = sources[0].file.read(start, sources[-1].stop)
    return [block[source.start - start : source.stop - start] for source in sources]
