"""Maps that never consult the network. A method has to do better than these to be worth its cost.

They have a registry of their own, so that no list of methods offers them as explanations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.axes import spatial_axes
from gradsight.explain.backend.batch import Batch
from gradsight.explain.methods.base import Explainer
from gradsight.explain.registry import Registry

CONTROLS: Registry[Explainer] = Registry("control")


class Control(Explainer):
    uses_gradients = False
    per_channel = False

    def passes(self, size: Sequence[int]) -> int:
        return 0


@CONTROLS.register("control_random")
@dataclass(eq=False, kw_only=True)
class RandomControl(Control):
    """Uniform noise, which knows nothing."""

    seed: int = 0

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        noise = [batch.uniform(row, self.seed, "control")[:1] for row in range(len(batch))]
        return (torch.stack(noise) + 1) / 2


@CONTROLS.register("control_centre")
class CentreControl(Control):
    """A blob in the middle, which knows where photographers put their subject.

    A Gaussian whose standard deviation is a quarter of each side.
    """

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        size = batch.inputs.shape[2:]
        places = [torch.linspace(-2, 2, side).to(batch.inputs) for side in size]
        squares = torch.stack(torch.meshgrid(places, indexing="ij")).square().sum(0)
        return torch.exp(-squares / 2).expand(len(batch), 1, *size)


@CONTROLS.register("control_edge")
class EdgeControl(Control):
    """An edge detector, which knows the picture but not the model.

    The length of the Sobel gradient, in the channel where it is largest.
    """

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        axes = spatial_axes(batch.inputs)
        padded = F.pad(batch.inputs, (1, 1) * len(axes), mode="replicate")
        return reduce(torch.hypot, (_sobel(padded, axis) for axis in axes)).amax(1, keepdim=True)


def _sobel(padded: Tensor, axis: int) -> Tensor:
    """Take the central difference along one axis, and smooth it along the others."""
    before, _, after = padded.unfold(axis, 3, 1).unbind(-1)
    slopes = after - before
    for other in spatial_axes(padded):
        if other != axis:
            before, middle, after = slopes.unfold(other, 3, 1).unbind(-1)
            slopes = before + 2 * middle + after
    return slopes
