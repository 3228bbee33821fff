"""Loading a saved folder, and refusing one that no longer is the model that was saved."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.files.formats import safetensors
from gradsight.models.files.manifest import Manifest
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.stated import adjusted
from gradsight.models.labels import Labels
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark
from gradsight.models.saved.network import Program, SavedNetwork, put_tensors
from gradsight.models.saved.record import (
    CONSTANTS,
    LAYERS,
    RECORD,
    SavedRecord,
    outputs_of,
    tensors_digest,
)
from gradsight.models.saved.stock import read_layers

_TOLERANCE = 2e-3  # Of an output's largest value. Other processors round otherwise.
_FIXED_KEYS = ("task", "activation", "output", "returns", "channels_last")
# These say how files are decoded and shown, which the network and its outputs do not depend on.
_DECODING_KEYS = ("color_management", "value_range", "guessed", "display", "band_names")
_ADVICE = "Copy the whole folder again, or save the model anew."


def load(weights: Path, manifest: Manifest) -> ModelParts:
    folder = weights.parent
    manifest.refuse_architecture("A saved model")
    with as_model_error(f"Cannot read {folder / RECORD} as a saved model's record", _ADVICE):
        record = SavedRecord.read(folder / RECORD)
        if record.format != manifest.format:
            raise ValueError(f"its format is {record.format}, and not the manifest's")
        spec = replace(InputSpec(**record.settings["input"]), guessed=record.guessed)
        names = record.settings.get("labels")
        labels = Labels(names, record.aliases) if names else None
    _refuse_changed_settings(manifest, record.settings, spec)
    tensors: dict[str, Tensor] = {}
    for path in (weights, folder / CONSTANTS):
        with as_model_error(f"{path} is missing, cut short or not safetensors", _ADVICE):
            tensors |= safetensors.read(path).tensors
    if tensors_digest(tensors) != record.tensors_sha256:
        raise ModelError(f"The weights in {folder} differ from those that were saved. {_ADVICE}")
    with as_model_error(f"Cannot build and run the network in {folder}", _ADVICE):
        network = built(folder, record.program, tensors)
        _refuse_changed_outputs(folder, record.outputs, outputs_of(network, record.settings))
    notes = [Remark.note("Read a saved model, which gives the outputs that were recorded.")]
    notes += map(Remark.warning, record.warnings)
    return ModelParts(network, spec, f"saved:{record.network}", labels, notes)


def built(folder: Path, program: Program, tensors: Mapping[str, Tensor]) -> nn.Module:
    if "steps" in program:
        return SavedNetwork(program, tensors).eval()
    network = read_layers(folder / LAYERS)
    put_tensors(network, program["tensors"], tensors)
    return network.eval()


def _refuse_changed_settings(manifest: Manifest, saved: Mapping[str, Any], spec: InputSpec) -> None:
    pairs = {key: (saved.get(key), getattr(manifest, key)) for key in _FIXED_KEYS}
    pairs["adapter"] = None, manifest.adapter
    if not spec.guessed:
        given = adjusted(spec, manifest.input)
        keys = [key for key in vars(spec) if key not in _DECODING_KEYS]
        pairs |= {key: (getattr(spec, key), getattr(given, key)) for key in keys}
        pairs = {"transform": (None, manifest.transform), **pairs}
    for key, (then, now) in pairs.items():
        if then != now:
            raise ModelError(
                f"The model's {key} was {then!r} when it was saved and is {now!r} now, so its "
                "outputs would differ from the recorded ones. Undo that, or save the model anew."
            )


def _refuse_changed_outputs(
    folder: Path, recorded: list[dict[str, list[float]]], found: list[dict[str, list[float]]]
) -> None:
    for then, now in zip(recorded, found, strict=True):
        for name, values in then.items():
            allowed = _TOLERANCE * np.abs(np.nan_to_num(values, posinf=0, neginf=0)).max(initial=0)
            own = now.get(name, [])
            if len(own) != len(values) or not np.allclose(own, values, 0, allowed, equal_nan=True):
                raise ModelError(
                    f"The outputs of the model in {folder} differ from those that were recorded. "
                    "Its files have changed, or a library computes otherwise here. "
                    f"{_ADVICE}"
                )
