"""Leaving out the padding that an image processor masks, as DETR's does.

Methods alter the pixels, so a network cannot be given a mask that is read from those. An input
that ends where the picture does needs none.

Scores and boxes are then close to those under the mask, but not equal to them.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gradsight.explain.state import evaluating
from gradsight.models.inputs.transforms import Transform
from gradsight.models.inputs.transforms.pictures import texture
from gradsight.models.outputs.parts import parts_of
from gradsight.models.outputs.trial import any_weight

_STRIP = (431, 190)


def without_masked_padding(transform: Transform, network: nn.Module) -> Transform:
    """Crop a processor's inputs to their `pixel_mask`, if the network heeds that."""
    if not takes_pixel_mask(network):
        return transform
    try:
        values, mask = _values_and_mask(transform, texture(_STRIP))
    except Exception:  # It gives no mask. If it fails, observing it says why.
        return transform
    return _Unpadded(transform) if not mask.all() and _heeds(network, values, mask) else transform


def takes_pixel_mask(network: nn.Module) -> bool:
    with suppress(TypeError, ValueError):  # TorchScript's `forward` may have no signature.
        return "pixel_mask" in inspect.signature(network.forward).parameters
    return False


@dataclass(frozen=True)
class _Unpadded:
    processor: Transform

    def __call__(self, picture: Image.Image) -> Tensor:
        values, mask = _values_and_mask(self.processor, picture)
        return values[:, mask.any(1)][:, :, mask.any(0)]


def _values_and_mask(processor: Transform, picture: Image.Image) -> tuple[Tensor, Tensor]:
    result: Mapping[str, Any] = processor(picture)
    values, mask = (
        torch.from_numpy(np.asarray(result[key][0])) for key in ("pixel_values", "pixel_mask")
    )
    return values, mask.bool()


@torch.no_grad()
def _heeds(network: nn.Module, values: Tensor, mask: Tensor) -> bool:
    """Tell whether the mask changes the output. RT-DETR takes one, and ignores it."""
    images = values[None].to(any_weight(network))
    masks = mask[None].to(images.device, torch.long)
    with evaluating(network):
        masked, plain = (parts_of(network(images, pixel_mask=m)) for m in (masks, None))
    return any(not torch.equal(masked[name], plain[name]) for name in masked)
