"""What transformers' `problem_type` says of a head, whichever library builds the network."""

from dataclasses import replace

from gradsight.models.files.manifest import Manifest
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark

_NO_CLASSIFIER = Remark.warning(
    "The model was trained for regression, so its probabilities mean little."
)


def with_problem_type(parts: ModelParts, problem_type: object, manifest: Manifest) -> ModelParts:
    """Give a head the task or the activation that it was trained with."""
    if parts.task is not None or manifest.task == "embedding":
        return parts
    if problem_type == "multi_label_classification":
        return replace(parts, activation="sigmoid")
    if problem_type == "regression":
        doubts = [_NO_CLASSIFIER] if manifest.task == "classification" else []
        return replace(parts, task="regression", notes=[*parts.notes, *doubts])
    return parts
