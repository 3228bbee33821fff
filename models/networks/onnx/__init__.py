"""A model from an ONNX file. Its modules import the `onnx` extra, so they are imported late."""

from functools import lru_cache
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


def data_files(path: Path) -> list[Path]:
    """List the files in which an ONNX file keeps its weights. Any other path has none."""
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return []
    found = path.stat()
    return [path.parent / name for name in _locations(path, found.st_mtime_ns, found.st_size)]


@lru_cache
def _locations(path: Path, modified: int, size: int) -> list[str]:
    """A server asks every few seconds, so each version of the file is read once."""
    try:
        import onnx

        from gradsight.models.networks.onnx.reading import LARGEST, external_locations

        return (
            external_locations(onnx.load(path, load_external_data=False)) if size <= LARGEST else []
        )
    except Exception:  # Loading the model says what is wrong with the file, or what is missing.
        return []
