"""Finds the images under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from gradsight.app.datasets.files import SIDECAR, AnnotationFile, Listing, is_sidecar
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import JUNK, is_junk, quoted
from gradsight.app.datasets.own_output import without_own_output
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.formats import (
    HEAD_BYTES,
    IMAGE_SIGNATURES,
    IMAGE_SUFFIX,
    READABLE,
    has_image_signature,
    has_image_suffix,
)
from gradsight.app.imaging.sources import FileSource

_NOT_A_FILE = "This is a broken link or not a regular file; replace it with the image."


class NoImagesError(UserError):
    """A folder with no image file in it."""


def list_folder(folder: Path, *, max_images: int | None = None) -> Listing:
    """Every image and sidecar under `folder`, sorted by name, but for Gradsight's own output.

    A file is an image if its suffix or its first bytes say so. Links are followed, since data sets
    are often split by linking to one copy.
    """
    items, sidecars = [], []
    for name, path in walk(folder):
        if has_image_suffix(name):
            items.append(
                Item(name, FileSource(path), error=None if path.is_file() else _NOT_A_FILE)
            )
        elif path.is_file() and _starts_like_an_image(path):
            items.append(Item(name, FileSource(path)))
        elif is_sidecar(name) and path.is_file():
            sidecars.append(AnnotationFile(name, path))
        if max_images is not None and len(items) > max_images:
            raise TooLargeError(
                f"The folder {quoted(str(folder))} holds more than {max_images:,} images; "
                "choose one of its subfolders or split it."
            )
    if not items:
        raise NoImagesError(
            f"The folder {quoted(str(folder))} holds no images; add {READABLE} files."
        )
    items.sort(key=lambda item: (item.name, item.file))
    return without_own_output(Listing(items, sorted(sidecars, key=lambda file: file.name)))


def rules_for_page() -> dict[str, object]:
    """Give the patterns by which `list_folder` sorts files, in a form that JavaScript can run."""
    return {
        "junk": JUNK.pattern,
        "image": IMAGE_SUFFIX.pattern,
        "sidecar": SIDECAR.pattern,
        "signature": b"|".join(IMAGE_SIGNATURES.values()).decode(),
        "head_bytes": HEAD_BYTES,
    }


def walk(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file that is not hidden, with its name below `folder`."""
    try:
        yield from _walk(folder, "", frozenset())
    except OSError as error:
        raise UserError(
            f"Cannot read the folder {quoted(str(error.filename))} ({error.strerror}); "
            "check its path and permissions."
        ) from error


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    real = folder.resolve()
    if real in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_junk(entry.name)]
    for entry in entries:
        name, path = prefix + entry.name, folder / entry.name
        if path.is_dir():
            yield from _walk(path, f"{name}/", ancestors | {real})
        else:
            yield name, path


def _starts_like_an_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return has_image_signature(file.read(HEAD_BYTES))
    except OSError:
        # An unreadable file with no suffix may be DICOM. Keep it, so that its result reports the
        # error.
        return not path.suffix
