"""A faster way to run a partly randomised copy of a network.

Each of the copy's layers is either trained or random. A trained one runs as the network's own
does, and can take its output from the network's pass. A random one runs as in a wholly random
copy that has the network's optimisations. So all stages together need one more optimised network.
"""

import logging
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.known_gradients import (
    TOLERANCE,
    RejectedPlanError,
    relative_errors,
)
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.probes import AT_INPUT
from gradsight.explain.backend.runner import Runner
from gradsight.explain.backend.variants import Reusing, Variant, input_gradients
from gradsight.explain.state import exact_step
from gradsight.explain.targets import Target, weights_for

logger = logging.getLogger("gradsight")

_MOST_PLAN_ERROR = 2.5 * TOLERANCE  # What a precision plan allows any one sample.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Splicer:
    """Splices copies of `runner`'s network. `random` is the copy with no trained weights left."""

    runner: Runner
    trained: nn.Module  #: The network, with its optimisations.
    random: nn.Module  #: With the same optimisations.
    sample: Tensor

    @classmethod
    def of(cls, runner: Runner, random: nn.Module, like: Tensor) -> "Splicer | None":
        """None if the network's plan cannot run a layer at a time, or does not suit `random`."""
        sample = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
        if (trained := runner.layered_network(sample)) is None:
            return None
        try:
            with exact_step():
                return cls(runner, trained, runner.optimised_alike(random, sample), sample)
        except RejectedPlanError as error:
            logger.info("The randomised copies run as plain networks: %s", error)
            return None

    def spliced(self, plain: Runner, twin: nn.Module, fresh: Container[int]) -> Runner:
        """A runner for `twin`, with as much spliced into it as leaves its gradient the same.

        `plain` runs an equal copy. In both, the tensors with the ids `fresh` are random.
        """
        layers, runner = list(_unmixed_layers(twin, fresh)), Runner(twin)
        if self.trained is not self.runner.original:
            for name, layer, is_random in layers:
                source = self.random if is_random else self.trained
                vars(layer)["forward"] = source.get_submodule(name).forward
            runner = Runner(twin, plain.original)
            if not self._agree(plain, runner, _MOST_PLAN_ERROR):
                return plain
        names = [n for n, _, is_random in layers if not (is_random or self._is_inside_fused(n))]
        # The block that the cut runs through may write to its layers' outputs, as ResNet's
        # `x += shortcut` does. Then only the layers outside that block can be reused.
        for depth in sorted({name.count(".") for name in names}, reverse=True):
            if self._reuse(runner, [name for name in names if name.count(".") <= depth]):
                break
        return runner

    def _reuse(self, runner: Runner, names: Sequence[str]) -> bool:
        """Make these layers reuse the network's pass, unless that changes the gradient."""
        alone = Runner(runner.network)  # It lists no layers to reuse, so none is recorded for it.
        with ExitStack() as undo:
            undo.callback(runner.reused_layers.clear)
            for name in names:
                layer, source = runner.network.get_submodule(name), self.trained.get_submodule(name)
                undo.callback(vars(layer).update, forward=layer.forward)
                vars(layer)["forward"] = Reusing(source, layer.forward)
                runner.reused_layers.append(source)
            if agree := self._agree(alone, runner, _ROUNDING):
                undo.pop_all()
        return agree

    def _agree(self, true: Runner, tried: Runner, limit: float) -> bool:
        """Reuse is tried twice, because the first pass might write to an output that it reuses."""
        with exact_step():
            try:
                batch = Batch(true, self.sample)
                weights = weights_for([Target()], batch.logits(AT_INPUT))
                wanted = batch.gradient(weights)
                batch.release()
                variants = [Variant(tried, weights)] * (2 if tried.reused_layers else 1)
                found = input_gradients(self.runner, self.sample, variants)[-1]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                logger.info("A randomised copy cannot be spliced: %s", error)
                return False
        return bool(wanted.any() and relative_errors(found.cpu(), wanted.cpu()) <= limit)

    def _is_inside_fused(self, name: str) -> bool:
        """A fused block does not call its layers, and reading their outputs would undo it."""
        parts = name.split(".")
        parents = (".".join(parts[:end]) for end in range(1, len(parts)))
        return any("forward" in vars(self.trained.get_submodule(each)) for each in parents)


def _unmixed_layers(
    module: nn.Module, fresh: Container[int], prefix: str = ""
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The largest layers that are wholly trained or wholly random, and whether each is random."""
    for name, child in module.named_children():
        random = any(id(tensor) in fresh for tensor in (*child.parameters(), *child.buffers()))
        trained = any(id(tensor) not in fresh for tensor in child.parameters())
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)  # It is never called itself.
        if (random and trained) or is_list:
            yield from _unmixed_layers(child, fresh, f"{prefix}{name}.")
        else:
            yield prefix + name, child, random
