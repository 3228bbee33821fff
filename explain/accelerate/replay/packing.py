"""Packed products for a pass that runs as written: one under backward rules, or of varying size."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradsight.explain.accelerate.replay.products import Arithmetic, Product
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.rules.calls import Call

_CONVOLUTION_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class PackedProducts(Interceptor):
    """Runs each convolution and linear layer by its packed weight.

    The forward pass is in float32. Rules that come on inside this block see torch's own calls.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._products, self._dtype = arithmetic.products, arithmetic.backward

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not F.linear and func is not F.conv2d:
            return func(*args, **kwargs)
        call = Call.of(func, args, kwargs)
        if (product := self._product(call)) is None:
            return call.run()
        return _FixedProduct.apply(call.input, product, self._dtype)

    def _product(self, call: Call) -> Product | None:
        x, weight, bias = call.input, call.argument(1, "weight"), call.argument(2, "bias")
        is_fixed = _is_fixed(weight) and (bias is None or _is_fixed(bias))
        if not (is_fixed and x.dtype == torch.float32 and x.numel()):
            return None
        if call.name == "linear":  # With two axes it is a head, which has little to gain.
            return self._products.linear(weight, bias) if x.ndim > 2 else None
        given = enumerate(_CONVOLUTION_DEFAULTS.items(), start=3)
        geometry = {name: call.argument(position, name, usual) for position, (name, usual) in given}
        if x.ndim != 4 or isinstance(geometry["padding"], str):
            return None
        return self._products.convolution(weight, bias, **geometry)


def _is_fixed(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and not weight.requires_grad


class _FixedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, dtype: torch.dtype) -> Tensor:
        ctx.product, ctx.size = product, x.shape[2:]
        ctx.dtype = dtype if product.repays_casts else torch.float32
        # Detached so that the output is not a view, which the next layer could not change in place.
        return product(x).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.product.transposed(gradient.to(ctx.dtype), ctx.size).float(), None, None
