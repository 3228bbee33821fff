"""Reading NIfTI files, and the header of a map. Importing this module needs nibabel, an extra."""

from typing import IO, Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.volumeutils import array_from_file
from numpy.typing import NDArray

from gradsight.app.imaging.volumes.files import ScanFile, admit
from gradsight.models.inputs.volumes.nifti import SPATIAL_UNIT, volume_of_nifti

_PLACING_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_LAST_OFFSET = 2**28  # Of the voxels. Seeking in a gzip stream inflates all that lies before.


def read_nifti(file: IO[bytes], max_voxels: int, warnings: list[str]) -> ScanFile:
    """Read a .nii or .nii.gz file, of either version, with its scaling applied."""
    is_compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream: Any = igzip.IGzipFile(fileobj=file, mode="rb") if is_compressed else file
    header = _header(stream.read(Nifti2Header.sizeof_hdr))
    shape, offset = header.get_data_shape(), header.get_data_offset()
    if min(shape, default=0) < 1 or offset > _LAST_OFFSET:
        raise ValueError("its header does not say where its voxels are")
    admit(shape, max_voxels)
    offset = offset or header.single_vox_offset
    values = array_from_file(shape, header.get_data_dtype(), stream, offset, mmap=False)
    stream.read(1)  # gzip verifies its checksum once it reaches the end.
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        values *= slope
        values += intercept
    return ScanFile(volume_of_nifti(header, values, warnings), _placement_like(header))


def placement_at(shape: tuple[int, ...], affine: NDArray[np.float64]) -> bytes:
    """Make the header for (slices, rows, columns) that lie at `affine` in a scanner."""
    header = _map_header(shape)
    header.set_xyzt_units("mm")
    header.set_sform(affine, "scanner")
    # A tilted gantry shears the volume. ITK's viewers then follow the qform, which holds no shear,
    # and they stack the series itself along its slices' normal.
    step, down, across = affine[:3, :3].T
    normal = np.cross(across, down)
    unsheared = affine.copy()
    unsheared[:3, 0] = normal * np.linalg.norm(step) / np.linalg.norm(normal)
    header.set_qform(unsheared, "scanner")
    return bytes(header.binaryblock)


def _header(head: bytes) -> Any:
    kind: Any = Nifti2Header if head.startswith(Nifti2Header.single_magic, 4) else Nifti1Header
    return kind(head[: kind.sizeof_hdr])


def _placement_like(source: Any) -> bytes:
    """Copy both of a file's transforms, since viewers differ in the one that they follow."""
    header = _map_header(source.get_data_shape()[:3])
    for name in _PLACING_FIELDS:
        header[name] = source[name]
    header["pixdim"][:4] = source["pixdim"][:4]
    header["xyzt_units"] = source["xyzt_units"] & SPATIAL_UNIT
    return bytes(header.binaryblock)


def _map_header(shape: tuple[int, ...]) -> Any:
    header: Any = Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.float32)
    header.set_data_offset(Nifti1Header.single_vox_offset)
    header["descrip"] = "Gradsight"
    return header
