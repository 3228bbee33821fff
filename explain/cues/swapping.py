"""Putting one picture's subject in another's surroundings, as in ImageNet-9 (Xiao et al. 2021).

A mask covers its whole picture, at a resolution of its own. The donor is stretched to the host's
size, so that what lay along its edge lies along the host's.
"""

import numpy as np
from PIL import Image, ImageFilter

from gradsight.explain.cues.subject import Mask, grown
from gradsight.explain.methods.imputation import imputed

BORDER = 0.15  #: The width of the band at the border, as a share of each side.

_FILL_SIDE = 64  # A fill has no detail, so it is computed on a grid of this many cells a side.
_HALO = 2  # Cells around a donor's subject that go with it, in case its mask falls short.
_FEATHER = 0.005  # The radius of the blur of an outline, as a share of the shorter side.


def inside_border() -> Mask:
    """Make the mask of all but the band at the border."""
    band = round(100 * BORDER)
    return np.pad(np.ones((100 - 2 * band,) * 2, bool), band)


def in_surroundings(host: Image.Image, subject: Mask, surroundings: Image.Image) -> Image.Image:
    """Keep the host's subject, and take the rest from `surroundings`."""
    stretched = surroundings.resize(host.size, Image.Resampling.BICUBIC)
    return Image.composite(host, stretched, _feathered(subject, host.size))


def without_subject(picture: Image.Image, subject: Mask) -> Image.Image:
    """Fill the subject's place smoothly from around it. Nothing of the subject is left."""
    grid = (_FILL_SIDE, _FILL_SIDE)
    cover = Image.fromarray(subject).convert("F").resize(grid, Image.Resampling.BOX)
    hole = grown(np.asarray(cover) > 0, _HALO)
    colours = np.asarray(picture.resize(grid, Image.Resampling.BOX), np.float32)
    fill = imputed(colours.transpose(2, 0, 1), hole).transpose(1, 2, 0)
    small = Image.fromarray(fill.round().clip(0, 255).astype(np.uint8))
    return in_surroundings(picture, ~hole, small)


def _feathered(mask: Mask, size: tuple[int, int]) -> Image.Image:
    alpha = Image.fromarray(mask).convert("L").resize(size, Image.Resampling.BILINEAR)
    return alpha.filter(ImageFilter.GaussianBlur(_FEATHER * min(size)))
