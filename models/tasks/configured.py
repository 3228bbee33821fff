"""What a transformers network's configuration says of its outputs, wherever it was built."""

from typing import Any

from torch import nn

from gradsight.models.labels import Labels
from gradsight.models.labels.files import names_from
from gradsight.models.labels.imagenet import readable_labels
from gradsight.models.parts import Activation, TaskName
from gradsight.models.remarks import Remark

MULTI_LABEL = "multi_label_classification"
_NO_CLASSIFIER = Remark.warning(
    "The model was trained for regression, so its probabilities mean little."
)


def configured_labels(network: nn.Module) -> Labels | None:
    """Read `id2label`, unless it holds only transformers' placeholders."""
    id2label = getattr(_config(network), "id2label", None)
    names = names_from(id2label) if id2label else []
    unnamed = names == [f"LABEL_{index}" for index in range(len(names))]
    return None if unnamed else readable_labels(names)


def problem_type_of(network: nn.Module) -> object:
    return getattr(_config(network), "problem_type", None)


def as_trained(
    problem_type: object, task: TaskName | None, activation: Activation | None
) -> tuple[TaskName | None, Activation | None, list[Remark]]:
    """Fill in the task or the activation that a `problem_type` implies, where none is stated."""
    if problem_type == "regression":
        return (
            task or "regression",
            activation,
            [_NO_CLASSIFIER] if task == "classification" else [],
        )
    if problem_type == MULTI_LABEL and task in (None, "classification"):
        return task, activation or "sigmoid", []
    return task, activation, []


def _config(network: nn.Module) -> Any:
    """Find the configuration of the network, or of the one that it wraps without adding weights."""
    config = getattr(network, "config", None)
    if hasattr(config, "id2label"):
        return config
    weighted = [child for child in network.children() if list(child.parameters())]
    only_wraps = len(weighted) == 1 and not list(network.parameters(recurse=False))
    return _config(weighted[0]) if only_wraps else None
