"""The fastest form of a network in which backward rules still see every operation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from gradsight.explain.accelerate.replay.blocks import Block
from gradsight.explain.accelerate.replay.packing import PackedProducts
from gradsight.explain.accelerate.replay.products import Arithmetic
from gradsight.explain.backend.runner import Runner


@contextmanager
def network_for_rules(
    runner: Runner, inputs: Tensor, layers: Iterable[str] = ()
) -> Iterator[nn.Module]:
    """A network to run under rules in this block, whose `layers` give their original outputs.

    Under a fused plan on a CPU, it has that plan's packed weights. Both passes stay in float32,
    so that a completeness gap shows a missing rule and never rounding.
    """
    networks = {runner.with_layer(name, inputs) for name in ("", *layers)}
    network = networks.pop() if len(networks) == 1 and inputs.is_cpu else runner.original
    forwards = (vars(layer).get("forward") for layer in network.modules())
    block = next((forward for forward in forwards if isinstance(forward, Block)), None)
    if block is None:
        yield runner.original
        return
    with PackedProducts(Arithmetic(products=block.arithmetic.products)):
        yield network
