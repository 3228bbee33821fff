"""Unpacks the images of an archive, within limits and under names of our own."""

import io
import re
import shutil
import uuid
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradsight.app.datasets.entries import DamagedEntryError, Entry, entries, has_quick_listing
from gradsight.app.datasets.files import (
    MAX_FILE_BYTES,
    MAX_TOTAL_BYTES,
    AnnotationFile,
    Listing,
    is_sidecar,
)
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import is_junk, quoted, split_path
from gradsight.app.datasets.own_output import without_own_output
from gradsight.app.errors import TooLargeError, UserError, image_too_large
from gradsight.app.imaging.formats import READABLE, has_image_signature, has_image_suffix
from gradsight.app.imaging.sources import FileSource
from gradsight.app.settings import Settings

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_LONGEST_NAME = 1024
_MAX_ANNOTATION_FILES = 500_000


@dataclass(frozen=True)
class BatchLimits:
    """Limits on an archive."""

    max_images: int
    max_image_bytes: int
    max_unpacked_bytes: int
    count_hint: str  #: What to do about too many images, as the end of a message.

    @property
    def max_entries(self) -> int:
        """Enough entries for each image, a sidecar file, and the hidden files that macOS adds."""
        return 4 * self.max_images + 100_000


def batch_limits(settings: Settings) -> BatchLimits:
    hint = "split it, or raise GRADSIGHT_MAX_EVALUATION_IMAGES"
    return BatchLimits(
        settings.max_evaluation_images, settings.max_image_bytes, settings.max_unpacked_bytes, hint
    )


def unpack(archive: Path, into: Path, *, limits: BatchLimits) -> Listing:
    """Store the images and sidecars of a zip, tar or tar.gz file in a new folder under `into`.

    They keep the archive's order. An image that is too large, or damaged inside a zip, becomes an
    item with an `error` and an empty file. Anything else that is wrong raises a `UserError` and
    leaves nothing behind.
    """
    if not archive.is_file():
        raise UserError(f"There is no file {quoted(str(archive))}; check the archive's path.")
    advice = "split it or raise GRADSIGHT_MAX_UNPACKED_BYTES"
    listed = partial(archive_files, archive, limits.max_entries, limits.max_unpacked_bytes, advice)
    # Where listing is cheap, refuse an archive that is past a limit before writing anything.
    if has_quick_listing(archive):
        _check_count(sum(has_image_suffix(name) for name, _ in listed()), limits)
    folder = into / uuid.uuid4().hex
    folder.mkdir(parents=True)
    found = Listing([])
    try:
        with closing(listed()) as files:
            for name, entry in files:
                path = folder / f"{len(found.images) + len(found.sidecars):06d}"
                if isinstance(stored := _store(entry, name, path, limits), Item):
                    found.images.append(stored)
                    _check_count(len(found.images), limits)
                elif stored:
                    found.sidecars.append(stored)
        if not found.images:
            raise UserError(f"The archive holds no images; pack {READABLE} files.")
        return without_own_output(found)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def annotation_files(archive: bytes) -> list[AnnotationFile]:
    """The files of an archive of labels, boxes or masks, which are small enough for memory."""
    advice = "pack only the labels or boxes of the batch's images"
    opened = io.BytesIO(archive)
    with closing(archive_files(opened, _MAX_ANNOTATION_FILES, MAX_TOTAL_BYTES, advice)) as files:
        return [
            AnnotationFile(name, b"".join(entry.chunks()) if entry.size <= MAX_FILE_BYTES else None)
            for name, entry in files
        ]


def archive_files(
    archive: Path | io.BufferedIOBase, max_entries: int, max_bytes: int, advice: str
) -> Generator[tuple[str, Entry]]:
    """Yield the files that are not hidden, each with its tidied name."""
    unpacked = 0
    with closing(entries(archive, max_entries=max_entries, max_bytes=max_bytes)) as listing:
        for count, entry in enumerate(listing, 1):
            parts = _safe_parts(entry)
            unpacked += entry.size
            if unpacked > max_bytes:
                raise TooLargeError(f"The archive unpacks to over {max_bytes:,} bytes; {advice}.")
            if count > max_entries:
                raise TooLargeError(
                    f"The archive has more than {max_entries:,} entries; leave out other files."
                )
            if entry.kind != "folder" and not any(map(is_junk, parts)):
                yield "/".join(parts), entry


def _check_count(images: int, limits: BatchLimits) -> None:
    if images > limits.max_images:
        raise TooLargeError(
            f"The archive holds more than {limits.max_images:,} images; "
            f"{limits.count_hint.rstrip('.')}."
        )


def _safe_parts(entry: Entry) -> list[str]:
    """Split an entry's name, refusing links and paths that leave the archive.

    Names never reach the file system, but an archive with such entries is not a data set.
    """
    parts = split_path(entry.name)
    if _ABSOLUTE.match(entry.name) or ".." in parts:
        problem = "points outside the archive; pack it again with relative paths"
    elif entry.kind == "link":
        problem = "is a link or a device; pack the files themselves (tar -h --hard-dereference)"
    elif len(entry.name) > _LONGEST_NAME:
        problem = f"has a name of more than {_LONGEST_NAME} characters; shorten it"
    else:
        return parts
    raise UserError(f"The entry {quoted(entry.name)} {problem}.")


def _store(
    entry: Entry, name: str, path: Path, limits: BatchLimits
) -> Item | AnnotationFile | None:
    """Write the entry to `path` if it is an image or a sidecar.

    It is read once only, because going back in a gzip stream means inflating it from the start.
    """
    is_image = has_image_suffix(name) or not is_sidecar(name)
    try:
        with closing(entry.chunks()) as chunks:
            head = next(chunks, b"")
            is_image = has_image_suffix(name) or has_image_signature(head)
            if not (is_image or is_sidecar(name)):
                return None
            if entry.size <= (limits.max_image_bytes if is_image else MAX_FILE_BYTES):
                with path.open("wb") as file:
                    file.write(head)
                    file.writelines(chunks)
                return Item(name, FileSource(path)) if is_image else AnnotationFile(name, path)
        if not is_image:
            return AnnotationFile(name, None)
        error = str(image_too_large(limits.max_image_bytes))
    except DamagedEntryError as damage:
        error = str(damage)
    path.write_bytes(b"")
    return Item(name, FileSource(path), error=error) if is_image else AnnotationFile(name, path)
