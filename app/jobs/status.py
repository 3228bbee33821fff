"""An evaluation as its user sees it."""

import threading
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from gradsight.app.analyses import ANALYSES
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.options.checking import given_of
from gradsight.app.options.fields import fields_of, file_mark, model_of
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.records import RunOutcome, RunRecord
from gradsight.app.runs.summary import Summary
from gradsight.app.service.card import PrecisionPlan

_KEPT_SUMMARIES = 100


class SecondModel(BaseModel):
    """The old model of a comparison, as it was when that was submitted."""

    model: str
    sha256: str
    identity: str


class EvaluationStatus(model_of(ScoresOptions)):  # type: ignore[misc]
    """The options of `scores` are also fields of its own."""

    methods: list[str] = Field(["auto"], description="Empty if the analysis makes no maps.")
    benchmarks: list[str] = Field(["robustness"])
    analysis: str
    audit: bool = Field(description="Whether the analysis is `audit`.")
    options: dict[str, Any] = Field(description="All of the analysis's, defaults included.")
    files: list[str] = Field(description="What it ends with, beside results.csv and results.jsonl.")
    id: str
    name: str | None
    source: str | None = Field(None, description="The evaluation whose images it took.")
    url: str | None = Field(None, description="Where its images are, if they were not uploaded.")
    images_digest: str | None = Field(
        None, description="For images in a store: it changes with their versions and labels."
    )
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] = Field(
        description="Bad images fail their own rows, and do not make it `failed`."
    )
    progress: Progress
    waiting: str | None = Field(description="What keeps it from advancing, and what to do.")
    error: str | None = Field(description="Why it failed.")
    failed_images: int | None = Field(
        None, description="Once it has succeeded: the images that failed, and have no result."
    )
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    model: str
    task: str = Field("classification", description="The model's.")
    sha256: str = Field(description="Of the model's weights.")
    identity: str = Field(description="The model's, as on its card.")
    against: SecondModel | None = Field(None, exclude_if=lambda against: against is None)
    precision: PrecisionPlan | None = Field(description="That of the worker that began it.")
    changed_plugins: list[str] = Field(
        description="What it uses of plugins, and the server now lacks or has with other code."
    )
    warnings: list[str]
    notes: list[str] = Field([], description="How its labels and boxes were read.")
    summary: list[Summary] = Field(description="Of the rows so far. It may lag `progress`.")

    def without_files(self) -> "EvaluationStatus":
        """Say of each option that holds a file only whether it was given. It can be megabytes."""
        if self.analysis not in ANALYSES:
            return self
        declared = fields_of(ANALYSES[self.analysis].cls.Options)
        files = [name for name in self.options if name in declared and file_mark(declared[name])]
        given = {name: self.options[name] is not None for name in files}
        brief: EvaluationStatus = self.model_copy(update={"options": self.options | given})
        return brief


@dataclass(frozen=True)
class _PartialSummary:
    summary: list[Summary]
    done: int
    good_until: float


class StatusReader:
    """A partial summary reads every row, so one is reused for ten times as long as it took."""

    def __init__(self) -> None:
        self._partial: dict[str, _PartialSummary] = {}
        self._lock = threading.Lock()

    def status(
        self, folder: RunFolder, identity: str, waiting: str | None, changed_plugins: list[str]
    ) -> EvaluationStatus:
        record, outcome, start = folder.record, folder.outcome(), folder.start()
        progress = Progress.of(folder, advancing=not waiting)
        against = None
        if old := record.against:
            against = SecondModel(model=old.name, sha256=old.sha256, identity=old.digest)
        return EvaluationStatus(
            analysis=record.analysis,
            audit=record.analysis == "audit",
            options=record.plan,
            files=folder.result_files(),
            id=folder.id,
            name=folder.name(),
            source=record.source,
            url=record.url,
            images_digest=record.images_digest,
            status=outcome.status if outcome else "running" if start else "queued",
            progress=progress,
            waiting=None if outcome else waiting,
            error=outcome.error if outcome else None,
            failed_images=outcome.failed_images if outcome else None,
            created_at=record.created_at,
            started_at=start.at if start else None,
            finished_at=outcome.at if outcome else None,
            model=record.model.name,
            task=record.model.task or "classification",
            sha256=record.model.sha256,
            identity=identity,
            against=against,
            precision=None
            if start is None
            else PrecisionPlan(requested=record.precision, plan=start.plan, error=start.error),
            changed_plugins=changed_plugins,
            warnings=folder.warnings(),
            notes=record.notes,
            summary=self._summary(folder, outcome, progress.done),
            **{"methods": [], "benchmarks": []} | _as_scores(record),
        )

    def _summary(self, folder: RunFolder, outcome: RunOutcome | None, done: int) -> list[Summary]:
        if outcome and outcome.summary is not None:
            return outcome.summary
        if folder.record.analysis not in ANALYSES:  # It is a plugin's, which is not loaded here.
            return []
        kind = ANALYSES[folder.record.analysis].cls
        with self._lock:
            known, began = self._partial.pop(folder.id, None), time.monotonic()
            if known is None or (known.done != done and (outcome or began > known.good_until)):
                rows = map(kind.Row.model_validate_json, folder.rows())
                summary = kind.summarise(folder.record.plan, rows)
                known = _PartialSummary(summary, done, began + 10 * (time.monotonic() - began))
            self._partial[folder.id] = known
            if len(self._partial) > _KEPT_SUMMARIES:
                del self._partial[next(iter(self._partial))]
            return known.summary


def _as_scores(record: RunRecord) -> dict[str, Any]:
    """A plugin's analysis may give an option's name another meaning."""
    return given_of(ScoresOptions, record.plan) if "params" in record.plan else {}
