"""Read the named tensors of a checkpoint, whatever wrote it, without running any of its code."""

from pathlib import Path

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.files.formats import mindspore, pickled, safetensors
from gradsight.models.files.formats.checkpoint import DAMAGED, Checkpoint
from gradsight.models.files.formats.detection import Format, detect, is_pickled_yolo
from gradsight.models.files.formats.records import SavedLayer

__all__ = ["Checkpoint", "Format", "SavedLayer", "detect", "is_pickled_yolo", "read_checkpoint"]

_READERS = {
    Format.SAFETENSORS: safetensors.read,
    Format.TORCH: pickled.read,
    Format.CKPT: mindspore.read,
}


def read_checkpoint(path: Path, kind: Format | None = None) -> Checkpoint:
    """Read `path`, whose `kind` is detected unless the caller has done so."""
    kind = kind or detect(path)
    if kind is Format.EXPORTED:
        raise ModelError(
            f"{path} is a torch.export program, and loading one can run code. "
            "If you trust it, give it as the model itself, under a name that ends in .pt2."
        )
    if kind not in _READERS:
        raise ModelError(
            f"{path} is in the {kind} format, whose weights fit no torch module. "
            "Give it as the model itself."
        )
    with as_model_error(f"{path} is a truncated or corrupt {kind} file", DAMAGED):
        checkpoint = _READERS[kind](path)
    if not checkpoint.tensors:
        raise ModelError(f"{path} holds no named tensors. Save the network's state_dict() in it.")
    return checkpoint
