"""MindSpore's `.ckpt`, read without MindSpore.

The file is one protobuf message, followed by an optional CRC trailer:

    file   { repeated entry = 1 }
    entry  { name = 1, tensor = 2, hash table = 3 }
    tensor { repeated int64 dimensions = 1, dtype = 2, little-endian bytes = 3 }

A protobuf library would skip unknown fields, and so hide damage. This reader refuses them.
"""

import math
import re
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from gradsight.models.errors import ModelError, shorten
from gradsight.models.files.formats.checkpoint import Checkpoint

_DTYPE = re.compile(r"Bool|BFloat16|Float(16|32|64)|U?Int(8|16|32|64)")  # torch has the same names.
_CRC_MARK = b"crc_num"
_CRC_BYTES = 10
_VARINT, _BYTES = 0, 2


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


def read(path: Path) -> Checkpoint:
    message, verified = _without_trailer(memoryview(path.read_bytes()))
    checkpoint = Checkpoint({}, verified=verified)
    # A tensor over 512 MiB is a run of entries, each with the whole shape and part of the bytes.
    for (name, dtype, shape), run in groupby(_entries(message, path), lambda entry: entry[:3]):
        if name in checkpoint.tensors or name in checkpoint.strings:
            raise ValueError(f"{name!r} appears twice")
        data = bytearray().join(entry.data for entry in run)
        if dtype == "str":
            checkpoint.strings[name] = data.decode("utf-32-le").rstrip("\0")
        elif _DTYPE.fullmatch(dtype):
            checkpoint.tensors[name] = _tensor(name, getattr(torch, dtype.lower()), shape, data)
        else:
            raise ModelError(
                f"{path} holds {shorten(name)!r} as {shorten(dtype)!r}, which torch lacks. "
                "Unless the file is damaged, save the weights again as Float32."
            )
    return checkpoint


def _without_trailer(content: memoryview) -> tuple[memoryview, bool]:
    start = -len(_CRC_MARK) - _CRC_BYTES
    if content[start:-_CRC_BYTES] != _CRC_MARK:
        return content, False
    if zlib.crc32(content[:start]) != int.from_bytes(content[-_CRC_BYTES:]):
        raise ValueError("its CRC does not match")
    return content[:start], True


def _entries(message: memoryview, path: Path) -> Iterator[_Entry]:
    for field in _fields(message):
        match field:
            case (1, memoryview() as entry):
                yield _entry(entry, path)
            case _:
                raise ValueError(f"field {field[0]} is not a parameter")


def _entry(message: memoryview, path: Path) -> _Entry:
    match list(_fields(message)):
        case [(1, memoryview() as name), (2, memoryview() as tensor)]:
            return _Entry(str(name, "utf-8"), *_tensor_fields(tensor))
        case [(1, memoryview() as name), (3, memoryview())]:
            raise ModelError(
                f"{path} holds {shorten(str(name, 'utf-8'))!r} as a hash table, which torch lacks. "
                "Unless the file is damaged, save the image classifier's weights alone."
            )
    raise ValueError("a parameter is not a name and a tensor")


def _tensor_fields(message: memoryview) -> tuple[str, tuple[int, ...], memoryview]:
    match list(_fields(message)):
        case [*sizes, (2, memoryview() as dtype), (3, memoryview() as data)]:
            shape = tuple(n for number, n in sizes if number == 1 and isinstance(n, int))
            if len(shape) == len(sizes):
                return str(dtype, "utf-8"), shape, data
    raise ValueError("a tensor is not a shape, a dtype and data")


def _tensor(name: str, dtype: torch.dtype, shape: tuple[int, ...], data: bytearray) -> torch.Tensor:
    if shape == (0,) and data:  # an older spelling of a scalar
        shape = ()
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name!r} has {len(data)} bytes, which does not fit its shape {shape}")
    if dtype is torch.bool and data.translate(None, b"\0\1"):
        raise ValueError(f"{name!r} has a truth value other than 0 and 1")
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number, with its integer or its bytes."""
    while message:
        key, message = _varint(message)
        number, kind = divmod(key, 8)
        value, message = _varint(message)
        if kind == _VARINT:
            yield number, value
        elif kind != _BYTES:
            raise ValueError(f"field {number} has an unknown type")
        elif value > len(message):
            raise ValueError(f"{value - len(message)} bytes are missing")
        else:
            yield number, message[:value]
            message = message[value:]


def _varint(message: memoryview) -> tuple[int, memoryview]:
    value = 0
    for position, byte in enumerate(message[:10]):
        value |= (byte & 0x7F) << (7 * position)
        if byte < 0x80:
            return value, message[position + 1 :]
    raise ValueError("a number does not end")
