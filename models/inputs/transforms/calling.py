"""Calling a user's transform, whatever its library, and reading its result as a tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gradsight.models.errors import TransformError, reason

Transform = Callable[..., Any]
Planes = NDArray[np.float32]  #: (C, H, W).

NO_BANDS = (
    "A transform takes a PIL image, which cannot hold bands or a scan. Leave it out, and state "
    "the input's channels, size, resize, value_range, mean and std."
)
_TAKES_PICTURES = (
    "It has to take one PIL image, and return the network's input. If yours takes a tensor, put "
    "torchvision's v2.ToImage() first. If it takes an array, give it numpy.array(image), which is "
    "RGB where OpenCV reads BGR."
)
_RESULT_KEYS = ("pixel_values", "image")  # Those of transformers and of Albumentations.
_MOST_LEADING_CHANNELS = 4  # With more, and a shorter last axis, a result is (H, W, C).


class TransformTrial(NamedTuple):
    picture: Image.Image
    planes: Planes  #: What the transform gave.


@dataclass(frozen=True)
class TransformCall:
    """Gives a transform a picture in Pillow's `mode`."""

    transform: Transform
    mode: str = "RGB"

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)

    @property
    def takes_clips(self) -> bool:
        """Whether it is the preset of one of torchvision's video models."""
        return type(self.transform).__name__ == "VideoClassification"

    def __call__(self, picture: Image.Image) -> Planes:
        try:
            # The conversion copies the picture, which the transform may change in place.
            result = self._result(picture.convert(self.mode))
        except Exception as error:  # The user's code may raise any type.
            raise TransformError(
                f"The transform {self.name} failed on a {picture.width} by {picture.height} image "
                f"({reason(error)}). {_TAKES_PICTURES}"
            ) from error
        return self._planes(result)

    def _result(self, picture: Image.Image) -> Any:
        if type(self.transform).__module__.startswith("albumentations."):
            return self.transform(image=np.array(picture))
        if self.takes_clips:  # It maps (T, C, H, W) to (C, T, H, W), and treats each frame alone.
            frame = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous()
            return self.transform(frame[None])[:, 0]
        # A processor of images and texts holds one for images alone.
        return getattr(self.transform, "image_processor", self.transform)(picture)

    def _planes(self, result: Any) -> Planes:
        if isinstance(result, Mapping):
            result = next((result[key] for key in _RESULT_KEYS if key in result), result)
        if isinstance(result, list) and len(result) == 1:
            result = result[0]
        if isinstance(result, torch.Tensor):
            result = result.detach().cpu().float().numpy()
        if not isinstance(result, np.ndarray):
            raise TransformError(
                f"The transform {self.name} returns a {type(result).__name__}. Make it return the "
                "network's input for one image, as a tensor or an array."
            )
        values = result[0] if result.ndim == 4 and len(result) == 1 else result
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or 0 in values.shape:
            raise TransformError(
                f"The transform {self.name} returns the shape {result.shape}. Make it return one "
                "view of the image, as (C, H, W)."
            )
        if values.shape[2] < min(values.shape[:2]) and values.shape[0] > _MOST_LEADING_CHANNELS:
            values = np.moveaxis(values, -1, 0)
        if len(values) not in (1, 3):
            raise TransformError(
                f"The transform {self.name} gives {len(values)} channels. {NO_BANDS}"
            )
        return np.array(values, np.float32, order="C")
