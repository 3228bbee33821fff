"""Writing so that a crash leaves a whole file or none."""

import os
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

_SYNC_THREADS = 16


def write(path: Path, lines: Iterable[str]) -> None:
    """Never creates a folder, so a late writer cannot bring back a deleted evaluation."""
    with _draft(path, lines) as draft:
        draft.replace(path)


def write_once(path: Path, text: str, *, mode: int = 0o666) -> None:
    """Of several writers the first wins, and the others change nothing."""
    with _draft(path, [text], mode) as draft:
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            pass
        except OSError:  # A file system without hard links leaves a short race.
            if not path.exists():
                draft.replace(path)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Syncs that wait together share one commit of the file system's journal."""
    paths = [folder, *folder.rglob("*")]

    def sync_share(share: int) -> None:
        for path in paths[share::_SYNC_THREADS]:
            sync(path)

    with ThreadPoolExecutor(_SYNC_THREADS) as threads:
        list(threads.map(sync_share, range(_SYNC_THREADS)))


@contextmanager
def _draft(path: Path, lines: Iterable[str], mode: int = 0o666) -> Iterator[Path]:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(mode)
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        yield draft
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
