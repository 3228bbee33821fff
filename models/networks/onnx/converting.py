"""An ONNX graph as a torch network, built node by node while two example images run through it.

The image's size is fixed, so whatever follows from shapes and weights alone is computed here, once.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from gradsight.models.errors import ModelError, as_model_error, shorten
from gradsight.models.networks.graph import GraphNetwork, GraphNode
from gradsight.models.networks.onnx.batching import FixedBatch, TensorPair, batched
from gradsight.models.networks.onnx.layouts import Layouts
from gradsight.models.networks.onnx.operators import Operation, Reshape, layer_for
from gradsight.models.networks.onnx.reading import DeclaredInput
from gradsight.models.networks.onnx.reference import ReferenceRun

_READ_ONLY_SHAPES = {"Shape", "Size"}
_STEPS = {"Round", "Floor", "Ceil", "Sign", "Hardmax"}  # Their gradient is zero everywhere.
# Their results' shapes, or the nodes that they run, depend on the image.
_VARYING = {"If", "Loop", "Scan", "NonZero", "Compress", "Unique"}
_FURTHER = "a further input"
_ADVICE = "Save the torch network with Model.save instead."


@dataclass(frozen=True)
class _Live:
    """A tensor that depends on the image."""

    pair: TensorPair
    cut_by: str | None = None  #: The operator that leaves it without a gradient, if one does.
    channel_axis: int | None = None


def convert(
    model: onnx.ModelProto, declared: DeclaredInput, reference: ReferenceRun
) -> GraphNetwork:
    """Make a network that gives the reference's outputs, at any batch size."""
    if declared.batch is None or declared.batch == 1:
        return reference.checked(_converted(model, declared.name, reference, FixedBatch()))
    for leads in (True, False):
        try:
            batch = FixedBatch(declared.batch, leads)
            return reference.checked(_converted(model, declared.name, reference, batch))
        except ModelError as error:
            failure = error
    raise ModelError(
        f"It was exported for batches of {declared.batch}, and cannot be run on one image. Export "
        f"it with a batch size of 1, or a dynamic one. {failure}"
    )


def _converted(
    model: onnx.ModelProto, image: str, reference: ReferenceRun, batch: FixedBatch
) -> GraphNetwork:
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    converter, images = _Converter(opset, batch), reference.images
    for name, values in reference.further.items():  # No gradient reaches the image through these.
        converter.live[name] = _Live(TensorPair(values[:1], values[1:2]), cut_by=_FURTHER)
    channel_axis = 1 if images.shape[1] <= 3 or images.ndim == 5 else 3
    converter.live[image] = _Live(TensorPair(images[:1], images[1:2]), channel_axis=channel_axis)
    converter.readers.update(_read_by(model.graph))
    with torch.no_grad():
        converter.add_graph(model.graph)
    converter.layouts.mark_layers()
    outputs = {each.name: converter.source(each.name) for each in model.graph.output}
    outputs = {name: source for name, source in outputs.items() if source in converter.live}
    cuts = [converter.live[source].cut_by for source in outputs.values()]
    if all(cut == _FURTHER for cut in cuts):
        raise ModelError("None of its outputs depends on the image.")
    if all(cuts):
        raise ModelError(
            f"Its operator {cuts[0]} cannot be differentiated, and every path from the image to "
            "the output goes through such a one. Export the network without it."
        )
    outputs = {name: converter.with_batch_axis(source) for name, source in outputs.items()}
    return GraphNetwork(converter.nodes, image, images.shape[1:], outputs, reference.further).eval()


