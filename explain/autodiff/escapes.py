"""Values that leave torch as Python numbers or numpy arrays, where no derivative follows them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gradsight.explain.autodiff.reverse import nodes_behind
from gradsight.explain.errors import ExplanationWarning
from gradsight.explain.interceptor import Interceptor

#: By the name of the call: how a message describes it.
TO_NUMBERS = {
    "__float__": "float() or a math function",
    "__complex__": "complex()",
    "item": ".item()",
    "tolist": ".tolist()",
}
TO_NUMPY = {"numpy": "numpy", "__array__": "numpy"}
REBUILDING = {name: f"{name}()" for name in ("tensor", "as_tensor", "asarray", "new_tensor")}


@dataclass
class _Escape:
    way: str
    nodes: list[Node]  # Where the value was in the graph.
    may_return: bool = False  # Whether any tensor was computed afterwards.


class Escapes(Interceptor):
    """Notes each tracked value that leaves torch while a function runs.

    `no_grad` and `detach` say that a value is meant as a constant, so those are not noted. The
    exception is a detached value that goes to numpy, which takes no other kind.

    `shadow` gives the tensor that carries a value's derivative, which differs for an integer.
    """

    needs_every_call = False  # A pass from which a value escapes is never replayed.

    def __init__(self, shadow: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._shadow = shadow
        self._escapes: list[_Escape] = []
        self._detached = WeakIdKeyDictionary()  # From a tensor to the nodes that it was cut from.

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in TO_NUMBERS:
            self._note(TO_NUMBERS[name], self._nodes(args))
            return func(args[0].detach())  # torch would warn too, but only once in a process.
        cut = self._nodes(args) if detaches(func) else []
        result = func(*args, **kwargs)
        if name in TO_NUMPY:
            self._note(TO_NUMPY[name], self._nodes(args) + self._detached.get(args[0], []))
        elif name in REBUILDING and not self._shadow(result).requires_grad:
            data = args[1:] if name == "new_tensor" else args
            self._note(REBUILDING[name], self._nodes((data, kwargs)))
        if isinstance(result, Tensor) or name == "__setitem__":
            for escape in self._escapes:
                escape.may_return = True
        if isinstance(result, Tensor) and result.is_floating_point() and not result.requires_grad:
            cut += [n for a in args if isinstance(a, Tensor) for n in self._detached.get(a, [])]
            if cut:
                self._detached[result] = list(dict.fromkeys(cut))
        return result

    def check(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Raise if an escape is all that can link `sources` to `outputs`; warn if it may be part.

        Nothing shows where a Python number goes, so one that only chose a branch is doubted too.
        """
        if not self._escapes:
            return
        wanted = set(self._nodes(sources))
        linked = [not wanted.isdisjoint(nodes_behind(self._nodes(each))) for each in outputs]
        for escape in self._escapes:
            if wanted.isdisjoint(nodes_behind(escape.nodes)):
                continue
            what = f"the function takes a value out of torch through {escape.way}"
            if not any(linked):
                raise NotImplementedError(
                    f"{what}, so its result has no derivative; write it with torch's operations"
                )
            if escape.may_return or not all(linked):
                warnings.warn(
                    f"{what}, so the derivative treats that value as a constant; use torch's "
                    "operations, or if that is meant, take the value under torch.no_grad()",
                    ExplanationWarning,
                    stacklevel=4,
                )
                return

    def _note(self, way: str, nodes: list[Node]) -> None:
        if nodes:
            self._escapes.append(_Escape(way, nodes))

    def _nodes(self, values: Any) -> list[Node]:
        tensors = (self._shadow(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        tracked = (tensor for tensor in tensors if tensor.requires_grad and not is_lazy(tensor))
        return [get_gradient_edge(tensor).node for tensor in tracked]


def detaches(func: Callable[..., Any]) -> bool:
    """Whether a call that an `Interceptor` sees is `detach()` or a read of `.data`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # A property is being read.
        return getattr(getattr(func, "__self__", None), "__name__", "") == "data"
    return name in ("detach", "detach_")
