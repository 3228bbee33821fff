"""Images that can be read only in order: a row group's of Parquet, or a compressed archive's."""

import errno
import io
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice

from gradsight.app.datasets.archive import archive_files
from gradsight.app.datasets.entries import Entry
from gradsight.app.datasets.parquet_file import cells_of
from gradsight.app.errors import UserError
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.sources import BLOCK_BYTES, Fetch, FetchedSource, RangeSource

_Read = Callable[[], bytes]


@dataclass(frozen=True)
class PackedSource(FetchedSource):
    """The file of this `number` in an archive, or with a `column` that row of a row `group`."""

    number: int
    column: str = ""
    group: int = 0

    def fetcher(self) -> tuple[Executor, Fetch]:
        cursor = _cursor(self.file, self.column, self.group)
        return cursor.thread, lambda sources: [cursor.read(each.number) for each in sources]


StoredSource = RangeSource | PackedSource


class _Cursor:
    """Goes forward through some images, and starts again only for one that it has passed."""

    def __init__(self, start: Callable[[], Iterator[_Read]]) -> None:
        self.thread = ThreadPoolExecutor(1, "gradsight unpacking")  #: It keeps the reads in order.
        self._start, self._lock = start, threading.Lock()
        self._rest: Iterator[_Read] | None = None
        self._next = 0

    def read(self, number: int) -> bytes:
        with self._lock:
            rest, self._rest = self._rest, None  # After an error, it is of no use.
            if rest is None or number < self._next:
                rest, self._next = self._start(), 0
            try:
                fetch = next(islice(rest, number - self._next, None), None)
                if fetch is None:
                    raise UserError("Its file has fewer images than it had")
                data = fetch()
            except UserError as error:
                raise OSError(errno.EIO, str(error).rstrip(".")) from None
            self._rest, self._next = rest, number + 1
            return data


@lru_cache(maxsize=4)
def _cursor(file: StoredFile, column: str, group: int) -> _Cursor:
    return _Cursor(partial(_cells, file, column, group) if column else partial(_members, file))


def close_files() -> None:
    """Let go of the files that are partly read. Whoever reads on opens its file again."""
    _cursor.cache_clear()


def _cells(file: StoredFile, column: str, group: int) -> Iterator[_Read]:
    for cell in cells_of(file, column, group, BLOCK_BYTES):
        yield partial(bytes, cell or b"")


def _members(file: StoredFile) -> Iterator[_Read]:
    """Yield what reads each file of an archive, which was held to the limits as it was listed."""
    opened = io.BufferedReader(file.open(), BLOCK_BYTES)
    for _, entry in archive_files(opened, sys.maxsize, sys.maxsize, "split it"):
        yield partial(_content, entry)


def _content(entry: Entry) -> bytes:
    return b"".join(entry.chunks())
