"""`compare.json`. Fields may be added to a format version, but never renamed or changed."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from gradsight.app.analyses.findings.record import Figure, Finding
from gradsight.app.analyses.gate import Check, GateResult
from gradsight.app.analyses.provenance import Environment, ModelRecord

FORMAT_VERSION = 1
RECORD, REPORT, SUMMARY, JUNIT = "compare.json", "report.html", "summary.md", "junit.xml"
FILES = (RECORD, REPORT, SUMMARY, JUNIT)

FindingChange = Literal["gone", "reduced", "unchanged", "grown", "unclear"]


class PairedMean(BaseModel):
    """Each model's mean over the same images.

    An accuracy's interval is Tango's score interval, and the others are Student's.
    """

    old: float | None
    new: float | None
    difference: float | None = Field(description="New less old.")
    ci95: tuple[float, float] | None = Field(description="Of the difference, paired by image.")
    images: int


class PairedClass(PairedMean):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    label: str = Field(validation_alias="class", serialization_alias="class")
    fixed: int
    broken: int


class PairedScore(PairedMean):
    """One method under one benchmark. Higher is better."""

    benchmark: str
    method: str


class PairedOutput(PairedMean):
    """A number that a task other than classification gives for each image."""

    name: str
    mean_distance: float = Field(description="Between the two models' numbers for one image.")
    correlation: float | None = Field(description="Of those numbers. None if either is constant.")


class FindingEffect(Finding):
    """What a finding's change does to one model."""

    effect: Figure | None = Field(description="On the margin, over the control, as in a what-if.")
    ci95: tuple[Figure, Figure] | None
    share: Figure | None = Field(
        description="The effect as a share of this model's gap between the classes' margins."
    )


class PairedFinding(BaseModel):
    """A finding that was tried on both models. `change` says what became of it:

    - `gone`: the new model's verdict is `no_effect` and the old one's is not, or only a trace of a
      cue is left.
    - `reduced` or `grown`: the paired interval excludes 0, and the difference is at least 4% of the
      gap and a tenth of the old effect. The flips do not go the other way, and what has grown is
      relied on.
    - `unchanged`: neither model relies on it; or the verdicts agree, and the interval lies within
      10% of the gap or a quarter of the old effect.
    - `unclear`: anything else, such as an effect that has reversed.
    """

    id: str
    change: FindingChange
    sentence: str
    reason: str = Field(description="The figures behind `change`.")
    old: FindingEffect
    new: FindingEffect
    difference: Figure | None = Field(
        description="How much stronger it is in the new model, in shares of each model's gap."
    )
    ci95: tuple[Figure, Figure] | None
    no_effect: bool = Field(description="Whether the new model is shown not to rely on it.")
    images_needed: int | None = Field(
        default=None, description="About how many trials would tell, if these cannot."
    )
    discovered: bool = Field(default=False, description="Whether this run found it.")


class ModelAnswer(BaseModel):
    """What one model made of one image."""

    predicted: str | None = Field(
        default=None, description="A class, by its name in `truths`, or another task's output."
    )
    probability: float | None = None
    present: list[str] | None = Field(
        default=None,
        description="Every class that a multi-label model, a segmenter or a detector finds.",
    )
    values: dict[str, float] = Field(default={}, description="The numbers that another task gives.")
    error: str | None = Field(default=None, description="Why this model has no answer.")

    def differs_from(self, other: Self) -> bool:
        """Compare the top answers, and all the classes that are found if both models list them."""
        if self.present is not None and other.present is not None and self.present != other.present:
            return True
        return self.predicted != other.predicted


class ComparedImage(BaseModel):
    name: str
    sha256: str | None = Field(description="Of the file.")
    truths: list[str] = []
    old: ModelAnswer
    new: ModelAnswer
    map_distance: float | None = Field(
        default=None, description="The share of one map's weight that the other puts elsewhere."
    )


class ComparedModels(BaseModel):
    old: ModelRecord
    new: ModelRecord
    identical: bool = Field(
        description="Whether they have the same weights, code, preprocessing and classes."
    )
    only_old: list[str] = Field(default=[], description="The classes that the new model lacks.")
    only_new: list[str] = Field(default=[], description="The classes that the old model lacks.")


class ComparePlan(BaseModel):
    seed: int = 0
    gate: bool = Field(default=False, description="Whether a failed gate fails the command.")
    forbid: list[str] = []
    minimums: dict[str, float] = {}
    discover: bool = False
    map_method: str | None = Field(default=None, description="Whose maps were compared.")


class CompareRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str
    summary: str = Field(description="The verdict in a sentence.")
    gate: GateResult
    checks: list[Check] = Field(description="All that the gate tested, passed or not.")
    accuracy: PairedMean | None = Field(description="Only with labels.")
    classes: list[PairedClass]
    scores: list[PairedScore]
    outputs: list[PairedOutput] = Field(description="Only for another task than classification.")
    fixed: list[str] = Field(description="The images that only the new model gets right.")
    broken: list[str] = Field(description="The images that only the old model gets right.")
    changed: list[str] = Field(description="The images on which the predictions differ.")
    findings: list[PairedFinding]
    new_findings: list[str] = Field(description="The ids that only the new model relies on.")
    models: ComparedModels
    environment: Environment = Field(description="Of the new model.")
    old_environment: Environment | None = None
    plan: ComparePlan
    warnings: list[str]
    notes: list[str]
    images: list[ComparedImage]
