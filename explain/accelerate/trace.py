"""Traces a forward pass: every torch call, what it read, and which module made it.

Reading a tensor's contents is a torch call too. So a trace in which Python reads nothing of the
image does the same work on every image of that shape, which is what lets a rewrite rely on it.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsight.explain.interceptor import Interceptor
from gradsight.explain.rules.operations import SHAPED_LIKE
from gradsight.explain.state import recording

#: Identifies a tensor's contents between two writes. An in-place call gives its tensor a new value.
Value = int

# The calls that return no tensor and are known not to reveal a tensor's contents to Python.
_READS_NO_CONTENTS = {"__get__", "__len__", "__setitem__", "size", "stride", "numel", "ndimension"}
_READS_NO_CONTENTS |= {
    "is_contiguous",
    "is_floating_point",
    "_assert",
    "_assert_tensor_metadata.default",
}
# The number of dimensions is the same for every input, so reading it is not traced.
_READS_RANK = (Tensor.dim, inspect.getattr_static(Tensor, "ndim").__get__)
_SHAPED_BY_CONTENTS = {"nonzero", "argwhere", "masked_select", "unique"}


@dataclass(frozen=True)
class Op:
    """A torch call. Weights and other constants are in `args`, but not in `reads`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[Value, ...]
    results: tuple[Value, ...]

    def arguments(self, **defaults: Any) -> dict[str, Any]:
        """The arguments by name, given the function's parameters in order with their defaults."""
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs


@dataclass(frozen=True)
class TracedCall:
    """One call of a module.

    `source` is set if its only argument is a traced tensor, and `result` if it returned one traced
    tensor. `given` and `returned` hold every traced tensor in its arguments and its output.
    """

    ops: range
    source: Value | None
    result: Value | None
    given: frozenset[Value]
    returned: frozenset[Value]


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    calls: dict[nn.Module, list[TracedCall]] = field(default_factory=lambda: defaultdict(list))
    #: For each value, the positions of the ops that read it. -1 is the network's caller.
    readers: dict[Value | None, list[int]] = field(default_factory=lambda: defaultdict(list))
    #: Whether Python saw a value made from the image, so that another might take another path.
    may_branch: bool = False
    largest_bytes: int = 0  #: The size of the largest activation.

    def only_call(self, module: nn.Module) -> TracedCall | None:
        calls = self.calls[module]
        return calls[0] if len(calls) == 1 else None


def trace(network: nn.Module, images: Tensor) -> Trace:
    with recording(), ExitStack() as hooks:
        images = images.detach().clone()
        tracer = _Tracer(images)
        for module in network.modules():
            hooks.enter_context(module.register_forward_pre_hook(tracer.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        with tracer:
            output = network(images)
    # A buffer that keeps something of one image, as an observer's does, would alter the next's.
    tracer.trace.may_branch |= any(map(tracer.is_from_image, network.buffers()))
    for value in tracer.values_in(output):
        tracer.trace.readers[value].append(-1)
    return tracer.trace


class _Tracer(Interceptor):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.trace = Trace()
        self._tensors = [images]  # Kept alive, so that no id is used twice.
        self._values = {id(images): 0}
        self._from_image = {_memory(images)}  # By memory, so that a write through a view counts.
        self._unfinished_calls: list[tuple[int, Value | None, frozenset[Value]]] = []

    def values_in(self, tree: Any) -> tuple[Value, ...]:
        return tuple(self._values[id(x)] for x in tree_leaves(tree) if id(x) in self._values)

    def is_from_image(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._from_image

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        source = self._values.get(id(args[0])) if len(args) == 1 and not kwargs else None
        given = frozenset(self.values_in((args, kwargs)))
        self._unfinished_calls.append((len(self.trace.ops), source, given))

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        start, source, given = self._unfinished_calls.pop()
        ops, returned = range(start, len(self.trace.ops)), frozenset(self.values_in(output))
        self.trace.calls[module].append(
            TracedCall(ops, source, self._values.get(id(output)), given, returned)
        )

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, reads = getattr(func, "__name__", ""), self.values_in((args, kwargs))
        output = func(*args, **kwargs)
        in_place = bool(args) and output is args[0]
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        idle_dropout = name.startswith("dropout") and in_place and not kwargs.get("training")
        if func in _READS_RANK or idle_dropout or not (reads or tensors):
            return output
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name not in SHAPED_LIKE and any(map(self.is_from_image, given)):
            self._from_image.update(map(_memory, given[:1] if name == "__setitem__" else tensors))
            self._note(name, tensors)
        if not torch.is_grad_enabled():  # Inside no_grad or a custom Function, with its own rule.
            name = f"{name} without its derivative"
        for value in reads:
            self.trace.readers[value].append(len(self.trace.ops))
        for tensor in tensors:
            self._values[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        self.trace.ops.append(Op(name, args, kwargs, reads, self.values_in(output)))
        return output

    def _note(self, name: str, results: list[Tensor]) -> None:
        sizes = [tensor.nbytes for tensor in results]
        self.trace.largest_bytes = max([self.trace.largest_bytes, *sizes])
        reveals_contents = not results and name not in _READS_NO_CONTENTS
        if reveals_contents or name in _SHAPED_BY_CONTENTS:
            self.trace.may_branch = True


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)
