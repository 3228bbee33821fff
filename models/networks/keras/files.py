"""Reading a `.keras` archive or an HDF5 file as data, and writing the copy that Keras loads."""

import json
import shutil
import zipfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.files.formats.checkpoint import DAMAGED

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_LARGEST_CONFIG = 2**26
# An optimiser's state is saved too, and can be twice the 2 GiB of weights that ONNX may hold.
_LARGEST = 6 * 2**30


@dataclass(frozen=True)
class SavedKeras:
    path: Path
    config: dict[str, Any]
    version: str  #: Of the Keras that wrote it.
    is_archive: bool

    def write_copy(self, folder: Path) -> Path:
        """Copy the weights beside `config` as it is now, so that Keras sees nothing unchecked."""
        with as_damaged(self.path):
            if not self.is_archive:
                copy = weights = shutil.copyfile(self.path, folder / "model.h5")
                with h5py.File(copy, "r+") as file:
                    file.attrs["model_config"] = json.dumps(self.config)
            else:
                copy = folder / "model"
                with zipfile.ZipFile(self.path) as archive:
                    weights = Path(archive.extract(_WEIGHTS, copy))
                (copy / _CONFIG).write_text(json.dumps(self.config), encoding="utf-8")
            _check_weights(self.path, weights)
        return copy


def read(path: Path) -> SavedKeras:
    _check_size(path, path.stat().st_size, _LARGEST, "data")
    with as_damaged(path):
        return _read_hdf5(path) if h5py.is_hdf5(path) else _read_archive(path)


def as_damaged(path: Path) -> AbstractContextManager[None]:
    return as_model_error(f"{path} is a truncated or corrupt Keras file", DAMAGED)


def _read_archive(path: Path) -> SavedKeras:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, archive.getinfo(_WEIGHTS).file_size, _LARGEST, "weights")
        for name in (_CONFIG, _METADATA):
            _check_size(path, archive.getinfo(name).file_size, _LARGEST_CONFIG, name)
        version = json.loads(archive.read(_METADATA)).get("keras_version", "3")
        return SavedKeras(path, json.loads(archive.read(_CONFIG)), version, is_archive=True)


def _read_hdf5(path: Path) -> SavedKeras:
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            has_weights = "layer_names" in file.attrs or "layers" in file
            content = (
                "a Keras model's weights without its layers" if has_weights else "no Keras model"
            )
            raise ModelError(
                f"{path} is an HDF5 file that holds {content}. "
                'In Keras, save the whole model with model.save("model.keras").'
            )
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        return SavedKeras(path, json.loads(file.attrs["model_config"]), version, is_archive=False)


def _check_weights(path: Path, weights: Path) -> None:
    """Refuse arrays that are too large, or that HDF5 would fetch from another file."""
    with h5py.File(weights) as file:
        links: dict[str, object] = {}
        file.visititems_links(links.__setitem__)
        items = [file[name] for name, link in links.items() if isinstance(link, h5py.HardLink)]
        arrays = [item for item in items if isinstance(item, h5py.Dataset)]
        if len(items) < len(links) or any(each.external or each.is_virtual for each in arrays):
            raise ModelError(f"{path} links to data elsewhere, which is not read. {DAMAGED}")
        _check_size(path, sum(each.nbytes for each in arrays), _LARGEST, "weights")


def _check_size(path: Path, size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ModelError(
            f"{path} holds {size >> 20:,} MiB of {what}, and the limit is {limit >> 20:,}."
        )
