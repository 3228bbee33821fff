"""The documents that an evaluation keeps on disk.

Every later release has to read these. A new field needs a default; any other change needs a
migration in `versions`.
"""

import hashlib
import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.service.evaluation import Plan
from gradsight.app.service.results import Summary
from gradsight.app.settings import Precision
from gradsight.models import Model


def now() -> datetime:
    return datetime.now(UTC)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class ModelRecord(BaseModel):
    """All about a model that can change a row, and the name that it had."""

    name: str
    sha256: str
    input: dict[str, Any]
    activation: str
    labels_sha256: str

    @classmethod
    def of(cls, model: Model) -> Self:
        spec = asdict(model.input)
        del spec["guessed"]
        return cls(
            name=model.name,
            sha256=model.sha256,
            input=json.loads(json.dumps(spec)),
            activation=model.activation,
            labels_sha256=digest(list(model.labels)),
        )

    @property
    def identity(self) -> str:
        """Equal for two models that give the same rows."""
        return digest(self.model_dump(exclude={"name"}))[:32]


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
