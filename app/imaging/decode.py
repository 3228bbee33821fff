"""From a file's bytes to the upright 8-bit sRGB picture that a viewer would show.

A profile is applied with perceptual intent. One that is damaged or does not match is ignored, and
CMYK with no profile is converted approximately. A PNG gamma, or an AVIF or HEIC colour space, is
not applied. Each of those gets a warning.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFile

from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.app.imaging.formats import READABLE, identify
from gradsight.app.imaging.geotiff import Georeference
from gradsight.app.imaging.icc import to_srgb
from gradsight.app.imaging.raster import Raster, to_raster
from gradsight.app.imaging.readers import OPENERS, read_heic, read_pillow
from gradsight.models.inputs.bands import BandStack
from gradsight.models.inputs.value_range import Levels, ValueRange

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The colour box of AVIF and HEIC: primaries and transfer curve, as numbered in ITU-T H.273.
_NCLX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
_NEAR_SRGB_PRIMARIES = b"\x01\x02\x05\x06"
_NEAR_SRGB_CURVES = b"\x01\x02\x04\x06\x0d\x0e\x0f"


@dataclass(frozen=True)
class Picture:
    """An upright, fully loaded sRGB image in mode "RGB", and what was assumed on the way to it."""

    image: Image.Image
    warnings: tuple[str, ...] = ()
    #: A deep image under a `value_range`. The network gets these, and `image` is only for people.
    levels: Levels | None = None
    #: The network's input itself, where that is what was given. `image` only shows it.
    preprocessed: NDArray[np.float32] | None = None
    #: What the network gets, if it takes bands. `image` then only shows three of them.
    bands: BandStack | None = None
    georeference: Georeference | None = None


def decode(
    data: bytes,
    *,
    max_pixels: int = 120_000_000,
    color_management: bool = True,
    value_range: ValueRange | None = None,
    keep_alpha: bool = False,
    draft: int | None = None,
) -> Picture:
    """Decode an image file, whose format is told by its content. Safe to call from many threads.

    Transparent pixels are laid over white, or with `keep_alpha` make the image's mode "RGBA".
    Without `color_management`, ICC profiles are ignored, as most training pipelines ignore them.
    With `draft`, a JPEG may come out smaller, down to that many pixels on its shorter side.
    Whatever is wrong with the file raises a `UserError`.
    """
    if not data:
        raise UserError("The image file is empty; check the path or upload it again.")
    kind = identify(data)
    if kind is None:
        raise UnsupportedFormatError(f"The file is not a known kind of image; send {READABLE}.")
    with reporting_damage(f"{kind} file"):
        raster = _read(kind, data, max_pixels, value_range, draft)
        if color_management and not raster.profile and _declares_other_colors(kind, data, raster):
            raster.warnings.append(
                "The file declares a gamma or colour space other than sRGB without an ICC "
                "profile; its stored values are used as they are."
            )
        return _finish(raster, color_management, value_range, keep_alpha=keep_alpha)


def from_pillow(
    image: Image.Image, *, color_management: bool = True, value_range: ValueRange | None = None
) -> Picture:
    """Do as `decode` does for an image that is already open, and leave that as it is.

    The result may share its pixels, which Pillow copies before it writes to them.

    An image that was opened but not yet loaded is decoded from its file, since loading discards
    things that matter, such as the low bytes of 16-bit colours. Pillow's operations keep an
    image's EXIF data, so one that was turned upright by hand must have `info["exif"]` removed.
    """
    if not image.width or not image.height:
        raise UserError("The image has no pixels; check how it was cropped or resized.")
    with reporting_damage("image"):
        if (data := unread_file(image)) and identify(data) in OPENERS:
            return decode(
                data,
                max_pixels=sys.maxsize,
                color_management=color_management,
                value_range=value_range,
            )
        image.load()
        picture = _finish(to_raster(image, value_range), color_management, value_range)
        picture.image.readonly = picture.image.im is image.im
        return picture


def _read(
    kind: str, data: bytes, max_pixels: int, value_range: ValueRange | None, draft: int | None
) -> Raster:
    if kind in OPENERS:
        return read_pillow(OPENERS[kind], data, max_pixels, value_range, draft)
    if kind == "HEIC":
        return read_heic(data, max_pixels)
    if kind != "DICOM":
        raise UnsupportedFormatError(f"{kind} files are not read as images; send {READABLE}.")
    try:
        from gradsight.app.imaging.dicom import read_dicom
    except ImportError:
        raise UnsupportedFormatError(
            "DICOM images need an extra: pip install 'gradsight[dicom]', or export a PNG."
        ) from None
    return read_dicom(data, max_pixels, value_range)


def _finish(
    raster: Raster,
    color_management: bool,
    value_range: ValueRange | None,
    *,
    keep_alpha: bool = False,
) -> Picture:
    """Each step replaces the raster's image, so that only two copies of it ever exist at once."""
    raster.image, alpha = _split_alpha(raster.image)
    levels = raster.levels
    if levels is None and value_range not in (None, (0, 255)):
        raster.warnings.append(
            "The image was read with 8 bits a sample, so its 0 and 255 are taken for the ends of "
            "the model's value_range."
        )
    profile = raster.profile if color_management else None
    raster.image = to_srgb(raster.image, profile, raster.warnings)
    if alpha is not None and keep_alpha:
        raster.image.putalpha(alpha)
    elif alpha is not None and alpha.getextrema() != (255, 255):
        raster.image.paste("white", mask=ImageChops.invert(alpha))
        levels = None if levels is None else _over_white(levels, alpha)
        raster.warnings.append("Transparent pixels were laid over white.")
    if raster.orientation in _UPRIGHT:
        raster.image = raster.image.transpose(_UPRIGHT[raster.orientation])
        levels = None if levels is None else _turned(levels, _UPRIGHT[raster.orientation])
    # Make a plain image that shares these pixels. `copy` would cost a pass over them, and the
    # decoder's own object would keep the file's bytes alive and still report its EXIF orientation.
    image = raster.image._new(raster.image.im)
    image.info = {}
    return Picture(image, tuple(raster.warnings), levels)


