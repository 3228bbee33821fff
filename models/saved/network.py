"""A network that runs a saved list of torch's operations, within the layers that it had."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.backend.further import check_forms
from gradsight.models.code_digest import digest_of

#: As JSON holds it. `tracing.py` makes one, and says what is in it.
Program = dict[str, Any]

IMAGES = "images"
FURTHER = "inputs."  #: Comes before the name of a further input, among the values of a pass.
#: These are rebuilt as themselves, so they are accelerated and trained as the originals are.
STANDARD_LAYERS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (
        *(nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.Dropout, nn.Dropout2d),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm),
        *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
        *(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.Dropout3d),
        *(nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d),
        *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish),
    )
}
_OPERATORS = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_ getitem"
#: What a program may call beside torch's operators. These compute with sizes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(getattr(operator, name) for name in _OPERATORS.split()),
        *(torch.sym_int, torch.sym_float, torch.sym_max, torch.sym_min, torch.sym_not),
        *(torch.sym_ite, torch.sym_sum, math.floor, math.ceil, math.trunc, round),
    )
}


def operation_named(name: str) -> Callable[..., Any]:
    """Find one of `FUNCTIONS`, or an operator on tensors. None that opens a file is given."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    library, _, rest = name.partition(".")
    if library == "torchvision":
        import torchvision.ops  # noqa: F401  # The import registers its operators.
    if library in ("aten", "torchvision"):
        packet, _, overload = rest.partition(".")
        found = getattr(getattr(getattr(torch.ops, library), packet, None), overload, None)
        is_operator = isinstance(found, torch._ops.OpOverload)
        if is_operator and all(each.name != "filename" for each in found._schema.arguments):  # type: ignore[union-attr]
            return found  # type: ignore[return-value]
    raise ValueError(f"the operation {name} is not one of torch's own")


class TracedLayer(nn.Module):
    """Stands for a layer of any class. It holds its weights, and its hooks see what they did."""

    def forward(self, given: Tensor, *, run: Callable[[Tensor], Tensor]) -> Tensor:
        return run(given)


class TracedNorm(TracedLayer):
    """A normalisation, which the choice of a transformer's CAM layer knows by its class's name."""


@dataclass
class _Step:
    """An operation, or a call of a layer, which runs the `inner` steps unless it is standard."""

    result: str
    target: Callable[..., Any] | str
    args: list[Any]
    kwargs: dict[str, Any]
    inner: "list[_Step] | None" = None
    last_reads: list[str] = field(default_factory=list)  #: Values that no later step needs.


class _Steps(list[_Step]):
    """Copies of a network share its steps, since an operator cannot be copied."""

    def __deepcopy__(self, memo: object) -> "_Steps":
        return self


class SavedNetwork(nn.Module):
    """The network of a `Program`. Its layers and weights have the names that they had."""

    def __init__(self, program: Program, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, layer in program["layers"].items():
            parent, _, own = name.rpartition(".")
            self.get_submodule(parent).add_module(own, _built(layer))
        put_tensors(self, program["tensors"], tensors)
        self._steps = _Steps(map(_step, program["steps"]))
        self._output = program["output"]
        self.further_forms = program.get("inputs", {})
        self._digest = digest_of([repr(program)])  # Tells apart two with the same weights.
        _mark_last_reads(self._steps, set(values_in(self._output)))

    def forward(self, images: Tensor, /, **further: Tensor) -> Any:
        check_forms(further, self.further_forms)
        run = _Pass(self, images, further)
        run.take(self._steps)
        return run.resolved(self._output)


def put_tensors(
    network: nn.Module, kinds: Mapping[str, Mapping[str, str]], tensors: Mapping[str, Tensor]
) -> None:
    """Give the network its parameters and buffers. Those that were one tensor are so again."""
    made: dict[str, Tensor] = {}
    for name, about in kinds.items():
        parent, _, own = name.rpartition(".")
        layer, tensor = network.get_submodule(parent), made.get(about["same_as"], tensors[name])
        if about["kind"] == "parameter":
            if not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, tensor.is_floating_point())
            layer.register_parameter(own, tensor)
        else:
            layer.register_buffer(own, tensor, persistent=about["kind"] == "buffer")
        made[name] = tensor


def values_in(argument: Any) -> Iterator[str]:
    """List the earlier results that an argument names."""
    if isinstance(argument, list):
        for each in argument:
            yield from values_in(each)
    elif isinstance(argument, dict):
        if "value" in argument:
            yield argument["value"]
        yield from values_in(list(argument.get("dict", {}).values()))


def _built(layer: Mapping[str, Any]) -> nn.Module:
    if "arguments" not in layer:
        return TracedNorm() if "Norm" in layer["class"] else TracedLayer()
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in layer["arguments"].items()}
    with torch.device("meta"):  # Its weights are about to be replaced.
        return STANDARD_LAYERS[layer["class"]](**arguments)


def _step(saved: Mapping[str, Any]) -> _Step:
    target = saved["layer"] if "layer" in saved else operation_named(saved["operation"])
    inner = list(map(_step, saved["steps"])) if "steps" in saved else None
    return _Step(saved["result"], target, saved["args"], saved.get("kwargs", {}), inner)


def _mark_last_reads(steps: list[_Step], needed: set[str]) -> None:
    for step in reversed(steps):
        reads = set(values_in([step.args, list(step.kwargs.values())]))
        step.last_reads = sorted(reads - needed)
        needed |= reads
        if step.inner:
            needed.add(step.result)
            _mark_last_reads(step.inner, needed)


class _Pass:
    """One run of the steps, with the images' device, float type and number."""

    def __init__(self, network: nn.Module, images: Tensor, further: Mapping[str, Tensor]) -> None:
        self._network, self._images = network, images
        self._values: dict[str, Any] = {IMAGES: images}
        self._values |= {FURTHER + name: values for name, values in further.items()}

    def take(self, steps: list[_Step]) -> None:
        for step in steps:
            args = self.resolved(step.args)
            kwargs = {name: self.resolved(value) for name, value in step.kwargs.items()}
            if step.inner:
                kwargs["run"] = partial(self._inside, step)
            target = step.target
            call = self._network.get_submodule(target) if isinstance(target, str) else target
            self._values[step.result] = call(*args, **kwargs)
            for name in step.last_reads:
                del self._values[name]

    def resolved(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self.resolved(each) for each in argument]
            case {"value": name}:
                return self._values[name]
            case {"tensor": name}:
                parent, _, own = name.rpartition(".")
                return _checked(getattr(self._network.get_submodule(parent), own), Tensor)
            case {"each_image": step, "plus": start}:
                return step * self._images.shape[0] + start
            case {"device": _}:
                return self._images.device
            case {"torch": "float32"}:
                return self._images.dtype
            case {"torch": name}:
                return _checked(vars(torch)[name], torch.dtype | torch.layout | torch.memory_format)
            case {"dict": parts}:
                return {name: self.resolved(part) for name, part in parts.items()}
        return argument

    def _inside(self, step: _Step, given: Tensor) -> Tensor:
        """Run a layer's steps on what it was given, which a hook may have replaced."""
        name = step.args[0]["value"]
        outer, self._values[name] = self._values[name], given
        self.take(step.inner or [])
        self._values[name] = outer
        result: Tensor = self._values[step.result]
        return result


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} is no argument of an operation")
    return value
