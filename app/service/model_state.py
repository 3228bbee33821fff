"""Telling whether a model in memory has changed since an earlier call, and in what way."""

from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from gradsight.models import Model
from gradsight.models.model import weights_as_bytes

_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_DEPTH = 4  # How far the objects that a layer holds are followed, as in `self.config.head.scale`.
# What torch keeps on every layer: its mode, and its tables of weights, hooks and layers.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class ModelState:
    """A training step changes `weights`, and leaves `structure` as it is."""

    weights: bytes
    structure: list[object]


def state_of(model: Model) -> ModelState:
    """Describe the model. The weights are read, as torch counts no write through `.data`."""
    weights = xxh3_128()
    for part in weights_as_bytes(model.network):
        weights.update(part)
    structure: list[object] = list(map(id, vars(model).values()))
    seen: set[int] = set()
    for layer in model.network.modules():
        structure += _described_layer(layer, seen)
    return ModelState(weights.digest(), structure)


def zero_weights(network: nn.Module) -> list[bool]:
    """Which weights begin with zeros. Until they are trained, they hide the layers before them."""
    return [not weight.detach().flatten()[:64].any() for weight in network.parameters()]


def _described_layer(layer: nn.Module, seen: set[int]) -> list[object]:
    found: list[object] = [id(layer), type(layer), id(vars(type(layer)).get("forward"))]
    for name, value in vars(layer).items():
        if name not in _TORCH_ATTRIBUTES:
            found.append(_described(value, seen, _DEPTH))
        elif name != "training" and isinstance(value, dict) and value:
            found += value
    found += [(each.device, each.shape) for each in layer._parameters.values() if each is not None]
    unsaved = sorted(layer._non_persistent_buffers_set)
    return found + [_described(layer._buffers.get(name), seen, 1) for name in unsaved]


def _described(value: object, seen: set[int], depth: int) -> object:
    """Describe a value by its content, since a plan's copy of it would not follow a change."""
    if type(value) in _PLAIN_TYPES:
        return value
    is_code = isinstance(value, nn.Module | type | FunctionType | MethodType | ModuleType)
    if is_code or not depth:
        return id(value)
    if isinstance(value, tuple | list):
        return [_described(each, seen, depth - 1) for each in value]
    if id(value) in seen:
        return id(value)
    seen.add(id(value))
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        flat = value.detach().cpu().flatten().contiguous()
        return xxh3_128(flat.view(torch.uint8).numpy().data).digest() if len(flat) else None
    if isinstance(value, np.ndarray):
        return xxh3_128(value.tobytes()).digest()
    if isinstance(value, dict):
        return [(key, _described(each, seen, depth - 1)) for key, each in value.items()]
    return id(value), _described(getattr(value, "__dict__", None), seen, depth)
