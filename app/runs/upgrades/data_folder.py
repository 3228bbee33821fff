"""The data folder's format version, and the way up from each older one."""

import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from gradsight.app.errors import UnavailableError
from gradsight.app.runs import files
from gradsight.app.runs.upgrades import evaluation

log = logging.getLogger("gradsight")

VERSION = 3  #: Each version keeps a small data folder among the tests.


class FolderFormat(BaseModel):
    version: int
    id: str  #: Tells the processes on one database whether they see the same folder.
    #: The upgraded evaluations that lack something which only their model can give.
    incomplete: list[str] = []


def open_format(
    root: Path, models: Sequence[evaluation.KnownModel], *, has_all_models: bool
) -> FolderFormat:
    """Mark a new data folder, or bring an old one up to date.

    `models` are this process's. It `has_all_models` unless workers with others share the folder.
    """
    path, evaluations = root / "format.json", root / "evaluations"
    lock = FileLock(root / "store.lock")
    if not path.exists():
        root.mkdir(0o700, parents=True, exist_ok=True)
        files.write_once(path, FolderFormat(version=VERSION, id=uuid.uuid4().hex).model_dump_json())
    if _read(path).version < VERSION:
        with lock:
            if (found := _read(path)).version < VERSION:
                log.info("Upgrading the data folder from format %d to %d", found.version, VERSION)
                found.incomplete = _left_by(evaluation.upgrade, sorted(evaluations.glob("*")))
                found.version = VERSION
                files.write(path, [found.model_dump_json()])
    if models and _read(path).incomplete:
        # A folder that cannot be written now can still be read, and is tried at the next start.
        with suppress(OSError), lock:
            found = _read(path)
            complete = partial(evaluation.complete, models=models, any_name=has_all_models)
            found.incomplete = _left_by(complete, (evaluations / name for name in found.incomplete))
            files.write(path, [found.model_dump_json()])
    return _read(path)


def _left_by(step: Callable[[Path], bool], runs: Iterable[Path]) -> list[str]:
    """Take a step with each run, and name those that it leaves incomplete."""
    left = []
    for run in runs:
        try:
            if not step(run):
                left.append(run.name)
        except (LookupError, TypeError, AttributeError, ValueError):
            log.warning("The evaluation %s is damaged or gone, and was not upgraded.", run.name)
    return left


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
