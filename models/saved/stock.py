"""A network of torch's and torchvision's own classes, saved as those and not as operations.

A torchvision detector chooses its operations by what it finds, so no export can record them.
"""

import copy
import importlib
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

_PACKAGES = ("torch.nn.modules.", "torchvision.models.", "torchvision.ops.")
_HELPERS = (
    *("BalancedPositiveNegativeSampler", "BoxCoder", "BoxLinearCoder", "LevelMapper"),
    *("Matcher", "SSDMatcher", "box_iou"),
)


def write_layers(network: nn.Module, path: Path) -> None:
    """Write the layers without their weights, or raise if one is of another class."""
    empty = {id(x): nn.Parameter(x.to("meta"), False) for x in network.parameters()}
    torch.save(copy.deepcopy(network, empty), path)
    _globals_in(path)


def read_layers(path: Path) -> nn.Module:
    """Read them with torch's restricted unpickler, which may make only those libraries' classes."""
    with torch.serialization.safe_globals(_globals_in(path)):
        network = torch.load(path, weights_only=True)
    if not isinstance(network, nn.Module):
        raise ValueError(f"{path.name} holds no network")
    return network


def _globals_in(path: Path) -> list[Any]:
    return [_allowed(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)]


def _allowed(name: str) -> Any:
    """Find a layer's class, or a detector's helper. Raise for anything else."""
    module, _, own = name.rpartition(".")
    if name.startswith(_PACKAGES):
        found = getattr(importlib.import_module(module), own, None)
        is_layer = isinstance(found, type) and issubclass(found, nn.Module)
        # A module also holds what it imports. A graph module would compile code from its state.
        is_own = getattr(found, "__module__", None) == module
        if is_own and (own in _HELPERS or (is_layer and not issubclass(found, fx.GraphModule))):  # type: ignore[arg-type]
            return found
    raise ValueError(f"{name} is not a layer of torch.nn or of torchvision")
