"""From a picture to a network's input, and which part of the picture that input shows."""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gradsight.explain.geometry import Region
from gradsight.models.errors import ModelError
from gradsight.models.inputs.bands import BandStack, with_bands_last
from gradsight.models.inputs.layout import Cut, InputLayout, layout_of
from gradsight.models.inputs.resizers import gray, resized
from gradsight.models.inputs.spec import InputSpec, TransformedInput
from gradsight.models.inputs.value_range import Levels, to_levels
from gradsight.models.inputs.volumes.clips import NOT_A_CLIP, chosen_frames, frames_of_array
from gradsight.models.inputs.volumes.nifti import is_nifti_image, volume_of_nifti
from gradsight.models.inputs.volumes.scans import scan_input, volume_of_array

__all__ = ["InputSpec", "preprocess", "preprocess_bands", "preprocess_levels", "preprocess_sample"]

# If the resized image would have more pixels than this, as a thin strip's can, only the part that
# is cropped from it is resized.
_LARGEST_INTERMEDIATE = 1 << 24
_LARGEST_WINDOW = 1 << 27
_FLIPPED_AXES = {None: (), "horizontal": (1,), "vertical": (0,), "both": (0, 1)}


def preprocess(image: Image.Image | NDArray[Any], spec: InputSpec) -> tuple[torch.Tensor, Region]:
    """The (C, H, W) input for an upright image, and the region that it shows.

    An array is (H, W) or (H, W, 3). More than 8 bits a sample need the spec's `value_range`. Bands
    are (H, W, C) or (C, H, W). A clip is (T, H, W, 3), and a scan is an array or nibabel's image;
    those give (C, D, H, W).

    For 8 bits, the result equals timm's evaluation transform bit for bit. Shortcuts that move some
    pixels by a single level are not worth having: a ReLU network's gradient moves by several
    percent with them.
    """
    if spec.is_volume:
        return _preprocess_volume(image, spec)
    if spec.has_bands:
        doubts: list[str] = []
        stack = BandStack.of(with_bands_last(np.asarray(image), spec.channels), spec, doubts)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=3)
        return preprocess_bands(stack, spec)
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
    if isinstance(spec, TransformedInput):
        return _transformed(image, spec)
    layout, ground = layout_of(spec, *image.size), 255 * _ground(spec)
    if spec.pad_color is None:
        ground = ground.round()
    levels = _drawn(_converted(image, spec), layout, spec, ground) / np.float32(255)
    return _normalised(levels, spec), layout.region


def preprocess_levels(levels: Levels, spec: InputSpec) -> tuple[torch.Tensor, Region]:
    """Do as `preprocess` does for levels from 0 to 1, in floating point throughout."""
    if levels.ndim == 3 and (spec.channels == 1 or spec.grayscale):
        levels = gray(levels, spec)
    planes = [levels] * spec.channels if levels.ndim == 2 else np.moveaxis(levels, -1, 0)
    return _from_planes(planes, layout_of(spec, levels.shape[1], levels.shape[0]), spec)


def preprocess_bands(stack: BandStack, spec: InputSpec) -> tuple[torch.Tensor, Region]:
    """Do as `preprocess` does for bands. Only one at a time is held in floating point."""
    planes = map(stack.plane, range(spec.channels))
    return _from_planes(planes, layout_of(spec, *stack.size), spec)


def preprocess_clip(
    count: int, frame_at: Callable[[int], Image.Image], spec: InputSpec
) -> tuple[torch.Tensor, Region]:
    """Do as `preprocess` does for a clip of `count` frames. Only those that it keeps are read."""
    chosen, each = chosen_frames(count, spec.size[0]), spec.for_frames()
    frames = {index: preprocess(frame_at(index), each) for index in dict.fromkeys(chosen)}
    values = np.stack([frames[index][0] for index in chosen], 1)
    plane = frames[chosen[0]][1]
    return torch.from_numpy(values), Region.of((*plane.origin, 0), (*plane.sides, count))


