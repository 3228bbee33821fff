"""`VolumeCanvas`, which is to a scan or a clip what `Canvas` is to a photo."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.imaging.volumes.planes import GrayVolume
from gradsight.app.imaging.volumes.sheets import strongest_slices
from gradsight.explain.geometry import Region
from gradsight.models.inputs.voxel_grid import VoxelGrid


@dataclass(frozen=True)
class VolumeCanvas(GrayVolume):
    placement: bytes | None = None  #: The header of a NIfTI map, if the volume has a place.

    def marked(self, size: object, box: object, pixels: NDArray[np.bool_] | None) -> Self:
        """With `pixels` of the map's grid outlined. No question about a volume has a box."""
        return replace(self, asked=pixels)

    def overlay(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        """Draw the slices or frames that matter most under the map's colours, on one scale."""
        return strongest_slices(self, saliency, signed=signed)

    def heatmap(self, saliency: NDArray[np.float32], *, signed: bool) -> Image.Image:
        """Draw the map alone, in the overlay's layout."""
        return strongest_slices(self, saliency, signed=signed, bare=True)

    def arrays(self) -> dict[str, NDArray[Any] | None]:
        """Give what an archive needs beside `gray` and `asked`, for `from_arrays`."""
        header = None if self.placement is None else np.frombuffer(self.placement, np.uint8)
        return {"frames": self.frames, "nifti_header": header}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], grid: VoxelGrid, region: Region) -> Self:
        header = arrays.get("nifti_header")
        placement = None if header is None else header.tobytes()
        return cls(arrays["photo"], grid, region, arrays.get("frames"), placement=placement)
