"""Putting one picture's subject in another's surroundings, as in ImageNet-9 (Xiao et al. 2021).

A mask covers its whole picture, at a resolution of its own. Surroundings are stretched to the
host's size, so that what lay along their edge lies along the host's.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

from gradsight.explain.cues.properties import Pixels
from gradsight.explain.cues.subject import Mask, grown, with_fringe
from gradsight.explain.methods.imputation import imputed

BORDER_PERCENT = 15  #: The width of the band at the border, against each side.
#: The radius of a seam's blur, against the shorter side. A band's cuts through the picture's
#: content, where a sharp seam alone spoils a model's answers.
OUTLINE_BLEND, BORDER_BLEND = 0.005, 0.02

_FILL_GRID = (64, 64)  # A fill's colours are computed on this many cells.
_SHADING_GRID = (6, 6)  # What varies faster than this is texture.
_HALO = 2  # Cells around a subject that are filled too, in case its mask falls short.
_REACH = 4  # Cells around a mask whose odd colours are filled too, since a fill would spread them.


def inside_border() -> Mask:
    """Make the mask of all but the band at the border."""
    return np.pad(np.ones((100 - 2 * BORDER_PERCENT,) * 2, bool), BORDER_PERCENT)


def in_surroundings(
    host: Pixels, subject: Mask, surroundings: Sequence[Pixels], blend: float
) -> list[Pixels]:
    """Keep the host's subject, and blend it into each of the `surroundings`."""
    size = host.shape[1], host.shape[0]
    mask = Image.fromarray(subject).convert("L").resize(size, Image.Resampling.BILINEAR)
    feathered = mask.filter(ImageFilter.GaussianBlur(blend * min(size)))
    alpha = np.asarray(feathered, np.float32)[..., None] / np.float32(255)
    grounds = (resampled(each, size, Image.Resampling.BICUBIC) for each in surroundings)
    return [ground + alpha * (host - ground) for ground in grounds]


def without_subject(pixels: Pixels, subject: Mask) -> Pixels:
    """Fill the subject's place with colours that run on smoothly, and the texture around it."""
    mask = Image.fromarray(subject).convert("F")
    cover = np.asarray(mask.resize(_FILL_GRID, Image.Resampling.BOX))
    colours = resampled(pixels, _FILL_GRID, Image.Resampling.BOX)
    hole = grown(with_fringe(cover > 0, colours, _REACH), _HALO)
    if hole.all():  # There is no room for a halo.
        hole = cover > cover.min()
    filled = imputed(colours.transpose(2, 0, 1), hole).transpose(1, 2, 0)
    size = pixels.shape[1], pixels.shape[0]
    shading = resampled(filled, _SHADING_GRID, Image.Resampling.BOX)
    shading = resampled(shading, size, Image.Resampling.BICUBIC)
    texture = _spread_texture(pixels - shading, hole)
    fill = (resampled(filled, size, Image.Resampling.BICUBIC) + texture).clip(0, 1)
    return in_surroundings(pixels, ~hole, [fill], OUTLINE_BLEND)[0]


def _spread_texture(detail: Pixels, hole: Mask) -> Pixels:
    """Cover a hole with shifted copies of the detail outside it, which keep a pattern's direction.

    Only the detail that is usual there is copied, so that a shadow or a mark is not repeated.
    """
    height, width = detail.shape[:2]
    strength = resampled(np.abs(detail), _FILL_GRID, Image.Resampling.BOX).max(-1)
    odd = ~hole & (strength > 2 * np.median(strength[~hole]))
    usable = np.asarray(Image.fromarray(~hole & ~odd).resize((width, height)))
    places = np.where(usable, np.arange(usable.size).reshape(usable.shape), -1)
    sources = places
    for down, across in product((0.5, 0, 0.25, 0.75), repeat=2):
        shifted = np.roll(places, (int(down * height), int(across * width)), (0, 1))
        sources = np.where(sources < 0, shifted, sources)
    return np.where(sources[..., None] < 0, np.float32(0), detail.reshape(usable.size, -1)[sources])


def resampled(pixels: Pixels, size: tuple[int, int], resample: Image.Resampling) -> Pixels:
    """Bring pixels to a width and a height, a plane at a time."""
    if pixels.shape[1::-1] == size:
        return pixels
    planes = np.moveaxis(pixels, -1, 0)
    images = (Image.fromarray(plane).resize(size, resample) for plane in planes)
    return np.dstack([np.asarray(image, np.float32) for image in images]).clip(0, 1)
