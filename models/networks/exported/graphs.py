"""Inspect and rewrite the graph of an exported program."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

aten = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default)
_RELUS = (aten.relu.default, aten.relu_.default)


def plain(program: ExportedProgram) -> fx.Graph:
    """A copy that takes the images alone, and fetches each weight by its original name."""
    signature = program.graph_signature
    targets = {
        s.arg.name: s.target for s in signature.input_specs if s.kind != InputKind.USER_INPUT
    }
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and node.name in targets:
            copies[node] = graph.create_node("get_attr", str(targets[node.name]))
            copies[node].meta = dict(node.meta)
        elif node.op == "output":
            outputs = zip(signature.output_specs, node.args[0], strict=True)
            graph.output([copies.get(n) for s, n in outputs if s.kind == OutputKind.USER_OUTPUT])
        # This assertion is left out, because it would fix the dtype and the device.
        elif node.target is not aten._assert_tensor_metadata.default:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target in _VIEWS:  # A view is valid only for the memory layout that export saw.
                copies[node].target = aten.reshape.default
    return graph


def with_layers(program: ExportedProgram) -> fx.Graph:
    """`plain`, with a call to each of the original layers on the tensor that it returned.

    The layers return that tensor unchanged, and exist so that forward hooks fire.
    `torch.export.unflatten` would give real layers, but it renames a layer that is used twice and
    ties each to the batch size.
    """
    graph = plain(program)
    calls: dict[tuple[str, ...], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            stack = tuple(node.meta.get("nn_module_stack", ()))
            for depth in range(len(stack)):
                calls.setdefault(stack[: depth + 1], []).append(node)
    # Outer layers first: each inner one is then inserted before them, and so fires before them.
    for stack, nodes in sorted(calls.items(), key=lambda call: len(call[0])):
        last = nodes[-1]
        name, kind = last.meta["nn_module_stack"][stack[-1]]
        if not name or not isinstance(last.meta.get("val"), torch.Tensor):
            continue
        with graph.inserting_after(last):
            layer = graph.create_node("call_module", name)
        last.replace_all_uses_with(layer)
        layer.args = (last,)
        if kind == "torch.nn.modules.activation.ReLU" and last.target in _RELUS:
            # Guided methods look for real ReLU layers, so this layer computes the ReLU itself.
            layer.meta["relu_in_place"] = last.target is aten.relu_.default
            layer.args = last.args
            graph.erase_node(last)
    return graph


def free_batch(graph: fx.Graph, batch: int) -> None:
    """Undo the usual ways in which export fixes the batch size. The caller checks the result."""
    images = next(node for node in graph.nodes if node.op == "placeholder")
    batched = {images}
    for node in list(graph.nodes):
        # A class token, which is expanded to the batch size.
        if node.target is aten.expand.default and node.args[1][0] == batch:
            with graph.inserting_before(node):
                count = graph.call_function(aten.sym_size.int, (images, 0))
            node.update_arg(1, [count, *node.args[1][1:]])
            batched.add(node)
        elif batched.intersection(node.all_input_nodes):
            batched.add(node)
            if node.target is aten.reshape.default and node.args[1][:1] != [-1]:
                sizes = zip(node.args[1], node.meta["val"].shape, strict=True)
                known = [n if size == -1 and isinstance(n, int) else size for size, n in sizes]
                node.update_arg(1, [-1, *known[1:]])


def training_operation(program: ExportedProgram) -> str | None:
    """The first operation that draws random numbers or takes statistics over the batch."""
    for node in _operations(program):
        given = _arguments(node)
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            switches = ("train", "p", "dropout", "dropout_p")
            if all(given[name] not in (False, 0) for name in switches if name in given):
                return str(node.target)
        elif given.get("training") and given.get("running_mean") is not None:
            return str(node.target)
    return None


def _operations(program: ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from (
                n for n in module.graph.nodes if isinstance(n.target, torch._ops.OpOverload)
            )


def _arguments(node: Any) -> dict[str, object]:
    schema = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
