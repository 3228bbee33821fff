"""From whatever a call takes as its images to a listing of them."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

from gradsight.app.allowed_urls import as_named, is_allowed
from gradsight.app.calls.backend import Backend
from gradsight.app.datasets import Annotations, Listing, list_folder
from gradsight.app.datasets.archive import BatchLimits, batch_limits
from gradsight.app.datasets.folder import NoImagesError, walk
from gradsight.app.datasets.locations import is_packed, list_location, needs_listing
from gradsight.app.datasets.packed import close_files
from gradsight.app.datasets.roles import INPUT_ROLE
from gradsight.app.datasets.samples import ListingOptions
from gradsight.app.options.analyses import tiled_file_limit
from gradsight.app.settings import Settings
from gradsight.app.stores.single import first_bytes, is_file_object
from gradsight.app.stores.sources import CACHE, stop_reading_ahead
from gradsight.models.labels import Labels
from gradsight.models.stores import is_url, redacted

if TYPE_CHECKING:
    from gradsight.app.datasets.in_memory import Images

_PARQUET_MARK = b"PAR1"


class Locations(list[str]):
    """A command's arguments, each of which may be a folder or a glob as well as an image."""


def limits_for(backend: Backend, *, tiles: bool) -> Settings:
    """Give the settings for a call's files, which may be larger if they are explained in tiles."""
    usual = backend.limits()
    most = tiled_file_limit(usual.max_image_bytes) if tiles else usual.max_image_bytes
    return usual.model_copy(update={"max_image_bytes": most})


@contextmanager
def listed(
    backend: Backend,
    images: "Images | Listing",
    given: Annotations,
    against: Backend | None,
    *,
    tiles: bool = False,
) -> Iterator[tuple[Listing | Path, Annotations, Sequence[str]]]:
    """Give the images or their archive, what is still to annotate them, and any warnings.

    The images can be read until the block ends.
    """
    limits = batch_limits(limits_for(backend, tiles=tiles))
    try:
        with _listed(backend, images, given, against, limits) as (listing, warnings):
            if isinstance(listing, Listing):
                given = given.beside(listing)
            yield listing, given, warnings
    finally:
        stop_reading_ahead()
        close_files()
        CACHE.clear()


@contextmanager
def _listed(
    backend: Backend,
    images: "Images | Listing",
    given: Annotations,
    against: Backend | None,
    limits: BatchLimits,
) -> Iterator[tuple[Listing | Path, Sequence[str]]]:
    def options() -> ListingOptions:
        inputs = {**(against.further_inputs() if against else {}), **backend.further_inputs()}
        if given.labels:  # They replace the images' own, and `columns` is about their file.
            own = {k: v for k, v in given.columns.items() if k.startswith(INPUT_ROLE)}
            return ListingOptions(limits, columns=own, inputs=inputs)
        return ListingOptions(limits, _classes(backend, against), given.columns, inputs=inputs)

    if isinstance(images, Listing):
        yield images, ()
    elif isinstance(images, str | os.PathLike):
        local = None if needs_listing(images) else _local(Path(images), limits.max_images)
        yield (local, ()) if local else list_location(images, options())
    elif isinstance(images, list | tuple) and _are_locations(images):
        yield list_location(images, options())
    elif is_file_object(images):
        with _as_path(images) as path:
            yield list_location(path, options()) if needs_listing(path) else (path, ())
    else:
        from gradsight.app.datasets.in_memory import spooled_listing  # It imports torch.

        with spooled_listing(images, options()) as found:
            yield found


@contextmanager
def _as_path(file: IO[bytes]) -> Iterator[Path]:
    """Copy an open archive or Parquet file, which may be a stream, to a temporary one."""
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        head = first_bytes(file, len(_PARQUET_MARK))
        path = Path(scratch, "images.parquet" if head == _PARQUET_MARK else "archive")
        with path.open("wb") as copy:
            copy.write(head)
            shutil.copyfileobj(file, copy)
        yield path


def left_to_server(backend: Backend, given: Mapping[str, Any]) -> dict[str, str]:
    """Pick the URLs that a server will read for itself, by their keywords, such as `images`.

    Labels and boxes go by URL only along with their images.
    """
    urls: dict[str, str] = {}
    for keywords in (("images", "labels", "boxes"), ("holdout", "holdout_labels")):
        own = {key: url for key in keywords if (url := _allowed_url(backend, given.get(key)))}
        if keywords[0] in own:
            urls |= own
    return urls


def _allowed_url(backend: Backend, given: object) -> str | None:
    url = given[0] if isinstance(given, Locations) and len(given) == 1 else given
    if not is_url(url) or redacted(url) != url:
        return None
    prefixes = backend.allowed_urls()
    return url if is_allowed(as_named(url, prefixes), prefixes) else None


def folder_of_images(folder: Path, max_images: int | None = None) -> Listing | None:
    """List a local folder, or give None if it has Parquet files or shards in place of images."""
    try:
        return list_folder(folder, max_images=max_images)
    except NoImagesError:
        if any(is_packed(name) for name, _ in walk(folder)):
            return None
        raise


def _local(path: Path, max_images: int) -> Listing | Path | None:
    return path if path.is_file() else folder_of_images(path, max_images)


def _are_locations(images: Sequence[object]) -> bool:
    are_packed = (isinstance(each, str | os.PathLike) and is_packed(each) for each in images)
    return isinstance(images, Locations) or (bool(images) and all(are_packed))


def _classes(backend: Backend, against: Backend | None) -> Labels | None:
    classes = backend.true_classes()
    if classes and against and (old := against.true_classes()):
        from gradsight.app.runs.pairs import JointClasses  # It imports torch.

        return JointClasses.of(classes, old).labels
    return classes
