"""Noticing that a network has changed, at a small share of the cost of a pass."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.eval_mode import layers_of

_SETTING_TYPES = frozenset({bool, float, str})
_LEAST_SAMPLES = 1024


def structure_of(network: nn.Module) -> tuple[Hashable, ...]:
    """Each layer, with its flags, floats and texts. Its mode and its counters are left out."""
    layers = layers_of(network)
    attributes = chain.from_iterable(vars(layer).items() for layer in layers)
    settings = [x for name, x in attributes if type(x) in _SETTING_TYPES and name != "training"]
    return *map(id, layers), *settings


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
    return [*found, *_as_bytes(samples)]


class ChangeWatch:
    """Tells whether a network's `state_of` has changed. While nothing has, that is much quicker."""

    def __init__(self, network: nn.Module) -> None:
        self._state = state_of(network)
        self._look_at(network)

    def has_changed(self, network: nn.Module) -> bool:
        if self._is_untouched():
            return False
        if state_of(network) != self._state:
            return True
        self._look_at(network)
        return False

    def _look_at(self, network: nn.Module) -> None:
        self._tables: list[Any] = [
            table
            for layer in network.modules()
            for table in (vars(layer), layer._modules, layer._parameters, layer._buffers)
        ]
        self._tensors = list(_tensors(network))
        # Only then is each sample a view, which shows later writes.
        self._is_quick = all(isinstance(table, dict) for table in self._tables) and all(
            map(_can_be_viewed, self._tensors)
        )
        if self._is_quick:
            self._values, self._counts = self._held_values(), self._write_counts()
            self._views: dict[Hashable, list[Tensor]] = defaultdict(list)
            for tensor in self._tensors:
                self._views[tensor.device, tensor.dtype].append(_sample(tensor.detach()))
            self._samples = _as_bytes(self._views)

    def _is_untouched(self) -> bool:
        if not self._is_quick or len(values := self._held_values()) != len(self._values):
            return False
        return (
            all(map(is_, values, self._values))
            and self._write_counts() == self._counts
            and _as_bytes(self._views) == self._samples
        )

    def _held_values(self) -> list[object]:
        return list(chain.from_iterable(table.values() for table in self._tables))

    def _write_counts(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor._version) for tensor in self._tensors]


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


def _can_be_viewed(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.is_contiguous() and not tensor.is_inference()


def _as_bytes(samples: dict[Hashable, list[Tensor]]) -> list[bytes]:
    """Each list holds samples of one device and type."""
    return [torch.cat(each).cpu().view(torch.uint8).numpy().tobytes() for each in samples.values()]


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
