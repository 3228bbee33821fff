"""Opening any file that holds a scan or a clip. Its format is told by its content."""

import io
import zipfile
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.errors import UnsupportedFormatError, UserError, image_too_large
from gradsight.app.imaging.formats import HEAD_BYTES, identify
from gradsight.app.imaging.readers import OPENERS
from gradsight.app.imaging.volumes.files import (
    NIFTI_HEAD_BYTES,
    FrameStack,
    ScanFile,
    admit,
    from_extra,
    is_nifti,
)
from gradsight.app.imaging.volumes.frame_order import in_order
from gradsight.models.inputs.voxel_grid import Volume

VOLUME_FORMATS = (
    ".nii or .nii.gz, a DICOM series as a zip or as one file, a zip of frames, an animation, "
    "a TIFF stack or .npy"
)
#: An array does not say which of its axes is which, so that is left to the model's input.
Opened = ScanFile | FrameStack | NDArray[Any]

_MOST_MEMBERS = 100_000
_UNNAMED_AXES = "QQYX"  # As tifffile writes any array of four axes.
_ADVICE = {
    "video": "Extract its frames first. ",
    "NRRD": "Convert it to NIfTI first. ",
    "MetaImage": "Convert it to NIfTI first. ",
}


def open_volume(file: IO[bytes], max_bytes: int, max_voxels: int, warnings: list[str]) -> Opened:
    """Read `file`, which has to stay open for as long as a `FrameStack` is used."""
    kind = identify(head := file.read(NIFTI_HEAD_BYTES))
    file.seek(0)
    if not head:
        raise UserError("The volume's file is empty; check the path or upload it again.")
    if kind in (None, "gzip") and is_nifti(head):
        nifti = from_extra("gradsight.app.imaging.volumes.nifti")
        scan: ScanFile = nifti.read_nifti(file, max_voxels, warnings)
        return scan
    if kind == "DICOM":
        return _series([file.read()], 1, max_voxels, warnings)
    if kind == "zip":
        return _packed(zipfile.ZipFile(file), max_bytes, max_voxels, warnings)
    if kind == "NumPy":
        return _array(file, max_voxels)
    if kind == "TIFF":
        return _tiff_stack(file, max_voxels)
    if kind in OPENERS:
        return _animation(OPENERS[kind](io.BytesIO(file.read())), max_voxels)
    raise UnsupportedFormatError(
        f"The model takes volumes or clips, and the file is {kind or 'of no known kind'}. "
        f"{_ADVICE.get(kind or '', '')}Send {VOLUME_FORMATS}."
    )


def _series(files: Any, count: int, max_voxels: int, warnings: list[str]) -> ScanFile:
    series = from_extra("gradsight.app.imaging.volumes.series")
    scan: ScanFile = series.read_series(files, count, max_voxels, warnings)
    return scan


def _packed(
    archive: zipfile.ZipFile, max_bytes: int, max_voxels: int, warnings: list[str]
) -> Opened:
    """Read a zip's DICOM files as a series, or else its pictures as frames."""
    members = [each for each in archive.infolist() if not _is_hidden(each)]
    if len(members) > _MOST_MEMBERS or sum(each.file_size for each in members) > max_bytes:
        raise image_too_large(max_bytes)
    # zipfile inflates bzip2 and LZMA with no bound on memory.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise UnsupportedFormatError("The zip file is not compressed with Deflate; pack it again.")
    kinds = [identify(_head(archive, each)) for each in members]
    if slices := [each for each, kind in zip(members, kinds, strict=True) if kind == "DICOM"]:
        return _series(map(archive.read, slices), len(slices), max_voxels, warnings)
    pictures = [each.filename for each, kind in zip(members, kinds, strict=True) if kind in OPENERS]
    if len(pictures) < 2:
        raise UserError(
            "The folder or zip holds no DICOM series and no stack of frames. To explain each of "
            "its files, give it as a batch."
        )
    frames = in_order(pictures)

    def opened(index: int) -> Image.Image:
        data = archive.read(frames[index])
        return OPENERS[identify(data) or ""](io.BytesIO(data))

    size = opened(0).size
    admit((len(frames), *size[::-1]), max_voxels)

    def frame(index: int) -> Image.Image:
        if (picture := opened(index)).size != size:
            raise UserError(f"The frames differ in size: {size} and {picture.size}.")
        return picture

    return FrameStack(len(frames), frame)


def _is_hidden(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    return member.is_dir() or any(part.startswith((".", "__MACOSX")) for part in parts)


def _head(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(HEAD_BYTES)


def _array(file: IO[bytes], max_voxels: int) -> NDArray[Any]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = (
        np.lib.format.read_array_header_1_0
        if is_first_version
        else np.lib.format.read_array_header_2_0
    )
    shape, _, kind = read(file)
    if kind.kind not in "buif":
        raise UserError(f"The array's values are {kind.name}; give real numbers.")
    admit(shape, max_voxels)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _tiff_stack(file: IO[bytes], max_voxels: int) -> Opened:
    """Read a TIFF's pages. One that names no axis for its channels is a plain array."""
    with from_extra("tifffile").TiffFile(file, name="stack.tif") as tiff:
        series = tiff.series[0]
        if len(tiff.series) > 1 and all(each.shape == series.shape for each in tiff.series):
            shape, axes = (len(tiff.series), *series.shape), f"Q{series.axes}"
            stacked = tiff.series
        else:
            shape, axes, stacked = series.shape, series.axes, [series]
        channels = [place for place, axis in enumerate(axes) if axis in "CS"]
        is_one_stack = len(axes) - len(channels) == 3 and len(channels) <= 1
        if not is_one_stack and axes != _UNNAMED_AXES:
            raise UserError(
                f"The TIFF's axes are {axes} {shape}, and the model takes volumes or clips; give "
                "one stack of slices or frames."
            )
        admit(shape, max_voxels)
        values = np.stack([each.asarray(maxworkers=1) for each in stacked]).reshape(shape)
    return ScanFile(Volume(np.moveaxis(values, channels[0], 0))) if channels else values


def _animation(image: Any, max_voxels: int) -> FrameStack:
    admit((image.height, image.width), max_voxels)
    if not getattr(image, "is_animated", False):
        raise UserError(
            f"The model takes volumes or clips, and this is one picture. Send {VOLUME_FORMATS}."
        )
    admit((image.n_frames, image.height, image.width), max_voxels)

    def frame(index: int) -> Image.Image:
        image.seek(index)
        picture: Image.Image = image.copy()
        return picture

    return FrameStack(image.n_frames, frame)
