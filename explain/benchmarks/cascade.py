"""Copies of a network whose weights are randomised in stages, from the output down."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks.splicing import Splicer
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.state import evaluating, exact_arithmetic, recording

_STATISTICS = ("running_mean", "running_var")
_STARTS_AT_ZERO = ("bias", "beta", "mean")


@dataclass(frozen=True)
class Stage:
    """A copy in which everything from the parameter `lowest` to the output is as if untrained."""

    runner: Runner
    lowest: str
    #: The random replacement for each tensor of the original, by the original tensor's id.
    fresh: dict[int, Tensor]


def cascade(runner: Runner, like: Tensor, stages: int, seed: int) -> list[Stage]:
    """Up to `stages` copies, each with a further equal share of the weight matrices drawn anew.

    The first always reaches below the head, to a layer that works on the image's grid. With the
    head alone randomised, even an exact gradient still shows where the trained features are.

    The copies share their tensors with the original and with each other, so together they take the
    memory of one network, and that of its optimised form if it has one. The runner keeps the last
    cascade that was asked for.
    """
    whole, like = runner.whole, runner.trial_input(like)
    kept: dict[Hashable, list[Stage]] = whole.remember("cascade", dict)
    key = like.shape[1:], like.dtype, like.device, stages, seed
    if (built := kept.get(key)) is None:
        built = _build(whole, *key)
        kept.clear()
        kept[key] = built
    for stage in built:
        limits = filter(None, (stage.runner.max_pixels, runner.max_pixels))
        stage.runner.max_pixels = min(limits, default=None)
    if runner is whole:
        return built
    built = [replace(stage, runner=stage.runner.given(runner.further)) for stage in built]
    if runner.quantity is None:
        return built
    return [replace(s, runner=s.runner.asking(runner.quantity.untrained())) for s in built]


@contextmanager
def with_randomised_weights(stage: Stage, network: nn.Module) -> Iterator[None]:
    """Give `network` itself the stage's weights, for code that cannot be handed a copy.

    No tensor is written to: the modules point at other ones until the block ends.
    """
    with exact_arithmetic(), ExitStack() as undo:
        for module in network.modules():
            tables: tuple[Any, ...] = (module._parameters, module._buffers)
            for table in tables:
                for name, tensor in list(table.items()):
                    if id(tensor) in stage.fresh:
                        undo.callback(table.__setitem__, name, tensor)
                        table[name] = stage.fresh[id(tensor)]
        with evaluating(network):
            yield


def _build(
    runner: Runner,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    stages: int,
    seed: int,
) -> list[Stage]:
    network = runner.original
    with recording():  # Tensors that are made in inference mode could not be differentiated later.
        blank = torch.zeros(1, *shape, dtype=dtype, device=device)
        learnt, spatial = _learnt_output_first(network, blank)
        matrices = [place for place, (_, tensor) in enumerate(learnt) if tensor.ndim > 1]
        if not matrices:
            raise NotApplicableError("the network has no weight matrices to randomise")
        generator = torch.Generator().manual_seed(seed)
        fresh = [(id(tensor), _untrained(name, tensor, generator)) for name, tensor in learnt]
        fewest = next((n for n, at in enumerate(matrices, 1) if id(learnt[at][1]) in spatial), 1)
        shares = (math.ceil(len(matrices) * (n + 1) / stages) for n in range(stages))
        built, splicer = [], Splicer.of(runner, _copy(network, dict(fresh)), blank)
        for count in sorted({max(fewest, share) for share in shares}):
            lowest = matrices[count - 1]
            replaced = dict(fresh if count == len(matrices) else fresh[: lowest + 1])
            own = Runner(_copy(network, replaced))
            if splicer:
                random = set(map(id, replaced.values()))
                own = splicer.spliced(own, _copy(network, replaced), random)
            built.append(Stage(own, learnt[lowest][0], replaced))
    return built


def _copy(network: nn.Module, replaced: dict[int, Tensor]) -> nn.Module:
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise NotApplicableError("a TorchScript module cannot be randomised; give its source")
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    try:
        return copy.deepcopy(network, shared | replaced)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise NotApplicableError(f"the network cannot be copied to randomise it: {error}") from None


def _learnt_output_first(
    network: nn.Module, image: Tensor
) -> tuple[list[tuple[str, Tensor]], set[int]]:
    """The trained tensors by name, last used first, and the ids of those that act on a grid.

    The order comes from a forward pass, because the order of declaration need not follow depth.
    """
    with evaluating(network):  # In here the buffers are copies, so they are matched by name.
        names = {id(tensor): name for name, tensor in _learnt(network).items()}
        with torch.no_grad(), _FirstUses(names) as uses:
            network(image)
    learnt = _learnt(network)
    ordered = [(names[key], learnt[names[key]]) for key in reversed(uses.order)]
    return ordered, {id(learnt[names[key]]) for key in uses.spatial}


def _learnt(network: nn.Module) -> dict[str, Tensor]:
    buffers = [(name, b) for name, b in network.named_buffers() if name.endswith(_STATISTICS)]
    named = (*network.named_parameters(), *buffers)
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


class _FirstUses(Interceptor):
    """Records the order in which tensors are first used, and which uses give a spatial output."""

    def __init__(self, watched: Iterable[int]) -> None:
        super().__init__()
        self._unseen = set(watched)
        self.order: list[int] = []
        self.spatial: set[int] = set()

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for key in map(id, tree_leaves((args, kwargs)) if outputs else ()):
            if key in self._unseen:
                self._unseen.remove(key)
                self.order.append(key)
                if sum(side > 1 for side in outputs[0].shape) > 1:
                    self.spatial.add(key)
        return result


def _untrained(name: str, tensor: Tensor, generator: torch.Generator) -> Tensor:
    """N(0, 1 / fan-in) for matrices, kernels and embeddings; 0 for offsets; 1 for scales.

    Going by shape reaches what `reset_parameters` misses, such as attention's projections and
    position embeddings. At this scale the signal neither dies nor overflows in a deep network.
    """
    if tensor.ndim > 1:
        values = torch.randn(tensor.shape, generator=generator) / math.sqrt(tensor[0].numel())
    else:
        offset = any(word in name.rpartition(".")[2] for word in _STARTS_AT_ZERO)
        values = torch.full(tensor.shape, 0.0 if offset else 1.0)
    values = values.to(tensor)
    return nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
