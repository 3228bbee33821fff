"""One evaluation on disk. Any number of processes may use it at once, with no lock.

evaluation.json     the request
items.jsonl         a line for each image, whose files are under images/
start.json          written once, by the first worker
rows/A-B.jsonl      the rows of the images from A up to B
sightings/A-B.jsonl an audit's digests and thumbnails of them, written before the rows
audit.json          with report.html, an audit's results, written before the outcome
attempts/           a mark for each chunk in progress, which only a crash leaves behind
outcome.json        written once, by whoever ends the evaluation
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from gradsight.app.datasets import Box, Item
from gradsight.app.jobs import files
from gradsight.app.jobs.records import ItemRecord, Outcome, Record, Start
from gradsight.app.jobs.spans import gaps
from gradsight.app.service.audit.auditor import Sighting
from gradsight.app.service.evaluation import Row

_Document = TypeVar("_Document", bound=BaseModel)
_Line = TypeVar("_Line", Row, Sighting)
_ROWS_FILE = re.compile(r"(\d+)-(\d+)\.jsonl")


class EvaluationFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.images, self.attempts = path / "images", path / "attempts"
        self._rows, self._sightings = path / "rows", path / "sightings"
        self._request, self._outcome = path / "evaluation.json", path / "outcome.json"

    def create(self, record: Record) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_once(self._request, record.model_dump_json(indent=2))

    @cached_property
    def record(self) -> Record:
        return Record.model_validate_json(self._request.read_bytes())

    @property
    def exists(self) -> bool:
        return self._request.exists()

    @property
    def unfinished(self) -> bool:
        """False once it has ended in any way, or has been deleted."""
        return not self._outcome.exists() and self.exists

    def start(self) -> Start | None:
        return _read(self.path / "start.json", Start)

    def begin(self, start: Start) -> Start:
        """The start that counts: this one, or an earlier one."""
        for folder in (self._rows, self.attempts, self._sightings):
            folder.mkdir(exist_ok=True)
        return _first(self.path / "start.json", start)

    def outcome(self) -> Outcome | None:
        return _read(self._outcome, Outcome)

    def end(self, outcome: Outcome) -> Outcome:
        """The outcome that counts: this one, or an earlier one."""
        return _first(self._outcome, outcome)

    def save_items(self, items: Iterable[Item]) -> None:
        records = (
            ItemRecord(
                name=item.name,
                file=item.path.relative_to(self.path).as_posix(),
                truth=item.truth,
                boxes=[astuple(box) for box in item.boxes],
                drawn_on=item.drawn_on,
                error=item.error,
            )
            for item in items
        )
        lines = (record.model_dump_json(exclude_defaults=True) + "\n" for record in records)
        files.write(self.path / "items.jsonl", lines)

    def items(self, span: range) -> list[Item]:
        with (self.path / "items.jsonl").open("rb") as file:
            records = map(ItemRecord.model_validate_json, islice(file, span.start, span.stop))
            return [
                Item(
                    r.name,
                    self.path / r.file,
                    r.truth,
                    tuple(Box(*box) for box in r.boxes),
                    r.error,
                    r.drawn_on,
                )
                for r in records
            ]

    def save_rows(self, rows: Sequence[Row], sightings: Sequence[Sighting] = ()) -> None:
        """`rows` are all those of some consecutive images, in order."""
        span = range(rows[0].position, rows[-1].position + 1)
        if sightings:
            files.write(self._sightings_file(span), (s.model_dump_json() + "\n" for s in sightings))
        files.write(self._rows_file(span), (row.model_dump_json() + "\n" for row in rows))

    def rows(self) -> Iterator[Row]:
        """Every row so far, in order and once, even of images that two workers measured."""
        return self._once_each(Row, self._rows_file)

    def sightings(self) -> Iterator[Sighting]:
        return self._once_each(Sighting, self._sightings_file)

    def chunks(self) -> list[range]:
        """The spans that have rows, in order."""
        found = (_ROWS_FILE.fullmatch(path.name) for path in self._rows.glob("*.jsonl"))
        return [range(*ends) for ends in sorted((int(m[1]), int(m[2])) for m in found if m)]

    def missing(self, within: range | None = None) -> list[range]:
        return gaps(self.chunks(), range(self.record.total) if within is None else within)

    def done(self) -> int:
        return self.record.total - sum(map(len, self.missing()))

    def saved_at(self, chunk: range) -> float:
        return self._rows_file(chunk).stat().st_mtime

    def _once_each(self, kind: type[_Line], path_of: Callable[[range], Path]) -> Iterator[_Line]:
        reached = 0
        for span in self.chunks():
            with path_of(span).open("rb") as file:
                lines = map(kind.model_validate_json, file)
                yield from (line for line in lines if line.position >= reached)
            reached = max(reached, span.stop)

    def _sightings_file(self, span: range) -> Path:
        return self._sightings / self._rows_file(span).name

    def _rows_file(self, span: range) -> Path:
        return self._rows / f"{span.start:06d}-{span.stop:06d}.jsonl"


def _read(path: Path, kind: type[_Document]) -> _Document | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None


def _first(path: Path, document: _Document) -> _Document:
    if not path.exists():
        files.write_once(path, document.model_dump_json())
    return document.model_validate_json(path.read_bytes())
