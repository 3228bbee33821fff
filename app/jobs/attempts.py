"""Finding the image that kills a process, from the marks that dead processes leave."""

import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Attempts:
    """A mark is an empty file that exists while a task runs. Only a crash leaves it behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def marked(self, task: str) -> Iterator[None]:
        mark = self._folder / f"{task}.{uuid.uuid4().hex}"
        mark.touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)

    def crashes(self) -> Counter[str]:
        return Counter(mark.stem for mark in self._folder.iterdir())


class Floor:
    """Chunks share a process, but a suspect has it alone, so that no other shares the blame."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharing = self._suspects = 0
        self._alone = threading.Lock()

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._suspects)
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._suspects += 1
            self._changed.wait_for(lambda: not self._sharing)
        try:
            with self._alone:
                yield
        finally:
            with self._changed:
                self._suspects -= 1
                self._changed.notify_all()
