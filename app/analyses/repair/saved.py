"""What a repair has done so far, on disk, so that it goes on from there after a kill."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradsight.app.runs import files

_T = TypeVar("_T")
_FORMAT = 1


class SavedWork:
    """Tensors and plain values by name. Work that was saved under another `key` is discarded."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder = folder / f"{_FORMAT}-{key}"
        if folder.exists() and not self._folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        files.remove_drafts(self._folder)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def load(self, name: str) -> Any:
        return torch.load(self._folder / name, "cpu", weights_only=True)

    def save(self, name: str, value: object) -> None:
        files.write(self._folder / name, partial(torch.save, value))

    def once(self, name: str, compute: Callable[[], _T]) -> _T:
        """Load a value, or else compute and save it."""
        if self.has(name):
            value: _T = self.load(name)
            return value
        self.save(name, value := compute())
        return value
