"""How often the model is right. A figure below the one from training means wrong preprocessing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field
from torch import Tensor

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.runs.analysis import Analysis, Case, ImageResult
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.runs.summary import Summary, SummaryBuilder
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch

NO_LABELS = (
    "No readable image has a label; give a labels file, or name folders after the model's classes."
    " Numbered folders count once columns has folders=sorted or folders=indices."
)


class AccuracyRow(ImageRow):
    truth_rank: int | None = Field(None, description="1 if the true class is the prediction.")


@ANALYSES.register("accuracy")
class Accuracy(Analysis):
    """Each labelled image's prediction, and the top-1 and top-5 accuracy."""

    Row = AccuracyRow

    @classmethod
    def terms(cls, served: ServedModel | None) -> dict[str, dict[str, str]]:
        return {
            "benchmarks": {
                "top1": "The share of the images whose true class is the prediction.",
                "top5": "The share whose true class is among the five likeliest.",
            }
        }

    @classmethod
    def check_model(cls, served: ServedModel) -> None:
        served.require_classifier(
            "Accuracy is measured against true classes, so it needs a classifier"
        )

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        cls.check_model(served)
        if all(item.truth is None for item in items):
            raise UserError(NO_LABELS)
        return cls(served, options)

    def load(self, position: int, item: Item) -> Case:
        if item.truth is None:
            raise UserError("The image has no label.")
        return super().load(position, item)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        pairs = zip(cases, batch.logits().cpu(), strict=True)
        return [ImageResult([self._row(*pair)]) for pair in pairs]

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[AccuracyRow]) -> list[Summary]:
        """Summarise the labelled images, under the method `prediction`."""
        builders = {k: SummaryBuilder("prediction", f"top{k}", (0, 1)) for k in (1, 5)}
        for row in (row for row in rows if row.truth is not None):
            for k, builder in builders.items():
                right = None if row.truth_rank is None else float(row.truth_rank <= k)
                builder.add(row.position, row.name, right, row.truth_label or "")
        return [builder.summary() for builder in builders.values()]

    def _row(self, case: Case, logits: Tensor) -> AccuracyRow:
        likeliest_first = logits.argsort(descending=True, stable=True).tolist()
        prediction = self.served.prediction(logits, likeliest_first[0])
        assert case.item.truth is not None
        truth = min(case.item.truths, key=likeliest_first.index)
        fields = image_fields(case.position, case.item, self.served.labels, [prediction])
        fields.update(truth=truth, truth_label=self.served.labels[truth])
        return AccuracyRow(truth_rank=likeliest_first.index(truth) + 1, **fields)
