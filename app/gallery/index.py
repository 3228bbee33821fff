"""An evaluation's rows as a SQLite database, so that a page of a large batch costs little.

The database is only a cache. It takes in each chunk of rows once, and is rebuilt if it is lost.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby

from pydantic import Field

from gradsight.app.analyses import ANALYSES
from gradsight.app.errors import DISK_FULL, BusyError, DamagedError, DiskFullError
from gradsight.app.runs.exhibits import CuePlace
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.rows import ImageRow

_FILE = "index-4.sqlite"  # Other tables need another number, since servers may share a folder.
# SQLite uses no index to compare an INTEGER with a column that has no type.
_TABLES = (
    "chunks (start, stop, PRIMARY KEY (start, stop))",
    """images (position INTEGER PRIMARY KEY, name, folded_name, truth, predicted, probability,
        target, value, change, old_predicted_label, after_label)""",
    """results (position INTEGER, number, method, benchmark, score, error, warnings,
        PRIMARY KEY (position, number)) WITHOUT ROWID""",
    "labels (class INTEGER PRIMARY KEY, label)",
    "sightings (position INTEGER, cue, box, strength, favours, UNIQUE (position, cue))",
    """overlays (position INTEGER, method, file, offset, size,
        PRIMARY KEY (position, method)) WITHOUT ROWID""",
)
_LOCK_SECONDS = 30
_UNREADABLE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")

Index = sqlite3.Connection


class _Row(ImageRow):
    """The fields that the gallery shows, of a row of any analysis."""

    method: str | None = None
    benchmark: str | None = None
    score: float | None = None
    warnings: list[str] = Field(default_factory=list)
    target: int | None = None
    target_label: str | None = None
    value: float | None = None


class _ChangeRow(_Row):
    """The same for a comparison and a what-if. A plugin may mean other things by these names."""

    change: str | None = None
    flipped: bool | None = None
    old_predicted_label: str | None = None
    after_label: str | None = None


@contextmanager
def opened_index(folder: RunFolder) -> Iterator[Index]:
    """The index, with every row that the evaluation has now."""
    folder.cache.mkdir(exist_ok=True)  # With no parents, so that a deleted run stays deleted.
    path = folder.cache / _FILE
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None)) as index:
            index.row_factory = sqlite3.Row
            if not _is_complete(index):
                with index:
                    index.execute("BEGIN IMMEDIATE")
                    _catch_up(index, folder)
            index.execute("BEGIN")  # All queries then see the same rows.
            yield index
    except sqlite3.DatabaseError as error:
        if not folder.exists:
            raise FileNotFoundError(path) from error
        if error.sqlite_errorname == "SQLITE_FULL":
            raise DiskFullError(DISK_FULL) from error
        if error.sqlite_errorname.startswith(_UNREADABLE):
            path.unlink(missing_ok=True)
        elif not isinstance(error, sqlite3.OperationalError):
            raise
        raise BusyError(
            f"The evaluation's index cannot be used just now ({error}); try again."
        ) from error


def update_index(folder: RunFolder) -> None:
    with opened_index(folder):
        pass


def class_labels(index: Index) -> dict[int, str]:
    """Name the classes that occur in the rows."""
    return dict(index.execute("SELECT class, label FROM labels"))


def _is_complete(index: Index) -> bool:
    return bool(index.execute("PRAGMA user_version").fetchone()[0])


def _catch_up(index: Index, folder: RunFolder) -> None:
    if _is_complete(index):  # Another request has done the work while this one waited.
        return
    for table in _TABLES:
        index.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    outcome = folder.outcome()  # Read first: an outcome is written after the last rows.
    known = {range(*ends) for ends in index.execute("SELECT start, stop FROM chunks")}
    has_damage = False
    kind = _ChangeRow if folder.record.analysis in ("compare", "whatif") else _Row
    for span in (span for span in folder.chunks() if span not in known):
        if lines := folder.rows_of(span):
            index.execute("INSERT INTO chunks VALUES (?, ?)", (span.start, span.stop))
            _add_rows(index, [kind.model_validate_json(line) for line in lines])
        else:
            has_damage = True
    if outcome is None:
        return
    is_short = index.execute("SELECT count(*) FROM images").fetchone()[0] < folder.record.total
    if is_short and (has_damage or outcome.status == "succeeded"):
        folder.check_rows()  # It reads every row, which a cancelled run should not do each time.
    if outcome.status == "succeeded":
        with suppress(DamagedError):  # The images can be browsed without the damaged file.
            _add_exhibits(index, folder)
            index.execute("PRAGMA user_version = 1")


def _add_rows(index: Index, rows: list[_Row]) -> None:
    """Add a chunk's rows. If two workers have stored the same image, the first counts."""
    images, results, labels = [], [], {}
    for position, group in groupby(rows, lambda row: row.position):
        own = list(group)
        row = next((each for each in own if each.status == "ok"), own[0])
        classes = row.truth, row.predicted, row.probability, row.target, row.value
        images.append((position, row.name, row.name.casefold(), *classes, *_change_of(row)))
        results += [
            (position, number, r.method, r.benchmark, r.score, r.error, _as_json(r.warnings))
            for number, r in enumerate(own)
            if r.status != "skipped"
        ]
        for number, label in (
            (row.truth, row.truth_label),
            (row.predicted, row.predicted_label),
            (row.target, row.target_label),
        ):
            if number is not None and label is not None:
                labels[number] = label
    index.executemany(
        "INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", images
    )
    index.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", results)
    index.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", labels.items())


def _change_of(row: _Row) -> tuple[str | None, str | None, str | None]:
    if not isinstance(row, _ChangeRow):
        return None, None, None
    return "flipped" if row.flipped else row.change, row.old_predicted_label, row.after_label


def _as_json(warnings: list[str]) -> str | None:
    return json.dumps(warnings) if warnings else None


def _add_exhibits(index: Index, folder: RunFolder) -> None:
    if folder.record.analysis not in ANALYSES:  # It is a plugin's, which is not loaded here.
        return
    for each in ANALYSES[folder.record.analysis].cls.exhibits(folder):
        if isinstance(each, CuePlace):
            place = each.position, each.cue, json.dumps(each.box), each.strength, each.favours
            index.execute("INSERT OR IGNORE INTO sightings VALUES (?, ?, ?, ?, ?)", place)
        else:
            index.execute("INSERT OR IGNORE INTO overlays VALUES (?, ?, ?, ?, ?)", each)
