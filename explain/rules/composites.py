"""Operations that hide several steps in one call, spelled out so that rules reach the steps."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.interceptor import Interceptor
from gradsight.explain.rules.calls import Call, with_gradient_of
from gradsight.explain.rules.operations import names
from gradsight.explain.rules.table import Rule, Rules, table_of

#: What a norm's denominator is computed from, given the centred input.
Spread = Callable[[Tensor], Tensor]


def spelled_out(steps: Callable[[Call], Tensor | None]) -> Rule:
    """The rule that keeps a call's own value, and takes its gradient from `steps`."""

    def rule(rules: Rules, call: Call) -> Any:
        with rules:
            surrogate = steps(call)
        if surrogate is None:
            return None
        if isinstance(value := call.value(), Tensor):
            return with_gradient_of(surrogate, value)
        # The norms of a decomposed exported program also return their statistics.
        return with_gradient_of(surrogate, value[0]), *value[1:]

    return rule


def look_inside(rules: Interceptor, call: Call) -> Any:
    """Run one of torch's Python functions with the rules on for the calls that it makes.

    Such a function starts by asking `has_torch_function`, and if a mode is on, hands itself over
    whole. So this runs a copy of it to which the answer is no.
    """
    function = call.function
    if not isinstance(function, FunctionType):
        return None
    scope = function.__globals__
    checks = {name: lambda *_: False for name in scope if name.startswith("has_torch_function")}
    body = FunctionType(function.__code__, scope | checks, argdefs=function.__defaults__)
    with rules:
        return body(*call.args, **call.kwargs)


def attention(call: Call) -> Tensor:
    """`scaled_dot_product_attention`."""
    query, key, value = (call.argument(*at) for at in enumerate(("query", "key", "value")))
    mask, scale = call.argument(3, "attn_mask"), call.kwargs.get("scale")
    if call.kwargs.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query * (query.size(-1) ** -0.5 if scale is None else scale) @ key.mT
    if call.argument(5, "is_causal"):
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    result: Tensor = scores.softmax(-1) @ value
    return result


def norms(spread: Spread) -> dict[str, Rule]:
    """Rules for the norms that take their statistics from the image."""

    def scaled(x: Tensor, axes: int, eps: float, *, centre: bool = True) -> Tensor:
        last = tuple(range(-axes, 0))
        x = x - x.mean(last, keepdim=True) if centre else x
        return x * (spread(x).square().mean(last, keepdim=True) + eps).rsqrt()

    def by_groups(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
        normal = scaled(x.reshape(len(x), groups, -1), 1, eps).reshape(x.shape)
        return _affine(normal.movedim(1, -1), weight, bias).movedim(-1, 1)

    def layer_norm(call: Call) -> Tensor:
        axes, eps = _axes(call), call.argument(4, "eps", 1e-5)
        weight, bias = call.argument(2, "weight"), call.argument(3, "bias")
        return _affine(scaled(call.input, axes, eps), weight, bias)

    def rms_norm(call: Call) -> Tensor:
        eps = call.argument(3, "eps")
        eps = torch.finfo(call.input.dtype).eps if eps is None else eps
        normal = scaled(call.input, _axes(call), eps, centre=False)
        return _affine(normal, call.argument(2, "weight"), None)

    def group_norm(call: Call) -> Tensor:
        groups, eps = call.argument(1, "num_groups"), call.argument(4, "eps", 1e-5)
        weight, bias = call.argument(2, "weight"), call.argument(3, "bias")
        return by_groups(call.input, groups, weight, bias, eps)

    def native_group_norm(call: Call) -> Tensor:
        x, weight, bias, *_, groups, eps = call.args
        return by_groups(x, groups, weight, bias, eps)

    def instance_norm(call: Call) -> Tensor:
        x, weight, bias, mean, variance, from_input, _, eps = call.args[:8]
        if from_input:
            return by_groups(x, x.size(1), weight, bias, eps)
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    def either_instance_norm(rules: Rules, call: Call) -> Any:
        """The Python function orders its arguments differently from the kernel that it calls."""
        is_python = isinstance(call.function, FunctionType)
        return (look_inside if is_python else spelled_out(instance_norm))(rules, call)

    return {
        "layer_norm": spelled_out(layer_norm),
        "native_layer_norm": spelled_out(layer_norm),
        "rms_norm": spelled_out(rms_norm),
        "group_norm": spelled_out(group_norm),
        "native_group_norm": spelled_out(native_group_norm),
        "instance_norm": either_instance_norm,
    }


def _axes(call: Call) -> int:
    shape = call.argument(1, "normalized_shape")
    return 1 if isinstance(shape, int) else len(shape)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _fixed_batch_norm(call: Call) -> Tensor:
    x, weight, bias, mean, variance, _, eps = call.args
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _glu(call: Call) -> Tensor:
    signal, gate = call.input.chunk(2, call.argument(1, "dim", -1))
    return signal * gate.sigmoid()


def _addcmul(call: Call) -> Tensor:
    product: Tensor = call.argument(1, "tensor1") * call.argument(2, "tensor2")
    return call.input.add(product, alpha=call.kwargs.get("value", 1))


def _added_matmul(call: Call) -> Tensor | None:
    if len(call.args) != 3:
        return None
    start, left, right = call.args
    product: Tensor = call.kwargs.get("alpha", 1) * (left @ right)
    # With a beta of 0, torch ignores the first argument, which may then hold NaN.
    return product + beta * start if (beta := call.kwargs.get("beta", 1)) else product


def _lerp(call: Call) -> Tensor:
    step: Tensor = call.argument(2, "weight") * (call.argument(1, "end") - call.input)
    return call.input + step


def _cosine(call: Call) -> Tensor:
    axis, eps = call.argument(2, "dim", 1), call.argument(3, "eps", 1e-8)
    pair = torch.broadcast_tensors(call.argument(0, "x1"), call.argument(1, "x2"))
    first, second = (F.normalize(x, dim=axis, eps=eps) for x in pair)
    return (first * second).sum(axis)


_IN_PYTHON = names("multi_head_attention_forward normalize local_response_norm lp_pool2d softmin")
COMPOSITES = table_of(
    (_IN_PYTHON, look_inside),
    (["scaled_dot_product_attention"], spelled_out(attention)),
    (["native_batch_norm_legit_no_training"], spelled_out(_fixed_batch_norm)),
    (["glu"], spelled_out(_glu)),
    (["addcmul"], spelled_out(_addcmul)),
    (["addmm", "baddbmm"], spelled_out(_added_matmul)),
    (["lerp"], spelled_out(_lerp)),
    (["cosine_similarity"], spelled_out(_cosine)),
)
