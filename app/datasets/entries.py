"""Lists the entries of zip and tar archives in one form, reading each archive once, in order."""

import gzip
import io
import stat
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal, cast

import chardetng_py

from gradsight.app.datasets.names import presentable
from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.models.stores import StoreError

CHUNK_BYTES = 2**20

_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800
_GZIP = b"\x1f\x8b"
_ZIP_RECORD = b"PK\x01\x02"


class DamagedEntryError(UserError):
    """An entry that cannot be read, in an archive whose other entries can."""


@dataclass(frozen=True)
class Entry:
    """One member of an archive.

    `chunks` yields at most `size` bytes, and works only until the next entry is requested.

    A "link" is anything that is neither a file nor a folder.
    """

    name: str
    kind: Literal["file", "folder", "link"]
    size: int
    chunks: Callable[[], Generator[bytes]]
    offset: int | None = None  #: Where its bytes lie as they are, which only a plain tar's do.


def entries(
    archive: Path | io.BufferedIOBase, *, max_entries: int, max_bytes: int
) -> Generator[Entry]:
    """The entries of a zip, tar or tar.gz file. The limits bound the work on its headers."""
    opened = archive.open("rb") if isinstance(archive, Path) else archive
    with opened as file, _reporting_damage():
        head = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if head[257:262] == b"ustar":
            yield from _tar_entries(_BoundedReader(file, 4 * CHUNK_BYTES), is_plain=True)
        elif head.startswith(b"PK"):
            yield from _zip_entries(_BoundedReader(file, 4 * CHUNK_BYTES + 256 * max_entries))
        elif head.startswith(_GZIP):
            with gzip.GzipFile(fileobj=file) as inflated:
                max_offset = max_bytes + 2048 * max_entries
                yield from _tar_entries(_BoundedReader(inflated, 4 * CHUNK_BYTES, max_offset))
        else:
            raise UnsupportedFormatError(
                "The archive is not a zip, tar or tar.gz file; pack the images as one of those."
            )


def is_archive(data: bytes) -> bool:
    """Whether a file is a zip, tar or tar.gz. A workbook is a zip too, but does not count."""
    if data.startswith(b"PK\x03\x04"):
        is_workbook = b"[Content_Types].xml" in data or b"opendocument" in data[:100]
        return zipfile.is_zipfile(io.BytesIO(data)) and not is_workbook
    return data.startswith(_GZIP) or (
        data[257:263] in (b"ustar\0", b"ustar ") and b"\0" in data[:257]
    )


def has_quick_listing(archive: Path) -> bool:
    """Whether the archive can be listed without reading its files, which a gzip stream cannot."""
    with archive.open("rb") as file:
        return not file.read(len(_GZIP)).startswith(_GZIP)


class _BoundedReader(io.RawIOBase):
    """A file that refuses huge reads.

    zipfile takes in its directory, and tarfile a long name, at whatever size the archive claims.
    """

    def __init__(
        self, file: io.BufferedIOBase, max_read: int, max_offset: float = float("inf")
    ) -> None:
        self._file, self._max_read, self._max_offset = file, max_read, max_offset
        self.last_read = b""
        self._read_so_far: int | None = None

    @contextmanager
    def as_one_read(self) -> Iterator[None]:
        """Limit the block's reads together. Newer Pythons read a long name in pieces."""
        self._read_so_far = 0
        try:
            yield
        finally:
            self._read_so_far = None

    def read(self, size: int = -1, /) -> bytes:
        if self._read_so_far is not None:
            self._read_so_far += size
        if (self._read_so_far or size) > self._max_read:
            raise TooLargeError("The archive's list of files is too long; pack only the images.")
        if self.tell() > self._max_offset:
            raise TooLargeError(
                "The archive's headers and padding unpack past GRADSIGHT_MAX_UNPACKED_BYTES; "
                "pack the images again."
            )
        self.last_read = self._file.read(size)
        return self.last_read

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True


def _tar_entries(file: _BoundedReader, *, is_plain: bool = False) -> Iterator[Entry]:
    def next_member() -> tarfile.TarInfo | None:
        with file.as_one_read():
            return tar.next()

    with file.as_one_read():  # Opening reads the first header.
        tar = tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8")
    with tar:
        while member := next_member():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            if member.size < 0:
                raise tarfile.ReadError("negative size")
            chunks = partial(_tar_chunks, tar, member)
            if member.isfile():
                offset = member.offset_data if is_plain and not member.issparse() else None
                yield Entry(member.name, "file", member.size, chunks, offset)
            else:
                yield Entry(member.name, "folder" if member.isdir() else "link", 0, chunks)
    # tarfile takes a damaged or missing header for the end, which would lose images silently.
    if file.last_read != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end-of-archive mark")
    while rest := file.read(CHUNK_BYTES):  # Read to the end, so that gzip verifies its checksum.
        if rest.strip(b"\0"):
            raise tarfile.ReadError("data after the end-of-archive mark")


def _tar_chunks(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Generator[bytes]:
    with _reporting_damage(), cast(IO[bytes], tar.extractfile(member)) as content:
        yield from iter(partial(content.read, CHUNK_BYTES), b"")


def _zip_entries(file: _BoundedReader) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            # zipfile never counts the directory's records, so one with a damaged length can
            # swallow those after it.
            if _ZIP_RECORD in info.comment + info.orig_filename.encode():
                raise zipfile.BadZipFile("its list of files overlaps itself")
            name, chunks = _zip_name(info), partial(_zip_chunks, archive, info)
            if stat.S_ISLNK(info.external_attr >> 16):
                yield Entry(name, "link", 0, chunks)
            elif name.endswith(("/", "\\")):
                yield Entry(name, "folder", 0, chunks)
            else:
                yield Entry(name, "file", info.file_size, chunks)


def _zip_chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Generator[bytes]:
    if info.flag_bits & _ZIP_ENCRYPTED:
        raise UnsupportedFormatError("The archive has a password; pack it again without one.")
    # zipfile cannot read Deflate64, and inflates bzip2 and LZMA with no bound on memory.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = "Deflate64" if info.compress_type == 9 else f"method {info.compress_type}"
        raise UnsupportedFormatError(
            f"The zip file is compressed with {method}, which is not read; "
            "pack it with plain Deflate, or with `tar -cf images.tar FOLDER`."
        )
    with _reporting_damage(DamagedEntryError), archive.open(info) as content:
        yield from iter(partial(content.read, CHUNK_BYTES), b"")


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Give an entry's name. Unless it says so, it is macOS's UTF-8 or Windows' code page 437."""
    if info.flag_bits & _ZIP_UTF8 or info.filename != info.orig_filename:  # zipfile has read it.
        return info.filename
    raw = info.filename.encode("cp437")
    return raw.decode() if chardetng_py.detect(raw, allow_utf8=True) == "UTF-8" else info.filename


@contextmanager
def _reporting_damage(failure: type[UserError] = UserError) -> Iterator[None]:
    """Turn any error into `failure`: zipfile, tarfile and gzip raise a dozen types on damage."""
    try:
        yield
    except (UserError, StoreError):
        raise
    except Exception as error:
        cause = presentable(str(error)[:100]) or type(error).__name__
        raise failure(
            f"The archive is damaged or cut short ({cause}); pack or upload it again."
        ) from error
