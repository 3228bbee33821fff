"""`Raster`, which every format's reader returns: 8-bit pixels, not yet upright or sRGB."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from gradsight.app.errors import TooLargeError
from gradsight.app.imaging import tiff
from gradsight.app.imaging.depth import Samples, for_display, to_8_bits
from gradsight.models.inputs.value_range import Levels, ValueRange, to_levels

FIRST_FRAME = "The file holds several frames or pages; only the first is used."


@dataclass
class Raster:
    """An image in any of Pillow's 8-bit modes, with the metadata that says how to show it."""

    image: Image.Image
    profile: bytes | None = None
    gamma: float | None = None
    orientation: int = 1
    warnings: list[str] = field(default_factory=list)
    #: A deep image at its full depth, if the model has a `value_range`.
    levels: Levels | None = None

    @classmethod
    def in_range(
        cls, samples: Samples, value_range: ValueRange, warnings: list[str], *, negative: bool
    ) -> "Raster":
        """Deep samples for a model with a fixed range. They are measurements, with no profile."""
        levels = to_levels(samples, value_range, warnings)
        if negative:
            np.subtract(1, levels, out=levels)
        return cls(Image.fromarray(for_display(levels)), warnings=warnings, levels=levels)


def check_size(size: tuple[int, int], max_pixels: int) -> None:
    """Refuse an image from the size in its header, before memory is set aside for it."""
    width, height = size
    if width * height > max_pixels:
        raise TooLargeError(
            f"The image is {width} x {height} pixels, past the limit of {max_pixels / 1e6:g} "
            "megapixels; scale it down or raise GRADSIGHT_MAX_IMAGE_PIXELS."
        )


def to_raster(
    image: Image.Image, value_range: ValueRange | None, samples: Samples | None = None
) -> Raster:
    """Make a `Raster` of a loaded image, with 8 bits a sample and any colour key as alpha.

    `image` is left unchanged. `samples` are its 16-bit colours, which Pillow cannot hold.
    """
    if isinstance(image, TiffImageFile):
        tiff.check_nothing_is_lost(image, value_range, has_low_bytes=samples is not None)
    warnings: list[str] = []
    orientation = _orientation(image, warnings)
    deep, bits, negative = _deep_gray(image) if samples is None else (samples, 16, False)
    if deep is not None and value_range:
        if isinstance(image, TiffImageFile):
            deep = tiff.with_nodata_as_nan(deep, image)
        raster = Raster.in_range(deep, value_range, warnings, negative=negative)
    else:
        # Lab colours do not depend on a device, so they need no profile.
        profile = None if image.mode == "LAB" else image.info.get("icc_profile")
        raster = Raster(image, profile if isinstance(profile, bytes) else None, warnings=warnings)
        raster.gamma = None if "srgb" in image.info else image.info.get("gamma")
        if deep is not None:
            shown = to_8_bits(deep, bits)
            raster.image = Image.fromarray(255 - shown if negative else shown)
    raster.orientation = orientation
    if samples is not None and image.mode == "RGBA":
        raster.image.putalpha(image.getchannel("A"))
    key = image.info.get("transparency")
    if key is not None and image.mode in ("L", "I", "I;16", "RGB"):
        opaque = np.atleast_3d((np.asarray(image) if samples is None else samples) != key).any(-1)
        raster.image = raster.image.copy()
        raster.image.putalpha(Image.fromarray(opaque))
    return raster


def _deep_gray(image: Image.Image) -> tuple[Samples | None, int, bool]:
    """A deep gray image's samples (None for any other), their bits, and whether zero is white."""
    if not (image.mode.startswith(("I", "F")) or tiff.is_signed_8_bit(image)):
        return None, 8, False
    if isinstance(image, TiffImageFile):
        return tiff.true_samples(image), tiff.bits(image), tiff.is_negative(image)
    return np.asarray(image), 16, False


def _orientation(image: Image.Image, warnings: list[str]) -> int:
    """The EXIF orientation. Pillow has already applied a TIFF's, and removed it, on loading."""
    try:
        return int(image.getexif().get(Tag.Orientation, 1))
    except Exception:  # Damaged metadata raises nearly anything, and the pixels are still good.
        warnings.append("The EXIF data is damaged, so the image is taken to be upright.")
        return 1
