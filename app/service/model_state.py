"""Telling whether a model in memory has changed since an earlier call, and in what way."""

from dataclasses import dataclass

from torch import nn
from xxhash import xxh3_128

from gradsight.explain.backend.attributes import attributes_of
from gradsight.models import Model
from gradsight.models.model import weights_as_bytes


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
    structure = [*map(id, vars(model).values()), *attributes_of(model.network)]
    return ModelState(weights.digest(), structure)


def zero_weights(network: nn.Module) -> list[bool]:
    """Which weights begin with zeros. Until they are trained, they hide the layers before them."""
    return [not weight.detach().flatten()[:64].any() for weight in network.parameters()]
