"""One run on disk. Any number of processes may measure into it at once, with no lock.

evaluation.json      the request
items.jsonl          a line for each image, which is under images/ or in a store; not in a local run
start.json           written once, by the first worker; start-against.json is a second model's
rounds/N.json        for a run in rounds, the images of each one; written once
rows/A-B.jsonl       the rows of the images from A up to B
sightings/A-B.jsonl  the same images' artefacts, written before their rows
attachments/A-B.zip  their attachments as POSITION/NAME, likewise; removed when the run succeeds
pace.log             when each chunk began and ended, for the time that is left
step.json            how far a long stage has got
inner/               its stages' unfinished work, such as the runs that they have started
attempts/            a mark for each step in progress, which only a crash leaves behind
changed/N            in a local run, a mark for each image whose file has changed since the start
versions.json        in a local run, a digest of the version of each image that is in a store
stages/NAME.json     written after that stage's files, which lie beside evaluation.json
outcome.json         written once, by whoever ends the run
name.txt             its name, if that has changed since the request
cache/               the gallery's index and thumbnails, which are made again if they are lost

A subfolder is made when something is put in it, since backup tools drop empty ones.
"""

import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar
from zipfile import BadZipFile, ZipFile

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gradsight.app.datasets import Item, csv_lines
from gradsight.app.errors import DamagedError
from gradsight.app.runs import files
from gradsight.app.runs.places import place_of, source_at
from gradsight.app.runs.records import ItemRecord, Round, RunOutcome, RunRecord, StageRecord, Start
from gradsight.app.runs.spans import gaps

log = logging.getLogger("gradsight")

_Document = TypeVar("_Document", bound=BaseModel)
_CHUNK_FILE = re.compile(r"(\d+)-(\d+)\.jsonl")
_ROWS, _ARTEFACTS, _ATTACHMENTS = "rows", "sightings", "attachments"
_ROUNDS, _STAGES, _CHANGED = "rounds", "stages", "changed"


