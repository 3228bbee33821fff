"""What the readers of volumes give, and the limit and the extra that they share."""

import importlib
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from gradsight.app.errors import TooLargeError, UnsupportedFormatError
from gradsight.app.imaging.budget import reserve
from gradsight.app.imaging.formats import identify
from gradsight.models.inputs.voxel_grid import Volume

NIFTI_HEAD_BYTES = 8192
AS_GZIP = 31  #: zlib's `wbits` for the largest window, with gzip's header and trailer.
_BYTES_A_VOXEL = 8  # The stored values, and their copy in floating point.


@dataclass(frozen=True)
class ScanFile:
    volume: Volume
    #: A NIfTI-1 header that lays another volume of this shape on it, if it has a place.
    placement: bytes | None = None


@dataclass(frozen=True)
class FrameStack:
    count: int
    open: Callable[[int], Image.Image]  #: Gives the frame at an index, as its file has it.


def is_nifti(head: bytes) -> bool:
    """Tell from its first `NIFTI_HEAD_BYTES` whether a file is .nii or .nii.gz, of any version."""
    if identify(head) == "gzip":
        with suppress(zlib.error):
            head = zlib.decompressobj(AS_GZIP).decompress(head[:NIFTI_HEAD_BYTES], 348)
    return head[344:348] == b"n+1\0" or head[4:8] == b"n+2\0"


def admit(shape: Sequence[int], max_voxels: int) -> None:
    """Refuse a volume from the shape in its header, or else wait until it fits in memory."""
    if math.prod(shape) > max_voxels:
        raise TooLargeError(
            f"The volume is {' x '.join(map(str, shape))} voxels, past the limit of "
            f"{max_voxels:,}; crop it, or raise GRADSIGHT_MAX_VOXELS."
        )
    reserve(math.prod(shape), _BYTES_A_VOXEL)


def from_extra(module: str) -> Any:
    """Import a module that needs the extra for volumes."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedFormatError(
            "NIfTI files, DICOM series and TIFF stacks need an extra: "
            "pip install 'gradsight[volumes]'."
        ) from None
