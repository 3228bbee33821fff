"""Folding batch norm into the convolution before it."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_leaves

from gradsight.explain.accelerate.trace import Trace, TracedCall, Value

_Convolution = nn.Conv2d | nn.Conv3d
_Norm = nn.BatchNorm2d | nn.BatchNorm3d


def fold_batch_norms(network: nn.Module, trace: Trace) -> frozenset[str]:
    """Fold in place where `trace` proves it safe, and name the layers whose output has changed."""
    pairs = list(_foldable(network, trace))
    for convolution, norm, _ in pairs:
        _fold(convolution, norm)
    unnormalised = {call.source for _, _, call in pairs}
    return frozenset(
        name
        for name, module in network.named_modules(remove_duplicate=False)
        if any(call.returned & unnormalised for call in trace.calls[module])
    )


def _foldable(network: nn.Module, trace: Trace) -> Iterator[tuple[_Convolution, _Norm, TracedCall]]:
    uses = Counter(id(leaf) for op in trace.ops for leaf in tree_leaves((op.args, op.kwargs)))
    convolutions = {
        call.result: module
        for module in network.modules()
        if isinstance(module, _Convolution)
        and (call := trace.only_call(module))
        and _ends_in_own_convolution(module, call, trace)
        and all(uses[id(parameter)] == 1 for parameter in module.parameters())
    }
    for module in network.modules():
        if (
            isinstance(module, _Norm)
            and (call := trace.only_call(module))
            and call.source in convolutions
            and trace.readers[call.source] == [call.ops.start]
            and _normalises_then_calls_children(module, call, trace)
        ):
            yield convolutions[call.source], module, call


def _ends_in_own_convolution(module: _Convolution, call: TracedCall, trace: Trace) -> bool:
    """Whether the call ends in a convolution by the module's own weight and bias.

    That is not so for a layer that standardises or quantises its weight first.
    """
    last = trace.ops[call.ops[-1]] if call.ops else None
    if last is None or last.name not in ("conv2d", "conv3d") or last.results != (call.result,):
        return False
    given = last.arguments(input=None, weight=None, bias=None)
    return given["weight"] is module.weight and given["bias"] is module.bias


def _normalises_then_calls_children(module: _Norm, call: TracedCall, trace: Trace) -> bool:
    """Whether the call normalises, and then only passes the result through its children.

    That is true of plain batch norm, and of timm's, which holds its activation as a child.
    """
    if module.running_var is None or not call.ops or trace.ops[call.ops[0]].name != "batch_norm":
        return False
    value: Value | None = trace.ops[call.ops[0]].results[0]
    for child in module.children():
        inner = trace.only_call(child)
        if inner is None or inner.source != value:
            return False
        value = inner.result
    return value == call.result


def _fold(convolution: _Convolution, norm: _Norm) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    # In float64, so that the new weights are rounded once: each rounding may flip a ReLU.
    mean, variance = norm.running_mean.double(), norm.running_var.double()
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, mean, variance, norm.eps, norm.weight, norm.bias
    )
    # Only `forward` is replaced, so the module keeps its name, its hooks and the attributes that
    # its parent reads.
    vars(norm)["forward"] = nn.Sequential(*norm.children()).forward
