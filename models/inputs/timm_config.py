"""Read the `pretrained_cfg` that every timm network carries, without importing timm."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from gradsight.models.inputs.spec import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    InputSpec,
    Resize,
    for_channels,
)
from gradsight.models.labels import Labels
from gradsight.models.labels.files import names_from
from gradsight.models.labels.imagenet import imagenet_labels, readable_labels

_RESIZES: dict[object, Resize] = {"squash": "squash", "border": "pad"}


def is_timm(network: nn.Module) -> bool:
    return isinstance(getattr(network, "pretrained_cfg", None), Mapping)


def timm_input(network: nn.Module) -> InputSpec:
    """The evaluation preprocessing, with timm's own defaults for what the configuration omits.

    The configuration describes the published weights, so the network's own channels and fixed
    size come first: it may have been built with another `in_chans` or `img_size`.
    """
    config = _config(network)
    channels, *size = config.get("input_size") or (3, 224, 224)
    channels = getattr(network, "in_chans", None) or stem_channels(network) or channels
    if config.get("fixed_input_size"):
        size = getattr(getattr(network, "patch_embed", None), "img_size", None) or size
    return InputSpec(
        size=(size[0], size[1]),
        channels=channels,
        mean=for_channels(tuple(config.get("mean") or IMAGENET_MEAN), channels),
        std=for_channels(tuple(config.get("std") or IMAGENET_STD), channels),
        resize=_RESIZES.get(config.get("crop_mode"), "crop"),
        crop_fraction=config.get("crop_pct") or 0.875,
        interpolation=config.get("interpolation") or "bicubic",
    )


def timm_labels(network: nn.Module) -> Labels | None:
    """The configuration's own names, else those of the ImageNet set that its tag names."""
    from timm.data.imagenet_info import infer_imagenet_subset

    config = _config(network)
    classes = getattr(network, "num_classes", None)
    if config.get("label_names") and config.get("num_classes") == classes:
        names = names_from(config["label_names"])
        if descriptions := config.get("label_descriptions"):
            shown = [descriptions.get(name) or name for name in names]
            return Labels(shown, ([name] for name in names))
        return readable_labels(names)
    subset = infer_imagenet_subset({"num_classes": classes})
    on_imagenet = any(f"in{size}k" in (config.get("tag") or "") for size in (1, 12, 21, 22))
    return imagenet_labels(subset) if subset and on_imagenet else None


def stem_channels(network: nn.Module) -> int | None:
    """How many channels the first convolution takes, for a volume or if that is 1 or 3."""
    stems = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
    if isinstance(stem := next(stems, None), nn.Conv3d):
        return stem.in_channels or None
    return stem.in_channels if stem and stem.in_channels in (1, 3) else None


def _config(network: nn.Module) -> Mapping[str, Any]:
    config: Mapping[str, Any] = getattr(network, "pretrained_cfg", {})
    return config
