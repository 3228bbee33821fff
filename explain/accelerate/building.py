"""Builds the engine for a recipe, by applying its optimisations to a copy of the network."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.engines import Compiled, Eager, Engine
from gradsight.explain.accelerate.folding import fold_batch_norms
from gradsight.explain.accelerate.fusing import fuse_blocks
from gradsight.explain.accelerate.graphs import Graphed
from gradsight.explain.accelerate.known_gradients import RejectedPlanError, check_logits
from gradsight.explain.accelerate.onednn import use_onednn
from gradsight.explain.accelerate.plans import PLAIN, Recipe
from gradsight.explain.accelerate.replay.products import Arithmetic
from gradsight.explain.accelerate.trace import trace
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.readout import Readout
from gradsight.explain.copying import copy_of

# The batch sizes that get a CUDA graph. Robustness runs ten perturbed copies of an image by
# default. Past 32 images the kernels take longer than their launches, so a graph gains little.
_GRAPH_SIZES = (1, 4, 10, 16, 32)


@dataclass(frozen=True)
class Build:
    """A recipe applied to a network, with the engine that runs the result.

    `network` has every layer of the original. Each gives the same output as before, except for
    those in `changed_layers`.
    """

    recipe: Recipe
    engine: Engine
    network: nn.Module
    changed_layers: frozenset[str] = frozenset()
    #: The batch sizes that have a graph or compiled code of their own, and so are checked too.
    sizes: tuple[int, ...] = ()


def build(recipe: Recipe, original: nn.Module, samples: Tensor, batch_size: int) -> Build:
    """Apply `recipe`, raising if it does not suit the network.

    `batch_size` is the most images that one pass will be given.
    """
    if recipe == PLAIN:
        return Build(recipe, Eager(original, samples.dtype), original)
    if recipe.fused and not samples.is_cpu:
        raise RejectedPlanError("replays run only on a CPU")
    network, image = copy_of(original).requires_grad_(False), samples[:1]
    changed: frozenset[str] = frozenset()
    if recipe.folded:
        if (run := trace(network, image)).may_branch:
            raise RejectedPlanError(
                "the network's path may depend on the image, so a trace proves nothing"
            )
        changed = fold_batch_norms(network, run)
    # Check the folding while still in float32. After the cast, a mistake could pass for rounding.
    if changed and recipe.forward != "float32":
        check_logits(Eager(network).logits(image), Eager(original).logits(image))
    # Blocks cast for themselves, so the rest of a fused network stays in float32.
    dtype = torch.float32 if recipe.fused else getattr(torch, recipe.forward)
    layout = _layout(recipe, samples)
    network.to(dtype)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.weight.data = layer.weight.data.to(memory_format=_layout(recipe, layer.weight))
    if recipe.channels_last and is_volume(samples) and samples.is_cpu:
        use_onednn(network)
    if recipe.fused:
        arithmetic = Arithmetic(
            getattr(torch, recipe.forward),
            getattr(torch, recipe.backward),
            winograd_forward=recipe.winograd,
            winograd_backward=recipe.winograd,
        )
        sizes_vary = isinstance(network, Readout) and network.traits.trial_size is not None
        if not fuse_blocks(network, trace(network, image), arithmetic, sizes_vary=sizes_vary):
            raise RejectedPlanError("no part of this network can be fused")

    eager = Eager(network, dtype, layout, recipe.backward == "float16", recipe.backward == "tf32")
    engine: Engine = eager
    sizes: tuple[int, ...] = ()
    if recipe.compiled:
        engine, sizes = Compiled(eager, smallest=_GRAPH_SIZES[-1] + 1), (batch_size,)
    if recipe.graphs:
        # Each graph holds on to its memory, so capture only as many sizes as add up to the largest
        # batch.
        captured = [
            n for i, n in enumerate(_GRAPH_SIZES) if sum(_GRAPH_SIZES[: i + 1]) <= batch_size
        ]
        engine, sizes = Graphed(engine, samples, captured), (*captured, batch_size)
    return Build(recipe, engine, network, changed, sizes)


def _layout(recipe: Recipe, tensor: Tensor) -> torch.memory_format:
    if not recipe.channels_last:
        return torch.contiguous_format
    return torch.channels_last_3d if is_volume(tensor) else torch.channels_last