def _preprocess_volume(given: Any, spec: InputSpec) -> tuple[torch.Tensor, Region]:
    is_nifti = is_nifti_image(given)
    if isinstance(given, Image.Image):
        raise ModelError("The model takes volumes or clips, and this is one picture.")
    if not spec.is_scan:
        if is_nifti:
            raise ModelError(NOT_A_CLIP)
        frames = frames_of_array(np.asarray(given))
        return preprocess_clip(len(frames), lambda index: Image.fromarray(frames[index]), spec)
    doubts: list[str] = []
    if is_nifti:
        volume = volume_of_nifti(given.header, np.asarray(given.dataobj), doubts)
    else:
        volume = volume_of_array(np.asarray(given), spec.channels)
    values, region, _ = scan_input(volume, spec, doubts)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    return torch.from_numpy(values), region


def preprocess_sample(photo: Image.Image, spec: InputSpec) -> torch.Tensor:
    """Make an input for a trial of the network. Its bands, if any, repeat the photo's colours."""
    if spec.is_volume:
        return _panning_sample(photo, spec)
    if not spec.has_bands:
        return preprocess(photo, spec)[0]
    colours = np.asarray(photo.convert("RGB"), np.float32) / np.float32(255)
    planes = (colours[..., band % 3] for band in range(spec.channels))
    return _from_planes(planes, layout_of(spec, *photo.size), spec)[0]


def _panning_sample(photo: Image.Image, spec: InputSpec) -> torch.Tensor:
    """Make a volume in which the photo moves on by a pixel in each slice."""
    each = InputSpec(spec.size[1:], spec.channels, spec.mean, spec.std)
    if spec.intensity == "stored":  # Its mean and std are in the scan's units, not in a photo's.
        each = replace(each, mean=(0.5,), std=(0.25,))
    plane = preprocess_sample(photo, each).numpy()
    return torch.from_numpy(np.stack([np.roll(plane, n, (1, 2)) for n in range(spec.size[0])], 1))


def _from_planes(
    planes: Iterable[Levels], layout: InputLayout, spec: InputSpec
) -> tuple[torch.Tensor, Region]:
    drawn = [
        _drawn(Image.fromarray(plane), layout, spec, np.array([ground]))
        for plane, ground in zip(planes, _ground(spec), strict=True)
    ]
    return _normalised(np.concatenate(drawn, -1), spec), layout.region


def _transformed(image: Image.Image, spec: TransformedInput) -> tuple[torch.Tensor, Region]:
    tensor, region = spec.apply(image)
    if any(side % spec.stride for side in tensor.shape[1:]):
        raise ModelError(
            f"The transform makes this image {tensor.shape[2]} by {tensor.shape[1]}, and the "
            f"network takes only multiples of {spec.stride}. Make the transform pad to those."
        )
    return tensor, region


def _check_shape(image: Image.Image | NDArray[Any]) -> None:
    shape = image.shape if isinstance(image, np.ndarray) else image.size
    if len(shape) < 2 or shape[2:] not in ((), (3,)):
        raise ModelError(f"The array has shape {shape}. Make it (H, W) or (H, W, 3).")
    if 0 in shape:
        raise ModelError("The image has no pixels. Give one of at least 1 by 1.")


def _deep_levels(samples: NDArray[Any], spec: InputSpec) -> Levels:
    if spec.shared_range is None:
        raise ModelError(
            f"The image has more than 8 bits a sample ({samples.dtype.name}), and the model does "
            "not say what they mean. Give its input a value_range, or scale it to 8 bits first."
        )
    doubts: list[str] = []
    levels = to_levels(samples, spec.shared_range, doubts)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    return levels


def _has_16_bit_colours(image: Image.Image) -> bool:
    """This can be told only until the image is loaded, which keeps each sample's high byte."""
    return any(re.search(";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", ()))


def _converted(image: Image.Image, spec: InputSpec) -> Image.Image:
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    # Gray is resized as gray, in a quarter of the memory, and gains its channels afterwards.
    if image.mode in ("1", "L", "LA") or (spec.channels == 1 and spec.grayscale is None):
        return image if image.mode == "L" else image.convert("L")
    image = image if image.mode == "RGB" else image.convert("RGB")
    return Image.fromarray(gray(np.asarray(image), spec)) if spec.grayscale == "first" else image


