"""From a live network to a `Program`, by way of `torch.export`.

torch's own file for an exported program runs code when it is loaded, so this one is plain JSON:

- `layers`: each layer's class, and a standard one's arguments.
- `tensors`: for each name, whether it is a parameter, a buffer or a constant.
- `steps`: operations and calls of layers, in order. Each has its arguments and names its result.
- `output`: the results that the network returns, in their lists and dicts.
- `inputs`: the shape and type of each further input, if there are any.
"""

import contextlib
import inspect
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from gradsight.explain.backend.further import Further, beside, form_of
from gradsight.models.outputs.parts import parts_of
from gradsight.models.saved.network import (
    FUNCTIONS,
    FURTHER,
    IMAGES,
    STANDARD_LAYERS,
    Program,
    operation_named,
    values_in,
)

# Blocks that only switch autograd or autocast. Their operations are taken as they are.
_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_ASSERTIONS = ("aten._assert", "aten.sym_constrain")
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")
_PREFIX = "network."


def traced(
    network: nn.Module, shape: Sequence[int], free_axes: Mapping[int, int], further: Further
) -> tuple[Program, dict[str, Tensor]]:
    """Give the program for inputs of `shape`, and the constants that are no buffers.

    `free_axes` maps each axis that may take other lengths to its greatest. The batch may vary too:
    `len(images)` would fix its size in an export, so two sizes are exported, and a number that
    differs is taken to grow with the batch.
    """
    layers = {name: _about(x) for name, x in network.named_modules(remove_duplicate=False) if name}
    exports = (_exported(network, (n, *shape), free_axes, further) for n in (2, 3))
    pair = [_Graph(network, exported, list(further)) for exported in exports]
    two, three = ({"steps": graph.nested(layers), "output": graph.output} for graph in pair)
    program = {"layers": layers, **_for_any_batch(two, three)}
    if further:
        program["inputs"] = {name: form_of(values) for name, values in further.items()}
    return program, pair[0].constants


