"""A digest of what a network does with its weights, to tell apart two that have the same ones.

It is taken from the built network, so a manifest and a module in memory agree where they are the
same network, and neither a file's place nor a comment in it counts. It has two parts:

- The operations of one forward pass, with their arguments and wiring. These show a changed stride,
  activation or constant, wherever it was set.
- The user's own code, the constants and attributes that it reads, and a manifest's `arch_args`.
  These show what one pass may not reach: a branch on the image's content, or a custom backward.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.backend.readout import Readout
from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.screen.differences import seeded
from gradsight.explain.state import evaluating
from gradsight.models.code_digest import UserCode, contents, described, digest_of, is_users
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.outputs.trial import Logits, any_weight


def architecture_digest(network: nn.Module, spec: InputSpec, arch_args: Mapping[str, Any]) -> str:
    """Runs the network twice on an image of noise, and leaves it as it was."""
    arguments = [json.dumps(dict(arch_args), sort_keys=True, default=str)] if arch_args else []
    return digest_of([*_operations(network, spec), *_code_of(_layers(network)), *arguments])


def definition_digest(network: nn.Module) -> str:
    """Runs nothing, and changes with any edit to the user's files or to a layer's attributes."""
    layers = _layers(network)
    methods = [value for layer in layers for value in vars(type(layer)).values()]
    functions = (each for each in (*methods, *_callables_on(layers)) if type(each) is FunctionType)
    files = set(map(inspect.getfile, functions))
    return digest_of(
        [
            *_code_of(layers),
            *(f"{type(layer).__qualname__} {_attributes(layer)}" for layer in layers),
            *sorted(_text_of(Path(file)) for file in files),
            repr(network.reading) if isinstance(network, Logits) else "",
            *([repr(network.call)] if isinstance(network, Readout) else []),
        ]
    )


def _attributes(layer: nn.Module) -> str:
    """Hooks are left out, because their keys are numbered anew each time."""
    kept = {name: value for name, value in vars(layer).items() if "_hooks" not in name}
    return described(kept, lambda tensor: "")


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""


def _layers(network: nn.Module) -> list[nn.Module]:
    return list((network.wrapped if isinstance(network, Wrapper) else network).modules())


def _code_of(layers: list[nn.Module]) -> list[str]:
    own = [layer for layer in layers if is_users(type(layer))]
    code = UserCode([*map(type, own), *_callables_on(layers)])
    return [
        code.digest(),
        *(_settings(layer, code) for layer in own),
        *(_script(layer) for layer in layers if isinstance(layer, torch.jit.ScriptModule)),
    ]


def _operations(network: nn.Module, spec: InputSpec) -> list[str]:
    weight = any_weight(network)
    shape = (1, spec.channels, *spec.trial_size)
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(weight)
    with evaluating(network), seeded(image), torch.no_grad():
        trace = _Trace({"image": image, **network.state_dict(keep_vars=True)})
        network(image.clone())  # A first pass may fill caches, by operations that never recur.
        with trace:
            network(image)
    return trace.lines


class _Trace(Interceptor):
    """A line for each operation that gives tensors. A tensor is named after where it came from."""

    def __init__(self, named: Mapping[str, object]) -> None:
        super().__init__()
        self.lines: list[str] = []
        # Holding the tensors keeps their ids from being used again.
        self._names = {id(tensor): (name, tensor) for name, tensor in named.items()}

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = described([args, kwargs], self._name)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        made = args[0] if name == "__setitem__" else result  # An assignment returns nothing.
        outputs = made if isinstance(made, tuple | list) else [made]
        if tensors := [output for output in outputs if isinstance(output, Tensor)]:
            self.lines.append(f"{name} {arguments}")
            for place, tensor in enumerate(tensors):
                self._names[id(tensor)] = f"{len(self.lines)}.{place}", tensor
        return result

    def _name(self, tensor: Tensor) -> str:
        """A tensor that has no name is a constant outside the weights."""
        return self._names[id(tensor)][0] if id(tensor) in self._names else contents(tensor)


def _settings(layer: nn.Module, code: UserCode) -> str:
    """The attributes that say what a layer does. Others may be state, such as a count of calls."""
    arguments = inspect.signature(type(layer).__init__).parameters
    held = vars(layer) | dict(layer.named_buffers(recurse=False))
    found = []
    for name in sorted(held.keys() - vars(nn.Module()).keys()):
        kept = name.lstrip("_") in arguments and isinstance(held[name], int | float | str | tuple)
        if kept or code.is_setting(name):
            found.append((name, held[name]))
    return described(found)


def _callables_on(layers: Iterable[nn.Module]) -> Iterator[object]:
    """Functions that a layer holds as attributes or as hooks."""
    for layer in layers:
        for name, value in vars(layer).items():
            yield from value.values() if name.endswith("_hooks") else [value]


def _script(layer: Any) -> str:
    """TorchScript runs unseen by a trace. Its types are numbered anew in each process."""
    with suppress(AttributeError, RuntimeError):  # A container has no code.
        return re.sub(r"___torch_mangle_\d+\.", "", layer.code)
    return ""
