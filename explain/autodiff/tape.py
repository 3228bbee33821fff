"""One recorded call of a function, from which any number of gradients can be pulled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.escapes import Escapes
from gradsight.explain.autodiff.integers import IntegerShadows, is_integer
from gradsight.explain.autodiff.reverse import graph_of, pull_back
from gradsight.explain.autodiff.second_order import guarding_unrecorded_rules
from gradsight.explain.eval_mode import scratch_statistics
from gradsight.explain.state import plain_attention, recording

_NESTED = ContextVar("inside a recorded call", default=False)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def is_variable(value: object) -> bool:
    """Whether an argument has a gradient: an array, a number, or a container that holds one."""
    return any(isinstance(v, Tensor | np.ndarray) or is_number(v) for v in tree_leaves(value))


def wants_graph(*values: object) -> bool:
    """Whether a derivative of these values may itself be differentiated."""
    tracked = any(isinstance(v, Tensor) and v.requires_grad for v in tree_leaves(values))
    return torch.is_grad_enabled() and (tracked or _NESTED.get())


class Tape:
    """Runs `fn(*args, **kwargs)` once, recording how its output depends on `args[:variables]`.

    Each argument gets a source of its own, so a tensor passed twice has two gradients, and `fn`
    gets a copy, so it may write to its arguments. If `watched`, a gradient that misses a value
    which left torch is refused or warned of, at the cost of a Python call for each operation.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        variables: int | None = None,
        through_integers: bool = True,
        watched: bool = True,
    ) -> None:
        self._integers = IntegerShadows()
        self._escapes = Escapes(self._integers.shadow)
        self._differentiable = wants_graph(args)
        count = len(args) if variables is None else variables
        self._given, self._structure = tree_flatten(tuple(args[:count]))
        following = self._integers if through_integers else nullcontext()
        watching = self._escapes if watched else nullcontext()
        with recording(), plain_attention() if self._differentiable else nullcontext():
            pairs = [self._track(value) for value in self._given]
            self._sources = [source for source, _ in pairs]
            tracked = tree_unflatten([argument for _, argument in pairs], self._structure)
            with _nested(), scratch_statistics(fn), custom_derivatives(fn), following, watching:
                self._output = fn(*tracked, *args[count:], **(kwargs or {}))
        self._outputs = [as_tensor(leaf) for leaf in _leaves_except_none(self._output)]

    @property
    def output(self) -> Any:
        return self._output if self._differentiable else detached(self._output)

    def parameters(self) -> list[Tensor]:
        """The trainable parameters that the call used."""
        nodes = graph_of([self._integers.shadow(output) for output in self._outputs])
        leaves = (getattr(node, "variable", None) for node in nodes)
        return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]

    def pull(
        self,
        sens: Any = None,
        weights: Sequence[Tensor] = (),
        *,
        last: bool = False,
        arguments: bool = True,
    ) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
        """Gradients for the arguments and for `weights`. No `sens` means all ones.

        With `last`, the recorded graph is freed during the backward pass, so no further pull works.
        Without `arguments`, their gradients are zeros, and the pass stops at `weights`.
        """
        create_graph = self._differentiable or wants_graph(sens)
        sources = [source for source in self._sources if source is not None]
        if not arguments:
            sources = [source.detach() for source in sources]
        with recording():
            outputs = [self._integers.shadow(output) for output in self._outputs]
            cotangents = [
                cotangent.to(output.dtype)
                for cotangent, output in zip(self._cotangents(sens), outputs, strict=True)
            ]
            self._escapes.check(outputs, [*sources, *weights])
            nested = create_graph and _NESTED.get()
            with guarding_unrecorded_rules(outputs) if nested else nullcontext():
                found = pull_back(
                    outputs,
                    [*sources, *weights],
                    cotangents,
                    create_graph=create_graph,
                    retain_graph=not last,
                )
        remaining = iter(found)
        gradients = [
            None if source is None else _typed_like(next(remaining), given)
            for source, given in zip(self._sources, self._given, strict=True)
        ]
        return tree_unflatten(gradients, self._structure), tuple(remaining)

    def _track(self, value: Any) -> tuple[Tensor | None, Any]:
        """The tensor to differentiate against, and the argument that `fn` gets."""
        if not is_variable(value):
            return None, value
        tensor = as_tensor(value)
        if tensor.dtype == torch.bool:
            return tensor, tensor
        source = tensor.double() if is_integer(tensor) else tensor
        if self._differentiable and source.requires_grad:
            source = source.view_as(source)
        else:
            source = (source.clone() if source.is_inference() else source).detach().requires_grad_()
        if not is_integer(tensor):
            return source, source.clone()
        argument = tensor.clone()
        self._integers.shadows[argument] = source
        return source, argument

    def _cotangents(self, sens: Any) -> list[Tensor]:
        if sens is None:
            return [torch.ones_like(output) for output in self._outputs]
        if isinstance(self._output, Mapping) and isinstance(sens, Mapping):
            sens = [sens[key] for key in self._output if key in sens]
        given = _leaves_except_none(sens)
        if len(given) != len(self._outputs):
            raise ValueError(
                f"sens has {len(given)} values for {len(self._outputs)} outputs; "
                "give one for each, structured like the output"
            )
        return [_cotangent(*pair) for pair in zip(given, self._outputs, strict=True)]


def detached(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tree)


def bare_if_single(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@contextmanager
def _nested() -> Iterator[None]:
    token = _NESTED.set(True)
    try:
        yield
    finally:
        _NESTED.reset(token)


def _leaves_except_none(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.number):
        return torch.from_numpy(np.array(value))
    if not isinstance(value, int | float):
        raise TypeError(f"cannot differentiate a {type(value).__name__}; use tensors or numbers")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _typed_like(gradient: Tensor, given: Any) -> Any:
    """Convert a gradient to the type of its argument: a Python number, or a tensor's dtype."""
    if not is_number(given):
        return gradient.to(as_tensor(given).dtype)
    if gradient.requires_grad and _NESTED.get():  # A number would hide it from the outer call.
        return gradient
    number = gradient.item()
    return int(number) if isinstance(given, int) and float(number).is_integer() else number


def _cotangent(sens: Any, output: Tensor) -> Tensor:
    if is_number(sens) and output.numel() == 1:
        return torch.full_like(output, sens, dtype=torch.float64)
    if not is_variable(sens):
        raise TypeError(f"sens must be a tensor or a number, not a {type(sens).__name__}")
    cotangent = as_tensor(sens)
    if cotangent.shape != output.shape:
        raise ValueError(
            f"sens has shape {tuple(cotangent.shape)} but the output has {tuple(output.shape)}; "
            "sens is not broadcast"
        )
    if cotangent.dtype != output.dtype:
        raise TypeError(
            f"sens is {cotangent.dtype} but the output is {output.dtype}; cast it first"
        )
    return cotangent.clone() if cotangent.is_inference() else cotangent
