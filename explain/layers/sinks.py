"""Sink tokens: the few patches that a vision transformer takes over as scratch space.

They have a huge norm and say nothing about their place in the image (Darcet et al. 2024,
arXiv:2309.16588), yet they would be the brightest spots of a map.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from gradsight.explain.axes import average_pool, spatial_axes, with_axes_of
from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.layer import Layer
from gradsight.explain.layers.outputs import capturing
from gradsight.explain.state import allow_interrupt

_NORM_RATIO = 2.5  # A sink's norm is over this many times the median token's.
_LEAST_COSINE = 0.7


def sink_vectors(runner: Runner, like: Tensor, layers: Sequence[Layer]) -> dict[Layer, Tensor]:
    """For each layer of tokens, the (K, C) unit vectors of its sinks on a picture of nothing.

    A sink holds much the same vector on every image. That tells it from a token whose norm is high
    because of what its patch shows, which is evidence and has to stay in the map.
    """
    of_tokens = tuple(layer for layer in layers if layer.grid.of_tokens)

    def find(runner: Runner, like: Tensor) -> dict[Layer, Tensor]:
        noise = torch.randn(1, *like.shape[1:], generator=torch.Generator().manual_seed(0))
        # Sinks prefer blank patches.
        noise[..., : like.shape[-2] // 2, : like.shape[-1] // 2] = 0
        allow_interrupt()
        # Under any function mode, torch's encoder does not pack its tokens into a nested tensor.
        with capturing(runner.original, of_tokens) as outputs, BaseTorchFunctionMode():
            Runner(runner.original).logits(noise.to(like))
        grids = {layer: layer.grid.read(output) for layer, output in outputs.items()}
        return {x: F.normalize(g.movedim(1, -1)[_outliers(g)], dim=1) for x, g in grids.items()}

    return runner.study(("sinks", of_tokens), like, find, learnt=True) if of_tokens else {}


def find_sinks(
    grids: Mapping[Layer, Tensor], vectors: Mapping[Layer, Tensor]
) -> dict[Layer, Tensor]:
    """For layers' (N, C, h, w) outputs, (N, 1, h, w) masks of the cells that are a sink in any."""
    found: dict[torch.Size, Tensor] = {}
    for layer, grid in grids.items():
        if layer in vectors and len(vectors[layer]):
            cosines = F.normalize(grid.movedim(1, -1), dim=-1) @ vectors[layer].T
            sinks = (_outliers(grid) & (cosines.amax(-1) > _LEAST_COSINE))[:, None]
            found[grid.shape[2:]] = found.get(grid.shape[2:], sinks) | sinks
    return {x: found[grid.shape[2:]] for x, grid in grids.items() if grid.shape[2:] in found}


def filled_from_neighbours(values: Tensor, holes: Tensor) -> Tensor:
    """(N, 1, h, w) values, with each hole set to the mean of the adjacent cells that are none."""
    border = (1, 1) * len(spatial_axes(values))
    sums, counts = (
        average_pool(F.pad(each, border), 3, stride=1, divisor_override=1)
        for each in (values.masked_fill(holes, 0), (~holes).to(values))
    )
    return torch.where(holes, sums / counts.clamp(min=1), values)


def _outliers(grid: Tensor) -> Tensor:
    norms: Tensor = grid.norm(dim=1)
    return norms > _NORM_RATIO * with_axes_of(norms.flatten(1).median(1).values, norms)
