"""How far a run has got, and how long the rest will take."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from gradsight.app.runs.folder import RunFolder

_LOG, _STEP = "pace.log", "step.json"
IMAGES = "images"  #: In place of a stage's name, for a step within one image.
_STEP_SECONDS = 0.25
_TAIL_BYTES = 200_000
_RECENT_SECONDS, _FEWEST_CHUNKS = 60, 4


class StageStep(BaseModel):
    """How far a long stage has got."""

    stage: str
    about: str = Field(description="What it is doing.")
    done: int
    total: int
    seconds_left: float | None = Field(None, description="Until `total`, at its pace so far.")


class Stages(BaseModel):
    done: int
    total: int
    running: str | None = Field(description="Set once every image has its rows.")
    step: StageStep | None = Field(None, exclude_if=lambda step: step is None)


class Progress(BaseModel):
    done: int = Field(description="Images that have their rows, failed ones included.")
    total: int = Field(description="A quick audit may succeed with fewer than these done.")
    seconds_left: float | None = Field(description="For the images, at the recent pace.")
    stages: Stages | None = Field(
        None,
        description="The steps after the images, if the analysis has any.",
        exclude_if=lambda stages: stages is None,
    )
    step: StageStep | None = Field(
        None,
        description="How far an image has got that takes long, as one in tiles does.",
        exclude_if=lambda step: step is None,
    )

    @classmethod
    def of(cls, folder: RunFolder, *, advancing: bool = True) -> Self:
        total, names, outcome = folder.record.total, folder.record.layout.stages, folder.outcome()
        succeeded = outcome is not None and outcome.status == "succeeded"
        in_rounds = folder.record.layout.in_rounds
        done = total if succeeded and not in_rounds else folder.done()
        measured = not (folder.may_take_more or folder.missing()) if in_rounds else done == total
        finished = len(names if succeeded else folder.finished_stages())
        running = next(iter(names[finished:]), None) if measured and not outcome else None
        pace = _seconds_an_image(folder) if advancing and not (outcome or running) else None
        stages = Stages(
            done=finished, total=len(names), running=running, step=_step_of(folder, running)
        )
        return cls(
            done=done,
            total=total,
            seconds_left=None if pace is None else round(pace * (total - done), 1),
            stages=stages if names else None,
            step=None if measured or outcome else _step_of(folder, IMAGES),
        )


class StepLog:
    """Keeps a stage's latest step in the run's folder, where any process can read it."""

    def __init__(self, folder: RunFolder, stage: str, on_step: Callable[[], object]) -> None:
        self._folder, self._stage, self._on_step = folder, stage, on_step
        self._about, self._due = "", 0.0
        self._began, self._done_before = 0.0, 0

    def record(self, about: str, done: int, total: int) -> None:
        """Store the step, unless another of its kind has only just been stored."""
        now = time.monotonic()
        if about != self._about:
            self._began, self._done_before = now, done
        elif done < total and now < self._due:
            return
        self._about, self._due = about, now + _STEP_SECONDS
        step = StageStep(stage=self._stage, about=about, done=done, total=total, seconds_left=None)
        if (made := done - self._done_before) > 0:
            step.seconds_left = round((now - self._began) / made * (total - done), 1)
        draft = self._folder.path / f"{_STEP}.new"
        with suppress(OSError):  # It is only shown, so it is not synced, and may be lost.
            draft.write_text(step.model_dump_json(), encoding="utf-8")
            draft.replace(self._folder.path / _STEP)
        self._on_step()


def _step_of(folder: RunFolder, stage: str | None) -> StageStep | None:
    with suppress(OSError, ValidationError):
        if stage:
            step = StageStep.model_validate_json((folder.path / _STEP).read_bytes())
            return step if step.stage == stage else None
    return None


class _Chunk(NamedTuple):
    ended: float
    began: float
    images: float


def log_pace(folder: RunFolder, images: int, seconds: float) -> None:
    """Only an estimate rests on this file, so it is not synced, and a line of it may be lost."""
    ended = time.time()
    with suppress(OSError), (folder.path / _LOG).open("a", encoding="ascii") as file:
        file.write(f"{ended:.3f} {ended - seconds:.3f} {images}\n")


def _seconds_an_image(folder: RunFolder) -> float | None:
    """From the last minute's chunks, so it follows workers as they come and go.

    Only the time in which some chunk was being measured counts, which leaves out any downtime.
    """
    chunks = sorted(starmap(_Chunk, _logged(folder)), reverse=True)
    if not chunks:
        return None
    count = sum(chunk.ended > chunks[0].ended - _RECENT_SECONDS for chunk in chunks)
    recent = chunks[: max(count, _FEWEST_CHUNKS)]
    busy, reached = 0.0, chunks[0].ended
    for chunk in recent:
        busy += max(0, min(chunk.ended, reached) - chunk.began)
        reached = min(reached, chunk.began)
    return busy / sum(chunk.images for chunk in recent)


def _logged(folder: RunFolder) -> list[tuple[float, float, float]]:
    found = []
    with suppress(FileNotFoundError), (folder.path / _LOG).open("rb") as file:
        if file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES)):
            file.readline()
        for line in file:
            with suppress(ValueError):
                ended, began, images = map(float, line.split())
                found.append((ended, began, images))
    return found
