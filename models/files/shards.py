"""Weights that are split among several files, as accelerate and transformers save large ones."""

import json
import re
from pathlib import Path, PurePath

from gradsight.models.errors import ModelError, as_model_error, shorten, some
from gradsight.models.files.formats import Checkpoint, read_checkpoint

_INDEX_SUFFIX = ".index.json"
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
_COPY_AGAIN = "Copy or download the whole folder again."


def is_sharded(path: Path) -> bool:
    """Tell by its name whether a file is an index of shards, or one of them."""
    return path.name.endswith(_INDEX_SUFFIX) or _SHARD.fullmatch(path.name) is not None


def shard_names(path: Path) -> list[str]:
    """Name the files that an index lists, or a shard and the others that are numbered with it."""
    if shard := _SHARD.fullmatch(path.name):
        stem, count, suffix = shard.groups()
        numbers = range(1, int(count) + 1)
        return [f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers]
    with as_model_error(f"Cannot read {path} as an index of shards", _COPY_AGAIN):
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        outside = [n for n in names if PurePath(n).is_absolute() or ".." in PurePath(n).parts]
    if outside:
        raise ModelError(
            f"{path} names a shard outside its folder ({shorten(outside[0])}). Put it beside it."
        )
    return names


def files_of(path: Path) -> list[Path]:
    """List the files that hold the weights which `path` stands for, and require them all."""
    if not is_sharded(path):
        return [path]
    files = [path.parent / name for name in shard_names(path)]
    if absent := [file.name for file in files if not file.is_file()]:
        raise ModelError(f"{path.parent} lacks shards ({some(absent, 3)}). {_COPY_AGAIN}")
    if not files:
        raise ModelError(f"{path} lists no shards. {_COPY_AGAIN}")
    return files


def read_joined(files: list[Path]) -> Checkpoint:
    whole = Checkpoint({})
    for file in files:
        tensors = read_checkpoint(file).tensors
        if repeated := sorted(tensors.keys() & whole.tensors.keys()):
            raise ModelError(
                f"{file} holds weights that another shard has too ({some(repeated, 3)}), so the "
                f"shards are of different saves. {_COPY_AGAIN}"
            )
        whole.tensors |= tensors
    return whole
