"""Find the adapter that belongs with a model, so that none is passed over in silence."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from gradsight.models.errors import ModelError, some
from gradsight.models.files.formats import read_checkpoint
from gradsight.models.files.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.weights import is_adapter_weight
from gradsight.models.networks.adapters.config import LoraConfig
from gradsight.models.remarks import Remark

PEFT_PREFIX = "base_model.model."
# With bias="all", PEFT saves the bias of a layer that it trained in full under these names too.
_REPEATED_BIAS = re.compile(r"\.(modules_to_save|original_module)\.(.+\.)?bias$")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Adapter:
    """`tensors` is empty for a configuration alone, whose weights are in the checkpoint."""

    config: LoraConfig
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.config.path.parent


def read_adapter(path: Path) -> Adapter:
    """From an adapter's folder, from its weights, or from its configuration alone."""
    if not path.exists():
        raise ModelError(f"There is no adapter {path}. Give the folder that PEFT saved.")
    if path.suffix == ".json" and path.is_file():
        return Adapter(LoraConfig.read(path))
    folder, weights = (path, weights_in(path)) if path.is_dir() else (path.parent, path)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(
            f"The adapter {weights or path} has no {ADAPTER_CONFIG}, which holds its scale. "
            "Put the one that PEFT saved beside it."
        )
    config = LoraConfig.read(folder / ADAPTER_CONFIG)
    tensors = read_checkpoint(weights).tensors if weights else {}
    kept = {key: value for key, value in tensors.items() if not _REPEATED_BIAS.search(key)}
    return Adapter(config, {key.removeprefix(PEFT_PREFIX): value for key, value in kept.items()})


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() or weights_in(folder) is not None


def find(location: Path, manifest: Manifest) -> Adapter | None:
    """The adapter that the manifest names, else the one in the model's folder."""
    if manifest.adapter is not None:
        named = manifest.folder / Path(manifest.adapter).expanduser()
        return read_adapter(named) if manifest.adapter else None
    if location.is_dir():
        return read_adapter(location) if has_adapter(location) else None
    # A folder of checkpoints is not one model: this file may be the base, or already merged.
    if beside := weights_in(location.parent):
        raise ModelError(
            f"{location} has an adapter beside it ({beside.name}). In a manifest, add "
            f'adapter = "{location.parent.absolute().as_posix()}" to merge it, or adapter = "" to '
            "load the checkpoint alone."
        )
    return None


def passed_over(location: Path, manifest: Manifest) -> list[Remark]:
    """A caveat for what looks like an adapter in a model's folder, or beside its checkpoint."""
    if manifest.adapter is not None or (location.is_file() and _is_named_as_adapter(location)):
        return []
    folder = location if location.is_dir() else location.parent
    files = filter(_is_named_as_adapter, folder.glob("*"))
    subfolders = (config.parent for config in folder.glob(f"*/{ADAPTER_CONFIG}"))
    others = sorted({path.name for path in (*files, *subfolders)} - {*ADAPTER_WEIGHTS})
    note = (
        f"The model's folder has adapters that were not merged ({some(others, 3)}). Name one as a "
        'manifest\'s `adapter`, or add adapter = "" for none.'
    )
    return [Remark.warning(note)] if others else []


def _is_named_as_adapter(file: Path) -> bool:
    return file.suffix in _WEIGHT_SUFFIXES and is_adapter_weight(file.stem.replace("-", "_"))
