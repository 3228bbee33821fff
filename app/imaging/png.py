"""Writing pictures as PNG, which through Pillow takes longer than decoding and drawing together.

Pillow tries several filters on every row, and compresses with zlib. One filter and ISA-L give a
file of the same size several times as fast. See https://www.w3.org/TR/png-3/.
"""

import struct

import numpy as np
from isal import isal_zlib
from PIL import Image
from PIL.PngImagePlugin import PngInfo

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {"L": 0, "RGB": 2}
_MARK = b"tEXtSoftware\0Gradsight"
_MARK_OFFSET = 37  # After the signature, the header chunk and the next chunk's length.
_UP = 2  # The filter that stores each byte's difference from the one above it.


def png_bytes(picture: Image.Image, *, is_map: bool = True) -> bytes:
    """Encode an 8-bit gray or RGB picture. A map is marked, so that no batch takes it in."""
    return _encoded(picture, [_chunk(_MARK[:4], _MARK[4:])] if is_map else [])


def photo_png(photo: Image.Image, exif: Image.Exif) -> bytes:
    """Encode an 8-bit gray or RGB photo with its colour profile and this EXIF data."""
    metadata = [_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))]
    if profile := photo.info.get("icc_profile"):
        metadata.append(_chunk(b"iCCP", b"ICC Profile\0\0" + isal_zlib.compress(profile)))
    return _encoded(photo, metadata)


def _encoded(picture: Image.Image, metadata: list[bytes]) -> bytes:
    rows = np.asarray(picture).reshape(picture.height, -1)
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", *picture.size, 8, _COLOUR_TYPES[picture.mode], 0, 0, 0)
    pixels = isal_zlib.compress(filtered.tobytes(), 1)
    chunks = [_chunk(b"IHDR", header), *metadata, _chunk(b"IDAT", pixels), _chunk(b"IEND", b"")]
    return b"".join([_SIGNATURE, *chunks])


def mark_as_map(picture: Image.Image) -> Image.Image:
    """Make the picture's own `save` write the mark too, if it is saved as PNG."""
    chunks = PngInfo()
    chunks.add(_MARK[:4], _MARK[4:])
    picture.encoderinfo = {"pnginfo": chunks}
    return picture


def is_marked_as_map(head: bytes) -> bool:
    """Tell from a file's first bytes whether it was written as a map."""
    return head.startswith(_SIGNATURE) and head.startswith(_MARK, _MARK_OFFSET)


def _chunk(kind: bytes, data: bytes) -> bytes:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(kind))
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)
