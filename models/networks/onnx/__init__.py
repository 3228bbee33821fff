"""A model from an ONNX file. Its modules import the `onnx` extra, so they are imported late."""

from importlib.util import find_spec
from pathlib import Path

from gradsight.models.errors import ModelError
from gradsight.models.files.manifest import Manifest
from gradsight.models.parts import ModelParts


def load(path: Path, manifest: Manifest) -> ModelParts:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnx2pytorch"))):
        raise ModelError(f"{path} is an ONNX model. Run pip install 'gradsight[onnx]'.")
    from gradsight.models.networks.onnx.building import build

    return build(path, manifest)
