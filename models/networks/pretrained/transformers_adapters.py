"""What an adapter's tensors show of the transformers network that it was trained in.

PEFT records the base's name, but neither the head that was put on it nor its number of classes.
"""

import copy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.models.networks.pretrained.transformers_kinds import Kind


def new_classes(kind: Kind, config: Any, whole: Mapping[str, Tensor]) -> int | None:
    """Count the classes, if a layer among the adapter's `whole` tensors has a row for each."""
    if not whole or kind.task == "embedding":
        return None
    two, three = (_rows(kind, config, classes) for classes in (2, 3))
    for name, saved in whole.items():
        if name in two and (rows_a_class := three[name] - two[name]) and saved.ndim:
            return max(1, 2 + (len(saved) - two[name]) // rows_a_class)
    return None


def _rows(kind: Kind, config: Any, classes: int) -> dict[str, int]:
    """Give the rows of each tensor of a network with so many classes."""
    config = copy.deepcopy(config)
    config.num_labels = classes
    tensors = kind.skeleton(config).state_dict()
    return {name: len(value) for name, value in tensors.items() if value.ndim}


def renaming(network: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[[str], str]:
    """Gives a layer's present name from the one that it has in the file.

    transformers renames layers as it loads, and an older adapter has the older names. A layer is
    recognised by its weights.
    """
    layers, weights = dict(network.named_modules()), network.state_dict()

    @cache
    def renamed(name: str) -> str:
        # A backbone's file lacks the first level of the classifier's names.
        saved = tensors.get(f"{name}.weight", tensors.get(f"{name.partition('.')[2]}.weight"))
        if name in layers or saved is None:
            return name
        equal = [key for key, value in weights.items() if torch.equal(value, saved.float())]
        return equal[0].removesuffix(".weight") if len(equal) == 1 else name

    return renamed
