"""What users ask about an image, and how that is checked against a model's task."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic_core import from_json
from torch import Tensor
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.service.predictions import Predictions, Vector, output_for
from gradsight.app.service.served import ServedModel
from gradsight.explain import Sign
from gradsight.explain.geometry import PixelBox
from gradsight.models import Labels
from gradsight.models.tasks.base import ResolvedQuestion, checked_box

Seed = Annotated[
    int, Field(ge=0, lt=2**63, description="With the image's content, fixes all randomness.")
]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
_TEXT = WithJsonSchema({"type": "string"})


def _box(given: Any) -> PixelBox | None:
    """A form or a flag gives the four numbers as text, with or without brackets."""
    if isinstance(given, str):
        given = given.strip().removeprefix("[").removesuffix("]").split(",")
    return None if given is None else checked_box(given)


OptionalBox = Annotated[Annotated[PixelBox, _TEXT] | None, BeforeValidator(_box)]


class SavedVector(TypedDict):
    """A vector, with the digest of the weights that gave it."""

    vector: list[float]
    sha256: str


def _reference(given: Any) -> bytes | list[float] | SavedVector | None:
    """A vector, or else the bytes of an image file."""
    if isinstance(given, Path) or (isinstance(given, str) and not given.lstrip().startswith("[")):
        given = as_file(given)  # It may hold an image or JSON.
    if isinstance(given, Predictions):
        given = given.vector or ()
    elif isinstance(given, str) or (
        isinstance(given, bytes) and given.lstrip().startswith((b"[", b"{"))
    ):
        given = from_json(given)
    sha256 = given.sha256 if isinstance(given, Vector) else None
    if isinstance(given, Mapping):  # A saved answer of /v1/predict.
        sha256, given = given.get("sha256"), given.get("vector")
        given = () if given is None else given
    if isinstance(given, np.ndarray | Tensor) and given.squeeze().ndim == 1:
        given = given.flatten().tolist()
    if not isinstance(given, list | tuple):
        return None if given is None else as_file(given)
    if not given or not all(map(_is_finite_number, given)):
        raise ValueError("give an image, or a vector as a flat list of finite numbers")
    vector = [float(n) for n in given]
    return SavedVector(vector=vector, sha256=sha256) if sha256 else vector


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and abs(cast(float, value)) < 1e300  # No huge integer.


def _is_unset(value: object) -> bool:
    return value is None


class TaskQuestion(BaseModel):
    """The fields that only some tasks have. Unset ones are not stored, as before there were any."""

    box: OptionalBox = Field(
        None,
        description="For a segmenter: [left, top, right, bottom] in the upright image's pixels. "
        "If left out, the pixels that are predicted as the target.",
        exclude_if=_is_unset,
    )
    detection: int | None = Field(
        None,
        ge=0,
        description="For a detector: a place in its predictions, from 0. The best if left out.",
        exclude_if=_is_unset,
    )
    reference: Annotated[bytes | list[float] | SavedVector | None, BeforeValidator(_reference)] = (
        Field(
            None,
            description="For an embedding: the image to compare with, or as JSON its vector or "
            "its answer from /v1/predict.",
            exclude_if=_is_unset,
        )
    )


class Question(TaskQuestion):
    """What to ask about an image. Classes are indices or labels."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str = Field("auto", description="A name from /v1/methods; `auto` picks one.")
    params: dict[str, Any] | None = Field(None, description="The method's parameters, as JSON.")
    target: str | int | None = Field(
        None, description="The class or the output to explain; the prediction if left out."
    )
    versus: str | int | None = Field(None, description="Explain the target minus this class.")
    weights: dict[str | int, Weight] | None = Field(
        None, description="Explain a weighted sum of classes: JSON, from class to weight."
    )
    sign: Sign | None = Field(None, description="The method's own if left out.")
    seed: Seed = 0


def resolved(served: ServedModel, question: TaskQuestion) -> tuple[ResolvedQuestion, list[str]]:
    """The question in the model's own terms, and warnings about a reference image.

    It takes whichever fields of `ResolvedQuestion` the options have. A reference image waits for
    the device's thread, so this cannot be called from there.
    """
    task, labels, warnings = served.model.task_handler, served.labels, list[str]()
    names = [each.name for each in fields(ResolvedQuestion)]
    given = {name: value for name, value in question if name in names and value is not None}
    task.check_asks(given)
    for name in given.keys() & {"target", "versus"}:
        given[name] = labels.resolve(given[name])
    if "weights" in given:
        given["weights"] = _weights(given["weights"], labels)
    if isinstance(question.reference, bytes):
        given["reference"], warnings = _vector_of(served, question.reference)
    elif question.reference is not None:
        given["reference"] = torch.tensor(_numbers(served, question.reference), dtype=torch.float64)
    task.check(ask := ResolvedQuestion(**given))
    return ask, warnings


def spelled_reference(ask: ResolvedQuestion) -> dict[str, list[float]]:
    """A run stores its reference as a vector, so that any process can continue it."""
    return {} if ask.reference is None else {"reference": ask.reference.tolist()}


def _numbers(served: ServedModel, reference: list[float] | SavedVector) -> list[float]:
    if isinstance(reference, list):
        return reference
    if reference["sha256"] != served.model.sha256:
        raise UserError(
            f"reference is a vector of another model than {served.name}, whose sha256 differs. "
            "Give the image itself, or predict it again with this model."
        )
    return reference["vector"]


def _vector_of(served: ServedModel, image: bytes) -> tuple[Tensor, list[str]]:
    try:
        prepared = served.reader.prepare(image)
    except UserError as error:
        raise type(error)(f"reference: {error}") from error
    vector = output_for(served, prepared.tensor).cpu().double()
    return vector, [f"reference: {warning}" for warning in prepared.warnings]


def _weights(given: Mapping[str | int, float], labels: Labels) -> dict[int, float]:
    weights = {labels.resolve(name): weight for name, weight in given.items()}
    if len(weights) < len(given):
        raise UserError("weights names one class twice; give each class one weight.")
    if not any(np.float32(weight) for weight in weights.values()):
        raise UserError("weights are all zero; give some class another weight.")
    return weights
