"""A module that runs a list of layers, for the formats that store a network as a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from gradsight.explain.backend.further import Further, check_forms, form_of


@dataclass(frozen=True)
class GraphNode:
    """One call of a layer, with the names of the tensors that it takes and gives."""

    path: tuple[str, ...]  #: The blocks that hold the layer, outermost first, and its own name.
    layer: nn.Module
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Function(nn.Module):
    """A function without weights as a layer, so that a class activation map can read it."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        super().__init__()
        self.function, self.settings = function, settings

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors, **self.settings)


class GraphBlock(nn.Module):
    """Runs nodes in order. Neighbours whose paths begin alike become a block of their own."""

    def __init__(
        self, nodes: Sequence[GraphNode], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__()
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        # Each step has a child's name, what it reads and writes, and what no later step reads.
        self._steps: list[tuple[str, tuple[str, ...], tuple[str, ...], set[str]]] = []
        needed = set(outputs)
        children: dict[str, nn.Module] = {}
        # Going backwards leaves the plain name to a layer's last call, which is the one in a map.
        for group in reversed(_groups(nodes)):
            node = _as_one_node(group, needed)
            name = self._free_name(node.path[0], children)
            children[name] = node.layer
            self._steps.insert(0, (name, node.inputs, node.outputs, set(node.inputs) - needed))
            needed.update(node.inputs)
        for name in reversed(children):
            self.add_module(name, children[name])

    def forward(self, *tensors: Tensor) -> Any:
        values = dict(zip(self._inputs, tensors, strict=True))
        for name, inputs, outputs, finished in self._steps:
            result = getattr(self, name)(*(values[each] for each in inputs))
            values.update(zip(outputs, as_tuple(result), strict=False))
            for each in finished:
                del values[each]
        results = tuple(values[each] for each in self._outputs)
        return results[0] if len(results) == 1 else results

    def _free_name(self, wanted: str, taken: dict[str, nn.Module]) -> str:
        name = base = wanted.replace(".", "_") or "layer"
        count = 0
        while name in taken or hasattr(self, name):
            count += 1
            name = f"{base}_{count}"
        return name


class GraphNetwork(GraphBlock):
    """A whole graph. `shape` is that of one image, with None for a side that may vary."""

    def __init__(
        self,
        nodes: Sequence[GraphNode],
        image: str,
        shape: Sequence[int | None],
        outputs: dict[str, str],
        further: Further,
    ) -> None:
        """`outputs` maps the name that users know each output by to its tensor's name.

        `further` has an example of each of the graph's other inputs.
        """
        needed = _contributing(nodes, set(outputs.values()))
        super().__init__(needed, [image, *further], [*outputs.values()])
        self.further_forms = {name: form_of(values) for name, values in further.items()}
        self._shape, self.output_names = tuple(shape), tuple(outputs)

    def forward(self, /, *tensors: Tensor, **further: Tensor) -> Any:
        (images,) = tensors
        check_forms(further, self.further_forms)
        sides = zip(self._shape, images.shape[1:], strict=True)
        if any(wanted not in (None, side) for wanted, side in sides):
            raise ValueError(f"this network takes images of shape {self._shape}")
        results = super().forward(images, *(further[name] for name in self.further_forms))
        if len(self.output_names) == 1:
            return results
        return dict(zip(self.output_names, results, strict=True))


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _contributing(nodes: Sequence[GraphNode], needed: set[str]) -> list[GraphNode]:
    """Leave out the nodes on which no output depends."""
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def _groups(nodes: Sequence[GraphNode]) -> list[list[GraphNode]]:
    groups: list[list[GraphNode]] = []
    for node in nodes:
        if groups and node.path[1:] and groups[-1][-1].path[:-1][:1] == node.path[:1]:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _as_one_node(group: list[GraphNode], needed: set[str]) -> GraphNode:
    """Make a block of nodes. A layer that is alone in its block takes that block's place."""
    if len(group) == 1 and len(group[0].path) <= 2:
        return group[0]
    made = dict.fromkeys(name for node in group for name in node.outputs)
    read = dict.fromkeys(name for node in group for name in node.inputs)
    inputs = tuple(name for name in read if name not in made)
    # The last result comes first, since a hook takes the first for the block's own.
    outputs = tuple(name for name in reversed(made) if name in needed)
    block = GraphBlock([replace(node, path=node.path[1:]) for node in group], inputs, outputs)
    vars(block)["grid_layout"] = getattr(group[-1].layer, "grid_layout", None)
    return GraphNode(group[0].path[:1], block, inputs, outputs)
