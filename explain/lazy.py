"""A package whose public names are imported on first use.

Python runs a package's `__init__` before any of its modules. If that imported torch, a program that
only talks to a server would wait seconds for an error's class or a `Region`.
"""

from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`, which give the names in its `exports.py`."""

    def loaded() -> dict[str, object]:
        namespace, exports = vars(import_module(package)), import_module(f"{package}.exports")
        for name in [*exports.__all__, "__all__"]:
            namespace.setdefault(name, getattr(exports, name))
        return namespace

    def get(name: str) -> object:
        # Tools probe every module for private names, also in the middle of an import.
        if (name.startswith("_") and name != "__all__") or name not in loaded():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return loaded()[name]

    return get, lambda: list(loaded())
