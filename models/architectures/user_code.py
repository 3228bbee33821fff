"""An architecture from the user's own `net.py:build`. This runs their code, as they asked."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import ModelError, reported

_ALIAS = "_gradsight_architecture"


def build(base: Path, file: str, function: str, options: Mapping[str, Any]) -> nn.Module:
    path = (base / Path(file).expanduser()).resolve()
    if not path.is_file():
        raise ModelError(f"There is no file {path}. Check the path in the architecture.")
    with _importing_from(path.parent):
        with reported(
            f"{path} failed on import", "Make sure that it runs, and starts no training."
        ):
            factory = getattr(_imported(path), function, None)
        if not callable(factory) or isinstance(factory, nn.Module):
            raise ModelError(
                f"{path} has no function or class {function!r}. Name one that returns the network."
            )
        with reported(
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


def _imported(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a sibling importing it gets the same classes.
    free = path.stem.isidentifier() and path.stem not in {*sys.modules, *sys.stdlib_module_names}
    name = path.stem if free else _ALIAS
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let the modules in `folder` be imported, and forget them afterwards.

    Two models in one server may each have a `layers.py`, and the host program its own `models`.
    Python would hand out whichever came first, so namesakes are hidden for the duration.
    """
    search_path = list(sys.path)
    hidden = _take_modules(_importable(folder))
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # Training code often puts its project's root on the path too.
        added = [str(entry) for entry in sys.path if entry not in search_path]
        names = {name for entry in (str(folder), *added) for name in _importable(Path(entry))}
        _take_modules({*names, _ALIAS} - known)
        sys.modules.update(hidden)
        sys.path[:] = search_path + [entry for entry in added if _is_library(entry)]


def _importable(folder: Path) -> set[str]:
    names = {path.stem for path in folder.glob("*") if path.suffix == ".py" or path.is_dir()}
    return names - {"__main__", "gradsight", *sys.stdlib_module_names}


def _take_modules(names: set[str]) -> dict[str, ModuleType]:
    """Remove these modules and theirs. Libraries stay: compiled ones cannot be imported twice."""
    loaded = {name: vars(sys.modules[name]) for name in names if sys.modules.get(name)}
    own = {
        name
        for name, module in loaded.items()
        if not _is_library(str(module.get("__file__") or module.get("__path__")))
    }
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in own}


def _is_library(location: str) -> bool:
    return "site-packages" in location or "dist-packages" in location
