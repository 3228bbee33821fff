"""Architectures from timm and torchvision. Neither is ever asked to download weights."""

from collections.abc import Collection
from functools import cache
from typing import Any

from torch import nn

from gradsight.models.errors import ModelError, as_model_error, suggestion
from gradsight.models.files.formats import SavedLayer
from gradsight.models.inputs.spec import InputSpec, crop_fraction, for_channels
from gradsight.models.inputs.stated import Guess, adjusted
from gradsight.models.inputs.timm_config import timm_input
from gradsight.models.networks.architectures.request import BuildRequest
from gradsight.models.parts import TaskName
from gradsight.models.remarks import Remark

_CHECK_OPTIONS = "Check the name, and any [arch_args] and size in the manifest."
_SEGMENTED_SIDES = (520, 2080)  # The published weights' shorter side, and a limit for the longer.
# With their published COCO weights, torchvision gives these an eps of 0 in every batch norm.
_EPS_OF_ZERO = (
    "fasterrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
)
_EPS = "batch_norm_eps"


def from_timm(request: BuildRequest) -> tuple[nn.Module, InputSpec]:
    import timm

    if not timm.is_model(request.name):
        hint = suggestion(request.name, timm.list_models()) or " See timm.list_models()."
        raise ModelError(f"timm has no architecture {request.name!r}.{hint}")
    with as_model_error(f"timm cannot build {request.name}", _CHECK_OPTIONS):
        network = timm.create_model(request.name, pretrained=False, **_timm_options(request))
    return network, adjusted(timm_input(network), {"channels": request.channels})


def from_torchvision(request: BuildRequest) -> tuple[nn.Module, InputSpec]:
    from torchvision import models

    name, known = request.name, [*models.list_models(models), *tasks()]
    if name not in known:
        hint = suggestion(name, known) or " See torchvision.models.list_models()."
        raise ModelError(f"torchvision has no classifier, detector or segmenter {name!r}.{hint}")
    options = _torchvision_options(request)
    with as_model_error(f"torchvision cannot build {name}", _CHECK_OPTIONS):
        network: nn.Module = models.get_model(name, weights=None, **options)
        for layer in network.modules():
            if _EPS in request.options and isinstance(layer, nn.BatchNorm2d):
                layer.eps = max(request.options[_EPS], 1e-20)  # torch refuses an eps of 0.
    if name in tasks():  # A detector's own spec is read from the network later.
        return network, adjusted(
            InputSpec(_SEGMENTED_SIDES, resize="fit"), {"channels": request.channels}
        )
    usual = models.get_model_weights(name).DEFAULT.transforms()
    side = options.get("image_size", usual.crop_size[0])
    spec = InputSpec(
        size=(side, side),
        channels=request.channels,
        mean=for_channels(tuple(usual.mean), request.channels),
        std=for_channels(tuple(usual.std), request.channels),
        crop_fraction=crop_fraction(usual.crop_size[0], usual.resize_size[0]),
        interpolation=usual.interpolation.value,
    )
    _set_stem_channels(network, request.channels)
    return network, spec


@cache
def tasks() -> dict[str, TaskName]:
    """Give the task of each of torchvision's detectors and segmenters, by its name."""
    from torchvision import models

    found: dict[str, TaskName] = dict.fromkeys(models.list_models(models.detection), "detection")
    return found | dict.fromkeys(models.list_models(models.segmentation), "segmentation")


def detector_notes(name: str, arguments: Collection[str]) -> list[Remark]:
    """Say which of a detector's settings are the stock ones, since a state dict records none."""
    if tasks().get(name) != "detection":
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


def has_architecture(family: str, name: str) -> bool:
    import timm
    from torchvision import models

    return bool(timm.is_model(name)) if family == "timm" else name in models.list_models()


def call_for(family: str, request: BuildRequest) -> str:
    """The Python expression that builds the same network, but for torchvision's other channels."""
    if family == "timm":
        function, options = "timm.create_model", _timm_options(request)
    else:
        function, options = "torchvision.models.get_model", _torchvision_options(request)
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    return f'{function}("{request.name}"{arguments})'


def family_of(kind: str) -> str | None:
    """The library whose collection of architectures has a class of this dotted name."""
    family, *rest = kind.split(".")
    return family if family in ("timm", "torchvision") and rest[:1] == ["models"] else None


def options_shown(name: str, tensors: Collection[str], saved: SavedLayer | None) -> dict[str, Any]:
    """Find the options that a file shows: an auxiliary head's weights, or a pickled attribute."""
    if name in tasks() and any("aux_classifier." in key for key in tensors):
        return {"aux_loss": True}
    for _, layer in saved.named_layers() if saved else ():
        if "transform_input" in layer.settings:
            return {"transform_input": bool(layer.settings["transform_input"])}
    return {}


def _timm_options(request: BuildRequest) -> dict[str, Any]:
    import timm

    options: dict[str, Any] = {"num_classes": request.classes, "in_chans": request.channels}
    config = timm.get_pretrained_cfg(request.name)
    if request.size and config and config.fixed_input_size:
        height, width = request.size
        options["img_size"] = height if height == width else request.size
    return options | {**request.options}


def _torchvision_options(request: BuildRequest) -> dict[str, Any]:
    options: dict[str, Any] = {"num_classes": request.classes}
    if request.name in tasks():
        given = {name: value for name, value in request.options.items() if name != _EPS}
        return options | {"weights_backbone": None} | given
    if request.name.startswith("vit_"):
        options["image_size"] = request.size[0] if request.size else 224
    if request.name in ("googlenet", "inception_v3"):
        if "transform_input" not in request.options:
            raise ModelError(
                f"torchvision's {request.name} rescales its input only when made from pretrained "
                "weights, and a checkpoint does not record that. In a manifest, put "
                "transform_input = true (fine-tuned) or false (trained from scratch) under "
                "[arch_args]."
            )
        options |= {"aux_logits": False, "init_weights": False}
    return options | {**request.options}


def check_channels(network: Any, channels: int) -> None:
    """Raise unless a detector, which normalises its own input, has a mean for each channel."""
    if hasattr(network, "transform") and len(network.transform.image_mean) != channels:
        example = [0.5] * channels
        raise ModelError(
            f"The detector's first layer takes {channels}-channel images, and a checkpoint does "
            "not record how they were normalised. In a manifest, state that under [arch_args], as "
            f"in image_mean = {example} and image_std = {example}."
        )


def _set_stem_channels(network: nn.Module, channels: int) -> None:
    """Resize the first convolution, as torchvision's users do, since it has no option for this."""
    stem = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if stem.in_channels != channels:
        stem.in_channels = channels
        stem.weight = nn.Parameter(
            stem.weight.new_zeros(stem.out_channels, channels, *stem.kernel_size)
        )
