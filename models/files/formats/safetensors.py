"""safetensors, including the checksum that MindSpore adds to it."""

import zlib
from pathlib import Path

import torch
from safetensors import safe_open

from gradsight.models.files.formats.checkpoint import Checkpoint


def read(path: Path) -> Checkpoint:
    # A training run may overwrite the file at any moment. If it were memory-mapped, that would
    # change the weights, or kill the process with SIGBUS.
    with safe_open(path, framework="pt", backend="pread") as file:
        expected = (file.metadata() or {}).get("crc_num")
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    if expected is not None and int(expected) != _crc(tensors):
        raise ValueError("its CRC does not match")
    return Checkpoint(tensors, verified=expected is not None)


def _crc(tensors: dict[str, torch.Tensor]) -> int:
    crc = 0
    for name, tensor in tensors.items():
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return crc
