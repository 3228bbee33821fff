"""The documents that a run keeps on disk.

Every later release has to read these. A new field needs a default; any other change needs a
migration in `jobs/versions.py`.
"""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from gradsight.app.datasets import Mask
from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.runs.summary import Summary
from gradsight.app.service.identity import ModelIdentity
from gradsight.app.settings import Precision

_FIRST_COLUMNS = [
    *("name", "method", "benchmark", "score", "error", "target", "target_label", "predicted"),
    *("truth", "details", "warnings", "position"),
]


def now() -> datetime:
    return datetime.now(UTC)


class Layout(BaseModel):
    """What the analysis stores, so that results can be checked and served without its code."""

    columns: list[str]
    rows_per_image: int
    artefacts: bool
    attachments: bool = False
    stages: list[str]
    files: list[str]
    #: Whether it measures only the images of its rounds.
    in_rounds: bool = Field(default=False, exclude_if=lambda in_rounds: not in_rounds)


class RunRecord(BaseModel):
    """What was asked for. It never changes."""

    created_at: datetime = Field(default_factory=now)
    owner: str = DEFAULT_NAME  #: The name of the key that submitted it.
    name: str | None = None
    source: str | None = None  #: The id of the evaluation whose images it took.
    release: str
    model: ModelIdentity
    precision: Precision
    analysis: str
    plan: dict[str, Any]  #: The analysis's options, with every default spelled out.
    layout: Layout
    extensions: dict[str, str] = {}  #: A digest of the code of each plugin's class that it uses.
    max_image_bytes: int
    max_image_pixels: int
    total: int
    warnings: list[str] = []
    notes: list[str] = []  #: How its labels and boxes were read.
    request_sha256: str | None = None  #: Leaves out the architecture, as the first release did.

    @model_validator(mode="before")
    @classmethod
    def _from_the_first_release(cls, data: Any) -> Any:
        """That release knew two analyses, and told them apart by the flag `audit`."""
        match data:
            case {"plan": {"methods": [*methods], "benchmarks": [*benchmarks]}} if (
                "analysis" not in data
            ):
                audit = bool(data.get("audit"))
                layout = Layout(
                    columns=_FIRST_COLUMNS,
                    # An audit adds three controls, and the benchmark of usable maps.
                    rows_per_image=(len(methods) + 3 * audit) * (len(benchmarks) + audit),
                    artefacts=audit,
                    stages=["report"] if audit else [],
                    files=["audit.json", "report.html"] if audit else [],
                )
                return {**data, "analysis": "audit" if audit else "scores", "layout": layout}
        return data

    def is_the_request_of(self, later: "RunRecord") -> bool:
        return (self.request_sha256, self.name) == (
            later.request_sha256,
            later.name,
        ) and self.model.architecture in (None, later.model.architecture)


class Start(BaseModel):
    """When the first worker began, and its precision plan. No later worker may be coarser."""

    at: datetime = Field(default_factory=now)
    plan: str
    error: float | None


class Round(BaseModel):
    """The images that a run in rounds measures next. A round with none ends the measuring."""

    positions: list[int]
    needs: dict[str, Any] = {}  #: What the analysis has to measure on them, in its own terms.


class StageRecord(BaseModel):
    sizes: dict[str, int]  #: Of the files that the stage wrote, by name.
    warnings: list[str] = []


class RunOutcome(BaseModel):
    at: datetime = Field(default_factory=now)
    status: Literal["succeeded", "failed", "cancelled"]
    error: str | None = None
    summary: list[Summary] | None = None
    failed_images: int | None = None


class ItemRecord(BaseModel):
    """`file` is relative to the run's folder. A box is left, top, right, bottom."""

    name: str
    file: str
    truth: int | None = None
    boxes: list[tuple[float, float, float, float]] = []
    drawn_on: tuple[int, int] | None = None
    mask: Mask | None = None
    other_truths: tuple[int, ...] = ()
    error: str | None = None