class _Converter:
    def __init__(self, opset: int, batch: FixedBatch) -> None:
        self.nodes: list[GraphNode] = []
        self.layouts = Layouts()
        self.live: dict[str, _Live] = {}
        self._constants: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        self.readers: Counter[str] = Counter()  #: How many nodes have yet to read each tensor.
        self._opset, self._batch = opset, batch

    def source(self, name: str) -> str:
        return self._aliases.get(name, name)

    def add_graph(self, graph: onnx.GraphProto) -> None:
        self._constants |= {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        for node in graph.node:
            place = f"Its operator {node.op_type} (at {shorten(node.name or node.output[0])})"
            with as_model_error(f"{place} cannot be differentiated", _ADVICE):
                self._add(node)
            self._forget(node)

    def with_batch_axis(self, name: str) -> str:
        """Name a tensor that has a row for each image, which one after a `squeeze()` has not."""
        pair = self.live[name].pair
        if pair.axis or pair.first.shape[:1] in ((), (1,)):
            return name
        layer, rows = Reshape([-1, *pair.first.shape]), f"{name} in rows"
        self.nodes.append(GraphNode(("rows",), layer, (name,), (rows,)))
        return rows

    def _forget(self, node: onnx.NodeProto) -> None:
        """Count a node's inputs as read, and free the examples that no other node will read."""
        for name in map(self.source, node.input):
            self.readers[name] -= 1
            if not self.readers[name]:
                self.live.pop(name, None)

    def _alias(self, name: str, source: str) -> None:
        self._aliases[name] = source
        self.readers[source] += self.readers[name]

    def _add(self, node: onnx.NodeProto) -> None:
        names = [self.source(name) for name in node.input]
        if node.op_type == "Identity":
            self._alias(node.output[0], names[0])
        elif node.op_type == "If" and names[0] in self._constants:
            chosen = "then_branch" if self._constants[names[0]] else "else_branch"
            branch = onnx.helper.get_node_attr_value(node, chosen)
            self.add_graph(branch)
            for name, result in zip(node.output, branch.output, strict=True):
                self._alias(name, self.source(result.name))
        elif node.op_type in _READ_ONLY_SHAPES or not self.live.keys() & names:
            self._compute(node)
        elif node.op_type in _VARYING or "Sequence" in node.op_type:
            raise NotImplementedError("what it does may vary with the image")
        elif not self._add_as_bias(node, names):
            self._add_layer(node, names)

    def _compute(self, node: onnx.NodeProto) -> None:
        """Work out a node that does not depend on the image's values."""
        inputs = {}
        for name in filter(None, node.input):
            live = self.live.get(self.source(name))
            inputs[name] = live.pair.first.numpy() if live else self._constants[self.source(name)]
        graph = onnx.helper.make_graph([node], "node", _named(inputs), _named(node.output))
        results = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, inputs)
        self._constants.update(zip(node.output, results, strict=True))

    def _add_as_bias(self, node: onnx.NodeProto, names: list[str]) -> bool:
        """Give the linear layer before an `Add` its bias back, which exporters take from it."""
        last = self.nodes[-1] if self.nodes else None
        if node.op_type != "Add" or last is None or last.outputs[0] not in names:
            return False
        (product,), layer = last.outputs[:1], last.layer
        bias = self._constants.get(names[1 - names.index(product)])
        if not isinstance(layer, nn.Linear) or layer.bias is not None or self.readers[product] > 1:
            return False
        if bias is None or bias.shape != layer.weight.shape[:1]:
            return False
        layer.bias = nn.Parameter(_tensor(bias))
        self.live[product].pair.first.add_(layer.bias)
        self.live[product].pair.second.add_(layer.bias)
        self._alias(node.output[0], product)
        return True

    def _add_layer(self, node: onnx.NodeProto, names: list[str]) -> None:
        is_live = [name in self.live for name in names]
        examples = [
            self.live[name].pair.first if live else _tensor(self._constants[name]) if name else None
            for name, live in zip(names, is_live, strict=True)
        ]
        operation = self._batch.for_one_image(Operation(node, self._opset, examples, is_live))
        layer = layer_for(operation).eval()
        if isinstance(layer, nn.Identity):
            self._alias(node.output[0], names[0])
            return
        inputs = tuple(name for name in names if name in self.live)
        given = [self.live[name] for name in inputs]
        layer, pairs = batched(layer, [each.pair for each in given], len(node.output))
        axis = self.layouts.follow(operation, layer, given[0].channel_axis, pairs[0].first)
        if node.op_type == "TopK":
            vars(layer)["ranking"] = node.output[1]
        for name, pair in zip(node.output, pairs, strict=False):
            self.live[name] = _Live(pair, _cut_by(node, given, pair.first), axis)
        outputs = tuple(node.output[: len(pairs)])
        self.nodes.append(GraphNode(_path(node), layer, inputs, outputs))


def _read_by(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _read_by(attribute.g)  # A branch. For other attributes, this is empty.


def _cut_by(node: onnx.NodeProto, given: list[_Live], result: Tensor) -> str | None:
    if all(each.cut_by for each in given):
        return next((each.cut_by for each in given if each.cut_by != _FURTHER), _FURTHER)
    return node.op_type if node.op_type in _STEPS or not result.is_floating_point() else None


def _path(node: onnx.NodeProto) -> tuple[str, ...]:
    """Name a node after the modules that it was exported from, as in `layer4.1.conv2`."""
    recorded = {each.key: each.value for each in node.metadata_props}
    if scopes := recorded.get("pkg.torch.onnx.name_scopes"):  # ['', 'layer4', 'layer4.1', 'add']
        *modules, own = json.loads(scopes.replace("'", '"'))
        return (*filter(None, "".join(modules[-1:]).split(".")), own)
    *modules, own = (node.name or node.op_type).strip("/").split("/")  # /layer4/layer4.1/Add
    levels: list[str] = []
    for outer, module in zip(["", *modules], modules, strict=False):
        levels += module.removeprefix(f"{outer}.").split(".")
    return (*levels, own)


def _named(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=name) for name in names]


def _tensor(values: Any) -> Tensor:
    tensor = torch.from_numpy(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor
