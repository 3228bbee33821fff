"""`audit.json`. Fields may be added to a format version, but never renamed, removed or changed."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from gradsight.app.analyses.provenance import Environment, ModelRecord
from gradsight.app.errors import UserError
from gradsight.app.runs.records import AnnotatedImage
from gradsight.app.runs.summary import Mean
from gradsight.app.runs.upgrades.evaluation import upgrade_audit
from gradsight.explain.benchmarks.verdicts import Verdict
from gradsight.explain.geometry import PixelBox
from gradsight.explain.methods.base import Sign

FORMAT_VERSION = 1
UNUSED = "The quick audit had its verdicts before it came to this image."

CORRECTIONS = (
    ("class_sensitivity",),
    ("rise", "deletion", "insertion", "DeletionAUC", "InsertionAUC"),
    ("occlusion",),
    ("segmentation", "detection"),
)
"""For each revision, the methods, benchmarks and values of `metric` whose results it corrected.

A task's name stands for `randomisation` on its models, and so for their verdicts.
A replay of an earlier revision's audit expects those to differ.
"""
REVISION = len(CORRECTIONS)


class GateReport(BaseModel):
    verdict: Verdict
    reason: str
    images: int | None = Field(None, description="How many it was judged on.")


class Spread(BaseModel):
    """Of a number that a method reports for each image."""

    mean: float
    min: float
    max: float


class MethodReport(BaseModel):
    """All that was found about one method or control."""

    verdict: Verdict
    reasons: list[str]
    control: bool = Field(description="Whether it is a control, and no method.")
    rank: int | None = Field(description="One more than the passing methods that clearly beat it.")
    tied_with: list[str] = Field(description="Passing methods that it cannot be told from.")
    gates: dict[str, GateReport]
    scores: dict[str, Mean] = Field(description="By benchmark.")
    similarity: list[Mean] = Field(description="To the map on randomised weights, by stage.")
    advantage: dict[str, Mean] = Field(description="Its relevance gain minus each control's.")
    curves: dict[str, list[float]] = Field(description="The mean removal curves.")
    passes: int = Field(description="Forward and backward passes for one map.")
    params: dict[str, Any] = Field(description="The settings that the verdict holds for.")
    details: dict[str, Spread | str] = Field({}, description="What the method itself reported.")
    unusable: int = Field(0, description="Empty, flat or broken maps, which earn a gain of 0.")

    @property
    def images(self) -> int:
        """The most that any of its gates was judged on."""
        return max(gate.images or 0 for gate in self.gates.values())


class GateRules(BaseModel):
    min_images: int = Field(description="With fewer, every verdict is inconclusive.")
    max_unusable: float = Field(description="The share of maps that may be empty, flat or broken.")
    max_similarity: float = Field(
        description="The limit on the rank correlation with the map on randomised weights."
    )
    confidence: float = Field(description="Of the intervals that decide.")
    min_lead: float = Field(
        default=0, description="The least lead in relevance gain over each control."
    )
    looks: list[int] | None = Field(
        None, description="A quick audit's intervals hold together at these numbers of images."
    )


class PlanRecord(BaseModel):
    """`params` has every setting, so that a later release's defaults change no replay."""

    box: PixelBox | None = Field(None, exclude_if=lambda box: box is None)
    detection: int | None = Field(None, exclude_if=lambda place: place is None)
    reference: list[float] | None = Field(None, exclude_if=lambda vector: vector is None)
    text: str | None = Field(None, exclude_if=lambda text: text is None)
    methods: list[str]
    benchmarks: list[str] = Field(min_length=1)
    params: dict[str, dict[str, Any]]
    target: str | None
    sign: Sign | None
    seed: int = Field(ge=0, lt=2**63)
    quick: bool = False


class ImageRecord(AnnotatedImage):
    sha256: str | None = Field(description="Of the file.")
    predicted: int | None = Field(default=None, description="The predicted class's index.")
    excluded: str | None = Field(None, description="Why it counts towards no verdict.")

    @property
    def misclassified(self) -> bool:
        is_right = self.predicted in (self.truth, *self.other_truths)
        return self.excluded is None and self.truth is not None and not is_right


class Exclusion(BaseModel):
    """Images that count, but for which one benchmark has no score for one method."""

    method: str
    benchmark: str
    reason: str
    count: int


class AuditRecord(BaseModel):
    """An audit's verdicts, and all that is needed to run it again. Unknown fields are ignored."""

    format_version: int = FORMAT_VERSION
    revision: int = Field(0, ge=0, description="How many corrections of results it has.")
    created: str = Field(description="In UTC.")
    summary: str
    verdicts: dict[str, MethodReport] = Field(description="By the name of each method and control.")
    rules: GateRules
    randomised_from: list[str] = Field(description="Each stage's lowest randomised parameter.")
    plan: PlanRecord
    model: ModelRecord
    environment: Environment
    warnings: list[str] = Field(
        description="What casts doubt on the verdicts, with the methods' own warnings."
    )
    notes: list[str] = Field([], description="How the model, the labels and the boxes were loaded.")
    exclusions: list[Exclusion]
    images: list[ImageRecord]

    @property
    def counted(self) -> int:
        return sum(image.excluded is None for image in self.images)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"This is not an audit.json: it is not JSON ({error}).") from None
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise UserError("This is not an audit.json: it has no format_version.")
        if version > FORMAT_VERSION:
            raise UserError(
                f"This audit.json has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade Gradsight."
            )
        upgrade_audit(data)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise UserError(f"This audit.json is damaged at {place}: {first['msg']}.") from None


def settings_text(settings: Mapping[str, Any]) -> str:
    """As in "steps 50, baseline zero". One that is None is left to the method, and left out."""
    return ", ".join(f"{key} {value}" for key, value in settings.items() if value is not None)
