"""Telling logits from probabilities, by an output's values and by autograd's record of it."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsight.explain.autodiff.reverse import nodes_behind

#: "softmax" is for probabilities with a fixed sum, and "sigmoid" for independent ones. "squashed"
#: outputs have passed through an activation, but are neither.
OutputKind = Literal["logits", "softmax", "log_softmax", "sigmoid", "log_sigmoid", "squashed"]

# Autograd's nodes, by the start of their names.
_PRODUCTS = ("Addmm", "Mm", "Mv", "Addmv", "Bmm", "Baddbmm", "Dot", "Cdist", "EuclideanDist")
_LAYERS = (*_PRODUCTS, "Linear", "Convolution")
_LOGARITHMS = ("LogBackward", "Log2", "Log10", "Log1P", "Logit", "Logsumexp")
_TO_PROBABILITIES = ("Softmax", "SafeSoftmax", "Sigmoid", "Hardsigmoid", "ExpBackward")
_TO_LOG_PROBABILITIES = ("LogSoftmax", "LogSigmoid")
_BOUNDING = ("Tanh", "Erf", "Clamp", "Hardtanh")
_MAXIMA = ("MaxBackward", "Amax")
_ACTIVATIONS = _TO_PROBABILITIES + _TO_LOG_PROBABILITIES


def output_kind(output: Tensor) -> OutputKind:
    """What a network's (N, K) output is. N should be 2 or more, for different images."""
    values = output.detach().cpu().double()
    tolerance = max(1e-5, 4 * torch.finfo(output.dtype).eps)
    ends = {end.name() for end in _ends(output, _ACTIVATIONS + _LOGARITHMS)}
    linear = bool(ends) and all(name.startswith(_LAYERS) for name in ends)
    activated = _made_by(output, _ACTIVATIONS)
    if values.shape[1] > 1:
        sums = values.sum(1)
        # A sum other than 1 is of percentages, or of several networks' probabilities.
        total = sums.mean().round() if activated or not ends else 1
        if total and values.min() >= 0 and ((sums - total).abs() <= tolerance * total).all():
            return "softmax"
        if not linear and (values.logsumexp(1).abs() <= tolerance).all():
            return "log_softmax"
    within_unit = bool(values.min() >= 0 and values.max() <= 1)
    if activated:
        if within_unit and _made_by(output, _TO_PROBABILITIES):
            return "sigmoid"
        if values.max() <= 0 and all(name.startswith("LogSigmoid") for name in ends):
            return "log_sigmoid"
        return "squashed"
    bounded = _made_by(output, _BOUNDING) or (not ends and len(values.unique()) >= 6)
    return "squashed" if within_unit and bounded else "logits"


def is_linear(output: Tensor) -> bool:
    """Whether `output` comes from a linear layer or a convolution, with no activation after it."""
    others = (*_ACTIVATIONS, *_BOUNDING, "Relu", "Gelu", "Silu", "LinalgVectorNorm", "NativeLayer")
    ends = list(_ends(output, others))
    return bool(ends) and all(end.name().startswith(_LAYERS) for end in ends)


def is_ranking(output: Tensor) -> bool:
    """Whether `output` is sorted scores or the best one, so that its columns are no classes."""
    name = output.grad_fn.name() if output.grad_fn else ""
    if output.ndim == 2 and name.startswith(("Topk", "Sort")):
        return True
    maxima = [
        end for end in _ends(output, _MAXIMA + _ACTIVATIONS) if end.name().startswith(_MAXIMA)
    ]
    sources = [parent.name() for end in maxima for parent, _ in end.next_functions if parent]
    return output.numel() == len(output) and any("Softmax" in source for source in sources)


def may_be_scores(output: Tensor) -> bool:
    """Whether an (N, K) output ends as class scores usually do, and features usually do not."""
    return is_linear(output) or output_kind(output) not in ("logits", "squashed")


def feeds_a_layer(features: Tensor, outputs: Iterable[Tensor]) -> bool:
    """Whether a layer computes one of `outputs` from `features`, as a head computes logits."""
    layers = [layer for output in outputs for layer in _ends(output, ())]
    parents = [parent for layer in layers for parent, _ in layer.next_functions if parent]
    return features.grad_fn in set(nodes_behind(parents))


def _made_by(output: Tensor, kinds: tuple[str, ...]) -> bool:
    """Whether every path from the last layers to `output` ends with an operation of these kinds."""
    ends = list(_ends(output, kinds + _LOGARITHMS))
    return bool(ends) and all(end.name().startswith(kinds) for end in ends)


def _ends(output: Tensor, kinds: tuple[str, ...]) -> Iterator[Node]:
    """Going back from `output`, the first node on each path that is a layer or of these kinds."""
    pending, seen = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node.name().startswith(_LAYERS + kinds):
            yield node
        else:
            pending += [parent for parent, _ in node.next_functions]
