"""The `scores` analysis: each method's maps, scored by each benchmark."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from gradsight.app.analyses.scorer import Scorer, ScoreRow, summarise_scores
from gradsight.app.datasets import Item
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.plain import plain
from gradsight.app.runs.analysis import Analysis, Case, ImageResult, Schedule
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.folder import Results
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch


@dataclass(frozen=True)
class Evaluation(ResultWithRows):
    """What `evaluate` found. `rows` has one for each image, method and benchmark."""

    summary: list[Summary]
    warnings: list[str]
    rows: list[ScoreRow] = field(repr=False)
    sha256: str = ""  #: Of the model's weights.
    notes: list[str] = field(default_factory=list)  #: How the labels and boxes were read.

    @classmethod
    def of(cls, results: Results, summary: list[Summary], sha256: str) -> Self:
        rows = [ScoreRow.model_validate_json(line) for line in results.rows()]
        return cls(summary, results.warnings(), rows, sha256, results.notes())

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


@ANALYSES.register("scores")
class Scores(Analysis):
    """Each method's maps, scored by each benchmark."""

    Options, Row = ScoresOptions, ScoreRow

    def __init__(self, served: ServedModel, options: ScoresOptions) -> None:
        self.scorer = scorer = Scorer(served, options)
        super().__init__(served, {**options, **scorer.stored})
        self.warnings += scorer.subjects.warnings
        self.rows_per_image, self.passes = scorer.rows_per_image, scorer.passes
        self.schedule = Schedule(references=scorer.references)

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        analysis = cls(served, options)
        analysis.scorer.check(items)
        return analysis

    def load(self, position: int, item: Item) -> Case:
        return self.scorer.load(position, item)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        explained = self.scorer.explain(cases, batch)
        return [ImageResult(rows) for rows in self.scorer.rows(cases, explained)]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        return ImageResult(self.scorer.failed_rows(position, item, error))

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        return summarise_scores(rows, options["params"])
