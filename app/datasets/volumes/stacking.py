"""Finds the files of a batch that make one volume together: a DICOM series, or a clip's frames."""

import errno
import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gradsight.app.datasets.boxes.pairing import shared_folders
from gradsight.app.datasets.folder import walk
from gradsight.app.datasets.items import Item, reading_ahead
from gradsight.app.datasets.names import presentable
from gradsight.app.errors import UnsupportedFormatError, UserError, image_too_large
from gradsight.app.imaging.formats import HEAD_BYTES, identify
from gradsight.app.imaging.readers import OPENERS
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.imaging.stacks import zipped
from gradsight.app.imaging.volumes.files import from_extra
from gradsight.models.stores import StoreError

_NIFTI = (".nii", ".nii.gz")
_FRAMES = "frames"
_NO_SLICE = "no slice"  # A DICOM index or report.


class _Folder(NamedTuple):
    """Both are needed: uploads have no path, and the files of two named folders have no prefix."""

    name: str
    path: Path | None


@dataclass(frozen=True)
class StackSource(Source):
    """The files of one volume, which open as a zip."""

    members: tuple[Item, ...]
    max_bytes: int

    def open(self) -> io.BufferedIOBase:
        files, total = [], 0
        prefix = sum(len(name) + 1 for name in shared_folders(each.name for each in self.members))
        for member in self.members:
            with member.source.open() as file:
                files.append((member.name[prefix:], data := file.read()))
            if (total := total + len(data)) > self.max_bytes:
                raise OSError(errno.EFBIG, str(image_too_large(self.max_bytes)).rstrip("."))
        return io.BytesIO(zipped(files))

    def digest(self) -> bytes:
        parts = (member.name.encode() + member.source.digest() for member in self.members)
        return hashlib.sha256(b"".join(parts)).digest()

    def stamp(self) -> Hashable:
        return tuple(member.source.stamp() for member in self.members)

    @property
    def location(self) -> Path | None:
        first = self.members[0].source.location
        return first and first.parent


def stacked(items: Sequence[Item], max_bytes: int) -> list[Item]:
    """Make one item of each folder's DICOM series, and one of its still pictures.

    It has the folder's name, and the place of its first file. Any other file is a volume by itself.
    """
    groups: dict[tuple[_Folder, str | int], list[Item]] = defaultdict(list)
    items = [_whole(item, max_bytes) for item in items]
    # A NIfTI file is a whole volume, so one in a store is not fetched to find that out.
    unclear = {n: each for n, each in enumerate(items) if not each.name.lower().endswith(_NIFTI)}
    fetched = reading_ahead(list(unclear.values()))
    stacks = dict(zip(unclear, map(_stack_of, fetched), strict=True))
    for position, item in enumerate(items):
        if (stack := stacks.get(position)) != _NO_SLICE:
            groups[_folder_of(item), stack or position].append(item)
    if not groups:
        raise UserError("The DICOM files hold no slices, only reports or indexes.")
    counts = Counter(folder for (folder, _), members in groups.items() if len(members) > 1)
    volumes, numbers = [], Counter[_Folder]()
    for (folder, _), members in groups.items():
        if len(members) == 1:
            volumes += members
            continue
        numbers[folder] += 1
        name = folder.name or (folder.path.resolve().name if folder.path else "") or "volume"
        if counts[folder] > 1:
            name += f"/series-{numbers[folder]}"
        volumes.append(_stack(name, members, max_bytes))
    return volumes


def _whole(item: Item, max_bytes: int) -> Item:
    """Take a folder that is given as one image for the stack of all its files."""
    if not (isinstance(item.source, FileSource) and item.file.is_dir()):
        return item
    members = [Item(name, FileSource(path)) for name, path in sorted(walk(item.file))]
    return replace(item, source=StackSource(tuple(members), max_bytes)) if members else item


def _folder_of(item: Item) -> _Folder:
    location = item.source.location
    name, _, own_name = item.name.rpartition("/")
    # An unpacked or uploaded file lies under a name of ours, in a folder that says nothing of it.
    is_in_place = location is not None and presentable(location.name) == own_name
    return _Folder(name, location.parent if location and is_in_place else None)


def _stack(name: str, members: list[Item], max_bytes: int) -> Item:
    """Make the item of a stack. It has its files' own label, if they all have the same."""
    source = StackSource(tuple(members), max_bytes)
    truths = {member.truths for member in members}
    item = replace(members[0], name=name, source=source)
    return item if len(truths) == 1 else replace(item, truth=None, other_truths=())


def _stack_of(item: Item) -> str | None:
    """Name the stack that a file is a part of. It is None if the file is whole, or unreadable.

    An unreadable file may be a slice, but then its own row fails, and so does a series with a gap.
    """
    if item.error or isinstance(item.source, StackSource):
        return None
    with suppress(OSError), item.source.open() as file:
        kind = identify(file.read(HEAD_BYTES))
        file.seek(0)
        try:
            if kind == "DICOM":
                return _series_of(file)
            if kind in OPENERS and not _has_frames(kind, file):
                return _FRAMES
        except (UnsupportedFormatError, StoreError):
            raise
        except Exception:  # Damaged files raise nearly every type. The item's row will say why.
            return _FRAMES if kind in OPENERS else None
    return None


def _series_of(file: io.BufferedIOBase) -> str | None:
    header = from_extra("gradsight.app.imaging.dicom").parse(file.read())
    if not from_extra("gradsight.app.imaging.volumes.series").is_image(header):
        return _NO_SLICE
    is_whole = int(header.get("NumberOfFrames") or 1) > 1
    return None if is_whole else f"series {header.get('SeriesInstanceUID')}"


def _has_frames(kind: str, file: io.BufferedIOBase) -> bool:
    if kind in ("JPEG", "BMP"):  # A camera's JPEG may hold a preview, which is no frame.
        return False
    if kind == "TIFF":
        with from_extra("tifffile").TiffFile(file, name="stack.tif") as tiff:
            return len(tiff.pages) > 1 or len(tiff.series[0].axes.replace("S", "")) > 2
    return bool(getattr(OPENERS[kind](io.BytesIO(file.read())), "is_animated", False))
