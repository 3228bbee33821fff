"""What one pass learns of each image: its prediction, where it is pushed, and its properties."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from gradsight.app.analyses.findings.properties import properties_for
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.runs.analysis import Case, ImageResult
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch
from gradsight.explain.cues.features import Depths
from gradsight.explain.cues.interventions import ClassScore
from gradsight.explain.cues.properties import Pixels
from gradsight.explain.geometry import Region
from gradsight.models.inputs.normalisation import as_pixels


class DiscoveryRow(ImageRow):
    warnings: list[str] = Field(default_factory=list)


class Seen(BaseModel):
    """Evaluations store these, so a new field needs a default."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    position: int
    sha256: str | None = None
    size: tuple[int, int] = (0, 0)
    region: Region | None = None
    pushes: bytes = b""  #: Every depth's cells toward the image's class, as little-endian float16.
    properties: dict[str, float] = {}

    def push_cells(self) -> Tensor:
        cells = np.frombuffer(self.pushes, "<f2").astype(np.float32)
        return torch.tensor(cells).nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class MeasuredCase(Case):
    sha256: str | None
    properties: dict[str, float]


def load(served: ServedModel, position: int, item: Item) -> MeasuredCase:
    sha256 = file_digest(item)  # It comes first, so that a stage notices any change from here on.
    picture, prepared = served.reader.preview(item.source)
    item.boxes_on(prepared.size)  # Boxes that do not fit fail this image now, and not a stage.
    pixels = {False: input_pixels(served, prepared.tensor), True: _unit_pixels(picture)}
    known = properties_for(served.model.input)
    properties = {each.name: each.measure(pixels[each.lost_in_resizing]) for each in known}
    return MeasuredCase(position, item, prepared, sha256, properties)


def measure(
    served: ServedModel, depths: Depths | None, cases: Sequence[Case], batch: Batch
) -> list[ImageResult]:
    logits = batch.logits(depths)
    predicted = logits.argmax(1).tolist()
    pushes = torch.zeros(len(cases), 0)
    if depths:
        classes = [
            p if c.item.truth is None else c.item.truth
            for c, p in zip(cases, predicted, strict=True)
        ]
        pushes = pushes_toward(served, depths, batch, classes)
    results = []
    for row, case in enumerate(cases):
        assert isinstance(case, MeasuredCase)
        prediction = served.prediction(logits[row], predicted[row])
        fields = image_fields(case.position, case.item, served.labels, [prediction])
        about = DiscoveryRow(warnings=list(case.prepared.warnings), **fields)
        seen = Seen(
            position=case.position,
            sha256=case.sha256,
            size=case.prepared.size,
            region=case.prepared.region,
            pushes=pushes[row].half().numpy().astype("<f2").tobytes(),
            properties=case.properties,
        )
        results.append(ImageResult([about], seen))
    return results


def pushes_toward(
    served: ServedModel, depths: Depths, batch: Batch, classes: Sequence[int]
) -> Tensor:
    """The (N, cells) pushes of each image toward its entry of `classes`."""
    rows = zip(classes, batch.logits(depths).split(1), strict=True)
    weights = torch.cat([score_of(served, index).weights(row) for index, row in rows])
    return batch.gradient(weights, depths).cpu()


def score_of(served: ServedModel, index: int) -> ClassScore:
    return ClassScore(index, independent=served.model.activation == "sigmoid")


def input_pixels(served: ServedModel, tensor: Tensor) -> Pixels:
    return as_pixels(tensor.numpy(), served.model.input)


def picture_pixels(served: ServedModel, item: Item) -> Pixels:
    return _unit_pixels(served.reader.preview(item.source)[0])


def _unit_pixels(picture: Image.Image) -> Pixels:
    return np.asarray(picture, np.float32) / np.float32(255)
