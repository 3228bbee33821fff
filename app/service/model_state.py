"""Telling whether a model in memory has changed since an earlier call."""

from torch import nn
from xxhash import xxh3_128

from gradsight.models import Model
from gradsight.models.model import weights_as_bytes


def state_of(model: Model) -> list[object]:
    """Describe the model. The weights are read, as torch counts no write through `.data`."""
    weights = xxh3_128()
    for part in weights_as_bytes(model.network):
        weights.update(part)
    places = {each.device for each in model.network.parameters()}
    layers = map(_attributes, model.network.modules())
    return [weights.digest(), places, *map(id, vars(model).values()), *layers]


def _attributes(layer: nn.Module) -> list[object]:
    """Plain values count as they are, a table of hooks or layers by its keys, and others by id."""
    found: list[object] = [id(layer), type(layer)]
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            found += value
        elif isinstance(value, tuple | list):
            found.append(repr(value))
        elif name != "training":
            found.append(value if isinstance(value, int | float | str) else id(value))
    return found
