"""Digests of a user's own code, with the constants that it reads.

Comments, layout and a file's place do not count, and neither does state that the code changes.
"""

import ast
import dataclasses
import hashlib
import inspect
import os
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor

_LIBRARIES = {
    *sys.stdlib_module_names,
    *("gradsight", "numpy", "pydantic", "timm", "torch", "torchvision", "transformers"),
}
_FEW_VALUES = 16
_DEEPEST = 8  # Containers may hold themselves.
_WIDEST = {"b": "int64", "i": "int64", "u": "int64", "f": "float64", "c": "complex128"}
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_CHANGES_IN_PLACE = re.compile(r"add|append|clear|extend|insert|pop|remove|setdefault|update|\w+_")


class UserCode:
    """These classes and functions, and the user's other ones that they refer to."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.files: set[str] = set()  #: Those of installed packages are left out.
        self._sources: set[str] = set()
        self._values: list[tuple[str, str, object]] = []  # Each with its holder and its name.
        self._read: set[str] = set()
        self._changed: set[str] = set()
        self._on_a_context: set[object] = set()  # What these functions assign lasts for one call.
        pending, seen = list(roots), set[object]()
        while pending:
            found = pending.pop()
            if isinstance(found, type | FunctionType):
                if found not in seen:
                    seen.add(found)
                    pending += self._take_in(found)
            else:
                pending += _functions_in(found)

    def digest(self) -> str:
        constants = {
            f"{holder} {name} {text}"
            for holder, name, value in self._values
            if name not in self._changed and not name.startswith("__")
            if (text := described(value))
        }
        return digest_of([*sorted(self._sources), *sorted(constants)])

    def is_setting(self, attribute: str) -> bool:
        """Whether the code reads an attribute, and never changes it, once an object is built."""
        return attribute in self._read and attribute not in self._changed

    def _take_in(self, found: type | FunctionType) -> list[object]:
        """Gives all that a class or function refers to."""
        if isinstance(found, type):
            if not is_users(found):
                return []
            file = getattr(sys.modules.get(found.__module__), "__file__", None)
            named, further = list(vars(found).items()), list[object](found.__bases__)
            if issubclass(found, torch.autograd.Function):
                self._on_a_context.update(f for _, each in named for f in _functions_in(each))
        else:
            further = [getattr(found, "__wrapped__", None)]
            if not is_users(found):
                return further
            file, named = found.__code__.co_filename, list(_referred_to_by(found))
            self._take_source(found)
        # An installed package's globals are mostly caches, which other code than this fills.
        if not {"site-packages", "dist-packages"} & set(Path(file or "").parts):
            self.files |= {file} if file else set()
            self._values += [(found.__name__, name, value) for name, value in named]
        return [*further, *(value for _, value in named)]

    def _take_source(self, function: FunctionType) -> None:
        code = function.__code__
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        except (OSError, SyntaxError):
            # Bytecode, which differs by Python version, is the last resort.
            self._sources.add(described([code.co_code.hex(), code.co_consts, code.co_names]))
            return
        self._sources.add(ast.unparse(tree))
        if code.co_name not in ("__init__", "__post_init__"):
            self._read.update(_names_in(code))
            self._changed.update(_changed_by(tree, attributes=function not in self._on_a_context))


def described(value: object, name: Callable[[Tensor], str] | None = None, depth: int = 0) -> str:
    """Plain values as text, with tensors by their `name` or else by their contents.

    Other values give no text. Nor does a device or an absolute path, which says where code runs.
    """
    if isinstance(value, Tensor):
        return (name or contents)(value)
    if isinstance(value, str):
        return "" if _DEVICE.fullmatch(value) or os.path.isabs(value) else repr(value)  # noqa: PTH117
    if isinstance(value, np.ndarray) and value.dtype.kind in _WIDEST:
        return contents(torch.from_numpy(value.astype(_WIDEST[value.dtype.kind], order="C")))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return f"{value:z.5g}"
    if (parts := _parts_of(value)) is not None and depth < _DEEPEST:
        texts = [described(part, name, depth + 1) for part in parts]
        return f"({','.join(sorted(texts) if isinstance(value, Set) else texts)})"
    return repr(value) if isinstance(value, int | range | Enum | torch.dtype | None) else ""


def contents(tensor: Tensor) -> str:
    """Short text that depends on every value and its place, but not on a float's last digits.

    Those differ by machine. The more numbers are rounded, the likelier one of them lies on a
    rounding's edge, so a large tensor is first reduced to three sums under fixed random weights.
    """
    shown = ""
    with suppress(RuntimeError):  # A packed tensor has no plain list of values.
        values = tensor.detach().cpu().to_dense()
        values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
        if len(values) <= _FEW_VALUES:
            shown = " ".join(f"{value:z.4g}" for value in values.double().tolist())
        elif values.is_floating_point():
            # Without asinh, an attention mask's huge values would drown all others.
            damped = values.double().nan_to_num(nan=np.pi).clamp(-1e30, 1e30).asinh().numpy()
            stream = np.random.RandomState(0)  # NumPy promises never to change this generator.
            shown = " ".join(
                f"{stream.uniform(-1, 1, len(damped)) @ damped:z.4g}" for _ in range(3)
            )
        else:
            shown = hashlib.sha256(values.long().numpy().tobytes()).hexdigest()
    return f"{list(tensor.shape)} {shown}"


def syntax_of(file: str) -> str:
    """A file's code without comments or layout, and nothing for code that has no file."""
    try:
        return ast.unparse(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return ""


def digest_of(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()


def is_users(value: type | FunctionType | ModuleType) -> bool:
    if isinstance(value, FunctionType):  # A wrapper takes on the `__module__` of what it wraps.
        module = value.__globals__.get("__name__", "torch")
    else:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return module.partition(".")[0] not in _LIBRARIES - {"__main__"}


def _parts_of(value: object) -> Iterable[object] | None:
    match value:
        case tuple() | list() | set() | frozenset():
            return value
        case dict():
            return value.items()
        case slice():
            return value.start, value.stop, value.step
        case partial():
            return value.args, value.keywords
        case SimpleNamespace() | Namespace():
            return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _functions_in(wrapper: object) -> list[object]:
    if isinstance(wrapper, property):
        return [wrapper.fget]
    if isinstance(wrapper, partial):
        return [wrapper.func]
    if isinstance(wrapper, staticmethod | classmethod) or inspect.ismethod(wrapper):
        return [wrapper.__func__]
    return []


def _referred_to_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The globals, enclosing variables and default arguments that it uses, by name."""
    names, scope = set(_names_in(function.__code__)), function.__globals__
    for name in names & scope.keys():
        yield name, (value := scope[name])
        if isinstance(value, ModuleType) and is_users(value):
            yield from ((inner, vars(value)[inner]) for inner in names & vars(value).keys())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned.
            yield name, cell.cell_contents
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _changed_by(function: ast.AST, *, attributes: bool) -> Iterator[str]:
    """The attributes and outer variables that it assigns or fills, such as a count or a cache."""
    for node in ast.walk(function):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                yield from names
            case ast.Attribute(attr=name, ctx=ast.Store()) if attributes:
                yield name
            case ast.Subscript(holder, ctx=ast.Store()):
                yield _name_of(holder)
            case ast.Call(ast.Attribute(holder, method)) if _CHANGES_IN_PLACE.fullmatch(method):
                yield _name_of(holder)


def _name_of(holder: ast.expr) -> str:
    while isinstance(holder, ast.Subscript):
        holder = holder.value
    return str(getattr(holder, "attr", getattr(holder, "id", "")))
