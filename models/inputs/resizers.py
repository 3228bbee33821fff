"""Resizing as Pillow, OpenCV, torch and torchvision do it. Each gives other pixels."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from gradsight.models.errors import ModelError
from gradsight.models.inputs.spec import InputSpec

# Pillow's filter tables grow with the reduction, so an image that shrinks by more than twice this
# factor is first reduced with a box filter.
_REDUCING_GAP = 128.0
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # The weights of Pillow's conversion to gray.
_TORCHVISION_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
_OPENCV_FLAGS = {
    "nearest": "INTER_NEAREST",
    "box": "INTER_AREA",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "lanczos": "INTER_LANCZOS4",
}


def resized(image: Image.Image, size: tuple[int, int], spec: InputSpec) -> NDArray[Any]:
    """Resize to a width and a height. The result is (H, W) or (H, W, C), in the image's units."""
    if spec.resizer == "pillow":
        resample = Image.Resampling[spec.interpolation.upper()]
        return np.asarray(image.resize(size, resample, reducing_gap=_REDUCING_GAP))
    pixels = np.array(image, np.float32 if spec.resize_floats else None)
    if size == image.size:
        return pixels
    if spec.resizer == "opencv":
        flag = getattr(_opencv(), _OPENCV_FLAGS[spec.interpolation])
        return np.asarray(_opencv().resize(pixels, size, interpolation=flag))
    return _by_torch(pixels, size, spec)


def gray(pixels: NDArray[Any], spec: InputSpec) -> NDArray[Any]:
    """Convert (H, W, 3) pixels to (H, W), as the spec's resizer does."""
    if spec.resizer == "opencv":
        return np.asarray(_opencv().cvtColor(pixels, _opencv().COLOR_RGB2GRAY))
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))
    weights = _LUMA if spec.resizer == "pillow" else _TORCHVISION_LUMA
    return np.asarray(np.einsum("hwc,c->hw", pixels, weights))


def _by_torch(pixels: NDArray[Any], size: tuple[int, int], spec: InputSpec) -> NDArray[Any]:
    """torch has 8-bit kernels of its own, while torchvision rounds the result for floats."""
    planes = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None]
    mode = "area" if spec.interpolation == "box" else spec.interpolation
    if spec.resizer == "torchvision" or mode == "area":
        planes = planes.float()
    antialias = spec.antialias and mode in ("bilinear", "bicubic")
    planes = F.interpolate(planes, size[::-1], mode=mode, antialias=antialias)
    if pixels.dtype == np.uint8 and planes.is_floating_point():
        planes = planes.clamp(0, 255).round().to(torch.uint8)
    return planes[0].permute(1, 2, 0).numpy().reshape(*size[::-1], *pixels.shape[2:])


def _opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise ModelError(
            "The model's images are resized by OpenCV. Run pip install 'gradsight[opencv]'."
        ) from None
    return cv2
