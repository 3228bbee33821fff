"""What a pickle records of a network: its tree of layers, as data that can be compared."""

import copyreg
import enum
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module()))
# A small pickle can describe a huge tree, or a loop, by naming one object many times.
_MOST_LAYERS = 100_000
_MOST_VALUES = 10_000
_DEEPEST_VALUE = 8


class StandIn(dict[object, object]):
    """Replaces any class that a pickle names. It runs nothing, and keeps what it is given."""

    origin: ClassVar[str] = ""
    arguments: tuple[object, ...] = ()
    state: object = None

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "StandIn":
        return StandIn()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)
        else:
            self.state = state

    def extend(self, items: object) -> None:
        pass

    append = extend


def stand_in(origin: str) -> type[StandIn]:
    return type("Skipped", (StandIn,), {"origin": origin})


@dataclass(frozen=True)
class Code:
    """A class or function by its dotted name, or with `parts`, an object that it made."""

    name: str
    parts: object = None


@dataclass(eq=False)
class SavedLayer:
    """One module. `kind` is its class's dotted name, and `settings` are its plain attributes."""

    kind: str = ""
    settings: dict[str, object] = field(default_factory=dict)
    tensors: dict[str, Tensor | None] = field(default_factory=dict)
    buffers: frozenset[str] = frozenset()
    """Which of `tensors` are not parameters."""
    hooks: tuple[str, ...] = ()
    children: dict[str, "SavedLayer | None"] = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return self.kind.rpartition(".")[2]

    def named_layers(self, prefix: str = "") -> Iterator[tuple[str, "SavedLayer"]]:
        """This layer and all below it, each with the prefix of its tensors' names."""
        yield prefix, self
        for name, child in self.children.items():
            if child:
                yield from child.named_layers(f"{prefix}{name}.")

    def named_tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for path, layer in self.named_layers(prefix):
            yield from ((path + name, t) for name, t in layer.tensors.items() if t is not None)


def is_module(value: object) -> bool:
    if isinstance(value, StandIn):
        return "_modules" in value or _compiled(value) is not None
    return isinstance(value, nn.Module)


def read_layer(module: object, budget: Iterator[int] | None = None) -> SavedLayer:
    """The record of a module and all below it, from the module itself or from its stand-in."""
    budget = budget or count()
    if next(budget) > _MOST_LAYERS:
        raise ModelError("The pickled network has too many layers. Save its state_dict().")
    if (inner := _compiled(module)) is not None:
        return SavedLayer(name_of(type(module)), children={"_orig_mod": read_layer(inner, budget)})
    layer = read_own(module)
    for name, child in _table(module, "_modules").items():
        layer.children[name] = None if child is None else read_layer(child, budget)
    return layer


def read_own(module: object) -> SavedLayer:
    """The record of a module without its children."""
    state, buffers = _state(module), _table(module, "_buffers")
    return SavedLayer(
        kind=name_of(type(module)),
        settings={
            name: _described(value, count())
            for name, value in state.items()
            if name not in _BOOKKEEPING
        },
        tensors={
            name: value.detach() if isinstance(value, Tensor) else None
            for name, value in (_table(module, "_parameters") | buffers).items()
            if isinstance(value, Tensor | None)
        },
        buffers=frozenset(buffers),
        hooks=tuple(
            _hook_name(hook) for table in _HOOK_TABLES for hook in _table(module, table).values()
        ),
    )


def name_of(code: Any) -> str:
    if isinstance(code, type) and issubclass(code, StandIn):
        return str(code.origin).replace("__builtin__.", "builtins.")  # As protocol 2 spells it.
    return f"{code.__module__}.{code.__qualname__}"


def _state(module: object) -> dict[str, Any]:
    state = module if isinstance(module, StandIn) else getattr(module, "__dict__", {})
    return {str(name): value for name, value in state.items()}


def _table(module: object, name: str) -> dict[str, Any]:
    table = _state(module).get(name)
    return {str(key): value for key, value in table.items()} if isinstance(table, dict) else {}


def _compiled(value: object) -> object:
    """The module inside what `torch.compile` returns, which pickles as a call and has no state."""
    if isinstance(value, StandIn) and value.origin.endswith(".OptimizedModule"):
        return next(iter(value.arguments), None)
    return None


def _hook_name(hook: object) -> str:
    described = _described(hook, count())
    return described.name if isinstance(described, Code) else type(hook).__name__


def _described(value: Any, budget: Iterator[int], depth: int = 0) -> object:
    """`value` as numbers, text, tensors, containers and `Code`, the same live as from a pickle."""
    if next(budget) > _MOST_VALUES or depth > _DEEPEST_VALUE:
        return Code("...")

    def inner(part: object) -> Any:
        return _described(part, budget, depth + 1)

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        return value.detach()
    if value is None or type(value) in (bool, int, float, str, bytes, torch.Size):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, type) or inspect.isfunction(value):
        return Code(name_of(value))
    if is_module(value):
        # A module that is held outside the tree, as by a list or a bound method.
        own = {n: v for n, v in _state(value).items() if type(v) in (int, float, str, tuple)}
        return Code(name_of(type(value)), inner(own))
    if isinstance(value, StandIn):
        state = dict(value) or value.state
        return _made_by(name_of(type(value)), inner(value.arguments), inner(state))
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return _made_by(name_of(type(value)), (inner(value.value),), None)
    try:
        reduced = value.__reduce_ex__(2)
    except Exception:  # Whatever cannot be pickled equals nothing in a pickle.
        return Code(name_of(type(value)))
    if isinstance(reduced, str):
        return Code(f"{getattr(value, '__module__', None) or type(value).__module__}.{reduced}")
    maker, arguments, *rest = reduced
    state = rest[0] if rest else None
    if maker is vars(copyreg)["__newobj__"]:
        maker, arguments = arguments[0], arguments[1:]
    return _made_by(name_of(maker), inner(arguments), inner(state or None))


def _made_by(maker: str, arguments: Any, state: object) -> object:
    """The result of a call in a pickle, with the forms that vary between versions made alike."""
    match maker.rpartition(".")[2], arguments:
        case "getattr", (Code(owner), str(name)):
            return Code(f"{owner}.{name}")
        case "encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "set" | "frozenset", (list(items),):
            return Code("set", sorted(map(repr, items)))
        case "scalar", (Code("numpy.dtype", ((str(kind), *_), _)), bytes(data)) if (
            kind[0] in "biuf"
        ):
            return np.frombuffer(data, kind).item()
    return Code(maker, (arguments, state))
