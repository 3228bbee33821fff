"""Attaches true classes and label volumes to a batch of scans or clips."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradsight.app.datasets.annotations import annotate
from gradsight.app.datasets.archive import annotation_files
from gradsight.app.datasets.boxes.pairing import paired, shared_folders
from gradsight.app.datasets.boxes.pictures import is_named_a_mask
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.entries import is_archive
from gradsight.app.datasets.files import AnnotationFile, Listing
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.label_volume import LabelVolume
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.names import some_named
from gradsight.app.datasets.sources import Annotations
from gradsight.app.datasets.volumes.stacking import stacked
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import reporting_damage
from gradsight.app.imaging.volumes.files import from_extra, is_nifti
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

_NIFTI_NAME = re.compile(r"\.nii(\.gz)?\Z", re.IGNORECASE)


def volumes_among(
    items: Sequence[Item], true_classes: Labels | None, max_bytes: int
) -> tuple[list[Item], list[AnnotationFile]]:
    """Split a batch into its volumes, and the NIfTI files whose names say that they are labels."""
    wrapper = sum(len(folder) + 1 for folder in shared_folders(item.name for item in items))
    names = {
        item.name
        for item in items
        if _NIFTI_NAME.search(item.name)
        and is_named_a_mask(_uncompressed(item.name[wrapper:]), true_classes or Labels([]))
    }
    if len(names) == len(items):
        names = set()
    files = [
        AnnotationFile(each.name, each.source, max_bytes) for each in items if each.name in names
    ]
    return stacked([item for item in items if item.name not in names], max_bytes), files


def annotate_volumes(
    listing: Listing,
    given: Annotations,
    classes: Labels,
    *,
    labelled: bool,
    inputs: Mapping[str, FurtherInput] = {},
    max_bytes: int,
    max_voxels: int,
) -> tuple[list[Item], list[Remark]]:
    """Do as `annotate` does, where the files may be slices and the objects are label volumes."""
    volumes, files = volumes_among(listing.images, classes if labelled else None, max_bytes)
    listing, classes_alone = replace(listing, images=volumes), replace(given, boxes=())
    items, remarks = annotate(listing, classes_alone, classes, labelled=labelled, inputs=inputs)
    items = [replace(item, boxes=(), drawn_on=None, mask=None) for item in items]
    if files:
        remarks.append(Remark.note(f"Label volumes are not among the images: {some_named(files)}."))
    if given.boxes:
        files = _given_files(given.boxes)
    if not files:
        return items, remarks
    index = NameIndex(dict(enumerate(item.name for item in items)))
    context = Context(index, classes, given.columns, remarks)
    renamed = [replace(file, name=_uncompressed(file.name)) for file in files]
    try:
        pairs = paired(renamed, "label volume", context, given=bool(given.boxes))
    except UserError as error:
        if given.boxes:
            raise
        return items, [*remarks, Remark.warning(f"The label volumes are not used. {error}")]
    for position, file in pairs.items():
        items[position] = replace(items[position], label_volume=_read(file, max_voxels))
    if bare := [item for item in items if item.label_volume is None]:
        context.warn(f"There is no labelled voxel for {some_named(bare)}.")
    return items, remarks


def _given_files(given: Sequence[AnnotationFile]) -> list[AnnotationFile]:
    if len(given) == 1 and is_nifti(data := given[0].read()):
        return list(given)
    if len(given) == 1 and is_archive(data):
        given = annotation_files(data)
    if not (files := [file for file in given if _NIFTI_NAME.search(file.name)]):
        raise UserError(
            "The model takes volumes, which a flat box or mask does not fit; give label volumes "
            "as boxes, in NIfTI files that are named after their scans."
        )
    return files


def _read(file: AnnotationFile, max_voxels: int) -> LabelVolume | None:
    """Read a label volume, or give None if it is empty."""
    nifti = from_extra("gradsight.app.imaging.volumes.nifti")
    try:
        with reporting_damage("label volume"):
            volume = nifti.read_nifti(io.BytesIO(file.read()), max_voxels, []).volume
    except UserError as error:
        raise type(error)(f"The {file.title} cannot be used. {error}") from error
    labels = volume.samples[volume.samples != 0]
    if not (np.all(labels > 0) and np.allclose(labels, labels.round(), atol=0.01)):
        raise UserError(
            f"The {file.title} is no label volume, since its values are not whole numbers from 0 "
            "up; round it, or move it away."
        )
    return LabelVolume.of(volume) if labels.size else None


def _uncompressed(name: str) -> str:
    return _NIFTI_NAME.sub(".nii", name)
