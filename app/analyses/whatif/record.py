"""`whatif.json` and the rows. Fields may be added to a format version, but never changed."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gradsight.app.analyses.findings.record import (
    Accuracies,
    ClassResult,
    Figure,
    Finding,
    Flip,
    Pull,
    Verdict,
)
from gradsight.app.analyses.pages import in_frame
from gradsight.app.analyses.provenance import Environment, ModelRecord
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.folder import Results
from gradsight.app.runs.rows import ImageRow

FORMAT_VERSION = 1
RECORD, REPORT = "whatif.json", "report.html"


class WhatIfRow(ImageRow):
    control_label: str | None = Field(None, description="The prediction under the control.")
    after_label: str | None = Field(None, description="The prediction under the change.")
    flipped: bool | None = Field(None, description="Whether the change alone alters it.")
    followed: str | None = Field(None, description="The class or the output of the next three.")
    before: float | None = Field(None, description="A probability, or another task's number.")
    control: float | None = None
    after: float | None = None
    warnings: list[str] = Field(default_factory=list)


class WhatIfImage(BaseModel):
    name: str
    sha256: str | None = Field(description="Of the file.")
    status: Literal["ok", "skipped", "failed"] = Field(
        description="It is `skipped` if the change does not suit it, as when the model's crop "
        "leaves out the box."
    )
    error: str | None


class WhatIfPlan(BaseModel):
    seed: int
    target: str | None
    box: list[float] | None
    detection: int | None


class WhatIfRecord(Finding):
    """`whatif.json`: one finding, with what it was measured on."""

    effect: Figure | None = Field(
        description="Of the change over its control: on the margin of `target`, of the class that "
        "it should favour, or of each image's own class; or on another task's number."
    )
    ci95: tuple[Figure, Figure] | None
    format_version: int = FORMAT_VERSION
    created: str
    model: ModelRecord
    environment: Environment
    plan: WhatIfPlan
    warnings: list[str]
    notes: list[str]
    images: list[WhatIfImage]

    @property
    def can_be_repaired(self) -> bool:
        """Whether a classifier relies on a change that its file can repeat."""
        is_stored = self.change is not None and self.change["kind"] != "function"
        return self.verdict == "relied_on" and self.model.task == "classification" and is_stored


@dataclass(frozen=True)
class WhatIf(ResultWithRows):
    """What `what_if` found. `record` is `whatif.json`, and a notebook shows the report."""

    record: WhatIfRecord
    rows: list[WhatIfRow] = field(repr=False)
    html: str = field(repr=False)

    @classmethod
    def of(cls, results: Results) -> Self:
        return cls(
            WhatIfRecord.model_validate_json(results.file(RECORD).read_bytes()),
            list(map(WhatIfRow.model_validate_json, results.rows())),
            results.file(REPORT).read_text(encoding="utf-8"),
        )

    @property
    def summary(self) -> str:
        return self.record.sentence

    @property
    def verdict(self) -> Verdict:
        return self.record.verdict

    @property
    def accuracy(self) -> Accuracies | None:
        return self.record.accuracy

    @property
    def classes(self) -> list[ClassResult]:
        return self.record.classes

    @property
    def pulled_toward(self) -> list[Pull]:
        return self.record.pulled_toward

    @property
    def flipped(self) -> list[Flip]:
        return self.record.flipped

    def to_dict(self) -> dict[str, Any]:
        return self.record.model_dump(mode="json")

    def __repr__(self) -> str:
        return f"<WhatIf: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_frame(self.html)
