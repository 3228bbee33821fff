"""Further arguments of `forward`, such as a patient's age, bound to a network.

Values are bound for one image at a time. All that then runs on the bound network is that image or
an altered copy of it, so no batch, variant or cache can pair an image with another's values.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.state import recording

#: By an argument's name, its values. The first axis has one row for all images, or one for each.
Further = Mapping[str, Tensor]


class WithInputs(Wrapper):
    """Calls a network on images, with `further` as keywords."""

    def __init__(self, network: nn.Module, further: Further) -> None:
        super().__init__(network)
        self.further = further

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(images, **{n: beside(x, images) for n, x in self.further.items()})


def beside(values: Tensor, images: Tensor) -> Tensor:
    """Give a row for each image, on their device. It is a copy, as a network may work in place."""
    values = values.to(images) if values.is_floating_point() else values.to(images.device)
    return values.expand(images.shape[0], *values.shape[1:]).clone()


def further_of(network: nn.Module) -> Further:
    """Give the values that are bound to a network, which for most is none."""
    while isinstance(network, Wrapper):
        if isinstance(network, WithInputs):
            return network.further
        network = network.wrapped
    return {}


def rebound(network: nn.Module, further: Further) -> nn.Module:
    """Give the network with these values in place of its own. The two share all their layers."""
    assert isinstance(network, Wrapper)
    twin = copy.copy(network)
    if isinstance(twin, WithInputs):
        twin.further = {**twin.further, **further}
    else:
        vars(twin)["wrapped"] = rebound(network.wrapped, further)
    return twin


def tracked(network: nn.Module, images: Tensor) -> tuple[nn.Module, dict[str, Tensor]]:
    """Give the network with its floating-point values as leaves, of which each image has a row."""
    floats = {name: x for name, x in further_of(network).items() if x.is_floating_point()}
    if not floats:
        return network, {}
    with recording():
        leaves = {name: beside(x, images).requires_grad_() for name, x in floats.items()}
    return rebound(network, leaves), leaves


def form_of(values: Tensor) -> str:
    """Describe a further input's shape and type, which a stored graph has to be given again."""
    kind = "floats" if values.is_floating_point() else str(values.dtype).removeprefix("torch.")
    return f"({', '.join(['N', *map(str, values.shape[1:])])}) {kind}"


def check_forms(further: Further, forms: Mapping[str, str]) -> None:
    for name, form in forms.items():
        if form_of(further[name]) != form:
            raise ValueError(f"this network takes {name} as {form}")


def rows_of(further: Mapping[str, Any], count: int, known: Further) -> list[Further]:
    """Split the values for `count` images. They must fit those that the network has, if any."""
    if not isinstance(further, Mapping) or not further:
        raise TypeError("further must map the names of forward's arguments to their values")
    if known and further.keys() != known.keys():
        raise ValueError(f"further has {', '.join(further)}, but needs {', '.join(known)}")
    tensors = {name: torch.as_tensor(values).detach() for name, values in further.items()}
    for name, values in tensors.items():
        own = known.get(name, values)
        if values.shape != (wanted := (count, *own.shape[1:])):
            raise ValueError(
                f"further[{name!r}] has shape {tuple(values.shape)}, but needs {wanted}, with a "
                "row for each image"
            )
        if own.is_floating_point() and not values.is_floating_point():
            tensors[name] = values.to(own.dtype)
        elif values.is_floating_point() and not own.is_floating_point():
            raise TypeError(f"further[{name!r}] must be {own.dtype}, not {values.dtype}")
    return [{name: x[row : row + 1] for name, x in tensors.items()} for row in range(count)]
