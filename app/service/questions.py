"""How what users ask about an image is checked against a model's task."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from gradsight.app.errors import UserError
from gradsight.app.options.analyses import SubjectOptions
from gradsight.app.service.predictions import compared_vector
from gradsight.app.service.served import ServedModel
from gradsight.models import Labels
from gradsight.models.tasks.base import ResolvedQuestion, checked_box


def resolved(served: ServedModel, question: SubjectOptions) -> tuple[ResolvedQuestion, list[str]]:
    """Give the question in the model's own terms, and warnings about a reference image.

    That image, or a text, waits for the device's thread, so this cannot be called from there.
    """
    task, labels, warnings = served.model.task_handler, served.labels, list[str]()
    names = ["text", *(each.name for each in fields(ResolvedQuestion))]
    given: dict[str, Any] = {
        name: value for name, value in question.items() if name in names and value is not None
    }
    task.check_asks(given)
    for name in given.keys() & {"target", "versus"}:
        given[name] = labels.resolve(given[name])
    if "weights" in given:
        given["weights"] = _weights(given["weights"], labels)
    if "box" in given:
        given["box"] = checked_box(given["box"])
    if given.keys() & {"reference", "text"}:
        text = given.pop("text", None)
        given["reference"], warnings = compared_vector(served, given.get("reference"), text)
    task.check(ask := ResolvedQuestion(**given))
    return ask, warnings


def spelled_reference(ask: ResolvedQuestion, given: SubjectOptions) -> dict[str, list[float]]:
    """A run stores its reference as a vector, so that any process can continue it. A text stays."""
    if ask.reference is None or given.get("text"):
        return {}
    return {"reference": ask.reference.tolist()}


def _weights(given: Mapping[str | int, float], labels: Labels) -> dict[int, float]:
    weights = {labels.resolve(name): weight for name, weight in given.items()}
    if len(weights) < len(given):
        raise UserError("weights names one class twice; give each class one weight.")
    if not any(np.float32(weight) for weight in weights.values()):
        raise UserError("weights are all zero; give some class another weight.")
    return weights