class Results(Protocol):
    """Those of a run that has ended, whether in its own folder or fetched from a server."""

    def rows(self) -> Iterator[bytes]: ...
    def file(self, name: str) -> Path: ...
    def warnings(self) -> list[str]: ...
    def notes(self) -> list[str]: ...


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.images, self.attempts = path / "images", path / "attempts"
        self._request, self._outcome = path / "evaluation.json", path / "outcome.json"
        self._stages, self.cache = path / _STAGES, path / "cache"
        self._changed, self.inner = path / _CHANGED, path / "inner"

    def create(self, record: RunRecord) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_once(self._request, record.model_dump_json(indent=2))

    @cached_property
    def record(self) -> RunRecord:
        return _parsed(self._request, RunRecord)

    @property
    def exists(self) -> bool:
        return self._request.exists()

    @property
    def unfinished(self) -> bool:
        """False once the run has ended in any way, or has been deleted."""
        return not self._outcome.exists() and self.exists

    def name(self) -> str | None:
        try:
            return (self.path / "name.txt").read_text("utf-8", errors="replace") or None
        except FileNotFoundError:
            return self.record.name

    def rename(self, name: str) -> None:
        files.write(self.path / "name.txt", [name])

    @property
    def started(self) -> bool:
        return (self.path / "start.json").exists()

    def start(self) -> Start | None:
        return _read(self.path / "start.json", Start)

    def start_over(self) -> None:
        """Forget the request and all results. Only for a run that no other process is using."""
        for name in (_ROWS, _ARTEFACTS, _ATTACHMENTS, _ROUNDS, _STAGES, _CHANGED):
            with suppress(FileNotFoundError):
                shutil.rmtree(self.path / name)
        for path in (*self.path.glob("start*.json"), self._request):
            path.unlink(missing_ok=True)

    def mark_changed(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._changed.mkdir(exist_ok=True)
            (self._changed / str(position)).touch()

    def record_versions(self, versions: Mapping[int, str]) -> None:
        """Mark the images that had another version in their store when the run last began."""
        path, earlier = self.path / "versions.json", {}
        with suppress(OSError, ValueError):
            earlier = dict(json.loads(path.read_bytes()))
        changed = [n for n, version in versions.items() if earlier.get(str(n)) != version]
        if changed and self.exists:
            self.mark_changed(changed)
            shutil.rmtree(self.inner, ignore_errors=True)
        if changed:
            files.write(path, [json.dumps(versions)])

    def changed(self) -> set[int]:
        return {int(mark.name) for mark in self._changed.glob("*") if mark.name.isdecimal()}

    def forget_changed(self) -> None:
        """Discard the chunks of the marked images, and the stages, which may have read them too."""
        if changed := self.changed():
            with suppress(FileNotFoundError):
                shutil.rmtree(self._stages)
            for span in self.chunks():
                if not changed.isdisjoint(span):
                    self._chunk_file(_ROWS, span).unlink()
            shutil.rmtree(self._changed)

    def begin(self, start: Start, *, against: bool = False) -> Start:
        """Record the start, unless another worker has. Gives whichever start came first."""
        return _first(self.path / ("start-against.json" if against else "start.json"), start)

    def rounds(self) -> list[Round]:
        found: list[Round] = []
        while next_round := _read(self.path / _ROUNDS / f"{len(found)}.json", Round):
            found.append(next_round)
        return found

    def add_round(self, new: Round) -> None:
        """Store the next round. Only the holder of the lock for finishing may."""
        (self.path / _ROUNDS).mkdir(exist_ok=True)
        _first(self.path / _ROUNDS / f"{len(self.rounds())}.json", new)

    @property
    def may_take_more(self) -> bool:
        """Whether a further round may add to the images that it measures."""
        return self.record.layout.in_rounds and all(each.positions for each in self.rounds())

    def outcome(self) -> RunOutcome | None:
        return _read(self._outcome, RunOutcome)

    def end(self, outcome: RunOutcome) -> RunOutcome:
        """Record the outcome, unless the run has one. Gives whichever outcome came first."""
        return _first(self._outcome, outcome)

    def save_items(self, items: Iterable[Item]) -> None:
        records = (
            ItemRecord.of(
                item,
                file=place_of(item.source, self.path),
                error=item.error,
                held_out=item.held_out,
                views={name: place_of(view, self.path) for name, view in item.views.items()},
            )
            for item in items
        )
        lines = (record.model_dump_json(exclude_defaults=True) + "\n" for record in records)
        files.write(self.path / "items.jsonl", lines)

    def items(self, span: range) -> list[Item]:
        try:
            with (self.path / "items.jsonl").open("rb") as file:
                lines = islice(file, span.start, span.stop)
                records = [ItemRecord.model_validate_json(line) for line in lines]
        except (FileNotFoundError, ValidationError):
            records = []
        if len(records) < len(span):
            raise _damaged("items.jsonl")
        return list(map(self._item, records))

    def _item(self, record: ItemRecord) -> Item:
        views = {name: source_at(file, self.path) for name, file in record.views.items()}
        source = source_at(record.file, self.path)
        return record.item(source, record.error, held_out=record.held_out, views=views)

    def save_chunk(
        self,
        span: range,
        rows: Sequence[str],
        artefacts: Sequence[str],
        attachments: Sequence[Mapping[str, bytes]] = (),
    ) -> None:
        """Store the JSON of consecutive images' rows and artefacts, in the images' order."""
        if self.record.layout.attachments:
            (path := self._chunk_file(_ATTACHMENTS, span)).parent.mkdir(exist_ok=True)
            files.write(path, partial(_write_attachments, zip(span, attachments, strict=True)))
        if artefacts:
            _write_lines(self._chunk_file(_ARTEFACTS, span), artefacts)
        _write_lines(self._chunk_file(_ROWS, span), rows)

    def replace_image(self, position: int, rows: Sequence[str], artefact: str | None) -> None:
        """Store these in place of one image's rows and artefact, and forget the finished stages."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self._stages)
        replacements = {_ROWS: rows, _ARTEFACTS: [artefact]} if artefact else {_ROWS: rows}
        for span in (span for span in self.chunks() if position in span):
            for kind, new in replacements.items():
                lines = [line.decode().removesuffix("\n") for line in self._whole_chunk(kind, span)]
                start = (position - span.start) * len(new)
                lines[start : start + len(new)] = new
                _write_lines(self._chunk_file(kind, span), lines)

    def rows(self) -> Iterator[bytes]:
        """Each row so far as a line of JSON: in order, and once even if two workers made it."""
        return self._lines(_ROWS)

    def chunks(self) -> list[range]:
        """The spans of images that have a file of rows, in order. They may overlap."""
        found = (_CHUNK_FILE.fullmatch(path.name) for path in (self.path / _ROWS).glob("*.jsonl"))
        ends = sorted((int(match[1]), int(match[2])) for match in found if match)
        return [range(start, stop) for start, stop in ends]

    def rows_of(self, chunk: range) -> list[bytes]:
        """One of the `chunks`' rows, or none if its file is damaged."""
        return self._whole_chunk(_ROWS, chunk)

    def count_failed(self) -> int:
        """Count the images with a failed row and none that is ok. A skipped one has not failed."""
        positions = defaultdict(set)
        for row in map(from_json, self.rows()):
            positions[row["status"]].add(row["position"])
        return len(positions["failed"] - positions["ok"])

    def artefacts(self) -> Iterator[bytes]:
        return self._lines(_ARTEFACTS)

    def attachments(self) -> Iterator[dict[str, bytes]]:
        """Read each image's attachments, from the same chunk as its rows."""
        reached = 0
        for span in self.chunks():
            with ZipFile(self._chunk_file(_ATTACHMENTS, span)) as archive:
                names: dict[int, list[str]] = {position: [] for position in span}
                for position, _, name in (entry.partition("/") for entry in archive.namelist()):
                    names[int(position)].append(name)
                for n in range(max(reached, span.start), span.stop):
                    yield {name: archive.read(f"{n}/{name}") for name in names[n]}
            reached = max(reached, span.stop)

    def tidy(self) -> None:
        """Remove what a run that has succeeded no longer needs."""
        for path in (self.path / _ATTACHMENTS, self.inner):
            shutil.rmtree(path, ignore_errors=True)
        for name in (".", _ROWS, _ARTEFACTS, _ROUNDS, _STAGES):
            files.remove_drafts(self.path / name)

    def csv(self) -> Iterator[str]:
        rows = map(json.loads, self.rows())
        cells = ({column: _as_cell(value) for column, value in row.items()} for row in rows)
        return csv_lines(self.record.layout.columns, cells)

    def missing(self, within: range | None = None) -> list[range]:
        """The images that are to be measured, and have no rows."""
        everything = range(self.record.total)
        return gaps([*self.chunks(), *self._not_taken()], everything if within is None else within)

    def done(self) -> int:
        return self.record.total - sum(map(len, gaps(self.chunks(), range(self.record.total))))

    def discard_damaged_chunks(self) -> None:
        """Remove the damaged chunks, whose images are then missing and are measured again."""
        kinds = (_ROWS, _ARTEFACTS) if self.record.layout.artefacts else (_ROWS,)
        for span in self.chunks():
            whole = all(self._whole_chunk(kind, span) for kind in kinds)
            if not (whole and self._has_its_attachments(span)):
                path = self._chunk_file(_ROWS, span)
                log.warning("%s of %s is damaged; measuring its images again", path.name, self.id)
                path.unlink(missing_ok=True)

    def check_rows(self) -> None:
        """Raise if a run that has ended has lost rows, since nobody will measure those again."""
        if (outcome := self.outcome()) is not None:
            stored = self.chunks()
            whole = [span for span in stored if self._whole_chunk(_ROWS, span)]
            taken = gaps(self._not_taken(), range(self.record.total))
            expected = taken if outcome.status == "succeeded" else stored
            if any(gaps(whole, span) for span in expected):
                raise _damaged("stored rows")

    def save_stage(
        self, stage: str, contents: Mapping[str, files.Content | bytes], warnings: Sequence[str]
    ) -> None:
        self._stages.mkdir(exist_ok=True)
        for name, content in contents.items():
            files.write(
                self.path / name, [content] if isinstance(content, str | bytes) else content
            )
        record = StageRecord(sizes=self._sizes(contents), warnings=list(warnings))
        files.write(self._stages / f"{stage}.json", [record.model_dump_json()])

    def finished_stages(self) -> list[StageRecord]:
        """The stages, from the first, that have ended and whose files are still whole."""
        found = []
        for stage in self.record.layout.stages:
            try:
                record = _parsed(self._stages / f"{stage}.json", StageRecord)
                if self._sizes(record.sizes) != record.sizes:
                    break
            except (FileNotFoundError, DamagedError):
                break
            found.append(record)
        return found

    def file(self, name: str) -> Path:
        """A file that a stage has written, checked against the size that it had then."""
        if any(name in stage.sizes for stage in self.finished_stages()):
            return self.path / name
        raise _damaged(name)

    def result_files(self) -> list[str]:
        """Name the files that users get: the layout's, with the optional ones written so far."""
        layout = self.record.layout
        stages = self._stage_records() if layout.optional_files else []
        written = {name for stage in stages for name in stage.sizes}
        return [*layout.files, *(name for name in layout.optional_files if name in written)]

    def warnings(self) -> list[str]:
        of_stages = [warning for stage in self.finished_stages() for warning in stage.warnings]
        return [*self.record.warnings, *of_stages]

    def notes(self) -> list[str]:
        return self.record.notes

    def _not_taken(self) -> list[range]:
        """The images that are in no round so far. A run without rounds takes every image."""
        if not self.record.layout.in_rounds:
            return []
        taken = (range(n, n + 1) for each in self.rounds() for n in each.positions)
        return gaps(taken, range(self.record.total))

    def _stage_records(self) -> list[StageRecord]:
        """Read those of the stages that have ended, even if their files are damaged."""
        paths = (self._stages / f"{stage}.json" for stage in self.record.layout.stages)
        return [record for path in paths if (record := _read(path, StageRecord))]

    def _sizes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in names}

    def _lines(self, kind: str) -> Iterator[bytes]:
        reached = 0
        for span in self.chunks():
            if lines := self._whole_chunk(kind, span):
                repeated = max(0, reached - span.start)
                yield from lines[repeated * len(lines) // len(span) :]
                reached = max(reached, span.stop)

    def _whole_chunk(self, kind: str, span: range) -> list[bytes]:
        """A chunk file's lines, or none at all if the file is gone, cut short or garbled."""
        each = self.record.layout.rows_per_image if kind == _ROWS else 1
        try:
            lines = self._chunk_file(kind, span).read_bytes().splitlines(keepends=True)
            for line in lines:
                from_json(line)
        except ValueError:
            return []
        except FileNotFoundError:
            if self.exists:
                return []
            raise  # The run was deleted while being read, and a download must not look whole.
        return lines if len(lines) == each * len(span) and lines[-1].endswith(b"\n") else []

    def _has_its_attachments(self, span: range) -> bool:
        """Check a chunk's attachments, which are needed only until the last stage has ended."""
        layout = self.record.layout
        if not layout.attachments or len(self.finished_stages()) == len(layout.stages):
            return True
        try:
            with ZipFile(self._chunk_file(_ATTACHMENTS, span)) as archive:
                return archive.testzip() is None
        except (FileNotFoundError, BadZipFile):
            return False

    def _chunk_file(self, kind: str, span: range) -> Path:
        suffix = "zip" if kind == _ATTACHMENTS else "jsonl"
        return self.path / kind / f"{span.start:06d}-{span.stop:06d}.{suffix}"


def _as_cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value) if value else None
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "; ".join(value)
    return value


def _damaged(what: str) -> DamagedError:
    return DamagedError(
        f"The evaluation is damaged, in its {what}; restore its folder, or submit it again."
    )


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)  # With no parents, so that a deleted run stays deleted.
    files.write(path, (line + "\n" for line in lines))


def _write_attachments(images: Iterable[tuple[int, Mapping[str, bytes]]], file: BinaryIO) -> None:
    with ZipFile(file, "w") as archive:
        for position, attachments in images:
            for name, data in attachments.items():
                archive.writestr(f"{position}/{name}", data)


def _parsed(path: Path, kind: type[_Document]) -> _Document:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise _damaged(path.name) from error


def _read(path: Path, kind: type[_Document]) -> _Document | None:
    try:
        return _parsed(path, kind)
    except FileNotFoundError:
        return None


def _first(path: Path, document: _Document) -> _Document:
    if not path.exists():
        files.write_once(path, document.model_dump_json())
    return _parsed(path, type(document))
