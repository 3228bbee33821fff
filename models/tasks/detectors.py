"""The two forms in which detectors answer: a list of detections, or a score for each query."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.outputs.parts import parts_of
from gradsight.models.outputs.trial import Reading
from gradsight.models.parts import Activation

# torchvision resizes by itself, so a picture is passed as it is, up to twice its usual size.
_LARGEST_PASSED = (1600, 2666)


class Candidates(NamedTuple):
    """One image's objects, before any threshold of ours. Only `scores` has a gradient."""

    scores: Tensor  #: (Q,), from 0 to 1.
    classes: Tensor  #: (Q,).
    boxes: Tensor  #: (Q, 4): left, top, right and bottom in the input's pixels.


@dataclass(frozen=True)
class Listed:
    """Reads torchvision's form: for each image, a dict of `boxes`, `scores` and `labels`."""

    reading: Reading

    @staticmethod
    def fits(output: object) -> bool:
        keys = {"boxes", "scores", "labels"}
        return (
            isinstance(output, list | tuple)
            and bool(output)
            and all(isinstance(each, Mapping) and keys <= each.keys() for each in output)
        )

    def __call__(self, network: nn.Module, images: Tensor) -> list[Candidates]:
        output: Any = self.reading.call(network, images)
        return [
            Candidates(each["scores"], each["labels"], each["boxes"].detach().reshape(-1, 4))
            for each in output
        ]


@dataclass(frozen=True)
class Queried:
    """Reads DETR's form: `logits` and `pred_boxes` for each query.

    With a softmax, the last logit is "no object" and a query is of its likeliest other class. With
    a sigmoid, the best pairs of a query and a class count, as many as there are queries.
    """

    reading: Reading
    activation: Activation

    @staticmethod
    def parts(output: object) -> tuple[Tensor, Tensor] | None:
        parts = parts_of(output)
        logits, boxes = parts.get("logits", parts.get("pred_logits")), parts.get("pred_boxes")
        return None if logits is None or boxes is None else (logits, boxes)

    def __call__(self, network: nn.Module, images: Tensor) -> list[Candidates]:
        parts = self.parts(self.reading.call(network, images))
        assert parts is not None
        logits, (centres, sides) = parts[0], parts[1].detach().chunk(2, -1)
        height, width = images.shape[2:]
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], -1)
        boxes = boxes * boxes.new_tensor([width, height, width, height])
        return [self._of_one(*pair) for pair in zip(logits, boxes, strict=True)]

    def _of_one(self, logits: Tensor, boxes: Tensor) -> Candidates:
        if self.activation == "softmax":
            classes = logits.detach()[:, :-1].argmax(1)
            return Candidates(logits.softmax(1).gather(1, classes[:, None])[:, 0], classes, boxes)
        best, count = logits.detach().flatten().topk(len(logits)).indices, logits.shape[1]
        return Candidates(logits.flatten()[best].sigmoid(), best % count, boxes[best // count])


def no_detector(output: object) -> ModelError:
    return ModelError(
        f"The network returns a {type(output).__name__}, in which no detections were found. Return "
        "a list with a dict of boxes, scores and labels for each image, as torchvision does; a "
        "dict of logits and pred_boxes, as DETR does; or a tensor of shape (N, 4 + classes, "
        "anchors) or (N, detections, 6), as YOLO does."
    )


def torchvision_in(network: nn.Module) -> Any:
    """The torchvision detector that `network` is or holds, as a training wrapper does, or None."""
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    for layer in network.modules():
        if isinstance(getattr(layer, "transform", None), GeneralizedRCNNTransform):
            return layer
    return None


def torchvision_input(network: nn.Module) -> InputSpec | None:
    """For a torchvision detector, which normalises and resizes its input itself.

    It is a guess where a wrapper comes first, which may do anything to the input.
    """
    if (detector := torchvision_in(network)) is None:
        return None
    transform, (shorter, longer) = detector.transform, _LARGEST_PASSED
    size = max(shorter, transform.min_size[-1]), max(longer, transform.max_size)
    channels = len(transform.image_mean)
    return InputSpec(size, channels, (0,), (1,), resize="limit", guessed=detector is not network)


def normalises_twice(network: nn.Module, spec: InputSpec) -> bool:
    """Whether both `spec` and a torchvision detector's own transform subtract a mean."""
    detector = torchvision_in(network)
    return detector is not None and any(spec.mean) and any(detector.transform.image_mean)


def torchvision_classes(network: nn.Module) -> int | None:
    """How many classes a torchvision detector has, the background included."""
    layers = dict((torchvision_in(network) or network).named_modules())
    if predictor := layers.get("roi_heads.box_predictor.cls_score"):
        return getattr(predictor, "out_features", None)
    head = layers.get("head.classification_head")
    return getattr(head, "num_classes", getattr(head, "num_columns", None))


def has_proposals(network: nn.Module) -> bool:
    from torchvision.models.detection.rpn import RegionProposalNetwork

    return any(isinstance(layer, RegionProposalNetwork) for layer in network.modules())


def coco_names() -> list[str]:
    """COCO's 91 classes, in the numbering of torchvision's detectors."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    return list(FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"])
