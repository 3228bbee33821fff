"""A served model's description, as `/v1/models/NAME` gives it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from gradsight.app.options.analyses import Sign
from gradsight.app.settings import Task
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.inputs.spec import InputSpec

ImageKind = Literal["pictures", "bands", "scans", "clips"]


class PrecisionPlan(BaseModel):
    requested: str
    plan: str
    error: float | None = Field(
        description="The input gradient's median relative L2 distance from float64."
    )


class Layers(BaseModel):
    default: str | None = Field(description="The layer that CAM methods use unless given one.")
    usable: list[str]


class TileSupport(BaseModel):
    size: tuple[int, int] | None = Field(default=None, description="A tile's width and height.")
    refusal: str | None = Field(
        default=None, description="Why `tiles` does not apply, if it does not."
    )


class ModelCard(BaseModel):
    name: str
    ready: bool
    arch: str | None
    sha256: str = Field(description="Of the weights' names, shapes and values.")
    identity: str = Field(
        description="Of the weights, architecture, preprocessing, activation and labels."
    )
    task: Task = "classification"
    asks: list[str] = Field([], description="The fields that say what its map is to explain.")
    takes: ImageKind = Field("pictures", description="What kind of image it takes.")
    input: InputSpec
    inputs: dict[str, FurtherInput] = Field(
        {}, description="The network's further inputs.", exclude_if=lambda inputs: not inputs
    )
    activation: str
    labels: list[str]
    aliases: list[list[str]] = Field([], description="Each class's further names, if any has some.")
    background: int | None = Field(None, description="A segmenter's background class, if any.")
    scored_sign: Sign | None = Field(
        None, description="The sign of maps that are scored with none given, if not each method's."
    )
    device: str
    precision: PrecisionPlan
    layers: Layers
    tiles: TileSupport = TileSupport()
    notes: list[str] = Field(description="What was chosen or assumed in loading the model.")
    warnings: list[str] = Field([], description="What casts doubt on all of the model's answers.")
    loaded_at: datetime | None = Field(None, description="When these weights began to serve.")
    reload_error: str | None = Field(
        None, description="Why the model's files, which have changed since then, were refused."
    )
