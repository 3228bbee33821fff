"""The documents that an evaluation keeps on disk.

Every later release has to read these. A new field needs a default; any other change needs a
migration in `versions`.
"""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.service.evaluation import Plan
from gradsight.app.service.identity import ModelRecord
from gradsight.app.service.results import Summary
from gradsight.app.settings import Precision


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    """What was asked for. It never changes, and `plan.params` spells out every default."""

    created_at: datetime = Field(default_factory=now)
    owner: str = DEFAULT_NAME  #: The name of the key that submitted it.
    release: str
    model: ModelRecord
    precision: Precision
    plan: Plan
    audit: bool = False
    max_image_bytes: int
    max_image_pixels: int
    total: int
    warnings: list[str] = []
    request_sha256: str | None = None


class Start(BaseModel):
    """When the first worker began, and its precision plan, which no later one may fall below."""

    at: datetime = Field(default_factory=now)
    plan: str
    error: float | None


class Outcome(BaseModel):
    at: datetime = Field(default_factory=now)
    status: Literal["succeeded", "failed", "cancelled"]
    error: str | None = None
    summary: list[Summary] | None = None


class ItemRecord(BaseModel):
    """`file` is relative to the evaluation's folder. A box is left, top, right, bottom."""

    name: str
    file: str
    truth: int | None = None
    boxes: list[tuple[float, float, float, float]] = []
    drawn_on: tuple[int, int] | None = None
    error: str | None = None
