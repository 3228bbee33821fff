"""Fetches the files of a model that is named by URL, so that it loads as a local one does."""

import ast
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradsight.models.errors import ModelError
from gradsight.models.files import folders, hub, shards
from gradsight.models.files.manifest import Manifest
from gradsight.models.mirror import Mirror, local_path
from gradsight.models.networks import onnx
from gradsight.models.saved.record import MANIFEST, RECORD, SAVED_FILES
from gradsight.models.stores import is_url

_Fetch = Callable[[Mirror, Path], None]
_FILE_KEYS = ("checkpoint", "adapter", "labels", "prompts")
_CODE_KEYS = ("arch", "transform")
_MODEL_SUFFIXES = (".toml", ".distcp", ".pb", *folders.WEIGHT_SUFFIXES)


def fetch_source(url: str) -> None:
    """Fetch a manifest, or a checkpoint or a folder with what is read along with it."""
    with (mirror := Mirror(url)).locked():
        fetch = Mirror.fetch if mirror.path.suffix.lower() == ".toml" else _fetch_weights
        fetch(mirror, mirror.path)


def fetch_named(manifest: Manifest, source: str | Path) -> None:
    """Fetch what a manifest names by URL or, if it is in a store itself, by a relative path."""
    named: list[tuple[object, _Fetch]] = [
        (manifest.labels, Mirror.fetch),
        (manifest.prompts, Mirror.fetch),
        (manifest.code_file, _fetch_code),
        (manifest.transform_file, _fetch_code),
        (manifest.adapter, _fetch_weights),
        (None if manifest.checkpoint == source else manifest.checkpoint, _fetch_weights),
        *((name, Mirror.fetch) for name in (SAVED_FILES if manifest.format else ())),
    ]
    own = Mirror(source) if is_url(source) else None
    for name, fetch in named:
        if is_url(name):
            with (mirror := Mirror(name)).locked():
                fetch(mirror, mirror.path)
        elif own and name and isinstance(name, str | Path):
            path = name if isinstance(name, Path) else manifest.folder / local_path(name)
            if own.covers(path):
                with own.locked():
                    fetch(own, path)


def names_urls(manifest: Manifest) -> bool:
    return any(is_url(getattr(manifest, key)) for key in (*_FILE_KEYS, *_CODE_KEYS))


def with_copies(manifest: Manifest) -> Manifest:
    """Replace each URL by the path of its copy."""
    paths: dict[str, Any] = {}
    for key in _FILE_KEYS:
        if is_url(url := getattr(manifest, key)):
            paths[key] = str(local_path(url))
    for key in _CODE_KEYS:
        if is_url(named := getattr(manifest, key)):
            url, _, member = named.rpartition(":")
            paths[key] = f"{local_path(url)}:{member}"
    return replace(manifest, **paths)


def _fetch_weights(mirror: Mirror, path: Path) -> None:
    """Fetch only the weights that will be read, since a training run's folder holds many more.

    The others show as empty files, so that loading sees the same choices as in a local folder.
    """
    entry = mirror.entry(path)
    is_folder = entry is not None and entry["type"] == "directory"
    folder = _Folder(mirror, path if is_folder else path.parent)
    if is_folder or shards.is_sharded(path) or path.name in hub.ADAPTER_WEIGHTS:
        folder.fetch([*hub.SETTINGS_FILES, *hub.ADAPTER_WEIGHTS])
    elif folder.entries:
        folder.fetch([hub.ADAPTER_CONFIG])
    if is_folder:
        folder.fetch([MANIFEST, RECORD])
        folder.fetch(f"{name}/{hub.ADAPTER_CONFIG}" for name in folder.subfolders)
        sharded = sorted(each.name for each in folder.entries or () if shards.is_sharded(each))
        weights = folder.fetch_first([*hub.WEIGHT_FILES, *sharded])
    else:
        mirror.fetch(path, entry)
        weights = path
    if weights and weights.is_file():
        with suppress(ModelError):  # Loading says what is wrong with an index.
            folder.fetch(shards.shard_names(weights) if shards.is_sharded(weights) else ())
        for data in filter(mirror.covers, onnx.data_files(weights)):
            mirror.fetch(data)


class _Folder:
    """A folder of weights in a store. One listing says what it has, if it can be listed."""

    def __init__(self, mirror: Mirror, path: Path) -> None:
        self._mirror, self._path = mirror, path
        self.entries = mirror.entries(path) if mirror.covers(path) else None
        if self.entries is not None:
            for gone in filter(Path.is_file, set(path.glob("*")) - self.entries.keys()):
                gone.unlink()
            mirror.outline({k: entry for k, entry in self.entries.items() if _is_of_a_model(k)})

    @property
    def subfolders(self) -> list[str]:
        entries = self.entries or {}
        return [path.name for path in entries if entries[path]["type"] == "directory"]

    def fetch(self, names: Iterable[str]) -> None:
        for path in filter(self._mirror.covers, (self._path / name for name in names)):
            if self.entries is None or path.parent != self._path:
                self._mirror.fetch(path)
            elif path in self.entries:
                self._mirror.fetch(path, self.entries[path])

    def fetch_first(self, names: Iterable[str]) -> Path | None:
        for name in names:
            self.fetch([name])
            if (self._path / name).is_file():
                return self._path / name
        return None


def _is_of_a_model(path: Path) -> bool:
    return path.suffix in _MODEL_SUFFIXES or shards.is_sharded(path)


def _fetch_code(mirror: Mirror, path: Path) -> None:
    """Fetch a Python file, and the modules and packages beside it that it imports."""
    beside = mirror.entries(path.parent)
    modules, seen = [path], {path.stem}
    for module in modules:
        mirror.fetch(module)
        for name in _imported_by(module) - seen:
            seen.add(name)
            file, package = path.with_name(f"{name}.py"), path.with_name(name)
            if beside is None or file in beside or file.exists():
                modules.append(file)
            if beside and package in beside:
                modules += _modules_in(mirror, package)


def _modules_in(mirror: Mirror, package: Path) -> set[Path]:
    """List a package's modules, with any whose copies have to be removed."""
    modules = set(package.glob("*.py"))
    for path, entry in (mirror.entries(package) or {}).items():
        if entry["type"] == "directory":
            modules |= _modules_in(mirror, path)
        elif path.suffix == ".py":
            modules.add(path)
    return modules


def _imported_by(module: Path) -> set[str]:
    names = set()
    with suppress(OSError, SyntaxError, ValueError):  # Importing it says what is wrong.
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}
