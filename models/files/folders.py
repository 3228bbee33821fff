"""Finds the checkpoint in a folder that is not in timm's or transformers' form."""

import shlex
from pathlib import Path

from gradsight.models.errors import ModelError, some
from gradsight.models.files import shards
from gradsight.models.files.hub import main_weights

WEIGHT_SUFFIXES = (
    *(".safetensors", ".pt", ".pth", ".pt2", ".bin", ".ckpt", ".tar"),
    *(".onnx", ".keras", ".h5", ".hdf5"),
)


def checkpoint_in(folder: Path) -> Path:
    """Give the folder's weights if they have a standard name or are its one set of shards."""
    sharded = [file for file in sorted(folder.iterdir()) if shards.is_sharded(file)]
    if found := main_weights(folder):
        return found
    if len({tuple(shards.shard_names(file)) for file in sharded}) == 1:
        return sharded[0]
    for inner in sorted(folder.glob("*/.metadata")):  # accelerate keeps FSDP's in a subfolder.
        if "optim" not in inner.parent.name:
            refuse_foreign(inner.parent)
    choices = [file for file in folder.iterdir() if file.suffix in (*WEIGHT_SUFFIXES, ".toml")]
    choices += [config.parent for config in folder.glob("*/*config.json")]
    if not choices:
        raise ModelError(
            f"{folder} has no config.json and holds no weights. Give a model's folder or a file."
        )
    raise ModelError(
        f"{folder} has no config.json from timm or transformers. Give the checkpoint or the "
        f"manifest inside it ({some(sorted({each.name for each in choices}))})."
    )


def refuse_foreign(path: Path) -> None:
    """Raise for a checkpoint that its own library has to join or convert, or for a part of one."""
    is_part = path.suffix == ".distcp" or path.name in (".metadata", "saved_model.pb")
    folder = path.parent if is_part else path
    if not folder.is_dir():
        return
    quoted = shlex.quote(str(folder))
    if any(folder.glob("*.distcp")):
        raise ModelError(
            f"{folder} is a distributed checkpoint, whose index is a pickle and is not opened. "
            "Join it, and give the new file: python -m torch.distributed.checkpoint.format_utils "
            f"dcp_to_torch {quoted} model.pt"
        )
    if (script := folder / "zero_to_fp32.py").is_file():
        raise ModelError(
            f"{folder} is a DeepSpeed checkpoint, whose weights are split among ranks. Join them, "
            f"and give the new folder: python {shlex.quote(str(script))} {quoted} joined"
        )
    if (folder / "saved_model.pb").is_file():
        raise ModelError(
            f"{folder} is a TensorFlow SavedModel, which needs TensorFlow. Save the Keras model "
            'with model.save("net.keras"), or convert it to ONNX, and give that file.'
        )
    if (folder / "model.weights.h5").is_file() and (folder / "metadata.json").is_file():
        raise ModelError(f"{folder} is an unpacked Keras model. Give the .keras file itself.")
