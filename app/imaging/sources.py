"""Where an image of a batch is kept until it is decoded."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from io import BufferedIOBase, BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from gradsight.app.imaging import arrays
from gradsight.app.imaging.decode import unread_file

_ARRAY_MODES = ("L", "RGB", "RGBA", "I;16")
_STRIP_BYTES = 2**18
_COLOR_METADATA = {"icc_profile", "transparency"}


class Source(ABC):
    """An image that can be read again and again. Reading raises `OSError` if it has gone."""

    @abstractmethod
    def open(self) -> BufferedIOBase:
        """Open it as an ordinary image file."""

    def digest(self) -> bytes:
        """Compute a SHA-256 that changes whenever the content does, in the cheapest way."""
        return self.file_digest()

    def file_digest(self) -> bytes:
        """Compute the SHA-256 of what `open` gives, which a server finds in an upload too."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def stamp(self) -> Hashable:
        """Take a cheap sign of the content's version. It is None if nobody can change it."""
        return None

    @property
    def location(self) -> Path | None:
        """Where the user can find it after the call, if anywhere."""
        return None


@dataclass(frozen=True)
class FileSource(Source):
    path: Path
    is_temporary: bool = False

    def open(self) -> BufferedIOBase:
        return self.path.open("rb")

    def stamp(self) -> Hashable:
        """Read the file's status, whose time also shows a file that was altered and put back."""
        with self.open() as file:
            found = os.fstat(file.fileno())
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    @property
    def location(self) -> Path | None:
        return None if self.is_temporary else self.path


@dataclass(frozen=True)
class SingleUseSource(Source):
    """A file in memory, which is let go of once it has been read."""

    file: BytesIO

    def open(self) -> BufferedIOBase:
        return self.file


@dataclass(frozen=True)
class ArraySource(Source):
    """A photo's pixels in a temporary .npy file. It is encoded only if it is opened, and once."""

    path: Path

    def size(self) -> tuple[int, int]:
        """Read the width and height without the pixels."""
        height, width = np.load(self.path, mmap_mode="r").shape[:2]
        return width, height

    def image(self) -> Image.Image:
        return Image.fromarray(np.load(self.path, mmap_mode="r"))

    def open(self) -> BufferedIOBase:
        encoded = self.path.with_suffix(".png")
        if not encoded.exists():
            draft = self.path.with_suffix(".draft")
            draft.write_bytes(arrays.as_file(self.image()))
            draft.replace(encoded)
        return encoded.open("rb")

    def digest(self) -> bytes:
        return FileSource(self.path).digest()


def spool(image: bytes | Image.Image | arrays.Array, path: Path) -> Source:
    """Move an image from memory to a temporary file, whose name begins with `path`."""
    photo = arrays.as_photo(image)
    if photo is not None and _is_only_pixels(photo):
        source = ArraySource(path.with_suffix(".npy"))
        _save_pixels(photo, source.path)
        return source
    path.write_bytes(arrays.as_file(image))
    return FileSource(path, is_temporary=True)


def _save_pixels(photo: Image.Image, path: Path) -> None:
    """Write what `np.save` would, in strips. A whole array of the pixels would take two copies."""
    width, height = photo.size
    row = np.asarray(photo.crop((0, 0, width, 1)))
    header = {"descr": row.dtype.str, "fortran_order": False, "shape": (height, *row.shape[1:])}
    rows = max(1, _STRIP_BYTES // row.nbytes)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for top in range(0, height, rows):
            file.write(photo.crop((0, top, width, min(top + rows, height))).tobytes())


def _is_only_pixels(image: Image.Image) -> bool:
    """Tell whether an array would hold all that decides how the image looks."""
    if image.mode not in _ARRAY_MODES or 0 in image.size or unread_file(image):
        return False
    return not _COLOR_METADATA & image.info.keys() and arrays.orientation(image) == 1
