"""Products with a Jacobian, and whole Jacobians and Hessians."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.autodiff.escapes import REBUILDING, TO_NUMBERS, TO_NUMPY, detaches
from gradsight.explain.autodiff.integers import is_integer
from gradsight.explain.autodiff.tape import Tape, as_tensor, bare_if_single, detached, wants_graph
from gradsight.explain.eval_mode import scratch_statistics
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.state import (
    exact_arithmetic,
    plain_attention,
    recording,
)


class Vjp:
    """Multiplies a vector by a function's Jacobian: `Vjp(fn)(*inputs, v)` is `(output, vᵀ·J)`.

    `v` is structured like the output. The product is bare for one input and a tuple for several.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any) -> tuple[Any, Any]:
        *inputs, v = args
        tape = Tape(self.fn, inputs)
        return tape.output, bare_if_single(tape.pull(v, last=True)[0])


class Jvp:
    """Multiplies a function's Jacobian by a vector: `Jvp(fn)(*inputs, v)` is `(output, J·v)`.

    `v` is a tensor for one input, and else a tuple.

    Forward mode is used where possible. Two reverse passes give the same product where torch has no
    forward rule, for integers, and for a function that takes gradients itself or uses `no_grad`.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any) -> tuple[Any, Any]:
        inputs, v = [as_tensor(x) for x in args[:-1]], args[-1]
        tangents = [as_tensor(t) for t in (v if isinstance(v, tuple | list) else [v])]
        if [t.shape for t in tangents] != [x.shape for x in inputs]:
            raise ValueError("v must hold one tensor for each input, in that input's shape")
        keep_graph = wants_graph(args)
        with recording(), plain_attention():
            # Copies, since torch can record nothing about a tensor made in inference mode.
            inputs = [x.clone() for x in inputs]
            tangents = [t.to(x, copy=True) for t, x in zip(tangents, inputs, strict=True)]
            try:
                with torch.set_grad_enabled(keep_graph):
                    result = self._forward_mode(inputs, tangents)
            except (NotImplementedError, RuntimeError) as error:
                if not any(word in str(error) for word in ("forward AD", "forward mode AD")):
                    raise
                result = self._reverse_twice(inputs, tangents)
        return result if keep_graph else tuple(detached(result))

    def _forward_mode(self, inputs: list[Tensor], tangents: list[Tensor]) -> tuple[Any, Any]:
        def tangent_of(dual: Tensor) -> Tensor:
            primal, tangent = forward_ad.unpack_dual(dual)
            return torch.zeros_like(primal) if tangent is None else tangent

        if any(is_integer(t) and t.any() for t in tangents):
            raise NotImplementedError("forward AD does not follow integers")
        with forward_ad.dual_level(), scratch_statistics(self.fn), custom_derivatives(self.fn):
            with warnings.catch_warnings():  # torch scripts its own rules when first asked.
                warnings.filterwarnings("ignore", "`torch.jit.script` is")
                duals = [
                    forward_ad.make_dual(x.clone(), t.clone()) if x.is_floating_point() else x
                    for x, t in zip(inputs, tangents, strict=True)
                ]
            with _RefuseWhatForwardModeLoses():
                output = self.fn(*duals)
            primals = tree_map_only(Tensor, lambda y: forward_ad.unpack_dual(y).primal, output)
            return primals, tree_map_only(Tensor, tangent_of, output)

    def _reverse_twice(self, inputs: list[Tensor], tangents: list[Tensor]) -> tuple[Any, Any]:
        """`uᵀ·J` is linear in `u`, so its derivative along `v` is `J·v`, whatever `u` is."""
        integers = any(map(is_integer, inputs))
        tape = Tape(self.fn, inputs, through_integers=integers)
        u = tree_map_only(
            Tensor, lambda y: torch.ones_like(y).requires_grad_(y.is_floating_point()), tape.output
        )
        transposed = Tape(lambda u: tape.pull(u)[0], [u], through_integers=integers)
        (product,), _ = transposed.pull(tangents)
        # `uᵀ·(J·v)` must equal `(uᵀ·J)·v`. If not, a backward rule was not recorded by autograd,
        # and its part of the product is silently missing.
        terms = [-g * t for g, t in zip(transposed.output, tangents, strict=True)]
        terms += [p for p in tree_leaves(product) if isinstance(p, Tensor)]
        miss, size = sum(t.sum() for t in terms), sum(t.abs().sum() for t in terms)
        if not integers and abs(miss) > 1e-2 * size + 1e-6:
            raise NotImplementedError(
                "the function has no forward rule and its backward rule cannot be differentiated; "
                "use Vjp"
            )
        return tape.output, product


class _RefuseWhatForwardModeLoses(Interceptor):
    """Raises where forward mode would be silently wrong, so that `Jvp` falls back on reverse mode.

    Forward mode ignores `no_grad` and loses a nested gradient, and both switch the grad mode. It
    also loses a value that leaves torch, which a `Tape` reports.
    """

    _has_detached = False

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":
            raise NotImplementedError("forward AD does not follow a change of grad mode")
        leaves = name in TO_NUMBERS or name in TO_NUMPY or name in REBUILDING
        if (leaves and _has_tangent(args)) or (name in TO_NUMPY and self._has_detached):
            raise NotImplementedError("forward AD does not follow a value out of torch")
        self._has_detached |= detaches(func) and _has_tangent(args)
        return func(*args, **kwargs)


def _has_tangent(values: Any) -> bool:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def batched_jacobian(model: Callable[..., Any]) -> Callable[[Tensor], Tensor]:
    """For `x` of shape (B, ...) and O outputs, the (O, B, ...) derivatives `∂y[b,o] / ∂x[b,...]`.

    The model runs in eval mode, since samples that interact would make the result wrong.
    """

    def jacobian(x: Tensor) -> Tensor:
        tape = ClassifierTape(model, x, watched=True)
        return torch.stack([tape.gradient(unit) for unit in _unit_cotangents(tape.logits)])

    return jacobian


def batched_hessian(model: Callable[..., Any]) -> Callable[[Tensor], Tensor]:
    """For `x` of shape (B, I), the (O, I, B, I) derivatives `∂²y[b,o] / ∂x[b,i] ∂x[b,j]`."""
    jacobian = batched_jacobian(model)

    def hessian(x: Tensor) -> Tensor:
        with exact_arithmetic():
            tape = Tape(lambda x: jacobian(x).transpose(0, 1), [x], through_integers=False)
            rows = [tape.pull(unit)[0][0] for unit in _unit_cotangents(tape.output)]
        return torch.stack(rows).view(*tape.output.shape[1:], *x.shape)

    return hessian


def _unit_cotangents(output: Tensor) -> Iterator[Tensor]:
    """The cotangents that each pick one output of every sample."""
    for index in range(output[0].numel()):
        unit = output.new_zeros(len(output), output[0].numel())
        unit[:, index] = 1
        yield unit.view(output.shape)
