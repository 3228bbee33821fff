"""From a picture to a network's input, and which part of the picture that input shows."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gradsight.explain.geometry import Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.value_range import Levels, ValueRange, to_levels

Resize = Literal["crop", "squash", "pad", "fit", "limit"]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
CropRounding = Literal["nearest", "down"]
ChannelOrder = Literal["rgb", "bgr"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_USUAL_SIZE = (224, 224)
_LARGEST_SIDE = 8192
_TRIAL_SIDE = 224  # A whole number of cells at every usual stride and patch size.
# If the resized image would have more pixels than this, as a thin strip's can, only the part that
# is cropped from it is resized.
_LARGEST_INTERMEDIATE = 1 << 24
# Pillow's filter tables grow with the reduction, so an image that shrinks by more than twice this
# factor is first reduced with a box filter.
_REDUCING_GAP = 128.0
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # The weights of Pillow's conversion to gray.


@dataclass(frozen=True)
class InputSpec:
    """How a picture becomes a network's input.

    The picture is resized to `size / crop_fraction`, and `size` (height, width) is cut from its
    centre. `resize` says how: "crop" keeps the proportions and covers that size, "squash" ignores
    them, and "pad" keeps them and fits inside it, on a ground of the mean colour. When the margins
    cannot be equal, torchvision rounds the first one to "nearest" and transformers "down".

    Two more give inputs whose size varies, for any task but classification. "fit" keeps the
    proportions and scales the picture as far as its shorter side stays within the lesser number of
    `size`, and its longer side within the greater. "limit" does the same, but never enlarges.

    `mean` and `std` apply to values from 0 to 1, in the network's `channel_order`. One value serves
    every channel. They default to ImageNet's, averaged for a one-channel network.

    `color_management` tells the decoder whether to apply ICC profiles. `guessed` is true if the
    size, the mean or the std is left at its default, and every answer then warns of that.

    `value_range` is the two values of a deep image (16-bit, floating point or DICOM) that mean 0
    and 1. With it, such an image is neither stretched nor cut to 8 bits. In an 8-bit image, 0 and
    255 always mean 0 and 1.

    Example:
        spec = InputSpec(size=(224, 320), mean=0.5, std=0.25, resize="squash")
        model = load_model("best.pt", arch="timm:resnet50", input=spec)
    """

    size: tuple[int, int] = _USUAL_SIZE
    channels: int = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resize: Resize = "crop"
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bilinear"
    color_management: bool = True
    guessed: bool = False
    channel_order: ChannelOrder = "rgb"
    crop_rounding: CropRounding = "nearest"
    value_range: ValueRange | None = None

    def __post_init__(self) -> None:
        # A default is told from an equal value that was stated by being the very same object.
        if self.size is _USUAL_SIZE or self.mean is IMAGENET_MEAN or self.std is IMAGENET_STD:
            object.__setattr__(self, "guessed", True)
        size = _repeated(self.size, 2)
        fits = len(size) == 2 and all(type(n) is int and 0 < n <= _LARGEST_SIDE for n in size)
        self._require("size", fits, f"a height and a width from 1 to {_LARGEST_SIDE}")
        object.__setattr__(self, "size", (size[0], size[1]))
        known = type(self.channels) is int and self.channels in (1, 3)
        self._require("channels", known, "1 (gray) or 3 (colour)")
        self._spread_over_channels("mean", IMAGENET_MEAN)
        self._spread_over_channels("std", IMAGENET_STD)
        self._require("std", min(self.std) > 0, "above 0")
        fraction = self.crop_fraction
        self._require("crop_fraction", _is_real(fraction) and 0.1 <= fraction <= 2, "near 0.875")
        self._require("color_management", type(self.color_management) is bool, "true or false")
        for field, choices in (
            ("resize", get_args(Resize)),
            ("interpolation", get_args(Interpolation)),
            ("channel_order", get_args(ChannelOrder)),
            ("crop_rounding", get_args(CropRounding)),
        ):
            self._require(field, getattr(self, field) in choices, f"one of {', '.join(choices)}")
        if self.value_range is not None:
            ends = _repeated(self.value_range, 1)
            fits = len(ends) == 2 and all(map(_is_real, ends)) and ends[0] < ends[1]
            self._require("value_range", fits, "a low and a higher number, such as [0, 4095]")
            object.__setattr__(self, "value_range", tuple(map(float, ends)))

    @property
    def varies(self) -> bool:
        """Whether the input's size follows the picture's."""
        return self.resize in ("fit", "limit")

    @property
    def trial_size(self) -> tuple[int, int]:
        """The height and width for runs that study the network, and not a picture."""
        side = min(_TRIAL_SIDE, *self.size)
        return (side, side) if self.varies else self.size

    def for_trials(self) -> "InputSpec":
        return replace(self, size=self.trial_size, resize="squash") if self.varies else self

    def for_picture(self, width: int, height: int) -> "InputSpec":
        """This spec with the size that it gives such a picture. The rounding is DETR's."""
        if not self.varies:
            return self
        (short, long), (most_short, most_long) = sorted((width, height)), sorted(self.size)
        scaled = min(most_short, most_long * short / long)
        if round(scaled) != short and (self.resize == "fit" or scaled < short):
            short, long = max(1, round(scaled)), int(scaled * long / short)
        size = (long, short) if width < height else (short, long)
        return replace(self, size=size, resize="squash", crop_fraction=1.0)

    def _spread_over_channels(self, field: str, default: tuple[float, ...]) -> None:
        given = getattr(self, field)
        values = _repeated(
            for_channels(default, self.channels) if given is default else given, self.channels
        )
        fits = len(values) == self.channels and all(map(_is_real, values))
        self._require(field, fits, f"one number, or one for each channel ({self.channels})")
        object.__setattr__(self, field, tuple(map(float, values)))

    def _require(self, field: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(f"The input's {field} is {getattr(self, field)!r}. Make it {wanted}.")


def for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """A mean or std carried over to another number of channels, by averaging as timm does."""
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def crop_fraction(size: int, resized: int) -> float:
    """The fraction that resizes to exactly `resized`, which the plain quotient can miss by one."""
    fraction = size / resized
    return fraction if math.floor(size / fraction) == resized else math.nextafter(fraction, 0)


def preprocess(image: Image.Image | NDArray[Any], spec: InputSpec) -> tuple[torch.Tensor, Region]:
    """The (C, H, W) input for an upright image, and the region that it shows.

    An array is (H, W) or (H, W, 3). More than 8 bits a sample need the spec's `value_range`.

    For 8 bits, the result equals timm's evaluation transform bit for bit. Shortcuts that move some
    pixels by a single level are not worth having: a ReLU network's gradient moves by several
    percent with them.
    """
    _check_shape(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if isinstance(image, np.ndarray) or image.mode.startswith(("I", "F")):
        return preprocess_levels(_deep_levels(np.asarray(image), spec), spec)
    if spec.value_range and _has_16_bit_colours(image):
        raise ModelError(
            "Pillow would cut this file's 16-bit colours to 8 bits. Give its samples as an array, "
            "or give the file to gradsight.app's explain or predict."
        )
    spec = spec.for_picture(*image.size)
    colour = tuple(round(255 * value) for value in _background(spec))
    canvas = Image.new("L" if spec.channels == 1 else "RGB", spec.size[::-1], colour)
    region = _draw(_converted(image, spec.channels), canvas, spec)
    planes = np.atleast_3d(np.asarray(canvas)).transpose(2, 0, 1).astype(np.float32)
    return _normalised(planes / np.float32(255), spec), region


def preprocess_levels(levels: Levels, spec: InputSpec) -> tuple[torch.Tensor, Region]:
    """Do as `preprocess` does for levels from 0 to 1, in floating point throughout."""
    if levels.ndim == 3 and spec.channels == 1:
        levels = np.einsum("hwc,c->hw", levels, _LUMA)
    spec, planes = spec.for_picture(levels.shape[1], levels.shape[0]), []
    for channel, ground in enumerate(_background(spec)):
        canvas = Image.new("F", spec.size[::-1], ground)
        plane = levels if levels.ndim == 2 else levels[..., channel]
        region = _draw(Image.fromarray(plane), canvas, spec)
        planes.append(np.asarray(canvas))
    return _normalised(np.stack(planes), spec), region


def _check_shape(image: Image.Image | NDArray[Any]) -> None:
    shape = image.shape if isinstance(image, np.ndarray) else image.size
    if len(shape) < 2 or shape[2:] not in ((), (3,)):
        raise ModelError(f"The array has shape {shape}. Make it (H, W) or (H, W, 3).")
    if 0 in shape:
        raise ModelError("The image has no pixels. Give one of at least 1 by 1.")


def _deep_levels(samples: NDArray[Any], spec: InputSpec) -> Levels:
    if spec.value_range is None:
        raise ModelError(
            f"The image has more than 8 bits a sample ({samples.dtype.name}), and the model does "
            "not say what they mean. Give its input a value_range, or scale it to 8 bits first."
        )
    doubts: list[str] = []
    levels = to_levels(samples, spec.value_range, doubts)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    return levels


def _has_16_bit_colours(image: Image.Image) -> bool:
    """This can be told only until the image is loaded, which keeps each sample's high byte."""
    return any(re.search(";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", ()))


def _draw(image: Image.Image, canvas: Image.Image, spec: InputSpec) -> Region:
    """Resize the image and lay it on the centre of the canvas. Gives the region that this shows."""
    height, width = spec.size
    full_width, full_height = _resized_size(image.size, spec)
    left = _margin(full_width - width, spec.crop_rounding)
    top = _margin(full_height - height, spec.crop_rounding)
    x_scale, y_scale = image.width / full_width, image.height / full_height
    region = Region(left * x_scale, top * y_scale, width * x_scale, height * y_scale)

    resample = Image.Resampling[spec.interpolation.upper()]
    if full_width * full_height > _LARGEST_INTERMEDIATE and min(left, top) >= 0:
        resized, left, top = _resize_region(image, region, (width, height), resample), 0, 0
    else:
        resized = image.resize((full_width, full_height), resample, reducing_gap=_REDUCING_GAP)
    canvas.paste(resized, (-left, -top))
    return region


def _converted(image: Image.Image, channels: int) -> Image.Image:
    # Gray is resized as gray, in a quarter of the memory, and gains its channels afterwards.
    mode = "L" if channels == 1 or image.mode in ("1", "L", "LA") else "RGB"
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _resized_size(size: tuple[int, int], spec: InputSpec) -> tuple[int, int]:
    """The width and height before the crop, rounded the way torchvision and timm each do."""
    width, height = size
    to_height, to_width = (math.floor(side / spec.crop_fraction) or 1 for side in spec.size)
    if spec.resize == "squash":
        return to_width, to_height
    if spec.resize == "crop" and to_width == to_height:
        long_side = int(to_width * max(size) / min(size))
        return (to_width, long_side) if width <= height else (long_side, to_height)
    ratio = (min if spec.resize == "crop" else max)(width / to_width, height / to_height)
    return round(width / ratio) or 1, round(height / ratio) or 1


def _margin(spare: int, rounding: CropRounding) -> int:
    """Where the crop starts; negative where the image is padded."""
    return round(spare / 2) if spare > 0 and rounding == "nearest" else int(spare / 2)


def _resize_region(
    image: Image.Image, region: Region, size: tuple[int, int], resample: Image.Resampling
) -> Image.Image:
    """Resize `region` alone. It is cut out first, since Pillow holds a box in single precision."""
    reach = 3 * math.ceil(max(region.width / size[0], region.height / size[1])) + 1
    left, top = max(int(region.left) - reach, 0), max(int(region.top) - reach, 0)
    right = min(region.left + region.width, image.width)
    bottom = min(region.top + region.height, image.height)
    part = image.crop(
        (left, top, min(int(right) + reach, image.width), min(int(bottom) + reach, image.height))
    )
    box = (region.left - left, region.top - top, right - left, bottom - top)
    return part.resize(size, resample, box)


def _background(spec: InputSpec) -> tuple[float, ...]:
    """The colour around the picture, from 0 to 1 and in the order red, green, blue."""
    if spec.resize != "pad":
        return (0,) * spec.channels
    return spec.mean[::-1] if spec.channel_order == "bgr" else spec.mean


def _normalised(planes: NDArray[np.float32], spec: InputSpec) -> torch.Tensor:
    """Normalise in numpy, so that decoding threads do not use the network's thread pool."""
    values = (planes[::-1] if spec.channel_order == "bgr" else planes).copy(order="C")
    values -= np.array(spec.mean, np.float32)[:, None, None]
    values /= np.array(spec.std, np.float32)[:, None, None]
    return torch.from_numpy(values)


def _repeated(value: object, count: int) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple | np.ndarray) else (value,)
    return values * count if len(values) == 1 else values


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
