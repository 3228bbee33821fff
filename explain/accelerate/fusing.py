"""Finding the modules that can run as blocks: those whose work is all in what they return."""

from torch import nn

from gradsight.explain.accelerate.replay.blocks import Block
from gradsight.explain.accelerate.replay.products import Arithmetic
from gradsight.explain.accelerate.trace import Trace, TracedCall
from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.rules.operations import WEIGHTED


def fuse_blocks(
    module: nn.Module, trace: Trace, arithmetic: Arithmetic, *, sizes_vary: bool = False
) -> int:
    """Turn `module` and its descendants into blocks where possible, and return how many."""
    if isinstance(module, Wrapper):  # What it makes of the output may change from call to call.
        return fuse_blocks(module.wrapped, trace, arithmetic, sizes_vary=sizes_vary)
    count = sum(
        fuse_blocks(child, trace, arithmetic, sizes_vary=sizes_vary) for child in module.children()
    )
    call = trace.only_call(module)
    if call is None or isinstance(module.forward, Block):
        return count
    if not (_has_product(call, trace) and _is_self_contained(call, trace)):
        return count
    vars(module)["forward"] = Block(module, arithmetic, sizes_vary)
    return count + 1


def _has_product(call: TracedCall, trace: Trace) -> bool:
    names = (trace.ops[position].name.partition(".")[0] for position in call.ops)
    return any(name in WEIGHTED or name == "multi_head_attention_forward" for name in names)


def _is_self_contained(call: TracedCall, trace: Trace) -> bool:
    """Whether values enter the call only as its arguments, and leave it only as its output."""
    ops = [trace.ops[position] for position in call.ops]
    made = {value for op in ops for value in op.results}
    read = {value for op in ops for value in op.reads}
    readers = {reader for value in made - call.returned for reader in trace.readers[value]}
    return read | call.returned <= made | call.given and all(x in call.ops for x in readers)
