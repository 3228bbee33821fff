"""From stored bands to a `Picture`, whose `image` only shows three of them to people."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from gradsight.app.errors import UserError
from gradsight.app.imaging.band_files import StoredBands
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.depth import for_display
from gradsight.models.errors import ModelError
from gradsight.models.inputs.bands import BandStack, drawn
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.value_range import Levels

_STRIP_PIXELS = 2**19  # So many are drawn at a time, so that no copy in floating point is large.
_SAMPLED_SIDE = 128  # About so many rows and columns are looked at for the brightest values.
_DIM = 1 / 4


def from_bands(stored: StoredBands, spec: InputSpec) -> Picture:
    """Take samples in the model's ranges. For a gray or colour model, they become a deep photo."""
    warnings: list[str] = []
    if not spec.has_bands and stored.samples.dtype == np.uint8:
        spec = replace(spec, value_range=None)  # In a photo, 0 and 255 always mean 0 and 1.
    try:
        stack = BandStack.of(stored.samples, spec, warnings, stored.nodata)
    except ModelError as error:
        raise UserError(str(error)) from None
    if spec.has_bands:
        return picture_of(stack, spec, warnings)
    levels = stack.plane(0) if spec.channels == 1 else stack.levels()
    return Picture(Image.fromarray(for_display(levels)).convert("RGB"), tuple(warnings), levels)


def picture_of(stack: BandStack, spec: InputSpec, warnings: Sequence[str] = ()) -> Picture:
    """Draw the displayed bands. A picture that would be too dim to see is brightened."""

    def colours(rows: slice, columns: slice) -> Levels:
        part = replace(stack, samples=stack.samples[rows, columns])
        # Whole planes stay together in memory, where arithmetic on them is several times faster.
        planes = np.stack([part.plane(band) for band in spec.displayed])
        return drawn(np.moveaxis(planes, 0, -1), spec)

    width, height = stack.size
    sampled = colours(*(slice(None, None, side // _SAMPLED_SIDE + 1) for side in (height, width)))
    brightest = float(np.quantile(sampled, 0.995))
    gain = 255 / brightest if 0 < brightest < _DIM else 255
    image, rows = Image.new("RGB", stack.size), max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = gain * colours(slice(top, top + rows), slice(None)) + 0.5
        image.paste(Image.fromarray(strip.clip(0, 255).astype(np.uint8)), (0, top))
    return Picture(image, tuple(warnings), bands=stack)


def with_levels(picture: Picture, levels: Levels, spec: InputSpec) -> Picture:
    """Give a picture of bands other (H, W, C) levels."""
    shown = picture_of(BandStack.of_levels(levels), spec)
    return replace(picture, image=shown.image, bands=shown.bands)
