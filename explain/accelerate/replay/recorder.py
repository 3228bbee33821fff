"""Recording the ATen operations of a pass, autograd's among them, as a graph.

An operation that reads no input of the graph runs now and never again: its result is a constant.
"""

from collections.abc import Hashable
from operator import getitem
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from gradsight.explain.accelerate.replay.nodes import Node, mapped
from gradsight.explain.rules.operations import SHAPED_LIKE

# What is read of a tensor after a write to another view of its memory.
_OVERWRITTEN = Node(None)


class UnrecordableError(Exception):
    """A pass that a graph cannot stand for."""


class Recorder(TorchDispatchMode):
    """Inside a `with` block of one, each tensor that depends on an input gets a node."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # A tensor is known by its memory, since autograd saves aliases and not the objects.
        self._nodes = WeakKeyDictionary[UntypedStorage, dict[Hashable, Node]]()
        self._read_only = WeakSet[UntypedStorage]()

    def add_input(self, tensor: Tensor, *, is_cotangent: bool = False) -> Node:
        node = Node(None, shape=tensor.shape, dtype=tensor.dtype, is_cotangent=is_cotangent)
        self._nodes[tensor.untyped_storage()] = {_place(tensor): node}
        self._read_only.add(tensor.untyped_storage())
        return node

    def node_of(self, tensor: Tensor) -> Node | None:
        """The tensor's node, or None if it is a constant."""
        views = self._nodes.get(tensor.untyped_storage())
        return None if views is None else views.get(_place(tensor), _OVERWRITTEN)

    def result(self, tensor: Tensor) -> Node:
        """The node of one of the pass's results."""
        node = self.node_of(tensor)
        if node is _OVERWRITTEN:
            raise UnrecordableError("a result is written to through a view")
        return node or Node(torch.clone, (tensor,), {}, tensor.shape, tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        # Attention counts as random because it has an argument for dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise UnrecordableError(f"{name} is random")
        if any(isinstance(value, Tensor) and self.node_of(value) for value in kwargs.values()):
            raise UnrecordableError(f"{name} takes a tensor by keyword")
        call = Node(func, mapped(self._argument, args), kwargs)
        if func._schema.is_mutable:
            call = self._before_write(call, args[0])
        output = func(*args, **kwargs)
        if call.reads and name not in SHAPED_LIKE:
            self._add(call, output)
        return output

    def _argument(self, value: Any) -> Any:
        return (self.node_of(value) or value) if isinstance(value, Tensor) else value

    def _before_write(self, call: Node, target: Tensor) -> Node:
        """The out-of-place form of an in-place call. Other views of `target` lose their nodes."""
        name, _, overload = getattr(call.function, "__name__", "").partition(".")
        if not name.endswith("_"):
            raise UnrecordableError(f"{name} writes to an argument")
        if torch.Tag.inplace_view not in getattr(call.function, "tags", ()):
            if target.untyped_storage() in self._read_only:
                raise UnrecordableError(f"{name} writes to an input, or to a constant in use")
            self._nodes.pop(target.untyped_storage(), None)
        if not call.reads:
            return call
        first = target.clone() if call.args[0] is target else call.args[0]
        function = getattr(getattr(torch.ops.aten, name[:-1]), overload)
        return Node(function, (first, *call.args[1:]), call.kwargs)

    def _add(self, call: Node, output: Any) -> None:
        if isinstance(output, Tensor) and self.node_of(output) not in (None, _OVERWRITTEN):
            return  # It is another name for a known tensor.
        _check_replayable(call, output)
        mapped(self._keep_constant, call.args)
        if isinstance(output, Tensor):
            call.shape, call.dtype = output.shape, output.dtype
            self._assign(output, call)
            return
        for position, part in enumerate(output or ()):
            if part is not None:
                self._assign(part, Node(getitem, (call, position), {}, part.shape, part.dtype))

    def _keep_constant(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._read_only.add(value.untyped_storage())

    def _assign(self, tensor: Tensor, node: Node) -> None:
        self._nodes.setdefault(tensor.untyped_storage(), {})[_place(tensor)] = node


def _check_replayable(call: Node, output: Any) -> None:
    function: Any = call.function
    if _OVERWRITTEN in call.reads:
        raise UnrecordableError(f"{function} reads a tensor that was written to through a view")
    if function.namespace != "aten":
        raise UnrecordableError(f"{function} is not one of torch's own operations")
    shaped_by_contents = torch.Tag.dynamic_output_shape in function.tags
    if function is torch.ops.aten.index.Tensor:
        shaped_by_contents = any(node.dtype == torch.bool for node in call.reads)
    if shaped_by_contents or isinstance(output, int | float):
        raise UnrecordableError(f"{function} lets the path depend on the image")


def _place(tensor: Tensor) -> Hashable:
    """Where a tensor lies in its storage. The stride of an axis of length 1 means nothing."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(stride for length, stride in axes if length > 1)
    return tensor.storage_offset(), tensor.shape, strides, tensor.dtype