def _over_white(levels: Levels, alpha: Image.Image) -> Levels:
    opacity = np.asarray(alpha, np.float32) / np.float32(255)
    opacity = opacity if levels.ndim == 2 else opacity[..., None]
    return (levels * opacity + (1 - opacity)).astype(np.float32, copy=False)


def _turned(levels: Levels, turn: Image.Transpose) -> Levels:
    if levels.ndim == 2:
        return np.asarray(Image.fromarray(levels).transpose(turn))
    return np.stack([_turned(levels[..., channel], turn) for channel in range(3)], axis=-1)


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours in mode L, RGB or CMYK, which are what profiles describe, and any alpha."""
    if image.mode in ("L", "RGB", "CMYK"):
        return image, None
    mode = "L" if image.mode in ("1", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode), None
    if image.mode != f"{mode}A":
        image = image.convert(f"{mode}A")
    return image.convert(mode), image.getchannel("A")


def _declares_other_colors(kind: str, data: bytes, raster: Raster) -> bool:
    if kind in ("AVIF", "HEIC") and (box := _NCLX.search(data, 0, 65536)):
        return box[1] not in _NEAR_SRGB_PRIMARIES or box[2] not in _NEAR_SRGB_CURVES
    return raster.gamma is not None and abs(raster.gamma - 1 / 2.2) > 0.02


def unread_file(image: Image.Image) -> bytes | None:
    """The bytes behind an image that is just as `Image.open` returned it."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    if image.tell() or image.decoderconfig:  # The user chose a frame, or a draft size.
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read()
    image.fp.seek(position)
    return data


@contextmanager
def reporting_damage(noun: str) -> Iterator[None]:
    """Turn any decoder error into a `UserError`: damaged files raise nearly every type."""
    try:
        yield
    except UserError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError) as error:
        raise TooLargeError(
            f"The {noun} is larger than its decoder can take, whatever "
            "GRADSIGHT_MAX_IMAGE_PIXELS allows; scale it down."
        ) from error
    except Exception as error:
        printable = "".join(c if c.isprintable() else " " for c in str(error)[:200])
        cause = " ".join(printable.split()) or type(error).__name__
        raise UserError(
            f"The {noun} is damaged or cut short ({cause}); copy or export it again."
        ) from error
