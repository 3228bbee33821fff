"""Fast passes for the methods that have backward rules.

Under a fused plan they get that plan's packed weights. Both passes stay in float32, so
that a completeness gap shows a missing rule and never rounding.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.replay.blocks import Block
from gradsight.explain.accelerate.replay.packing import PackedProducts
from gradsight.explain.accelerate.replay.passes import Pass
from gradsight.explain.accelerate.replay.products import Arithmetic
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import exact_arithmetic


@contextmanager
def network_for_rules(
    runner: Runner, inputs: Tensor, layers: Sequence[str] = ()
) -> Iterator[nn.Module]:
    """A network to run under rules in this block, whose `layers` give their original outputs."""
    network, block = _fused(runner, inputs, layers)
    if block is None:
        yield network
        return
    with PackedProducts(Arithmetic(products=block.arithmetic.products)):
        yield network


def pass_under_rules(
    runner: Runner,
    inputs: Tensor,
    layers: Sequence[str],
    key: Hashable,
    run: Callable[[nn.Module, Tensor], Pass],
) -> Pass:
    """`run(network, inputs)`, which on a classifier with a plan is replayed, rules and all.

    `key` names what `run` does, which must be the same on every input of one shape.
    """
    network, block = _fused(runner, inputs, layers)
    is_fixed = runner.quantity is None and not runner.further  # A replay would keep those.
    if block and is_fixed and runner.has_plan(inputs):
        arithmetic = Arithmetic(products=block.arithmetic.products)
        with exact_arithmetic():
            program = block.programs.get(key, lambda x: run(network, x[0]), [inputs], arithmetic)
        if program:
            with exact_arithmetic(), torch.no_grad():
                outputs, kept = program.forward([inputs])

            def pull(cotangents: Sequence[Tensor]) -> list[Tensor]:
                with exact_arithmetic(), torch.no_grad():
                    return program.backward(cotangents, kept)

            return Pass(program.structure.filled(outputs), outputs[:1], pull)
    with network_for_rules(runner, inputs, layers) as packed:
        return run(packed, inputs)


def _fused(runner: Runner, inputs: Tensor, layers: Sequence[str]) -> tuple[nn.Module, Block | None]:
    """The plan's network with one of its blocks, or else the original."""
    networks = {runner.with_layer(name, inputs) for name in ("", *layers)}
    if len(networks) == 1 and inputs.is_cpu:
        network = networks.pop()
        for layer in network.modules():
            if isinstance(forward := vars(layer).get("forward"), Block):
                return network, forward
    return runner.original, None
