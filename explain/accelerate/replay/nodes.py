"""The graph of a recorded pass. No operation in it writes to a tensor, so any order is right."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Node:
    """The result of `function(*args, **kwargs)`, or with no function, an input of the graph.

    A node among `args`, or in a list there, stands for its result. A tensor there is a constant.
    """

    function: Callable[..., Any] | None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: The shape and the type that were recorded. A tuple of results has neither.
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    is_narrow: bool = False  #: Whether a 16-bit type has taken the place of float32.
    is_cotangent: bool = False

    def __post_init__(self) -> None:
        values = (item for arg in self.args for item in (arg if type(arg) is list else [arg]))
        self.reads = [value for value in values if isinstance(value, Node)]
        self.depth: int = 1 + max((node.depth for node in self.reads), default=0)
        self.is_backward: bool = self.is_cotangent or any(node.is_backward for node in self.reads)

    def computed_by(self, function: Callable[..., Any], *args: Any) -> "Node":
        """A node for the same result, from another call."""
        return Node(function, args, {}, self.shape, self.dtype, self.is_narrow)

    def reading(self, args: tuple[Any, ...]) -> "Node":
        """A node for the same call, with other arguments."""
        return Node(self.function, args, self.kwargs, self.shape, self.dtype, self.is_narrow)


def mapped(change: Callable[[Any], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    """`args` with `change` applied to each, and to each item of a list."""
    return tuple(list(map(change, arg)) if type(arg) is list else change(arg) for arg in args)


def in_order(results: Sequence[Node]) -> list[Node]:
    """The nodes that `results` need, each as early as it can run, while its inputs are in cache."""
    found, unvisited = dict.fromkeys(results), list(results)
    while unvisited:
        for node in unvisited.pop().reads:
            if node not in found:
                found[node] = None
                unvisited.append(node)
    return sorted(found, key=lambda node: node.depth)


def rewritten(
    results: Sequence[Node],
    rewrite: Callable[[Node], Node] = lambda node: node,
    replacements: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """`results` in a graph that has `rewrite(node)` for each call, given its rewritten inputs.

    `replacements` come first. Each reads only what the node that it replaces depends on.
    """
    new: dict[Node, Node] = {}

    def renewed(value: Any) -> Any:
        return new[value] if isinstance(value, Node) else value

    for node in in_order(results):
        call = (replacements or {}).get(node, node)
        new[node] = rewrite(call.reading(mapped(renewed, call.args))) if call.function else node
    return [new[node] for node in results]
