"""Any function of images and classes, as an explainer that the benchmarks can score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.methods.base import Explainer
from gradsight.explain.state import evaluating, recording


@dataclass(eq=False)
class CustomExplainer(Explainer):
    """Makes an explainer of `fn(inputs, classes)`, which gives (N, H, W) or (N, C, H, W) values.

    The result is used as it is, summed over channels, unless `sign` says otherwise.

    >>> maps = CustomExplainer(network, lambda inputs, classes: inputs.abs())(images)
    """

    fn: Callable[[Tensor, Tensor], Any]

    default_sign = "signed"
    per_channel = False

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        if (weights.count_nonzero(1) != 1).any():
            raise NotApplicableError("a custom explainer takes one class an image, not a weighting")
        if batch.runner.further:
            raise NotApplicableError("a custom explainer's function is given no further inputs")
        with evaluating(self.network), recording():
            result = self.fn(batch.inputs.clone(), weights.argmax(1))
        return as_maps(result, batch.inputs)

    def passes(self, size: Sequence[int]) -> int:
        return 2


def as_maps(given: Any, inputs: Tensor) -> Tensor:
    """Someone else's maps as an (N, C, H, W) tensor beside `inputs`."""
    maps = torch.as_tensor(given).detach().to(inputs)
    maps = maps[:, None] if maps.ndim == inputs.ndim - 1 else maps
    if maps.ndim != inputs.ndim or len(maps) != len(inputs) or maps.shape[2:] != inputs.shape[2:]:
        wanted = (len(inputs), 1, *inputs.shape[2:])
        raise ValueError(f"the maps have shape {tuple(maps.shape)}, but the inputs need {wanted}")
    return maps


def as_explainer(explainer: Any) -> Explainer:
    if isinstance(explainer, Explainer):
        return explainer
    if callable(explainer) and hasattr(explainer, "network"):
        return CustomExplainer(explainer.network, explainer)
    raise TypeError(
        "explainer must be an Explainer; wrap a function in CustomExplainer(network, fn)"
    )
