"""Noticing that a network has changed, at a small share of the cost of a pass."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache

import torch
from torch import Tensor, nn

_LEAST_SAMPLES = 1024


def structure_of(network: nn.Module) -> tuple[Hashable, ...]:
    """Each layer, with its flags, floats and texts. Its mode and its counters are left out."""
    found: list[Hashable] = []
    for layer in network.modules():
        found.append(id(layer))
        found += [
            value
            for name, value in vars(layer).items()
            if type(value) in (bool, float, str) and name != "training"
        ]
    return tuple(found)


def state_of(network: nn.Module) -> list[object]:
    """A value that differs once a layer, a parameter or a buffer has changed.

    torch counts the writes to a tensor, but not those through `.data` or NumPy. For those there is
    a sample of each tensor, since reading all of the weights can take longer than a pass.
    """
    found: list[object] = [structure_of(network)]
    samples: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in _tensors(network):
        found += [id(tensor), None if tensor.is_inference() else tensor._version]
        if tensor.layout == torch.strided and not tensor.is_quantized:
            samples[tensor.device, tensor.dtype].append(_sample(tensor.detach()))
    for alike in samples.values():
        found.append(torch.cat(alike).cpu().view(torch.uint8).numpy().tobytes())
    return found


def are_equal(first: nn.Module, second: nn.Module) -> bool:
    """Whether two networks have the same layers and values, on whichever devices they are."""
    tensors = list(_tensors(first)), list(_tensors(second))
    return (
        _layers(first) == _layers(second)
        and len(tensors[0]) == len(tensors[1])
        and all(map(_have_equal_values, *tensors))
    )


def _layers(network: nn.Module) -> list[str]:
    return [f"{type(layer).__name__}({layer.extra_repr()})" for layer in network.modules()]


def _tensors(network: nn.Module) -> Iterator[Tensor]:
    for layer in network.modules():
        for table in (layer._parameters, layer._buffers):
            yield from (tensor for _, tensor in table.items() if tensor is not None)


def _have_equal_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.allclose(first.to(second.device), second, rtol=0, atol=0, equal_nan=True)


def _sample(tensor: Tensor) -> Tensor:
    if tensor.ndim == 1:
        return tensor
    return tensor.reshape(-1)[:: _step(tensor.shape)]


@cache
def _step(shape: torch.Size) -> int:
    """A step through the flattened tensor that meets each of its rows and each of its columns."""
    if shape.numel() <= _LEAST_SAMPLES:
        return 1
    rows, columns = shape[0], shape[1:].numel()
    step = min(rows, columns, shape.numel() // _LEAST_SAMPLES)
    while math.gcd(step, columns) > 1:
        step -= 1
    return step
