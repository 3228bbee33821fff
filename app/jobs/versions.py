"""The data folder's format version, and the way up from each older one."""

import uuid
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from gradsight.app.errors import UnavailableError
from gradsight.app.runs import files

VERSION = 2

MIGRATIONS: dict[int, Callable[[Path], None]] = {
    # Format 2 only adds fields and files, and reads an evaluation of format 1 as it is. It has its
    # own number because an older release would run any analysis as `scores`, on any network.
    1: lambda root: None,
}
"""For each version, the function that turns a data folder of that version into the next.

A crash may interrupt a migration, so it has to be safe to run again. Each version keeps a small
data folder among the tests.
"""


class FolderFormat(BaseModel):
    version: int
    id: str  #: Tells the processes on one database whether they see the same folder.


def open_format(root: Path) -> FolderFormat:
    """Mark a new data folder, or bring an old one up to date."""
    path = root / "format.json"
    if not path.exists():
        root.mkdir(0o700, parents=True, exist_ok=True)
        files.write_once(path, FolderFormat(version=VERSION, id=uuid.uuid4().hex).model_dump_json())
    if _read(path).version < VERSION:
        with FileLock(root / "store.lock"):
            while (found := _read(path)).version < VERSION:
                MIGRATIONS[found.version](root)
                found.version += 1
                files.write(path, [found.model_dump_json()])
    return _read(path)


def _read(path: Path) -> FolderFormat:
    try:
        found = FolderFormat.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UnavailableError(
            "The data folder's format.json is damaged or not Gradsight's; restore it, or change "
            "GRADSIGHT_DATA_DIR."
        ) from None
    if found.version > VERSION:
        raise UnavailableError(
            f"The data folder has format {found.version}, and this release reads up to {VERSION}; "
            "upgrade Gradsight, or change GRADSIGHT_DATA_DIR."
        )
    return found
