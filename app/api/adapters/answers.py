"""What both protocols answer for an instance."""

import threading
from dataclasses import dataclass

import numpy as np
from pydantic_core import to_json
from torch import Tensor

from gradsight.app.api.adapters.instances import Instance
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import Question
from gradsight.app.options.checking import checked
from gradsight.app.service.predictions import NOT_FINITE_OUTPUT, output_for
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.explain.geometry import Frame

TopClasses = dict[str, float | None]
Attribution = list[list[list[float]]]
_PICTURES = "This protocol has no place for a volume's geometry; use /v1/predict or /v1/saliency"
_PROTOCOLS = "This route answers with classes; use /v1/predict and /v1/saliency"
_TORCHSERVES = {"method": "integrated_gradients", "params": {"steps": 15, "baseline": "zero"}}


@dataclass(frozen=True)
class InstanceResult:
    top: TopClasses
    warnings: list[str]
    attribution: Tensor | None = None
    target: int | None = None

    def attribution_json(self) -> bytes:
        assert self.attribution is not None
        return to_json(self.attribution.tolist())


def attribution_request(served: ServedModel, target: str | int | None = None) -> SaliencyRequest:
    served.require_classifier(_PROTOCOLS)
    served.require_pictures(_PICTURES)
    return SaliencyRequest(served, checked(Question, {**_TORCHSERVES, "target": target}))


def predicted(
    served: ServedModel, instance: Instance, abandoned: threading.Event
) -> InstanceResult:
    tensor, assumed = _prepared(served, instance)
    logits = output_for(served, tensor, abandoned)
    doubts = [] if logits.isfinite().all() else [NOT_FINITE_OUTPUT]
    return InstanceResult(_top(served, logits), [*assumed, *doubts])


def explained(
    served: ServedModel, instance: Instance, abandoned: threading.Event
) -> InstanceResult:
    tensor, assumed = _prepared(served, instance)
    request = attribution_request(served, instance.target)
    subject = served.classifier.subject(request.ask, Frame.plain(*tensor.shape[1:]))
    result, row = request.explain(tensor, subject, abandoned)
    assert result.attributions is not None
    if not np.isfinite(result.attributions[row].numpy()).all():  # JSON has no way to say it.
        raise UserError("The attribution is not finite; run `gradsight check` on the model.")
    return InstanceResult(
        _top(served, result.logits[row]),
        list(dict.fromkeys([*assumed, *result.remarks[row].warnings])),
        result.attributions[row],
        int(result.weights[row].argmax()),
    )


def _prepared(served: ServedModel, instance: Instance) -> tuple[Tensor, list[str]]:
    served.require_classifier(_PROTOCOLS)
    served.require_images_alone("This route takes only images; use /v1/predict and /v1/saliency")
    served.require_pictures(_PICTURES)
    if isinstance(instance.image, Tensor):
        return instance.image, list(served.warnings)
    prepared = served.reader.prepare(instance.image)
    return prepared.tensor, [*served.warnings, *prepared.warnings]


def _top(served: ServedModel, logits: Tensor) -> TopClasses:
    """Two classes may share a label, as ImageNet's cranes do, and a key cannot be there twice."""
    top: TopClasses = {}
    for found in served.classifier.outcome(logits).found:
        label = f"{found.label} (index:{found.index})" if found.label in top else found.label
        top[label] = found.probability
    return top
