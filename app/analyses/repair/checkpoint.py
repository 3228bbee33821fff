"""Writing a repaired model's weights, with a manifest that has been seen to serve them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
import torch
from safetensors.torch import save_file
from torch import Tensor

from gradsight.app.service.device_thread import run_here
from gradsight.app.service.served import ServedModel, sample_inputs
from gradsight.explain import Runner
from gradsight.explain.state import evaluating
from gradsight.models import Model, ModelError, load_model
from gradsight.models.files.manifest import Manifest, read_manifest
from gradsight.models.inputs.transforms import TRANSFORM_KEYS, as_stated
from gradsight.models.loading import Description
from gradsight.models.mirror import as_urls, local_path
from gradsight.models.saved.record import CONSTANTS, MANIFEST, RECORD, WEIGHTS

#: The last two are written only for a model that is saved without its code.
MODEL_FILES = (WEIGHTS, MANIFEST, RECORD, CONSTANTS)
_TOLERANCE = 0.02  # Of the largest logit. The original may be in half precision, or on a GPU.


def write_model(
    folder: Path, repaired: Model, state: Mapping[str, Tensor], original: ServedModel
) -> str | None:
    """Fill an empty folder, on the device's thread. If no manifest can serve it, say why.

    A manifest names the architecture where it can. A server does so with the user's own code only
    as a last resort, since the files go to another machine.
    """
    manifests = [each | {"name": repaired.name} for each in _manifests(original)]
    is_remote = original.run is not run_here
    later = [each for each in manifests if is_remote and _names_code(each)]
    save_file(dict(state), folder / WEIGHTS)
    if any(_serves(folder, each, repaired) for each in manifests if each not in later):
        return None
    (folder / WEIGHTS).unlink()
    try:
        repaired.save(folder)
    except ModelError as error:
        save_file(dict(state), folder / WEIGHTS)
        if not any(_serves(folder, each, repaired) for each in later):
            return f"There is no {MANIFEST}; load {WEIGHTS} with your own code. {error}"
    return None


def _manifests(served: ServedModel) -> Iterator[dict[str, Any]]:
    """Describe the model as it was described, with paths that hold from any folder."""
    model, stated = served.model, Manifest(WEIGHTS)
    if model.arch is None:
        return
    with suppress(ModelError):
        if file := Description(model.source).manifest_file:
            stated = read_manifest(file)
    keys = {
        "checkpoint": WEIGHTS,
        "arch": _absolute(model.arch, stated.folder),
        "arch_args": model.arch_args or None,
        "head_activation": stated.head_activation,
        "final_activation": stated.final_activation,
        **model.manifest_keys(),
        "labels": list(model.labels),
    }
    keys = {key: value for key, value in keys.items() if value is not None}
    with suppress(ModelError):
        spec = as_stated(model.input).stored()
        yield keys | {"input": {key: spec[key] for key in spec if key != "guessed"}}
    spec = {key: getattr(model.input, key) for key in TRANSFORM_KEYS}
    for name, folder in (
        (served.settings.input_transform, Path()),
        (stated.transform, stated.folder),
    ):
        if isinstance(name, str):
            yield keys | {"transform": _absolute(name, folder), "input": spec}


def _absolute(name: str, folder: Path) -> str:
    """Complete the path in FILE.py:NAME. Any other name stays as it is."""
    file, _, member = name.rpartition(":")
    if not file.endswith(".py"):
        return name
    return as_urls(f"{(folder / local_path(file)).resolve().as_posix()}:{member}")


def _names_code(manifest: Mapping[str, Any]) -> bool:
    return "transform" in manifest or Manifest(WEIGHTS, arch=manifest["arch"]).code_file is not None


def _serves(folder: Path, manifest: Mapping[str, Any], repaired: Model) -> bool:
    """Write the manifest, and keep it if it loads as the repaired model."""
    with suppress(ModelError, TypeError):  # TOML has no form for some values of `arch_args`.
        (folder / MANIFEST).write_text(tomli_w.dumps(manifest), "utf-8")
        loaded = load_model(folder / MANIFEST)
        own, found = _sample_logits(repaired), _sample_logits(loaded)
        if (
            _shapes(loaded) == _shapes(repaired)
            and loaded.activation == repaired.activation
            and (found - own).abs().max() <= _TOLERANCE * own.abs().max()
        ):
            return True
    (folder / MANIFEST).unlink(missing_ok=True)
    return False


def _shapes(model: Model) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.network.state_dict().items()}


def _sample_logits(model: Model) -> Tensor:
    runner = Runner(model.network)
    with evaluating(model.network):
        return runner.logits(runner.place(sample_inputs(model.input))).float().cpu()
