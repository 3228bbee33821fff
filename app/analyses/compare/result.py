"""A finished comparison as Python gets it, and how another run has one made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, Unpack

from gradsight.app.analyses.compare.analysis import Compare
from gradsight.app.analyses.compare.measured import ComparePictures
from gradsight.app.analyses.compare.record import (
    RECORD,
    REPORT,
    CompareRecord,
    PairedClass,
    PairedFinding,
    PairedMean,
    PairedScore,
)
from gradsight.app.analyses.compare.rows import ComparisonRow
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.pages import in_frame
from gradsight.app.datasets import Item
from gradsight.app.options.checking import checked
from gradsight.app.options.compare import CompareOptions, ComparisonQuestions
from gradsight.app.runs.analysis import StageInput, planned
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.folder import Results
from gradsight.app.runs.local import run_within
from gradsight.app.service.served import ServedModel


@dataclass(frozen=True)
class Comparison(ResultWithRows):
    """What `compare` found. `record` is `compare.json`, and a notebook shows the report.

    Example::

        found = compare("photos", new_model, against=old_model)
        print(found.accuracy.difference, found.broken, found.gate.passed)
    """

    record: CompareRecord
    rows: list[ComparisonRow] = field(repr=False)
    html: str = field(repr=False)
    #: Those of the report, for the run that this comparison was a part of.
    pictures: ComparePictures = field(default_factory=ComparePictures, repr=False)

    @classmethod
    def of(cls, results: Results) -> Self:
        return cls(
            CompareRecord.model_validate_json(results.file(RECORD).read_bytes()),
            list(map(ComparisonRow.model_validate_json, results.rows())),
            results.file(REPORT).read_text(encoding="utf-8"),
        )

    @property
    def summary(self) -> str:
        return self.record.summary

    @property
    def gate(self) -> GateResult:
        return self.record.gate

    @property
    def accuracy(self) -> PairedMean | None:
        return self.record.accuracy

    @property
    def classes(self) -> list[PairedClass]:
        return self.record.classes

    @property
    def scores(self) -> list[PairedScore]:
        return self.record.scores

    @property
    def fixed(self) -> list[str]:
        return self.record.fixed

    @property
    def broken(self) -> list[str]:
        return self.record.broken

    @property
    def findings(self) -> list[PairedFinding]:
        return self.record.findings

    def to_dict(self) -> dict[str, Any]:
        return self.record.model_dump(mode="json")

    def __repr__(self) -> str:
        return f"<Comparison: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_frame(self.html)


def compare_within(
    stage: StageInput,
    new: ServedModel,
    old: ServedModel,
    items: Sequence[Item],
    **options: Unpack[ComparisonQuestions],
) -> Comparison:
    """Compare two models in another run's stage, with whose progress and cancelling it goes.

    Call it off the device's thread. Both models need the same `run`, and `findings` is a findings
    file's content or dict.

    Example::

        found = compare_within(stage, repaired, original, held_out, findings=file, forbid=["c0-1"])
    """
    analysis = planned(Compare, new, checked(CompareOptions, options), items, old)
    assert isinstance(analysis, Compare)
    with run_within(stage, "comparison", analysis, items) as run:
        return replace(Comparison.of(run.folder), pictures=analysis.pictures)
