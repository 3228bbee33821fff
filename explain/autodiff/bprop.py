"""A module's own derivative: `bprop(*inputs, out, dout)` returns one gradient per input."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook


def has_bprop(module: nn.Module) -> bool:
    return hasattr(type(module), "bprop") or "bprop" in vars(module)


@contextmanager
def custom_derivatives(fn: object) -> Iterator[None]:
    """While `fn` runs, replace the derivative of each module that defines `bprop`."""
    caller = threading.get_ident()

    def replace(module: nn.Module, args: tuple[Any, ...], out: Any) -> Any:
        if threading.get_ident() != caller or not has_bprop(module):
            return None
        several = isinstance(out, tuple | list)
        values = [value.detach() for value in (out if several else [out])]
        results = _Bprop.apply(module, several, values, *args)
        return type(out)(results) if several else results[0]

    with ExitStack() as hooks:
        if isinstance(fn, nn.Module):
            for module in filter(has_bprop, fn.modules()):
                hooks.enter_context(module.register_forward_hook(replace))
        else:  # A plain function may call any module.
            hooks.enter_context(register_module_forward_hook(replace))
        yield


class _Bprop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: nn.Module, several: bool, values: list[Tensor], *args: Any
    ) -> tuple[Tensor, ...]:
        results = tuple(value.clone() for value in values)
        ctx.module, ctx.several = module, several
        ctx.constants = {i: arg for i, arg in enumerate(args) if not isinstance(arg, Tensor)}
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args), *results)
        return results

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = [ctx.constants.get(i, arg) for i, arg in enumerate(saved[: -len(douts)])]
        outs = saved[-len(douts) :]
        out, dout = (outs, douts) if ctx.several else (outs[0], douts[0])
        answer = ctx.module.bprop(*args, out, dout)
        gradients = list(answer) if isinstance(answer, tuple | list) else [answer]
        if len(gradients) != len(args):
            raise ValueError(
                f"{type(ctx.module).__name__}.bprop returned {len(gradients)} gradients for "
                f"{len(args)} inputs; return one for each input"
            )
        needed = zip(gradients, ctx.needs_input_grad[3:], strict=True)
        return (None, None, None, *(gradient if need else None for gradient, need in needed))
