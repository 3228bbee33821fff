"""A user's folder for results, in which no file is replaced that the user or another run wrote.

Beside the results, `.gradsight/` holds:

written-*.json  the digests of the files that one run wrote, and the request that they answer
lock, drafts/   held by whoever is saving; the files that are not yet in their places
submitted-*/    an evaluation that is on a server, until its results are here
"""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from gradsight.app.errors import UserError
from gradsight.app.imaging.sources import FileSource
from gradsight.app.runs import files
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.service.identity import digest
from gradsight.models.mirror import as_urls

log = logging.getLogger("gradsight")

RESULTS = "results.csv"
BOOKKEEPING = ".gradsight"
RECORDS = "written-*.json"
_ELSEWHERE = "give another --out (out= in Python)"


class Written(BaseModel):
    """What one run wrote into a folder."""

    analysis: str
    request: str | None = None  #: A digest, or None for a request that cannot be known again.
    sha256: dict[str, str] = {}  #: By the file's name.


@dataclass(frozen=True)
class OutputFolder:
    """A run may replace the unchanged files of the same request, or with `overwrite` of any run.

    It never replaces one of the files that it `reads`.
    """

    path: Path
    overwrite: bool = False
    reads: Collection[Path] = ()

    def check(self, names: Iterable[str], request: str | None) -> None:
        """Raise if a file is in the way of one of these results."""
        if obstacle := self._obstacle(Ledger(self.path), names, request):
            raise UserError(obstacle)

    def save(
        self, analysis: str, request: str | None, contents: Mapping[str, files.Content]
    ) -> None:
        """Write the files. If one is in the way, write them all into a new subfolder, and raise.

        An optional file that this run lacks is removed, lest an earlier run's pass for its own.
        """
        optional = ANALYSES[analysis].cls.optional_files if analysis in ANALYSES else ()
        stale = [name for name in optional if name not in contents]
        with self.saving() as ledger:
            digests = {name: ledger.draft(name, content) for name, content in contents.items()}
            new = {name: sha for name, sha in digests.items() if _sha256(self.path / name) != sha}
            if obstacle := self._obstacle(ledger, [*new, *stale], request):
                aside = self._new_subfolder(analysis)
                for name in contents:
                    (ledger.drafts / name).replace(aside / name)
                raise UserError(f"{obstacle} This run's results were saved in {aside}.")
            # A file that is there already stays its writer's, unless that is an earlier run.
            own = {name: sha for name, sha in digests.items() if name in new or ledger.runs(name)}
            ledger.record(Written(analysis=analysis, request=request, sha256=own))
            for name in stale:
                (self.path / name).unlink(missing_ok=True)
            for name in new:
                (ledger.drafts / name).replace(self.path / name)
            files.sync(self.path)
        if older := self._of_other_analyses(contents):
            place = as_urls(str(self.path))
            log.warning("%s still has %s from an earlier run.", place, " and ".join(older))

    @contextmanager
    def saving(self) -> Iterator["Ledger"]:
        """Take turns with other processes that save here, and clear away a killed one's drafts."""
        ledger = Ledger(self.path)
        ledger.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(ledger.folder / "lock"):
            files.remove_drafts(ledger.folder)
            ledger.drafts.mkdir(exist_ok=True)
            try:
                yield ledger
            finally:
                shutil.rmtree(ledger.drafts, ignore_errors=True)

    def holds_another_analysis(self, analysis: str) -> bool:
        if runs := Ledger(self.path).runs(RESULTS):
            return all(run.analysis != analysis for run in runs)
        own = ANALYSES[analysis].cls.files if analysis in ANALYSES else ()
        return bool(self._of_other_analyses(own))

    def is_read(self, name: str) -> bool:
        """Whether the run reads this file, under any name."""
        return _file_id(self.path / name) in self._read_ids

    @cached_property
    def _read_ids(self) -> set[tuple[int, int] | None]:
        return set(map(_file_id, self.reads)) - {None}

    def _obstacle(self, ledger: "Ledger", names: Iterable[str], request: str | None) -> str | None:
        """Say why one of these files may not be written, if there is a reason."""
        present = [name for name in names if os.path.lexists(self.path / name)]
        runs = {name: ledger.runs(name) for name in present}
        for name in present:
            if self.is_read(name):
                return f"This run would overwrite {self.path / name}, which it reads; {_ELSEWHERE}."
            if not runs[name]:
                return (
                    f"{self.path / name} is in the way, and is not known to be an unchanged "
                    f"result of Gradsight's; move it, or {_ELSEWHERE}."
                )
        for name in present:
            is_repeated = request is not None and any(r.request == request for r in runs[name])
            if not (is_repeated or self.overwrite):
                return (
                    f"{self.path / name} is the result of another run; {_ELSEWHERE}, or replace "
                    "it with --overwrite (overwrite=True)."
                )
        return None

    def _new_subfolder(self, analysis: str) -> Path:
        places = (self.path / f"{analysis}-{number}" for number in count(2))
        place = next(place for place in places if not os.path.lexists(place))
        place.mkdir()
        return place

    def _of_other_analyses(self, own: Collection[str]) -> list[str]:
        known = {name for analysis in ANALYSES for name in ANALYSES[analysis].cls.files}
        return sorted(name for name in known if name not in own and (self.path / name).exists())


class Ledger:
    """Which files of a folder Gradsight wrote. Only the holder of the folder's lock may write."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self.folder = out / BOOKKEEPING
        self.drafts = self.folder / "drafts"

    def runs(self, name: str) -> list[Written]:
        """Find the runs that wrote this file just as it is now."""
        found = _sha256(self._out / name)
        return [run for run in self._written if found and run.sha256.get(name) == found]

    def names(self) -> set[str]:
        """Name every file that a run has written, whatever has become of it."""
        return {name for run in self._written for name in run.sha256}

    def draft(self, name: str, content: files.Content) -> str:
        """Write a file among the drafts, and give its digest."""
        files.write(self.drafts / name, content)
        return FileSource(self.drafts / name).file_digest().hex()

    def record(self, written: Written) -> None:
        """Record files before they are put in place, so that a kill leaves none unknown."""
        path = self.folder / f"written-{digest(written.model_dump())[:16]}.json"
        files.write_once(path, written.model_dump_json())

    @cached_property
    def _written(self) -> list[Written]:
        found = []
        for path in self.folder.glob(RECORDS):
            with suppress(OSError, ValidationError):  # Its files then count as the user's.
                found.append(Written.model_validate_json(path.read_bytes()))
        return found


def _sha256(path: Path) -> str | None:
    """None for all but a readable, regular file. Gradsight writes no links."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            return FileSource(path).file_digest().hex()
    return None


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino
