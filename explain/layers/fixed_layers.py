"""Whether a network's layers can stand for any image: each one runs, and lies over the picture."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsight.explain.autodiff.reverse import depend_on, pull_back
from gradsight.explain.axes import cell_at
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.layers.layer import convolves, main_tensor
from gradsight.explain.state import allow_interrupt, evaluating, hooked, recording

_DECIDING = {"gt", "ge", "lt", "le", "argmax", "argmin", "max", "min", "topk"}
_TO_PYTHON = {"bool", "int", "index", "float", "item", "tolist"}
_CORNER = 0.03  # Of the image's side. A corner cell may lie this far in, beyond its own size.


def has_fixed_layers(network: nn.Module, like: Tensor) -> bool:
    """False if the image decides which layers run, or `forward` crops, mirrors or turns it."""
    allow_interrupt()
    convolutions = [x for x in network.modules() if convolves(x)]
    called: list[nn.Module] = []
    first: list[Tensor] = []

    def note(layer: nn.Module, args: Any, output: Any) -> None:
        if not called and (features := main_tensor(output)) is not None:
            first.append(features.clone())  # The next layer may work in place.
        called.append(layer)

    generator = torch.Generator().manual_seed(0)
    with evaluating(network), recording():
        image = torch.randn(1, *like.shape[1:], generator=generator).to(like).requires_grad_()
        decisions = _Decisions(image, called)
        with hooked(dict.fromkeys(convolutions, note)), decisions:
            network(image.clone())
        if first and not _lies_over(first[0], image):
            return False
    # A test of the pixels' range ahead of all layers, as in `if x.max() > 1`, picks no layer.
    chooses_a_branch = bool(decisions.places) and set(called) != set(convolutions)
    may_exit_early = any(0 < place < len(called) for place in decisions.places)
    return not (chooses_a_branch or may_exit_early)


def _lies_over(features: Tensor, image: Tensor) -> bool:
    """Whether a few corner cells each depend on their own corner, if on the image at all.

    They are the first cell, and the last one along each axis but the first.
    """
    if features.ndim != image.ndim or not features.requires_grad:
        return True
    reaches = [
        math.ceil(pixels / cells + _CORNER * pixels)
        for pixels, cells in zip(image.shape[2:], features.shape[2:], strict=True)
    ]
    for far_axis in (None, *range(1, len(reaches))):
        place, corner = [0] * len(reaches), [slice(reach) for reach in reaches]
        if far_axis is not None:
            place[far_axis], corner[far_axis] = -1, slice(-2 * reaches[far_axis], None)
        cell = cell_at(features, place)[0]
        (gradient,) = pull_back([cell], [image], [torch.ones_like(cell)])
        if gradient.any() and not gradient[:, :, *corner].any():
            return False
    return True


class _Decisions(Interceptor):
    """Notes how many layers had been `called` whenever Python read a result of the image."""

    def __init__(self, image: Tensor, called: list[nn.Module]) -> None:
        super().__init__()
        self.places: list[int] = []
        self._image, self._called = image, called
        self._decided: dict[int, Tensor] = {}  # Comparisons and ranks, which autograd loses.

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        given = [value for value in args if isinstance(value, Tensor)]
        is_recorded = name in _DECIDING | _TO_PYTHON and depend_on(given, self._image)
        is_decided = any(id(value) in self._decided for value in given)
        result = func(*args, **kwargs)
        tensors = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if name in _TO_PYTHON and not tensors and (is_recorded or is_decided):
            self.places.append(len(self._called))
        elif is_decided or (is_recorded and name in _DECIDING):
            self._decided |= {id(each): each for each in tensors if not each.is_floating_point()}
        return result
