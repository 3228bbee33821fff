"""Stacking a DICOM series by its slices' positions. Importing this module needs the extra."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from gradsight.app.errors import UserError
from gradsight.app.imaging.dicom import has_pixels, parse, stored_frame
from gradsight.app.imaging.dicom_display import DicomFrame, frame_settings, numbers
from gradsight.app.imaging.volumes.files import ScanFile, admit
from gradsight.app.imaging.volumes.nifti import placement_at
from gradsight.models.errors import some
from gradsight.models.inputs.voxel_grid import Volume

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MOST_DRIFT = 0.1  # Of the gap between slices. Positions are rounded as they are written.
_SAME_PLANE = 1e-3  # On direction cosines, and on millimetres between pixels.
_LEAST_TILT = 1.0  # Degrees.
_RESAMPLE = "convert it to NIfTI with a tool that resamples it, such as dcm2niix"


@dataclass(frozen=True)
class _Slice:
    dataset: Dataset
    index: int  #: Among its file's frames.

    def numbers(self, group: str, keyword: str) -> list[float]:
        return numbers(frame_settings(self.dataset, group, self.index), keyword)

    def plane(self) -> list[float]:
        """The directions of a row and of a column, and the gaps between rows and columns."""
        directions = self.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
        return directions + self.numbers("PixelMeasuresSequence", "PixelSpacing")

    def position(self) -> list[float]:
        return self.numbers("PlanePositionSequence", "ImagePositionPatient")

    def values(self, warnings: list[str]) -> NDArray[Any]:
        """Give (rows, columns, channels), in the modality's units."""
        stored = stored_frame(self.dataset, self.index)
        frame = DicomFrame(stored, self.dataset, warnings, self.index)
        is_palette = self.dataset.PhotometricInterpretation == "PALETTE COLOR"
        return np.atleast_3d(frame.palette_colors() if is_palette else frame.values)


def read_series(
    files: Iterable[bytes], count: int, max_voxels: int, warnings: list[str]
) -> ScanFile:
    """Stack `count` files of one series, or one file's frames, as (slices, rows, columns)."""
    datasets = _images(files, count, max_voxels, warnings)
    slices = [_Slice(each, n) for each in datasets for n in range(_frame_count(each))]
    if len(slices) == 1:
        raise UserError(
            "This is one DICOM slice, and the model takes volumes; give the series' folder, or a "
            "zip of it."
        )
    if len({(each.Rows, each.Columns) for each in datasets}) > 1:
        raise UserError("The series' slices differ in size, so they are no volume.")
    if datasets[0].PhotometricInterpretation == "MONOCHROME1":
        warnings.append("The series is MONOCHROME1; its values were not inverted, as viewers do.")
    is_cine = len(datasets) == 1 and "PerFrameFunctionalGroupsSequence" not in datasets[0]
    if is_cine or (len(datasets) == 1 and not slices[0].position()):
        return ScanFile(Volume(_stacked(slices, warnings)))
    slices, affine = _in_order(slices, warnings)
    spacing = tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
    volume = Volume(_stacked(slices, warnings), spacing, affine)
    return ScanFile(volume, placement_at(volume.shape, affine))


def is_image(dataset: Dataset) -> bool:
    """Tell a slice, even one that is cut short, from an index or a report."""
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    return "Rows" in dataset or "Image Storage" in getattr(kind, "name", "")