class _Plain(nn.Module):
    """Returns a network's tensors in lists and dicts, under the names that `parts_of` gives."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, further: Further) -> Any:
        output = self.network(images, **further)
        if isinstance(output, list) and all(isinstance(each, dict) for each in output):
            return [parts_of(each) for each in output]
        return output if isinstance(output, Tensor) else parts_of(output)


def _exported(
    network: nn.Module, shape: Sequence[int], free: Mapping[int, int], further: Further
) -> ExportedProgram:
    axes = dict.fromkeys(free, Dim.AUTO)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    rows = {name: beside(values, images) for name, values in further.items()}
    shapes = (axes or None, dict.fromkeys(rows))
    try:
        with _quiet(), torch.no_grad():
            exported = torch.export.export(
                _Plain(network), (images, rows), dynamic_shapes=shapes, strict=False
            )
    except GuardOnDataDependentSymNode:
        raise ValueError("its forward branches on a tensor's values") from None
    _refuse_longest_side(exported, free)
    return exported


def _refuse_longest_side(exported: ExportedProgram, free: Mapping[int, int]) -> None:
    """Raise if the operations hold only for small images. No trial is run on a large one."""
    (images, *_) = exported.graph_signature.user_inputs
    (node,) = exported.graph.find_nodes(op="placeholder", target=images)
    for axis, greatest in free.items():
        side = node.meta["val"].shape[axis]
        valid = exported.range_constraints.get(side.node.expr) if type(side) is not int else None
        if valid is not None and valid.upper < greatest:
            raise ValueError(f"its forward takes another branch for a side above {valid.upper}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the graphs and the advice that torch prints, so that a refusal is a single line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _about(layer: nn.Module) -> dict[str, Any]:
    kind = type(layer)
    is_altered = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if STANDARD_LAYERS.get(kind.__name__) is not kind or is_altered:
        return {"class": kind.__name__}
    names = [name for name in inspect.signature(kind).parameters if hasattr(layer, name)]
    arguments = {name: getattr(layer, name) for name in names}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {"class": kind.__name__, "arguments": arguments}


@dataclass(frozen=True)
class _Operation:
    step: dict[str, Any]
    #: The calls that it is within, from the outermost. Each is a key and the layer's name.
    calls: tuple[tuple[str, str], ...]

    @property
    def reads(self) -> list[str]:
        return list(values_in([self.step["args"], list(self.step["kwargs"].values())]))


class _Graph:
    """The operations of one exported program."""

    def __init__(self, network: nn.Module, program: ExportedProgram, further: list[str]) -> None:
        self.constants: dict[str, Tensor] = {}
        self._operations: list[_Operation] = []
        self._from_images = {IMAGES}  # The float tensors that depend on the images.
        own = dict(network.named_parameters(remove_duplicate=False))
        known = own.keys() | dict(network.named_buffers(remove_duplicate=False)).keys()
        inputs: list[Any] = []
        arguments = iter([IMAGES, *(FURTHER + name for name in further)])
        for spec in program.graph_signature.input_specs:
            name = (spec.target or "").removeprefix(_PREFIX)
            if name and name not in known:
                name = f"constant_{len(self.constants)}"
                while name in known:
                    name += "_"
                self.constants[name] = program.constants[spec.target]
            inputs.append({"tensor": name} if name else {"value": next(arguments)})
        results = self._take(program.graph_module, inputs)
        pairs = zip(program.graph_signature.output_specs, results, strict=True)
        leaves = [_Leaf(each) for spec, each in pairs if spec.kind == OutputKind.USER_OUTPUT]
        self.output = _output(program.call_spec.out_spec.unflatten(leaves))
        reads = (name for operation in self._operations for name in operation.reads)
        self._reads = Counter([*reads, *values_in(self.output)])

    def nested(self, layers: dict[str, Any]) -> list[dict[str, Any]]:
        """Give the steps, with those of each call of a layer inside a step for that call."""
        return self._nested(self._operations, 0, layers)

    def _take(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """Add a graph's operations, and give its results."""
        given, named = iter(inputs), dict[fx.Node, Any]()
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", "")
            if node.op == "placeholder":
                named[node] = next(given)
            elif node.op == "output":
                return list(_encoded(node.args[0], named))
            elif name in _BLOCKS:
                place = next(n for n, each in enumerate(node.args) if isinstance(each, fx.Node))
                block = getattr(module, node.args[place].target)
                named[node] = self._take(block, _encoded(node.args[place + 1 :], named))
            elif name == "getitem" and isinstance(named.get(node.args[0]), list):
                named[node] = named[node.args[0]][node.args[1]]
            elif node.op == "call_function" and not str(node.target).startswith(_ASSERTIONS):
                named[node] = self._add(node, named)
        raise ValueError("the graph has no output")

    def _add(self, node: fx.Node, named: dict[fx.Node, Any]) -> dict[str, str]:
        name = getattr(node.target, "__name__", "")
        name = name if FUNCTIONS.get(name) is node.target else str(node.target)
        # A view is valid only for the memory layout that the export saw.
        name = "aten.reshape.default" if name in _VIEWS else name
        operation_named(name)
        result = f"v{len(self._operations)}"
        step = {
            "operation": name,
            "args": _encoded(node.args, named),
            "kwargs": {key: _encoded(value, named) for key, value in node.kwargs.items()},
            "result": result,
        }
        stack = node.meta.get("nn_module_stack", {}).items()
        calls = [(key, x.removeprefix(_PREFIX)) for key, (x, _) in stack if x.startswith(_PREFIX)]
        self._operations.append(operation := _Operation(step, tuple(calls)))
        value = node.meta.get("val")
        is_floats = not isinstance(value, Tensor | torch.SymInt) or (
            isinstance(value, Tensor) and value.is_floating_point()
        )
        if is_floats and self._from_images.intersection(operation.reads):
            self._from_images.add(result)
        return {"value": result}

    def _nested(
        self, operations: list[_Operation], depth: int, layers: dict[str, Any]
    ) -> list[dict[str, Any]]:
        steps = []
        for call, run in groupby(operations, lambda each: each.calls[depth : depth + 1]):
            inside = list(run)
            if call:
                steps += self._call(call[0][1], inside, depth, layers)
            else:
                steps += [each.step for each in inside]
        return steps

    def _call(
        self, layer: str, inside: list[_Operation], depth: int, layers: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Give the step for a call, or its bare steps if it has no one input and output to show."""
        made = [each.step["result"] for each in inside]
        reads = Counter(name for each in inside for name in each.reads)
        given = [name for name in reads if name not in made]
        returned = [name for name in made if self._reads[name] > reads[name]]
        steps = self._nested(inside, depth + 1, layers)
        if "arguments" in layers.get(layer, ()):
            is_whole = len(given) == 1 and returned == made[-1:]
            call = {"layer": layer, "args": [{"value": name} for name in given], "result": made[-1]}
            return [call] if is_whole else steps
        given, returned = ([n for n in x if n in self._from_images] for x in (given, returned))
        if layer not in layers or not given or len(returned) != 1:
            return steps
        args = [{"value": given[0]}]
        return [{"layer": layer, "args": args, "result": returned[0], "steps": steps}]


@dataclass(frozen=True)
class _Leaf:
    argument: Any


def _output(tree: Any) -> Any:
    if isinstance(tree, _Leaf):
        return tree.argument
    if isinstance(tree, dict):
        return {"dict": {name: _output(part) for name, part in tree.items()}}
    return [_output(part) for part in tree]


def _encoded(argument: Any, named: dict[fx.Node, Any]) -> Any:
    match argument:
        case fx.Node():
            return named.get(argument)
        case list() | tuple():
            return [_encoded(each, named) for each in argument]
        case torch.device():
            return {"device": "that of the images"}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(argument).removeprefix("torch.")}
        case None | bool() | int() | float() | str():
            return argument
    raise ValueError(f"an operation takes a {type(argument).__name__}")


def _for_any_batch(two: Any, three: Any) -> Any:
    """Merge the programs for batches of two and of three images."""
    if isinstance(two, dict) and isinstance(three, dict) and two.keys() == three.keys():
        return {key: _for_any_batch(two[key], three[key]) for key in two}
    if isinstance(two, list) and isinstance(three, list) and len(two) == len(three):
        return list(map(_for_any_batch, two, three))
    if repr(two) == repr(three):  # NaN is not equal to itself.
        return two
    if isinstance(two, int) and isinstance(three, int):
        return {"each_image": three - two, "plus": 3 * two - 2 * three}
    raise ValueError("its operations change with the number of images, as in a loop over them")
