"""Editing a picture alike whether it has 8 bits, is deep, has bands or came preprocessed."""

from dataclasses import replace

import numpy as np
from PIL import Image

from gradsight.app.imaging.bands import with_levels
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.depth import for_display
from gradsight.explain.cues.properties import Pixels
from gradsight.explain.cues.swapping import resampled
from gradsight.explain.geometry import PixelBox, clipped
from gradsight.models import InputSpec
from gradsight.models.inputs.bands import BandStack, drawn
from gradsight.models.inputs.normalisation import as_input, as_pixels

#: Left, top, right and bottom, in whole pixels.
Edges = tuple[int, int, int, int]
_BICUBIC = Image.Resampling.BICUBIC


def edges_of(box: PixelBox, size: tuple[int, int]) -> Edges:
    """Round a box to the pixels of a picture of this size, of which it keeps at least one."""
    left, top, right, bottom = map(round, clipped(box, PixelBox(0, 0, *size)))
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def pixels_of(picture: Picture, spec: InputSpec, edges: Edges | None = None) -> Pixels:
    """Read a part of a picture, or all of it, at the depth at which the model gets it."""
    left, top, right, bottom = edges = edges or (0, 0, *picture.image.size)
    if picture.preprocessed is not None:
        return as_pixels(picture.preprocessed[:, top:bottom, left:right], spec)
    if picture.bands is not None:
        return picture.bands.part(*edges).levels()
    if picture.levels is not None:
        return _in_colour(picture.levels[top:bottom, left:right])
    return np.asarray(picture.image.crop(edges), np.float32) / np.float32(255)


def with_pixels(
    picture: Picture, spec: InputSpec, pixels: Pixels, corner: tuple[int, int] = (0, 0)
) -> Picture:
    """Make a copy of a picture that has these pixels, with their top left at `corner`."""
    left, top = corner
    place = slice(top, top + pixels.shape[0]), slice(left, left + pixels.shape[1])
    if picture.bands is not None:
        whole = picture.bands.levels()
        whole[place] = pixels
        return with_levels(picture, whole, spec)
    image = picture.image.copy()
    shown = drawn(pixels[..., spec.displayed], spec) if spec.has_bands else pixels
    image.paste(Image.fromarray((255 * shown + 0.5).astype(np.uint8)), corner)
    levels, inputs = picture.levels, picture.preprocessed
    if inputs is not None:
        inputs = inputs.copy()
        inputs[:, *place] = as_input(pixels, spec)
    elif levels is not None:
        levels = _in_colour(levels)
        levels[place] = pixels
    return replace(picture, image=image, levels=levels, preprocessed=inputs)


def resized(picture: Picture, size: tuple[int, int]) -> Picture:
    """Resample a picture. One that came preprocessed already has the only size that it can."""
    if picture.preprocessed is not None or size == picture.image.size:
        return picture
    if picture.bands is not None:
        bands = BandStack.of_levels(resampled(picture.bands.levels(), size, _BICUBIC))
        return replace(picture, image=picture.image.resize(size, _BICUBIC), bands=bands)
    if picture.levels is None:
        return replace(picture, image=picture.image.resize(size, _BICUBIC))
    levels = resampled(_in_colour(picture.levels), size, _BICUBIC)
    return replace(picture, image=Image.fromarray(for_display(levels)), levels=levels)


def _in_colour(levels: Pixels) -> Pixels:
    """Copy gray or colour levels to three channels."""
    return np.broadcast_to(np.atleast_3d(levels), (*levels.shape[:2], 3)).copy()
