"""What a NIfTI header, as nibabel reads it, says of a volume's axes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import ModelError
from gradsight.models.inputs.voxel_grid import Volume

SPATIAL_UNIT = 0b111  #: The bits of `xyzt_units` that are not about time.
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # By the codes of metres and of microns.


def is_nifti_image(value: object) -> bool:
    """Tell whether it is nibabel's image of a NIfTI file, without importing nibabel."""
    return hasattr(getattr(value, "header", None), "get_sform")


def volume_of_nifti(header: Any, values: NDArray[Any], warnings: list[str]) -> Volume:
    """Place a file's scaled values by its sform, or else by its qform, as nibabel does."""
    further = [side for side in values.shape[3:] if side > 1]
    if values.ndim < 3 or len(further) > 1:
        raise ModelError(
            f"The NIfTI image's shape is {values.shape}. Give one with three axes, and at most "
            "one more for its channels."
        )
    samples = np.moveaxis(values.reshape(*values.shape[:3], -1), 3, 0)
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & SPATIAL_UNIT, 1.0)
    sform, qform = header.get_sform(coded=True)[0], None
    try:
        qform = header.get_qform(coded=True)[0]
    except ValueError:  # Its quaternion is no rotation, which matters only if it is all there is.
        if sform is None:
            raise ModelError("The NIfTI header's qform is no rotation. Correct it.") from None
    forms = [np.diag([unit, unit, unit, 1]) @ each for each in (sform, qform) if each is not None]
    axes = forms[0][:3, :3] if forms else np.diag(header.get_zooms()[:3]) * unit
    if not np.isfinite(axes).all() or np.linalg.matrix_rank(axes) < 3:
        raise ModelError("The NIfTI header gives its voxels no size. Correct its sform or pixdim.")
    spacing = tuple(np.linalg.norm(axes, axis=0).tolist())
    volume = Volume(samples, spacing, forms[0] if forms else None)
    other = Volume(samples, spacing, forms[-1]).orientation if forms else None
    if other != volume.orientation:
        warnings.append(
            f"The header's sform is {volume.orientation} and its qform {other}; the sform was "
            "followed."
        )
    return volume
