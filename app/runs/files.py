"""Writing so that a crash leaves a whole file or none."""

import codecs
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

_SYNC_THREADS = 16
#: A file's content: its parts, or a function that writes it to the open file.
Content = Iterable[str | bytes] | Callable[[BinaryIO], object]


def write(path: Path, content: Content) -> None:
    """Replace a file whole. It makes no folder, so it cannot bring back a deleted evaluation."""
    with _draft(path, content) as draft:
        draft.replace(path)


def write_once(path: Path, text: str, *, mode: int = 0o666) -> None:
    """Write a file unless it exists. Of several processes, the first wins."""
    with _draft(path, [text], mode) as draft:
        try:
            path.hardlink_to(draft)
        except FileExistsError:
            pass
        except OSError:  # On a file system without hard links, two writers could both win.
            if not path.exists():
                draft.replace(path)


def blocks(path: Path) -> Iterator[bytes]:
    """Read a file a piece at a time."""
    with path.open("rb") as file:
        yield from iter(partial(file.read, 2**20), b"")


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers have left in a folder of Gradsight's own."""
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)


def for_excel(table: Iterable[str | bytes]) -> Iterator[bytes]:
    """Encode a CSV file as UTF-8, with a byte-order mark unless it is all ASCII.

    Without the mark, Excel reads a file in the system's code page. For ASCII that does no harm,
    whereas the mark would become part of the first heading in a program that does not expect it.
    """
    is_ascii = True
    with TemporaryFile() as spool:
        for part in table:
            is_ascii &= part.isascii()
            spool.write(part.encode() if isinstance(part, str) else part)
        if not is_ascii:
            yield codecs.BOM_UTF8
        spool.seek(0)
        yield from spool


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
    """Sync from several threads, whose calls share commits of the file system's journal."""
    paths = [folder, *folder.rglob("*")]

    def sync_share(share: int) -> None:
        for path in paths[share::_SYNC_THREADS]:
            sync(path)

    with ThreadPoolExecutor(_SYNC_THREADS) as threads:
        list(threads.map(sync_share, range(_SYNC_THREADS)))


@contextmanager
def _draft(path: Path, content: Content, mode: int = 0o666) -> Iterator[Path]:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            if callable(content):
                content(file)
            else:
                file.writelines(p.encode() if isinstance(p, str) else p for p in content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
