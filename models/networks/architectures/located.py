"""torchvision's detectors and segmenters. Neither is ever asked to download weights."""

from collections.abc import Collection
from functools import cache
from typing import Any

from torch import nn

from gradsight.models.errors import as_model_error
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import Guess
from gradsight.models.networks.architectures.request import BuildRequest
from gradsight.models.parts import TaskName
from gradsight.models.remarks import Remark

_SEGMENTED_SIDES = (520, 2080)  # The published weights' shorter side, and a limit for the longer.
# With their published COCO weights, torchvision gives these an eps of 0 in every batch norm.
_EPS_OF_ZERO = (
    "fasterrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
)
_EPS = "batch_norm_eps"


@cache
def names() -> dict[str, TaskName]:
    from torchvision import models

    found: dict[str, TaskName] = dict.fromkeys(models.list_models(models.detection), "detection")
    return found | dict.fromkeys(models.list_models(models.segmentation), "segmentation")


def build(request: BuildRequest) -> tuple[nn.Module, InputSpec]:
    """The spec is a segmenter's. A detector's own is read from the network later."""
    from torchvision import models

    advice = "Check any [arch_args] in the manifest."
    with as_model_error(f"torchvision cannot build {request.name}", advice):
        network: nn.Module = models.get_model(request.name, weights=None, **options(request))
        for layer in network.modules():
            if _EPS in request.options and isinstance(layer, nn.BatchNorm2d):
                layer.eps = max(request.options[_EPS], 1e-20)  # torch refuses an eps of 0.
    return network, InputSpec(_SEGMENTED_SIDES, resize="fit")


def options(request: BuildRequest) -> dict[str, Any]:
    given = {name: value for name, value in request.options.items() if name != _EPS}
    return {"num_classes": request.classes, "weights_backbone": None, **given}


def implied_options(name: str, tensors: Collection[str]) -> dict[str, Any]:
    """A segmenter that was trained with an auxiliary head has that head's weights."""
    has_head = name in names() and any("aux_classifier." in key for key in tensors)
    return {"aux_loss": True} if has_head else {}


def notes(name: str, arguments: Collection[str]) -> list[Remark]:
    """Say which of a detector's settings are the stock ones, since a state dict records none."""
    if names().get(name) != "detection":
        return []
    # An SSD's size is part of its architecture.
    sizes = [] if name.startswith("ssd") else ["min_size", "max_size"]
    keys = [*sizes, "image_mean", "image_std", *([_EPS] if name in _EPS_OF_ZERO else [])]
    anchors = "The anchors are guessed to be the stock ones; build any others in a net.py."
    missing = [key for key in keys if key not in arguments]
    if not missing:
        return [Remark.note(anchors)]
    doubt = (
        f"The detector's preprocessing is a guess: its {', '.join(missing)} are the stock ones, "
        "since a checkpoint does not record them. State them under [arch_args] in a manifest."
    )
    if _EPS in missing:
        doubt += f" {_EPS} is 0 if it began as torchvision's COCO weights, and otherwise 1e-5."
    return [Guess.warning(f"{doubt} {anchors}")]
