"""`model.json`: what a saved folder's network is, and what it did when it was saved."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gradsight.explain.backend.further import WithInputs
from gradsight.explain.state import evaluating
from gradsight.models.inputs.preprocessing import preprocess_sample
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.transforms.pictures import texture
from gradsight.models.outputs.further import as_further
from gradsight.models.outputs.parts import parts_of
from gradsight.models.outputs.trial import Reading
from gradsight.models.saved.network import Program

MANIFEST, RECORD, LAYERS = "model.toml", "model.json", "layers.pt"
WEIGHTS, CONSTANTS = "model.safetensors", "constants.safetensors"
SAVED_FILES = (MANIFEST, RECORD, LAYERS, WEIGHTS, CONSTANTS)

_LARGEST_RECORD = 64 << 20
_PICTURE_SIZES = ((301, 244), (258, 333))
_RECORDED_VALUES = 128  # Of each part of each output.
_RECORDED_SCORES = 3


@dataclass(frozen=True)
class SavedRecord:
    format: int
    network: str  #: The name of its class.
    program: Program  #: It has only `tensors` if the layers are in a file of their own.
    settings: dict[str, Any]  #: The manifest, as it was written.
    guessed: bool  #: Whether the preprocessing was a guess.
    aliases: list[list[str]]
    warnings: list[str]
    outputs: list[dict[str, list[float]]]
    tensors_sha256: str
    #: The SHA-256 of each other file, so that a later save knows which ones it may replace.
    files: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > _LARGEST_RECORD:
            raise ValueError(f"it is larger than {_LARGEST_RECORD >> 20} MB")
        return cls(**json.loads(path.read_bytes()))

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self), default=lambda number: number.item()), "utf-8")


def outputs_of(network: nn.Module, settings: Mapping[str, Any]) -> list[dict[str, list[float]]]:
    """Sample the network's outputs for seeded pictures, which are prepared as `settings` say."""
    spec, reading = InputSpec(**settings["input"]), Reading(settings["channels_last"])
    if "inputs" in settings:
        network = WithInputs(network, as_further(settings["inputs"], spec))
    found = []
    for size in _PICTURE_SIZES[: 1 if spec.varies else None]:
        with evaluating(network), torch.no_grad():
            parts = parts_of(reading.call(network, preprocess_sample(texture(size), spec)[None]))
        if "0.scores" in parts:  # Near ties among the other detections may fall either way.
            parts = {"0.scores": parts["0.scores"][:_RECORDED_SCORES]}
        found.append({name: _sample(x) for name, x in parts.items() if x.is_floating_point()})
    return found


def _sample(part: Tensor) -> list[float]:
    values = part.flatten()
    places = np.linspace(0, len(values) - 1, min(len(values), _RECORDED_VALUES)).astype(np.int64)
    return values[torch.from_numpy(places)].tolist()


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
