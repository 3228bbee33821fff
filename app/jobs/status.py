"""An evaluation as its user sees it."""

import threading
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.records import Outcome, Start
from gradsight.app.service.evaluation import Plan
from gradsight.app.service.inspection import PrecisionPlan
from gradsight.app.service.results import Summary, summarise

_PACE_SECONDS, _PACE_CHUNKS = 60, 4
_KEPT_SUMMARIES = 100


class Progress(BaseModel):
    done: int = Field(description="Images that have their rows, failed ones included.")
    total: int
    seconds_left: float | None = Field(description="At the recent pace, while it is running.")


class EvaluationStatus(Plan):
    audit: bool = Field(description="Whether it ends with audit.json and report.html.")
    id: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    progress: Progress
    waiting: str | None = Field(description="What keeps it from advancing, and the cure.")
    error: str | None = Field(description="Why it failed.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    model: str
    sha256: str = Field(description="Of the model's weights.")
    identity: str = Field(description="The model's, as on its card.")
    precision: PrecisionPlan | None = Field(description="That of the worker that began it.")
    warnings: list[str]
    summary: list[Summary] = Field(description="Of the rows so far.")


@dataclass(frozen=True)
class _Partial:
    summary: list[Summary]
    done: int
    good_until: float


class Reporter:
    """A partial summary reads every row, so polling is allowed a tenth of the time for that."""

    def __init__(self) -> None:
        self._partial: dict[str, _Partial] = {}
        self._lock = threading.Lock()

    def status(self, folder: EvaluationFolder, hindrance: str | None) -> EvaluationStatus:
        record, outcome, start = folder.record, folder.outcome(), folder.start()
        done = record.total if outcome and outcome.status == "succeeded" else folder.done()
        waiting = None if outcome else hindrance
        left = _seconds_left(folder, start, done) if start and not (outcome or waiting) else None
        return EvaluationStatus(
            audit=record.audit,
            id=folder.id,
            status=outcome.status if outcome else "running" if start else "queued",
            progress=Progress(done=done, total=record.total, seconds_left=left),
            waiting=waiting,
            error=outcome.error if outcome else None,
            created_at=record.created_at,
            started_at=start.at if start else None,
            finished_at=outcome.at if outcome else None,
            model=record.model.name,
            sha256=record.model.sha256,
            identity=record.model.identity,
            precision=None
            if start is None
            else PrecisionPlan(requested=record.precision, plan=start.plan, error=start.error),
            warnings=record.warnings,
            summary=self._summary(folder, outcome, done),
            **record.plan.model_dump(),
        )

    def _summary(
        self, folder: EvaluationFolder, outcome: Outcome | None, done: int
    ) -> list[Summary]:
        if outcome and outcome.summary is not None:
            return outcome.summary
        with self._lock:
            known, began = self._partial.pop(folder.id, None), time.monotonic()
            if known is None or (known.done != done and (outcome or began > known.good_until)):
                summary = summarise(folder.rows())
                known = _Partial(summary, done, began + 10 * (time.monotonic() - began))
            self._partial[folder.id] = known
            if len(self._partial) > _KEPT_SUMMARIES:
                del self._partial[next(iter(self._partial))]
            return known.summary


def _seconds_left(folder: EvaluationFolder, start: Start, done: int) -> float | None:
    """From the last minute's chunks, so that it follows workers as they come and go."""
    saved = sorted(
        ((folder.saved_at(chunk), len(chunk)) for chunk in folder.chunks()), reverse=True
    )
    if not saved:
        return None
    newest = saved[0][0]
    count = max(_PACE_CHUNKS, sum(at > newest - _PACE_SECONDS for at, _ in saved))
    since = saved[count][0] if count < len(saved) else start.at.timestamp()
    images = sum(size for _, size in saved[:count])
    return round(max(0, newest - since) / images * (folder.record.total - done), 1)
