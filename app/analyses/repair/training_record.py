"""The record of what a repair tried and trained. Fields may be added, but never changed."""

from typing import Literal

from pydantic import BaseModel, Field

from gradsight.app.analyses.findings.record import Figure

Layers = Literal["last_layer", "later_stages", "all_layers"]


class Attempt(BaseModel):
    """The best model of one depth, on the images that chose it. So its figures are hopeful."""

    layers: Layers
    loss: Figure = Field(description="The mean cross-entropy of each image's worst view.")
    strength: float = Field(description="The weight of the penalty on a pair's difference.")
    restraint: float | None = Field(default=None, description="That on the last layer's size.")
    epochs: int | None = Field(default=None, description="With gradient descent, until its best.")
    shortfall: str | None = Field(default=None, description="Why it is not enough, if it is not.")


class Training(BaseModel):
    layers: Layers | None = Field(
        default=None, description="What was trained, if there is a model."
    )
    reason: str = Field(description="Why so much was trained, or why there is no model.")
    parameters: list[str] = Field(default=[], description="The trained keys of the state_dict.")
    attempts: list[Attempt] = []
    kept_classes: int = Field(
        default=0, description="Those with too few images to teach, whose answers are kept."
    )
