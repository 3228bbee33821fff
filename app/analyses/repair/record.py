"""`repair.json`. Fields may be added to a format version, but never renamed or changed."""

from typing import Literal

from pydantic import BaseModel, Field

from gradsight.app.analyses.compare.record import CompareRecord
from gradsight.app.analyses.provenance import Environment, ModelRecord
from gradsight.app.analyses.repair.training_record import Training

FORMAT_VERSION = 1
RECORD, REPORT = "repair.json", "report.html"


class RepairCheck(BaseModel):
    """One thing that a repair is judged on."""

    name: str
    verdict: Literal["pass", "inconclusive", "fail"] = Field(
        description="An inconclusive one looks right, but the images do not show that it is."
    )
    reason: str


class SplitNames(BaseModel):
    """The images of each part. Copies of a held-out image, and images that fail, are in none."""

    train: list[str]
    choose: list[str] = Field(description="They chose the strength, and when to stop.")
    judge: list[str] = Field(description="They took no part, and give the comparison.")


class RepairRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str
    repaired: bool = Field(description="Whether there is a model.")
    summary: str = Field(description="What came of it, and why.")
    remove: list[str] = Field(description="The ids of the findings that were to be removed.")
    training: Training
    checks: list[RepairCheck] = Field(description="There is a model only if none fails.")
    grown: list[str] = Field(description="Other findings that have a larger effect, or flip more.")
    comparison: CompareRecord | None = Field(
        description="The trained model against the original, unless the training gave up."
    )
    files: list[str] = Field(description="Those of the repaired model.")
    splits: SplitNames
    has_holdout: bool = Field(
        description="Whether the images that judged it were given as a holdout."
    )
    model: ModelRecord = Field(description="The original.")
    environment: Environment
    seed: int
    warnings: list[str]
    notes: list[str]