def _drawn(
    image: Image.Image, layout: InputLayout, spec: InputSpec, ground: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Lay the image out as (H, W, C) floats, in its own units. Those are `ground`'s too."""
    flipped_axes = _FLIPPED_AXES[spec.flip]
    if spec.flip_first:
        image = Image.fromarray(np.flip(np.asarray(image), flipped_axes))
    if layout.window != Cut(0, 0, *image.size):
        image = _windowed(image, layout.window, spec, ground)
    cut = layout.cut
    if math.prod(layout.resized) > _LARGEST_INTERMEDIATE and cut.is_within(*layout.resized):
        pixels, cut = _resized_part(image, layout, spec), cut._replace(left=0, top=0)
    else:
        pixels = resized(image, layout.resized, spec)
    if spec.grayscale == "last" and pixels.ndim == 3:
        pixels = gray(pixels, spec)
    pixels = _cut_out(np.atleast_3d(pixels), cut, spec, ground.astype(np.float32))
    return pixels if spec.flip_first else np.flip(pixels, flipped_axes)


def _windowed(
    image: Image.Image, window: Cut, spec: InputSpec, ground: NDArray[np.float64]
) -> Image.Image:
    if window.width * window.height > max(_LARGEST_WINDOW, 2 * image.width * image.height):
        raise ModelError(
            f"The model pads this image to {window.width} by {window.height} pixels, which is too "
            "many. Scale the image down."
        )
    pixels = np.atleast_3d(np.asarray(image))
    colour = (ground if image.mode == "F" else ground.round()).astype(pixels.dtype)
    pixels = _cut_out(pixels, window, spec, colour)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _cut_out(pixels: NDArray[Any], cut: Cut, spec: InputSpec, ground: NDArray[Any]) -> NDArray[Any]:
    """Take a rectangle from (H, W, C) pixels, and pad it where it leaves them."""
    before_y, before_x = max(-cut.top, 0), max(-cut.left, 0)
    inside = pixels[
        max(cut.top, 0) : cut.top + cut.height, max(cut.left, 0) : cut.left + cut.width
    ].astype(ground.dtype)
    rows, columns = inside.shape[:2]
    if spec.pad_mode != "constant":
        after_y, after_x = cut.height - rows - before_y, cut.width - columns - before_x
        padding = (before_y, after_y), (before_x, after_x), (0, 0)
        inside = np.pad(inside, padding, spec.pad_mode)
        (rows, columns), before_y, before_x = inside.shape[:2], 0, 0
    canvas = np.empty((cut.height, cut.width, max(len(ground), pixels.shape[2])), ground.dtype)
    if (rows, columns) != canvas.shape[:2]:
        canvas[:] = ground
    canvas[before_y : before_y + rows, before_x : before_x + columns] = inside
    return canvas


def _resized_part(image: Image.Image, layout: InputLayout, spec: InputSpec) -> NDArray[Any]:
    """Resize only what is kept. It is cut out first: Pillow holds a box in single precision."""
    cut, x, y = layout.cut, image.width / layout.resized[0], image.height / layout.resized[1]
    reach = 3 * math.ceil(max(x, y)) + 1
    left, top = max(int(cut.left * x) - reach, 0), max(int(cut.top * y) - reach, 0)
    right = min(cut.left * x + cut.width * x, image.width)
    bottom = min(cut.top * y + cut.height * y, image.height)
    part = image.crop(
        (left, top, min(int(right) + reach, image.width), min(int(bottom) + reach, image.height))
    )
    box = (cut.left * x - left, cut.top * y - top, right - left, bottom - top)
    resample = Image.Resampling[spec.interpolation.upper()]
    return np.asarray(part.resize((cut.width, cut.height), resample, box))


def _ground(spec: InputSpec) -> NDArray[np.float64]:
    """Give the colour around the picture, from 0 to 1 and in the order red, green, blue."""
    if spec.pad_color is not None:
        return np.array([level / 255 for level in spec.pad_color], np.float64)
    if spec.resize in ("crop", "squash") and spec.window is None:
        return np.zeros(spec.channels)
    mean = spec.mean[::-1] if spec.channel_order == "bgr" else spec.mean
    return np.array([min(max(level, 0), 1) for level in mean], np.float64)


def _normalised(levels: NDArray[np.float32], spec: InputSpec) -> torch.Tensor:
    """Normalise in numpy, so that decoding threads do not use the network's thread pool."""
    planes = np.moveaxis(levels, -1, 0)
    values = (planes[::-1] if spec.channel_order == "bgr" else planes).copy(order="C")
    values -= np.array(spec.mean, np.float32)[:, None, None]
    values /= np.array(spec.std, np.float32)[:, None, None]
    return torch.from_numpy(values)
