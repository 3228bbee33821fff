"""A module's own derivative: `bprop(*inputs, out, dout)` returns one gradient per input."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from gradsight.explain.autodiff.integers import is_integer
from gradsight.explain.eval_mode import is_private, layers_of


def has_bprop(module: nn.Module) -> bool:
    return hasattr(type(module), "bprop") or "bprop" in vars(module)


@contextmanager
def custom_derivatives(fn: object) -> Iterator[None]:
    """While `fn` runs, replace the derivative of each module that defines `bprop`."""
    caller = threading.get_ident()

    def replace(module: nn.Module, args: tuple[Any, ...], out: Any) -> Any:
        if threading.get_ident() != caller or not has_bprop(module):
            return None
        if len(args) + 2 < _required_arguments(module.bprop):
            raise TypeError(f"{type(module).__name__} has a bprop, so pass its inputs by position")
        several = isinstance(out, tuple | list)
        values = [value.detach() for value in (out if several else [out])]
        call = (module, several, values, args)
        followed = _Bprop.apply(call, _parameter_guard(module), *map(_differentiable, args))
        results = [result.to(value.dtype) for result, value in zip(followed, values, strict=True)]
        return type(out)(results) if several else results[0]

    with ExitStack() as hooks:
        if isinstance(fn, nn.Module):
            for module in filter(has_bprop, () if is_private(fn) else layers_of(fn)):
                hooks.enter_context(module.register_forward_hook(replace))
        else:  # A plain function may call any module.
            hooks.enter_context(register_module_forward_hook(replace))
        yield


def _required_arguments(fn: Any) -> int:
    parameters = inspect.signature(fn).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _differentiable(value: Any) -> Any:
    """Cast an integer tensor to float64, which autograd can track through `IntegerShadows`."""
    return value.double() if is_integer(value) else value


def _parameter_guard(module: nn.Module) -> Tensor:
    """A zero that raises if a backward pass goes on through it to the module's parameters."""

    def refuse(_: Tensor) -> None:
        raise NotImplementedError(
            f"{type(module).__name__}.bprop gives no gradient for that module's parameters; "
            "freeze them, or pass them to it as inputs"
        )

    guard = sum((p.flatten()[:0].sum().cpu() for p in module.parameters()), torch.zeros(()))
    if guard.requires_grad:
        guard.register_hook(refuse)
    return guard


class _Bprop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, guard: Tensor, *sources: Any) -> tuple[Tensor, ...]:
        ctx.module, ctx.several, values, args = call
        ctx.dtypes = [value.dtype for value in values]
        results = tuple(_differentiable(value).clone() for value in values)
        ctx.constants = {i: arg for i, arg in enumerate(args) if not isinstance(arg, Tensor)}
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args), *results)
        return results

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = [ctx.constants.get(i, arg) for i, arg in enumerate(saved[: -len(douts)])]
        outs = tuple(map(Tensor.to, saved[-len(douts) :], ctx.dtypes))
        douts = tuple(map(Tensor.to, douts, ctx.dtypes))
        out, dout = (outs, douts) if ctx.several else (outs[0], douts[0])
        answer = ctx.module.bprop(*args, out, dout)
        gradients = list(answer) if isinstance(answer, tuple | list) else [answer]
        if len(gradients) != len(args):
            raise ValueError(
                f"{type(ctx.module).__name__}.bprop returned {len(gradients)} gradients for "
                f"{len(args)} inputs; return one for each input"
            )
        needed = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        for_guard = torch.zeros(()) if ctx.needs_input_grad[1] else None
        return (None, for_guard, *(_differentiable(g) if need else None for g, need in needed))
