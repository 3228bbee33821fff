"""What `torch.save` writes, Lightning's checkpoints included, read without running its code.

torch's own weights-only loader goes first. It refuses a whole file for one `Namespace` or `Path`
among the hyperparameters, so such a file is read again with each unknown class and function
replaced by a stand-in that does nothing. Nothing that the file names is ever imported.
"""

import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from gradsight.models.errors import ModelError, some
from gradsight.models.files.formats.checkpoint import Checkpoint
from gradsight.models.files.formats.records import (
    SavedLayer,
    StandIn,
    is_module,
    name_of,
    read_layer,
    stand_in,
)
from gradsight.models.files.matching import is_average
from gradsight.models.labels.files import embedded_names
from gradsight.models.remarks import Remark


def _without_attributes(rebuild: Any, kind: type, arguments: Any, attributes: object) -> object:
    """A plain tensor that had Python attributes, as transformers sets. A subclass is skipped."""
    return rebuild(*arguments) if name_of(kind) == "torch.Tensor" else StandIn()


_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _without_attributes,
}
# Under these keys Lightning saves the constructor's arguments, which may include an untrained
# backbone. Their tensors are not the model's weights.
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams")


def read(path: Path) -> Checkpoint:
    skipped: set[str] = set()
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # TorchScript and tar files would run code under any unpickler, but they raise another
            # type of error above and never get here.
            file.seek(0)
            inert = _inert_pickle(skipped)
            content = torch.load(file, "cpu", pickle_module=inert, weights_only=False)

    nested = [str(key) for key, child in _children(content) if isinstance(child, Mapping)]
    checkpoint = Checkpoint({}, nested_under=nested, labels=embedded_names(content))
    for name, value in _leaves(content, "", set()):
        if isinstance(value, str):
            checkpoint.strings[name] = value
        elif isinstance(value, SavedLayer):
            checkpoint.networks[name] = value
        elif isinstance(value, list):
            checkpoint.layer_names.extend(name + layer for layer in value)
        elif checkpoint.tensors.setdefault(name, value) is not value:
            raise ModelError(
                f"{path} holds two tensors called {name}. Save one state_dict() alone."
            )
    settings = _settings(content, "", set())
    checkpoint.settings = {name: n for name, n in settings if name not in checkpoint.tensors}
    if skipped and not checkpoint.tensors:
        raise ModelError(
            f"{path} keeps its weights in objects that are not safe to unpickle "
            f"({some(sorted(skipped))}). If you trust it, open it with torch.load(path, "
            "weights_only=False) and save the network's state_dict() with torch.save."
        )
    if skipped:
        checkpoint.notes.append(
            Remark.note(f"Pickled objects were skipped, not run: {some(sorted(skipped))}.")
        )
    return checkpoint


def _inert_pickle(skipped: set[str]) -> SimpleNamespace:
    """A substitute for the `pickle` module, which adds to `skipped` what it did not look up."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            # Always a new object, because a pickle can set attributes on what it is handed.
            if builder := _BUILDERS.get(f"{module}.{name}"):
                return partial(builder)
            skipped.add(f"{module}.{name}")
            return stand_in(f"{module}.{name}")

    def load(file: IO[bytes], **options: Any) -> object:
        return Unpickler(file, **options).load()

    return SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=load)


def _leaves(
    node: object, name: str, seen: set[int]
) -> Iterator[tuple[str, torch.Tensor | str | SavedLayer | list[str]]]:
    """Every tensor and string by dotted name. A container is entered once: pickles can loop.

    A whole module, and a state dict's list of layers, come with the prefix of their tensors.
    """
    prefix = f"{name}." if name else ""
    if isinstance(node, torch.Tensor):
        if name:
            yield name, node.detach()
    elif isinstance(node, str):
        yield name, node
    elif id(node) not in seen:
        seen.add(id(node))
        if is_module(node):
            yield prefix, (layer := read_layer(node))
            yield from layer.named_tensors(prefix)
            return
        if isinstance(listed := getattr(node, "_metadata", None), dict):
            yield prefix, list(map(str, listed))
        children = _children(node)
        if isinstance(node, list | tuple) and is_average(name):  # As torch-ema's `shadow_params`.
            children = list(enumerate(node))
        for key, child in children:
            if isinstance(key, str | int) and key not in _HYPERPARAMETERS:
                yield from _leaves(child, f"{prefix}{key}", seen)


def _settings(node: object, name: str, seen: set[int]) -> Iterator[tuple[str, int]]:
    """Yield the name and length of each value that may be a number or a list of numbers."""
    if isinstance(node, str | bool | None) or is_module(node) or id(node) in seen:
        return
    if isinstance(node, Mapping) and node:
        seen.add(id(node))
        for key, child in node.items():
            if isinstance(key, str):
                yield from _settings(child, f"{name}.{key}" if name else key, seen)
    elif isinstance(node, torch.Tensor):
        yield name, node.numel()
    else:
        yield name, len(node) if isinstance(node, list | tuple) else 1


def _children(node: object) -> list[tuple[object, object]]:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, list | tuple):
        return [
            (index, item)
            for index, item in enumerate(node)
            if isinstance(item, Mapping | torch.nn.Module)
        ]
    return []