def _images(
    files: Iterable[bytes], count: int, max_voxels: int, warnings: list[str]
) -> list[Dataset]:
    """Parse the files that are slices of the series. The first tells how large it is."""
    datasets: list[Dataset] = []
    frames = 0
    for dataset in filter(is_image, map(parse, files)):
        if not has_pixels(dataset):
            raise UserError("A slice of the series is cut short; copy or export it again.")
        if "LOCALIZER" in (dataset.get("ImageType") or ()):
            warnings.append("A localizer image was left out of the series.")
            continue
        frames += _frame_count(dataset)
        if not datasets or frames > count:
            channels = int(dataset.get("SamplesPerPixel") or 1)
            admit((max(frames, count), dataset.Rows, dataset.Columns * channels), max_voxels)
        datasets.append(dataset)
    if not datasets:
        raise UserError("The DICOM files hold no slices, only reports, indexes or localizers.")
    names = {each.get("SeriesInstanceUID"): each.get("SeriesDescription") for each in datasets}
    if len(names) > 1:
        examples = some(repr(str(name or uid)[:64]) for uid, name in names.items())
        raise UserError(
            f"The files are of {len(names)} series ({examples}); give one of them, or give them "
            "all as a batch."
        )
    return datasets


def _frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _in_order(
    slices: Sequence[_Slice], warnings: list[str]
) -> tuple[list[_Slice], NDArray[np.float64]]:
    """Sort the slices along their normal. Give them, and the affine of their voxels in RAS."""
    planes, places = [each.plane() for each in slices], [each.position() for each in slices]
    if any(len(plane) != 8 for plane in planes) or any(len(place) != 3 for place in places):
        raise UserError(
            "A slice has no ImagePositionPatient, ImageOrientationPatient or PixelSpacing, so the "
            "series cannot be put in order."
        )
    if np.ptp(planes, axis=0).max() > _SAME_PLANE:
        raise UserError("The series' slices differ in direction or spacing, so they are no volume.")
    along_row, along_column, (row_gap, column_gap) = np.split(np.array(planes[0]), [3, 6])
    normal = np.cross(along_row, along_column)
    if not (np.linalg.norm(normal) > 0.9 and min(row_gap, column_gap) > 0):
        raise UserError("The series' ImageOrientationPatient or PixelSpacing gives no plane.")
    order = np.argsort(np.array(places) @ normal)
    positions = np.array(places)[order]
    step = _even_step(positions, normal)
    tilt = np.degrees(np.arccos(np.minimum(step @ normal / np.linalg.norm(step), 1)))
    if tilt > _LEAST_TILT:
        warnings.append(f"The gantry is tilted by {tilt:.0f} degrees, which was not corrected.")
    affine = np.eye(4)
    affine[:3] = np.transpose([step, along_column * row_gap, along_row * column_gap, positions[0]])
    return [slices[n] for n in order], _LPS_TO_RAS @ affine


def _even_step(positions: NDArray[np.float64], normal: NDArray[Any]) -> NDArray[np.float64]:
    """Give the step from each slice to the next, or refuse slices that have no one step."""
    gaps = np.diff(positions @ normal)
    if not gaps.min() > _SAME_PLANE:
        raise UserError(
            "Several slices of the series lie in one place, as copies, echoes or times do; give "
            "one volume's slices, or a NIfTI file that has the others as its channels."
        )
    step: NDArray[np.float64] = (positions[-1] - positions[0]) / len(gaps)
    even = positions[0] + np.arange(len(positions))[:, None] * step
    if np.linalg.norm(positions - even, axis=1).max() > _MOST_DRIFT * gaps.mean():
        raise UserError(
            f"The series' slices are not evenly spaced ({gaps.min():.3g} to {gaps.max():.3g} mm "
            f"apart); add any that are missing, or {_RESAMPLE}."
        )
    return step


def _stacked(slices: Sequence[_Slice], warnings: list[str]) -> NDArray[Any]:
    """Give (channels, slices, rows, columns), in bytes if the values are, and else in floats."""
    first = slices[0].values(warnings)
    stack = np.empty((len(slices), *first.shape), np.uint8 if first.dtype == np.uint8 else "f4")
    for place, each in enumerate(slices):
        values = each.values(warnings)
        if values.dtype != np.uint8:  # Each slice has a rescale of its own.
            stack = stack.astype(np.float32, copy=False)
        stack[place] = values
    return np.moveaxis(stack, 3, 0)
