"""Keeps what was fetched on disk, since a run reads an image more than once."""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from tempfile import TemporaryFile


class _Segment:
    """Contents that lie one after another in a file with no name, which no kill leaves behind."""

    def __init__(self) -> None:
        self.file = TemporaryFile(prefix="gradsight-", buffering=0)  # noqa: SIM115
        self.places: dict[Hashable, tuple[int, int]] = {}  #: Each one's size and offset.
        self.size = 0

    def __del__(self) -> None:
        with suppress(AttributeError):  # The file could not be made.
            self.file.close()


class FetchCache:
    """The latest contents, up to `max_bytes`. When it is full, the older half is dropped."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return any(key in segment.places for segment in self._segments)

    def get(self, key: Hashable) -> bytes | None:
        for segment in self._segments:
            if place := segment.places.get(key):
                return os.pread(segment.file.fileno(), *place)
        return None

    def put(self, key: Hashable, data: bytes) -> None:
        """Keep the content, unless the disk has no room, in which case it will be fetched again."""
        with self._lock, suppress(OSError):
            if not self._segments or self._segments[0].size + len(data) > self.max_bytes // 2:
                self._segments = [_Segment(), *self._segments[:1]]
            segment = self._segments[0]
            if os.pwrite(segment.file.fileno(), data, segment.size) == len(data):
                segment.places[key] = len(data), segment.size
                segment.size += len(data)

    def clear(self) -> None:
        self._segments = []
