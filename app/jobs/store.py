"""The data folder: evaluations come in whole, by one rename, and leave the same way."""

import logging
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from gradsight.app.datasets.names import quoted
from gradsight.app.errors import (
    DISK_FULL,
    BacklogError,
    DiskFullError,
    KeyTakenError,
    NotFoundError,
)
from gradsight.app.runs import files
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.planning import images_digest
from gradsight.app.runs.records import now
from gradsight.app.runs.upgrades.data_folder import open_format
from gradsight.app.runs.upgrades.evaluation import KnownModel
from gradsight.app.service.identity import digest

log = logging.getLogger("gradsight")

_ID = re.compile(r"[0-9a-f]{32}")
_PRIVATE = 0o700
_RESERVE_BYTES = 32_000_000  # Kept from uploads, for the rows of the evaluations that are running.
_UPLOAD_SILENCE_SECONDS = 6 * 3600


class Store:
    """Nothing is created until it is needed. Ids sort by the time of submission."""

    def __init__(
        self, root: Path, models: Sequence[KnownModel] = (), *, has_all_models: bool = False
    ) -> None:
        """The models serve only to upgrade an older folder: see `open_format`."""
        self._models, self._has_all_models = models, has_all_models
        self.root = root.expanduser().absolute()
        self._evaluations = self.root / "evaluations"
        self._incoming, self._trash = self.root / "incoming", self.root / "trash"
        # The root may be any folder of the user's, so it keeps the mode that it has.
        self._private_folders = (self._evaluations, self._incoming, self._trash)
        self._ended: set[str] = set()
        self._digests: dict[str, frozenset[str]] = {}  # Of the evaluations' models, by their ids.

    @cached_property
    def id(self) -> str:
        """Reading the id opens the folder, which is created, migrated, or refused as too new."""
        found = open_format(self.root, self._models, has_all_models=self._has_all_models)
        for folder in self._private_folders:
            folder.mkdir(_PRIVATE, exist_ok=True)
            # This fails on a file system that is read-only or has no modes.
            with suppress(OSError):
                folder.chmod(_PRIVATE)
        return found.id

    @property
    def nearly_full(self) -> bool:
        return shutil.disk_usage(self.root).free < _RESERVE_BYTES

    def ids(self) -> list[str]:
        """Newest first."""
        if not self._opened():
            return []
        names = (path.name for path in self._evaluations.iterdir())
        return sorted(filter(_ID.fullmatch, names), reverse=True)

    def folder(self, evaluation: str) -> RunFolder:
        return RunFolder(self._evaluations / evaluation)

    def get(self, evaluation: str) -> RunFolder:
        if not (self._opened() and _ID.fullmatch(evaluation) and self.folder(evaluation).exists):
            raise not_found(evaluation)
        return self.folder(evaluation)

    def check_backlog(self, owner: str, most: int) -> None:
        if sum(folder.record.owner == owner for folder in self.unfinished()) >= most:
            raise BacklogError(
                f"You have {most:,} unfinished evaluations (GRADSIGHT_MAX_UNFINISHED_EVALUATIONS); "
                "wait for one to end, or cancel one."
            )

    def unfinished(self) -> list[RunFolder]:
        """Oldest first. A damaged one is passed over, so that it cannot hold up the others."""
        found = []
        for evaluation in sorted(set(self.ids()) - self._ended):
            folder = self.folder(evaluation)
            try:
                if folder.unfinished and folder.record:
                    found.append(folder)
                elif folder.exists:
                    self._ended.add(evaluation)
            except FileNotFoundError:
                continue
            except ValueError:
                log.error("The evaluation %s is damaged; restore or delete it.", evaluation)
                self._ended.add(evaluation)
        return found

    def pairs(self) -> set[frozenset[str]]:
        """The pairs of models that unfinished comparisons need. Each request is read only once."""
        digests = {}
        for evaluation in set(self.ids()) - self._ended:
            folder = self.folder(evaluation)
            with suppress(FileNotFoundError, ValueError):  # It was just deleted, or is damaged.
                if folder.unfinished:
                    digests[evaluation] = self._digests.get(evaluation) or folder.record.digests
                elif folder.exists:
                    self._ended.add(evaluation)
        self._digests = digests
        return {each for each in digests.values() if len(each) > 1}

    @contextmanager
    def draft(self) -> Iterator[RunFolder]:
        """A place for an upload, which is removed unless it is committed."""
        draft = RunFolder(self._incoming / f"{self.id}-{uuid.uuid4().hex}")
        self._check_room()
        self._opened()
        try:
            draft.images.mkdir(parents=True)
            yield draft
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def commit(self, draft: RunFolder, key: str | None, backlog: int) -> RunFolder:
        """Make the draft an evaluation, unless an earlier one has its owner and idempotency key."""
        self._check_room()
        files.sync_tree(draft.path)
        owner = draft.record.owner
        key = uuid.uuid4().hex if key is None else key
        with FileLock(self.root / "store.lock"):
            earlier = self.with_key(owner, key)
            if earlier is None:
                self.check_backlog(owner, backlog)
                milliseconds = time.time_ns() // 1_000_000
                folder = self.folder(f"{milliseconds:012x}{self._id_ending(owner, key)}")
                draft.path.rename(folder.path)
                files.sync(self._evaluations)
                return folder
        if not _is_same_request(earlier, draft):
            raise KeyTakenError(earlier.id)
        return earlier

    def with_key(self, owner: str, key: str) -> RunFolder | None:
        """The evaluation that its owner submitted under this idempotency key."""
        ending = self._id_ending(owner, key)
        return next((self.folder(name) for name in self.ids() if name.endswith(ending)), None)

    def delete(self, folder: RunFolder) -> None:
        with suppress(FileNotFoundError):
            folder.path.rename(self._trash / folder.id)
        shutil.rmtree(self._trash / folder.id, ignore_errors=True)

    def tidy(self, retention_days: float | None) -> None:
        """Remove what crashes left behind, and the evaluations that are past their time."""
        if not self._opened():
            return
        for path in [*self._trash.iterdir(), *filter(_is_abandoned, self._incoming.iterdir())]:
            shutil.rmtree(path, ignore_errors=True)
        if retention_days is None:
            return
        oldest = now() - timedelta(days=retention_days)
        for folder in map(self.folder, self.ids()):
            with suppress(FileNotFoundError, ValueError):
                outcome = folder.outcome() if folder.record.created_at < oldest else None
                if outcome and outcome.at < oldest:
                    self.delete(folder)

    def _id_ending(self, owner: str, key: str) -> str:
        return digest([self.id, owner, key])[:20]

    def _opened(self) -> bool:
        """Also puts back the folders that a backup tool has dropped because they were empty."""
        if not ((self.root / "format.json").exists() and self.id):
            return False
        for folder in self._private_folders:
            folder.mkdir(_PRIVATE, exist_ok=True)
        return True

    def _check_room(self) -> None:
        if self.nearly_full:
            raise DiskFullError(DISK_FULL)


def not_found(evaluation: str) -> NotFoundError:
    return NotFoundError(
        f"There is no evaluation {quoted(evaluation)}. It may have been deleted, or belong to "
        "another key."
    )


def _is_same_request(earlier: RunFolder, retry: RunFolder) -> bool:
    def asked(folder: RunFolder) -> tuple[object, ...]:
        record = folder.record
        return record.name, [model.digest for model in record.models], record.analysis, record.plan

    def images(folder: RunFolder) -> str:
        return images_digest(folder.items(range(folder.record.total)))

    return asked(earlier) == asked(retry) and images(earlier) == images(retry)


def _is_abandoned(draft: Path) -> bool:
    """Another process may still be writing to a draft, so only a long silence counts."""
    try:
        latest = max(path.stat().st_mtime for path in [draft, *draft.rglob("*")])
    except FileNotFoundError:
        return False
    return time.time() - latest > _UPLOAD_SILENCE_SECONDS
