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
    name = path.stem if path.stem not in sys.modules else f"_gradsight_{path.stem}"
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
    local = {path.stem for path in folder.glob("*.py")}
    local |= {path.parent.name for path in folder.glob("*/*.py")}
    local -= {"__main__", "gradsight", *sys.stdlib_module_names}
    replaceable = {name for name in local if not _is_installed(sys.modules.get(name))}
    hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in replaceable}
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        loaded = {name for name in replaceable if not _is_installed(sys.modules.get(name))}
        for name in list(sys.modules):
            if name.split(".")[0] in loaded or name.startswith("_gradsight_"):
                del sys.modules[name]
        sys.modules.update(hidden)
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


def _is_installed(module: ModuleType | None) -> bool:
    """Libraries stay: one with compiled parts cannot be imported twice."""
    parts = Path(getattr(module, "__file__", None) or "").parts
    return "site-packages" in parts or "dist-packages" in parts
