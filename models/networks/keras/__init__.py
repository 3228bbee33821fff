"""A model from a Keras file. Its modules import the `keras` extra, so they are imported late."""

from importlib.util import find_spec
from pathlib import Path

from gradsight.models.errors import ModelError
from gradsight.models.files.manifest import Manifest
from gradsight.models.parts import ModelParts


def load(path: Path, manifest: Manifest) -> ModelParts:
    if not all(map(find_spec, ("keras", "h5py", "onnx", "onnxruntime", "onnx2pytorch"))):
        raise ModelError(f"{path} is a Keras model. Run pip install 'gradsight[keras]'.")
    from gradsight.models.networks.keras.building import build

    return build(path, manifest)
