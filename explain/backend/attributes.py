"""Describing what a network reads besides its weights, so that a change in it shows.

That is its layers' attributes, and whatever its author's own code names: global variables,
closures and class attributes. A plan's copy or replay would follow none of them.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from operator import is_not
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from gradsight.explain.eval_mode import layers_of

_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_DEPTH = 4  # How far the objects that a layer holds are followed, as in `self.config.head.scale`.
# What torch keeps on every layer: its mode, and its tables of weights, hooks and layers.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def attributes_of(network: nn.Module) -> list[object]:
    """Describe the network, apart from its mode and the values of its saved weights."""
    layers = layers_of(network)
    describer = _Describer(set(map(id, layers)))
    return [describer.layer(layer) for layer in layers]


class AttributeWatch:
    """Tells whether an attribute may have changed, in less time than `attributes_of` takes."""

    def __init__(self, network: nn.Module) -> None:
        layers = layers_of(network)
        self._layer_ids = set(map(id, layers))
        self._tables: list[Mapping[Any, object]] = [
            table
            for layer in layers
            for table in (vars(layer), layer._forward_hooks, layer._forward_pre_hooks)
        ]
        self._values = self._held_values()
        own = (value for layer in layers for value in _own_attributes(layer))
        self._changeable = [value for value in own if not _is_constant(value)]
        self._types = list(dict.fromkeys(map(type, layers)))
        self._description = self._described()

    def has_changed(self) -> bool:
        values = self._held_values()
        is_replaced = len(values) != len(self._values) or any(map(is_not, values, self._values))
        return is_replaced or self._described() != self._description

    def _held_values(self) -> list[object]:
        return list(chain.from_iterable(table.values() for table in self._tables))

    def _described(self) -> list[object]:
        describer = _Describer(self._layer_ids)
        return [*map(describer.value, self._changeable), *map(describer.forward, self._types)]


class _Describer:
    """Describes each value by its content the first time, and by its identity after that."""

    def __init__(self, layer_ids: set[int]) -> None:
        self._seen = set(layer_ids)

    def layer(self, layer: nn.Module) -> list[object]:
        tables = (vars(layer).get(name) for name in _TORCH_ATTRIBUTES)
        weights = (each for each in layer._parameters.values() if each is not None)
        unsaved = (layer._buffers.get(name) for name in sorted(layer._non_persistent_buffers_set))
        return [
            id(layer),
            self.forward(type(layer)),
            [list(table) for table in tables if table and isinstance(table, dict)],
            [(each.device, each.shape) for each in weights],
            *map(self.value, chain(_own_attributes(layer), unsaved)),
        ]

    def forward(self, layer_type: type) -> object:
        return layer_type, self._function(getattr(layer_type, "forward", None), layer_type)

    def value(self, value: Any, depth: int = _DEPTH) -> object:
        if type(value) in _PLAIN_TYPES:
            return value
        if not depth:
            return id(value)
        inner = partial(self.value, depth=depth - 1)
        match value:
            case tuple() | list() | set():
                return list(map(inner, value))
            case np.ndarray() | np.generic():
                return xxh3_128(value.tobytes()).digest()
            case FunctionType():
                return self._function(value, object)
            case MethodType(__self__=owner):
                return self._function(value.__func__, type(owner)), inner(owner)
            case partial():
                return inner(value.func), inner(value.args), inner(value.keywords)
        if not self._is_new(value):
            return id(value)
        match value:
            case Tensor(layout=torch.strided, is_quantized=False, is_meta=False):
                flat = value.detach().cpu().flatten().contiguous()
                return xxh3_128(flat.view(torch.uint8).numpy().data).digest() if len(flat) else None
            case nn.Module():  # No layer lists it as a child, so its weights are not saved.
                tables = value._modules, value._parameters, value._buffers
                return self.layer(value), [self.value(x) for each in tables for x in each.values()]
            case dict():
                return [(key, inner(each)) for key, each in value.items()]
            case type() | ModuleType():
                return id(value), list(map(inner, _settings_in(value)))
        return id(value), inner(type(value)), self.value(getattr(value, "__dict__", None), depth)

    def _function(self, function: Any, owner: type) -> object:
        """Describe a function with all that it names. It is a method if `owner` is its class."""
        if isinstance(function, property):
            function = function.fget
        function = inspect.unwrap(function)
        is_users = isinstance(function, FunctionType) and not _is_library(function.__module__)
        if not (is_users and self._is_new(function)):
            return id(function)
        scope, (variables, attributes) = function.__globals__, _names_in(function.__code__)
        outside = [scope.get(name) for name in variables]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                outside.append(cell.cell_contents)
        holders = [owner, *(each for each in outside if isinstance(each, type | ModuleType))]
        called = [
            self._function(table[name], holder if isinstance(holder, type) else object)
            for holder in holders
            for table in _tables_of(holder)
            for name in attributes
            if name in table and _is_code(table[name])
        ]
        read = owner, function.__defaults__, *outside
        return function.__code__, called, *map(self.value, read)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _own_attributes(layer: nn.Module) -> list[object]:
    return [value for name, value in vars(layer).items() if name not in _TORCH_ATTRIBUTES]


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _PLAIN_TYPES


def _is_code(value: object) -> bool:
    return isinstance(value, FunctionType | property | staticmethod | classmethod)


def _tables_of(holder: type | ModuleType) -> list[Mapping[str, object]]:
    """The names that a module or a class and its bases define, unless a library wrote them."""
    if isinstance(holder, ModuleType):
        return [] if _is_library(holder.__name__) else [vars(holder)]
    return [vars(base) for base in holder.__mro__ if not _is_library(base.__module__)]


def _settings_in(holder: type | ModuleType) -> Iterator[object]:
    for table in _tables_of(holder):
        yield from (x for name, x in table.items() if not (name.startswith("__") or _is_code(x)))


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The global variables that the code reads, and all its names, with those of nested code."""
    steps = dis.get_instructions(code)
    variables, names = [x.argval for x in steps if x.opname == "LOAD_GLOBAL"], list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            variables += _names_in(constant)[0]
            names += _names_in(constant)[1]
    return list(dict.fromkeys(variables)), list(dict.fromkeys(names))


@cache
def _is_library(module: str | None) -> bool:
    """Whether a module is installed, so that its variables are not a user's settings."""
    if (module or "").partition(".")[0] in (*sys.stdlib_module_names, "gradsight"):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
