"""What a user gives as `labels`, `boxes` and `columns`, here or on the way to a server."""

import csv
import gzip
import io
import json
import os
import re
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from gradsight.app.datasets.boxes.coco import as_coco
from gradsight.app.datasets.boxes.yolo import NAME_FILES, is_name_file
from gradsight.app.datasets.files import MAX_TOTAL_BYTES, AnnotationFile, Listing
from gradsight.app.datasets.folder import walk
from gradsight.app.datasets.formats import annotations_among, format_of
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import is_junk, quoted
from gradsight.app.datasets.roles import Columns, parse_columns
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import Permit, find, joined, permit_all
from gradsight.app.stores.sources import RangeSource, read_ahead
from gradsight.models.stores import is_url, redacted

ColumnNames = str | Mapping[str, str | int] | None

_SCAN_SUFFIX = re.compile(r"\.(nii(\.gz)?|npy|dcm|tiff?|zip)\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Annotations:
    """Each of `labels` and `boxes` is one file, which may be an archive, or a folder's files."""

    labels: Sequence[AnnotationFile] = ()
    boxes: Sequence[AnnotationFile] = ()
    columns: Columns = field(default_factory=dict)
    inputs: Sequence[AnnotationFile] = ()  #: One file at most, with the option `inputs`.

    @classmethod
    def at(
        cls,
        labels: str | Path | None,
        boxes: str | Path | None,
        columns: ColumnNames = None,
        permit: Permit = permit_all,
    ) -> "Annotations":
        """Those at paths on this machine or at URLs. No HTTP request can name a path."""
        return cls(_files_at(labels, permit), _files_at(boxes, permit), parse_columns(columns))

    @classmethod
    def of_items(cls, items: Sequence[Item]) -> "Annotations":
        """The files that give these items their own labels, boxes, masks and inputs again."""
        rows = [
            (item.name, "|".join(f"index:{n}" for n in item.truths))
            for item in items
            if item.truth is not None
        ]
        csv.writer(text := io.StringIO()).writerows([("file", "label"), *rows])
        labels = AnnotationFile("labels.csv", text.getvalue().encode())
        boxes = [
            AnnotationFile(f"{_SCAN_SUFFIX.sub('', item.name)}.nii.gz", volume.as_nifti())
            for item in items
            if (volume := item.label_volume)
        ]
        if any(item.boxes for item in items):
            boxes = [AnnotationFile("boxes.json", as_coco(items))]
        values = [{"file": item.name, **item.inputs} for item in items if item.inputs]
        return cls(
            labels=[labels] if rows else [],
            boxes=boxes,
            inputs=[AnnotationFile("inputs.json", json.dumps(values).encode())] if values else [],
        )

    def beside(self, listing: Listing) -> "Annotations":
        """Leave out the `columns` that listing a table of images has already used."""
        if not listing.is_table or self.labels:
            return self
        others = {k: v for k, v in self.columns.items() if k not in ("image", "label")}
        return replace(self, columns=others)

    def as_fields(self) -> dict[str, bytes]:
        """The fields of a request that has them."""
        fields = {"labels": _packed(self.labels), "boxes": _packed(self.boxes)}
        fields["inputs"] = self.inputs[0].read() if self.inputs else b""
        fields["columns"] = json.dumps(dict(self.columns)).encode() if self.columns else b""
        return {name: value for name, value in fields.items() if value}


def _files_at(given: str | Path | None, permit: Permit) -> list[AnnotationFile]:
    if given is None:
        return []
    if is_url(given):
        return _files_in_store(given, permit)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"give a file's path, not a {type(given).__name__}; for labels in memory, give the "
            "images as zip(images, labels)"
        )
    permit(os.fspath(given))
    if (path := Path(given)).is_dir():
        top = path.resolve().name
        walked = [(name, file) for name, file in sorted(walk(path)) if file.is_file()]
        files = annotations_among([AnnotationFile(f"{top}/{name}", file) for name, file in walked])
        if not files:
            raise _no_annotations(str(path))
        folder, has_yolo = path, any(file.suffix == ".txt" for file in files)
    else:
        data = AnnotationFile(path.name, path, MAX_TOTAL_BYTES).read()
        files = [AnnotationFile(path.name, data, MAX_TOTAL_BYTES)]
        folder, has_yolo = path.parent, _is_yolo(files[0])
    return files + (_yolo_names_near(folder, files) if has_yolo else [])


def _files_in_store(url: str, permit: Permit) -> list[AnnotationFile]:
    found = find(url, permit)
    if isinstance(found, StoredFile):
        data = AnnotationFile(found.name, RangeSource.whole(found), MAX_TOTAL_BYTES).read()
        files = [AnnotationFile(found.name, data, MAX_TOTAL_BYTES)]
        folder, has_yolo = url.rpartition("/")[0], _is_yolo(files[0])
    else:
        folder = url.rstrip("/")
        top = redacted(folder).rpartition("/")[2]
        named = {f"{top}/{name}": file for name, file in found.items() if not is_junk(name)}
        files = annotations_among(
            [AnnotationFile(name, RangeSource.whole(file)) for name, file in named.items()]
        )
        if not files:
            raise _no_annotations(redacted(url))
        read_ahead(file.content for file in files)
        has_yolo = any(file.suffix == ".txt" for file in files)
    if has_yolo and not any(map(is_name_file, files)):
        files += _yolo_names_in_store(folder, permit)
    return files


def _no_annotations(folder: str) -> UserError:
    return UserError(f"The folder {quoted(folder)} has no table, COCO, Pascal VOC, YOLO or mask.")


def _yolo_names_in_store(folder: str, permit: Permit) -> list[AnnotationFile]:
    """Look where `_yolo_names_near` does, for the usual names alone."""
    places = dict.fromkeys(folder.rsplit("/", levels)[0] for levels in range(3))
    for place, name in product(filter(is_url, places), NAME_FILES):
        with suppress(UserError, OSError):
            permit(url := joined(place, name))
            return [AnnotationFile(name, RangeSource.whole(StoredFile.at(url)))]
    return []


def _is_yolo(file: AnnotationFile) -> bool:
    return file.suffix == ".txt" and format_of(file) == "YOLO"


def _yolo_names_near(folder: Path, known: list[AnnotationFile]) -> list[AnnotationFile]:
    """`data.yaml` lies at the top of a data set, as far as two levels above `labels/val`."""
    folder = folder.absolute()
    listed = {file.name.rpartition("/")[2] for file in known}
    for place in (folder, *folder.parents[:2]):
        usual = [place / name for name in NAME_FILES if (place / name).is_file()][:1]
        paths = dict.fromkeys([*usual, *sorted(place.glob("*.y*ml"))])
        files = (AnnotationFile(path.name, path) for path in paths if path.is_file())
        if found := list(filter(is_name_file, files)):
            return [file for file in found if file.name not in listed]
    return []


def _packed(files: Sequence[AnnotationFile]) -> bytes:
    """A field has no file name, so files whose names tell their images go in an archive."""
    if len(files) == 1:
        [only] = files
        if not (only.suffix in (".xml", ".cls") or has_image_suffix(only.name) or _is_yolo(only)):
            return only.read()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for file in files:
            entry = tarfile.TarInfo(file.name)
            entry.size = len(data := file.read())
            archive.addfile(entry, io.BytesIO(data))
    return gzip.compress(packed.getvalue(), 1, mtime=0) if files else b""
