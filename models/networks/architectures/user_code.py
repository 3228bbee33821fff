"""An architecture or a transform from the user's own file. This runs their code, as they asked."""

import builtins
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import filterfalse
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.inputs.transforms import Transform

_ALIAS = "_gradsight_architecture"
_NEVER_ISOLATED = {"__main__", "gradsight", *sys.stdlib_module_names}
_IMPORTING = threading.RLock()


def build(base: Path, file: str, function: str, options: Mapping[str, Any]) -> nn.Module:
    path = (base / Path(file).expanduser()).resolve()
    with _imported(path, "architecture") as module:
        factory = getattr(module, function, None)
        if not callable(factory) or isinstance(factory, nn.Module):
            raise ModelError(
                f"{path} has no function or class {function!r}. Name one that returns the network."
            )
        with as_model_error(
            f"{function}() in {path} failed",
            "If it needs arguments, give them under [arch_args] in a manifest.",
        ):
            network = factory(**options)
    if not isinstance(network, nn.Module):
        raise ModelError(
            f"{function}() in {path} returned a {type(network).__name__}. "
            "Make it return a torch.nn.Module."
        )
    return network


def transform_named(base: Path, named: str) -> Transform:
    """Find the function or the object that `net.py:transform` names."""
    file, _, name = named.rpartition(":")
    if not file.endswith(".py"):
        raise ModelError(f"The transform is {named!r}. Name it as in 'net.py:transform'.")
    path = (base / Path(file).expanduser()).resolve()
    with _imported(path, "transform") as module:
        transform: Transform | None = getattr(module, name, None)
    if not callable(transform) or isinstance(transform, type):
        raise ModelError(
            f"{path} has no transform {name!r}. Name a function, or an object such as a Compose, "
            "that takes a PIL image."
        )
    return transform


@contextmanager
def _imported(path: Path, role: str) -> Iterator[ModuleType]:
    """Run a file. Within the block, it can import the modules beside it."""
    if not path.is_file():
        raise ModelError(f"There is no file {path}. Check the path in the {role}.")
    project = _Project(path.parent)
    with _IMPORTING, project.importing():
        with as_model_error(
            f"{path} failed on import", "Make sure that it runs, and starts no training."
        ):
            module = project.run(path)
        yield module


class _Project:
    """The modules in a folder, which the rest of the process does not see.

    Two models in one server may each have a `layers.py`, and the host program its own `models`.
    Python would return whichever was imported first, so a project's modules are in `sys.modules`
    only while that project imports. Each of them gets an `__import__` that restores them, so that
    an import statement inside `forward` still works.
    """

    def __init__(self, folder: Path) -> None:
        self._paths = [str(folder)]
        self._names = _importable(folder)
        self._modules: dict[str, ModuleType] = {}
        self._import_cache: dict[tuple[object, ...], ModuleType] = {}
        self._host_search_path: list[str] | None = None
        self._builtins = _Builtins(vars(builtins), __import__=self._import)

    def run(self, path: Path) -> ModuleType:
        # Use the file's own name if it is free, so that a sibling module that imports the file gets
        # the same classes.
        taken = {*sys.modules, *sys.stdlib_module_names}
        name = path.stem if path.stem.isidentifier() and path.stem not in taken else _ALIAS
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError("not a Python file")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = self._builtins
        spec.loader.exec_module(module)
        return module

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Make the project's folders and modules importable, and hide others of the same names."""
        self._host_search_path = search_path = list(sys.path)
        hidden = _take_modules(self._names)
        known = set(sys.modules)
        sys.modules.update(self._modules)
        sys.path[:0] = self._paths
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            # Training code often puts its project's root on the path too.
            added = [str(entry) for entry in sys.path if entry not in search_path]
            self._paths = list(dict.fromkeys([*self._paths, *filterfalse(_is_library, added)]))
            names = {name for entry in self._paths for name in _importable(Path(entry))}
            self._names |= names - known
            self._modules = _take_modules({*self._names, _ALIAS} - known)
            sys.modules.update(hidden)
            sys.path[:] = search_path + [entry for entry in added if _is_library(entry)]
            self._host_search_path = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module as Python does, but give the project's modules their own `__import__`."""
        if name.partition(".")[0] in _NEVER_ISOLATED:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            added = [entry for entry in sys.path if entry not in (self._host_search_path or ())]
            roots = (Path(entry).absolute() for entry in (*self._paths, *added))
            if not _is_library(spec.origin) and any(map(Path(spec.origin).is_relative_to, roots)):
                spec.loader = _Loader(name, spec.origin, self._builtins)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,  # noqa: A002
        locals: Mapping[str, object] | None = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        plain = partial(builtins.__import__, name, globals, locals, fromlist or (), level)
        if not level and name.partition(".")[0] not in self._names:
            return plain()
        key = (name, level and (globals or {}).get("__package__"), level, *(fromlist or ()))
        with _IMPORTING:
            if self._host_search_path is not None:
                return plain()
            if key not in self._import_cache:
                with self.importing():
                    self._import_cache[key] = plain()
            return self._import_cache[key]


class _Builtins(dict[str, object]):
    """A copy of the builtins, which also has those that are added later."""

    def __missing__(self, name: str) -> object:
        return vars(builtins)[name]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, names: _Builtins) -> None:
        super().__init__(name, path)
        self._builtins = names

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _importable(folder: Path) -> set[str]:
    names = {path.stem for path in folder.glob("*") if path.suffix == ".py" or path.is_dir()}
    return names - _NEVER_ISOLATED


def _take_modules(names: set[str]) -> dict[str, ModuleType]:
    """Take these modules and their submodules out of `sys.modules`, and return them.

    Installed libraries stay, because compiled ones cannot be imported twice.
    """
    loaded = {name: vars(sys.modules[name]) for name in names if sys.modules.get(name)}
    own = {
        name
        for name, module in loaded.items()
        if not _is_library(str(module.get("__file__") or module.get("__path__")))
    }
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in own}


def _is_library(location: str) -> bool:
    return "site-packages" in location or "dist-packages" in location
