"""Running the nodes of a graph with little work in Python between one kernel and the next."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from gradsight.explain.accelerate.replay.nodes import Node


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[list[Any]], Sequence[Any]]  #: Picks them from the slots.
    result: int
    finished: list[int]  #: The slots that no later step reads.


class Steps:
    """Computes `results` from `inputs`, by those of `nodes` that are calls, in their order.

    Each constant and each value has a slot in one list. A value is freed after its last use.
    """

    def __init__(self, inputs: list[Node], nodes: list[Node], results: list[Node]) -> None:
        self._slots = {node: slot for slot, node in enumerate(inputs)}
        self._initial: list[Any] = [None] * len(inputs)
        self._steps: list[_Step] = []
        self._last_readers: dict[int, _Step] = {}
        for node in nodes:
            if node.function:
                function = partial(node.function, **node.kwargs) if node.kwargs else node.function
                self._slots[node] = self._add_step(function, node.args)
        self._results = [self._slots[node] for node in results]
        for slot in self._last_readers.keys() - self._results:
            self._last_readers[slot].finished.append(slot)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots: list[Any] = [*inputs, *self._initial[len(inputs) :]]
        for function, arguments, result, finished in self._steps:
            slots[result] = function(*arguments(slots))
            for slot in finished:
                slots[slot] = None
        return [slots[slot] for slot in self._results]

    def _add_step(self, function: Callable[..., Any], args: Sequence[Any]) -> int:
        """Add a call, and return the slot of its result."""
        slots = [self._slot_of(arg) for arg in args]
        # Given one index, an itemgetter would return the item and not a sequence.
        picked = slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)]
        step = _Step(function, itemgetter(*picked), self._new_slot(None), [])
        self._steps.append(step)
        for slot in slots:
            if self._initial[slot] is None:  # It holds no constant.
                self._last_readers[slot] = step
        return step.result

    def _slot_of(self, arg: Any) -> int:
        if isinstance(arg, Node):
            return self._slots[arg]
        if isinstance(arg, list) and any(isinstance(item, Node) for item in arg):
            return self._add_step(lambda *items: list(items), arg)
        return self._new_slot(arg)

    def _new_slot(self, value: Any) -> int:
        self._initial.append(value)
        return len(self._initial) - 1
