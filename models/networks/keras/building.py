"""The steps from a Keras file to a torch network that gives Keras's own outputs.

Keras loads the file in a process of its own and traces it to ONNX. So this process's Keras keeps
its backend and settings, and the network is plain torch, which can be copied, cast and moved.
"""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from gradsight.models.errors import ModelError, shorten
from gradsight.models.files.manifest import Manifest
from gradsight.models.networks.graph import GraphNetwork
from gradsight.models.networks.graph_input import GraphInput, given_levels
from gradsight.models.networks.keras import configs, files
from gradsight.models.networks.keras.upgrading import upgrade
from gradsight.models.networks.onnx import reading
from gradsight.models.networks.onnx.converting import convert
from gradsight.models.networks.onnx.reference import ReferenceRun
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark

_SECONDS = 600


def build(path: Path, manifest: Manifest) -> ModelParts:
    saved = files.read(path)
    with files.as_damaged(path):
        configs.strip(saved.config)
        configs.refuse_code(path, saved.config)
        upgrade(path, saved.config, saved.version)
        layout = GraphInput.of(path, configs.image_shape(path, saved.config), manifest)
        takes_levels = configs.rescales_levels(saved.config)
    network = _traced(path, saved, layout.shape)
    note = f"Read {path.name} as a Keras model. Its outputs agree with Keras's."
    parts = ModelParts(
        network, layout.spec, notes=[Remark.note(note)], unknown_input=layout.unknown
    )
    if takes_levels:
        return given_levels(parts, manifest, "The model rescales values from 0 to 255 itself")
    return parts


def _traced(path: Path, saved: files.SavedKeras, shape: tuple[int, ...]) -> GraphNetwork:
    with TemporaryDirectory(prefix="gradsight-keras-") as name:
        folder = Path(name)
        _run_keras(path, saved.write_copy(folder), folder, shape)
        model = reading.read(folder / "model.onnx")
        images, *outputs = map(torch.from_numpy, np.load(folder / "reference.npz").values())
    results = dict(zip((each.name for each in model.graph.output), outputs, strict=True))
    try:
        with warnings.catch_warnings(action="ignore"):
            reference = ReferenceRun("Keras", images, results)
            return convert(model, reading.declared_inputs(path, model)[0], reference)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _run_keras(path: Path, copy: Path, folder: Path, shape: tuple[int, ...]) -> None:
    script = Path(__file__).with_name("tracing.py")
    settings = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu", "KERAS_HOME": str(folder)}
    try:
        finished = subprocess.run(
            [sys.executable, "-P", script, copy, folder, *map(str, shape)],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ModelError(f"Keras did not load {path} within {_SECONDS} seconds.") from None
    if finished.returncode:
        lines = finished.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit code {finished.returncode}"
        raise ModelError(
            f"Keras cannot load {path} ({shorten(cause, 300)}). {configs.EXPORT_INSTEAD}"
        )
