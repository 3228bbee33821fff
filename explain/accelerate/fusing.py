"""Finding the largest modules that are made of known steps alone, and making each a block."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.blocks import Block, Line
from gradsight.explain.accelerate.convolutions import Convolution, Pair
from gradsight.explain.accelerate.steps import Add, Convolve, Linear, MaxPool, Relu, Step
from gradsight.explain.accelerate.trace import Op, Trace, TracedCall, Value


def fuse_blocks(module: nn.Module, trace: Trace, backward: torch.dtype) -> int:
    """Turn the fusable descendants of `module` into blocks, in place, and return how many."""
    count = 0
    for child in module.children():
        call = trace.only_call(child)
        if call and call.source is not None and (lines := _lines(call, trace, backward)):
            vars(child)["forward"] = Block(child, call.source, _merged(lines), backward)
            count += 1
        else:
            count += fuse_blocks(child, trace, backward)
    return count


def _lines(call: TracedCall, trace: Trace, dtype: torch.dtype) -> list[Line] | None:
    """The call as a list of steps, or None if it cannot be fused.

    It can be if every operation is a known step, and only the last one's result leaves the call.
    """
    lines: list[Line] = []
    known = {call.source}
    for position in call.ops:
        op = trace.ops[position]
        if op.result is None or not op.reads or not known.issuperset(op.reads):
            return None
        readers = trace.readers[op.result]
        stays_inside = bool(readers) and all(reader in call.ops for reader in readers)
        if not (op.result == call.result if position == call.ops[-1] else stays_inside):
            return None
        if (op.in_place and op.reads[0] == call.source) or (step := _step(op, dtype)) is None:
            return None
        known.add(op.result)
        lines.append(Line(step, op.reads, op.result))
    return lines if any(isinstance(line.step, Convolve | Linear) for line in lines) else None


def _step(op: Op, dtype: torch.dtype) -> Step | None:
    x = op.args[0] if op.args else None
    if not isinstance(x, Tensor) or x.dtype != torch.float32:
        return None
    match op.name, len(op.reads), x.ndim:
        case "conv2d", 1, 4:
            return _convolve(op, dtype)
        # Two-dimensional inputs are left out so that a classifier's last layer stays in float32:
        # explaining one class against another subtracts two of its rows, which needs all their
        # digits.
        case "linear", 1, 3 | 4:
            given = op.arguments(input=None, weight=None, bias=None)
            return Linear(given["weight"], given["bias"], dtype)
        case "relu" | "relu_", 1, _:
            return Relu(dtype)
        case "add" | "add_", 2, _ if not op.kwargs and _same_shape(*op.args):
            return Add()
        case "max_pool2d", 1, 4:
            return _max_pool(op)
    return None


def _convolve(op: Op, dtype: torch.dtype) -> Step | None:
    given = op.arguments(
        input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1
    )
    if isinstance(given["padding"], str) or not isinstance(given["weight"], nn.Parameter):
        return None
    stride, padding, dilation = (_pair(given[name]) for name in ("stride", "padding", "dilation"))
    geometry = stride, padding, dilation, given["groups"]
    return Convolve(Convolution(given["weight"], given["bias"], *geometry), dtype)


def _max_pool(op: Op) -> Step:
    given = op.arguments(
        input=None, kernel_size=None, stride=None, padding=0, dilation=1, ceil_mode=False
    )
    size, padding, dilation = (_pair(given[key]) for key in ("kernel_size", "padding", "dilation"))
    return MaxPool((size, _pair(given["stride"] or size), padding, dilation, given["ceil_mode"]))


def _merged(lines: list[Line]) -> list[Line]:
    """Merge each sum and ReLU into the convolution before it, if that has no other reader."""
    readers = Counter(value for line in lines for value in line.reads)
    merged: dict[Value, Line] = {}
    for line in lines:
        for value in line.reads:
            if readers[value] == 1 and value in merged and (both := _joined(merged[value], line)):
                del merged[value]
                line = both
                break
        merged[line.result] = line
    return list(merged.values())


def _joined(first: Line, second: Line) -> Line | None:
    if not isinstance(first.step, Convolve) or first.step.relu:
        return None
    if isinstance(second.step, Relu):
        return Line(replace(first.step, relu=True), first.reads, second.result)
    if isinstance(second.step, Add) and len(first.reads) == 1:
        (residual,) = set(second.reads) - {first.result}
        return Line(first.step, (*first.reads, residual), second.result)
    return None


def _same_shape(*args: Any) -> bool:
    return len(args) == 2 and args[0].shape == args[1].shape


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
