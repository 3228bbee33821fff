"""Lists a batch that is named by URLs, globs or brace ranges, or that lies in Parquet or shards."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gradsight.app.datasets.files import AnnotationFile, Listing, is_sidecar
from gradsight.app.datasets.names import is_junk, quoted, some, splits_in
from gradsight.app.datasets.own_output import without_own_output
from gradsight.app.datasets.parquet import ParquetTable
from gradsight.app.datasets.parquet_file import metadata_of, require_pyarrow
from gradsight.app.datasets.samples import (
    ListingOptions,
    Sample,
    as_listing,
    failed_item,
)
from gradsight.app.datasets.shards import key_of
from gradsight.app.datasets.stored_archives import list_archive
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.formats import (
    HEAD_BYTES,
    READABLE,
    has_image_signature,
    has_image_suffix,
)
from gradsight.app.imaging.png import is_marked_as_map
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import each_at, expanded, find, is_pattern, unreadable
from gradsight.app.stores.sources import RangeSource
from gradsight.models.remarks import Remark
from gradsight.models.stores import CONNECTIONS, is_url, redacted

Location = str | os.PathLike[str]
_Files = Mapping[str, StoredFile]

_PARQUET = (".parquet", ".parq", ".pq")
_SHARDS = (".tar", ".tar.gz", ".tgz")
_PACKED = (*_PARQUET, *_SHARDS, ".zip")
_NAMED_LIKE_A_MAP = re.compile(r"\.[a-z_]+(-[0-9]+)?\.png$")
_SHARDS_AT_A_TIME = 8
_UNCOMMITTED = re.compile(r"(^|/)_temporary/")  # Spark's tasks write there, some of them twice.
_VERSIONED = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")


def is_packed(location: Location) -> bool:
    """Tell by its name whether it is a Parquet file or an archive."""
    return redacted(os.fspath(location)).lower().endswith(_PACKED)


def needs_listing(location: Location) -> bool:
    """Tell whether it is for `list_location`, unlike a local folder of images or an archive."""
    text = os.fspath(location)
    return is_url(text) or is_pattern(text) or text.lower().endswith(_PARQUET)


def list_location(
    given: Location | Sequence[Location], options: ListingOptions
) -> tuple[Listing, list[Remark]]:
    """Give the images at one or more URLs or paths, and warnings. No image is copied.

    A folder with no images of its own stands for the Parquet files or the shards in it. Where
    several of those are given, one that cannot be read is one failed image.
    """
    locations = [given] if isinstance(given, str | os.PathLike) else given
    warnings: list[Remark] = []
    files, lost = _files([each for one in locations for each in expanded(os.fspath(one))], options)
    listing = _loose(files, options)
    packed = {name: file for name, file in files.items() if is_packed(name)}
    is_named = all(map(is_packed, locations))
    if not is_named:  # A folder's zip may hold anything.
        packed = {name: file for name, file in packed.items() if not name.lower().endswith(".zip")}
    sidecars = [file for file in listing.sidecars if file.name not in packed]
    if packed and listing.images:
        if unread := [quoted(name) for name in packed if not is_sidecar(name)]:
            warnings.append(
                Remark.warning(f"Beside the images, these are not read: {some(unread)}. Name them.")
            )
    elif packed:
        if any(map(_VERSIONED.search, files)):
            raise UserError(
                "This is a Delta or Iceberg table, whose files also hold its deleted and replaced "
                "rows; read it into a DataFrame, or export it as plain Parquet."
            )
        inner = _unpacked(packed, sidecars, options, lost, warnings)
        listing = replace(inner, sidecars=[*inner.sidecars, *sidecars])
        if not is_named and len({split for name in packed for split in splits_in(name)}) > 1:
            warnings.append(
                Remark.warning(
                    "The files are of several splits, which are read as one batch; give a glob, "
                    "such as 'test-*.parquet', for one of them."
                )
            )
    if not listing.images:
        shown = some([redacted(os.fspath(each)) for each in locations])
        problem = f"{shown} holds no images; add {READABLE} files, Parquet files or tar shards."
        raise UserError(next(iter(lost.values()), problem))
    if lost:
        warnings.append(
            Remark.warning(f"Some files cannot be read: {some(list(map(quoted, lost)))}.")
        )
        listing.images.extend(failed_item(name, error) for name, error in lost.items())
    options.check_count(len(listing.images))
    return listing, list(dict.fromkeys(warnings))


def _files(locations: Sequence[str], options: ListingOptions) -> tuple[_Files, dict[str, str]]:
    """Find the files by their names, and give the error of each named one that cannot be read."""
    files, lost = {}, {}
    named = [
        each
        for each in locations
        if (is_packed(each) or has_image_suffix(redacted(each))) and not is_pattern(each)
    ]
    named = named if len(locations) > 1 else []
    for location in named:
        options.permit(location)
    answers = dict(zip(named, each_at(map(_absolute, named)), strict=True))
    images: set[str] = set()

    def count(name: str) -> None:
        if has_image_suffix(name) and _is_data(name):
            images.add(name)
            options.check_count(len(images))

    seen = Counter[str]()
    for location in dict.fromkeys(locations):
        seen[shown := redacted(location)] += 1
        if seen[shown] > 1:  # It differs from an earlier one only in its query.
            shown = f"({seen[shown]}) {shown}"
        found = answers.get(location) or find(_absolute(location), options.permit, count)
        if isinstance(found, OSError):
            lost[shown] = str(unreadable(location, found))
        elif isinstance(found, StoredFile):
            files[shown] = found
        else:  # Several folders may have files of the same name.
            top = f"{_folder_of(location)}/" if len(locations) > 1 else ""
            files |= {top + name: file for name, file in found.items() if _is_data(name)}
    return files, lost


def _is_data(name: str) -> bool:
    return not (is_junk(name) or _UNCOMMITTED.search(name))


def _absolute(location: str) -> str:
    return location if is_url(location) else str(Path(location).absolute())


def _folder_of(location: str) -> str:
    shown = redacted(location)
    if is_pattern(location):
        return re.split(r"[*?\[]", shown)[0].rpartition("/")[0] or "."
    return shown.rstrip("/")


def _loose(files: _Files, options: ListingOptions) -> Listing:
    """Sort files into images and sidecars, as a local folder's are.

    Only where a name leaves it open are a file's first bytes fetched.
    """
    options.check_count(sum(map(has_image_suffix, files)))
    unclear = [
        name
        for name in files
        if _NAMED_LIKE_A_MAP.search(name)
        or not (has_image_suffix(name) or is_sidecar(name) or is_packed(name))
    ]
    with ThreadPoolExecutor(CONNECTIONS, "gradsight listing") as threads:
        heads = dict(zip(unclear, threads.map(_head, (files[n] for n in unclear)), strict=True))
    listing = Listing([])
    for name, file in files.items():
        head = heads.get(name, b"")
        # An unreadable file with no suffix may be DICOM. It is kept, so that its rows say why.
        is_image = not Path(name).suffix if head is None else has_image_signature(head)
        if is_image or has_image_suffix(name):
            listing.images.append(options.stored_item(name, file))
        elif is_sidecar(name):
            listing.sidecars.append(AnnotationFile(name, RangeSource.whole(file)))
    return without_own_output(listing, lambda item: is_marked_as_map(heads.get(item.name) or b""))


def _head(file: StoredFile) -> bytes | None:
    try:
        return file.read(0, min(file.size, HEAD_BYTES), check=False)
    except OSError:
        return None


def _unpacked(
    files: _Files,
    sidecars: Sequence[AnnotationFile],
    options: ListingOptions,
    lost: dict[str, str],
    warnings: list[Remark],
) -> Listing:
    tables = {name: file for name, file in files.items() if name.lower().endswith(_PARQUET)}
    if 0 < len(tables) < len(files):
        raise UserError(
            "There are both Parquet files and archives; give one kind, as with '*.tar'."
        )
    if tables:
        return _rows(tables, sidecars, options, lost, warnings)
    return _shards(files, options, lost)


def _rows(
    files: _Files,
    sidecars: Sequence[AnnotationFile],
    options: ListingOptions,
    lost: dict[str, str],
    warnings: list[Remark],
) -> Listing:
    require_pyarrow()
    samples: list[Sample] = []
    short = _short_names(files)
    for name, file in files.items():
        try:
            options.check_count(len(samples) + metadata_of(file).num_rows)
        except TooLargeError:
            raise
        except (OSError, UserError) as error:
            lost[name] = _cannot_read(name, error)
            continue
        try:
            samples += ParquetTable(short[name], file, options, warnings).samples(sidecars)
        except OSError as error:
            lost[name] = _cannot_read(name, error)
    return as_listing(samples, options, is_table=True)


def _shards(files: _Files, options: ListingOptions, lost: dict[str, str]) -> Listing:
    """Join shards. If two use the same name, every name begins with that of its shard."""
    listings, count = {}, 0
    threads = ThreadPoolExecutor(_SHARDS_AT_A_TIME, "gradsight listing")
    try:
        futures = [threads.submit(list_archive, file, options.limits) for file in files.values()]
        for name, future in zip(files, futures, strict=True):
            try:
                listings[name] = future.result()
            except TooLargeError:
                raise
            except (OSError, UserError) as error:
                lost[name] = _cannot_read(name, error)
            else:
                options.check_count(count := count + len(listings[name].images))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    keys = Counter(
        key for each in listings.values() for key in {key_of(i.name) for i in each.images}
    )
    is_shared = max(keys.values(), default=1) > 1
    sidecars = Counter(file.name for each in listings.values() for file in each.sidecars)
    short, joined = _short_names(listings), Listing([])
    for name, listing in listings.items():
        top = f"{short[name]}/"
        for item in listing.images:
            joined.images.append(replace(item, name=top + item.name) if is_shared else item)
        for file in listing.sidecars:  # Each shard may have its own `labels.csv`.
            is_repeated = is_shared or sidecars[file.name] > 1
            joined.sidecars.append(replace(file, name=top + file.name) if is_repeated else file)
    return joined


def _short_names(names: Collection[str]) -> dict[str, str]:
    """Leave the folder out of these files' names, if they all lie in the same one."""
    is_one_folder = len({name.rpartition("/")[0] for name in names}) == 1
    return {name: name.rpartition("/")[2] if is_one_folder else name for name in names}


def _cannot_read(name: str, error: OSError | UserError) -> str:
    if isinstance(error, OSError):
        return str(unreadable(name, error))
    return f"Cannot read {name}. {error}"
