"""What every row of every analysis says about its image."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, Field

from gradsight.app.datasets import Item
from gradsight.app.datasets.input_values import shown_values


class ImageRow(BaseModel):
    """An analysis adds its own fields, each with a default. A new one goes last."""

    #: The columns of `results.csv` that come before the others.
    first_columns: ClassVar[tuple[str, ...]] = ()

    position: int = Field(description="The image's place in the batch, from 0.")
    name: str
    error: str | None = Field(None, description="Why it was skipped, or failed.")
    status: Literal["ok", "skipped", "failed"] = Field(
        default_factory=lambda row: "failed" if row.get("error") else "ok"
    )
    truth: int | None = Field(
        default=None,
        description="The true class's index. Of several, it is any that was predicted.",
    )
    truth_label: str | None = None
    predicted: int | None = Field(default=None, description="The predicted class's index.")
    predicted_label: str | None = None
    probability: float | None = Field(None, description="Of the predicted class.")
    input_values: dict[str, Any] | None = Field(
        None, description="Of a model's further inputs.", exclude_if=lambda values: not values
    )

    @classmethod
    def columns(cls) -> list[str]:
        """List the columns of `results.csv`."""
        last = ["position", "status"]
        fields = [field for field in cls.model_fields if field not in last + cls.input_columns()]
        return list(dict.fromkeys([*cls.first_columns, *fields, *last]))

    @classmethod
    def input_columns(cls) -> list[str]:
        """List the columns that follow those, for a model with further inputs."""
        return [name for name in ("input_values", "inputs") if name in cls.model_fields]


class PredictedClass(Protocol):
    @property
    def index(self) -> int: ...
    @property
    def label(self) -> str: ...
    @property
    def probability(self) -> float | None: ...


def image_fields(
    position: int, item: Item, labels: Sequence[str], predictions: Sequence[PredictedClass] = ()
) -> dict[str, Any]:
    """Fill in the fields of `ImageRow`, from any predictions with the likeliest first."""
    fields: dict[str, Any] = {"position": position, "name": item.name}
    if item.inputs:
        fields["input_values"] = shown_values(item.inputs)
    truth = item.truth
    if predictions:
        best = predictions[0]
        fields.update(
            predicted=best.index, predicted_label=best.label, probability=best.probability
        )
        truth = item.truth_for(best.index)
    if truth is not None:
        fields.update(truth=truth, truth_label=labels[truth])
    return fields
