"""Reading the samples of an image's bands, as its file stores them."""

import io
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.app.imaging.budget import reserve
from gradsight.app.imaging.decode import reporting_damage
from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.raster import check_size
from gradsight.app.imaging.readers import OPENERS
from gradsight.app.imaging.tiff import GDAL_NODATA, nodata_of
from gradsight.app.imaging.tiff_pages import page_samples
from gradsight.app.imaging.wide_color import is_wide, wide_samples
from gradsight.models.errors import ModelError
from gradsight.models.inputs.bands import with_bands_last
from gradsight.models.inputs.spec import MOST_BANDS, InputSpec

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_MOST_BYTES_A_PIXEL = 24  # Of the limit on pixels, so that bands take no more than a deep photo.
_DRAWING_BYTES = 12  # For each pixel: the picture for people, and two planes in floating point.
_GDAL_METADATA = 42112
_GDAL_NAME = re.compile(r'sample="(\d{1,4})" role="description">([^<]*)<')
_OME_NAME = re.compile(r'<(?:\w+:)?Channel\b[^<>]*?\sName="([^"]*)"')
_MINISWHITE, _MINISBLACK, _RGB, _PALETTE, _SEPARATED, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = 7  # The compression whose decoder turns YCbCr back into the three bands.
_FORMS = "give a TIFF, a .npy file or an array"


@dataclass(frozen=True)
class StoredBands:
    samples: NDArray[Any]  #: (H, W, C)
    nodata: float | None = None


def read_bands(data: bytes, spec: InputSpec, max_pixels: int) -> StoredBands:
    """Decode a TIFF, or a picture in another format whose channels are the bands."""
    kind = identify(data)
    if kind not in OPENERS:
        found = f"a {kind} file" if kind else "not a known kind of image" if data else "empty"
        raise UnsupportedFormatError(
            f"The model takes {spec.channels} bands, and the file is {found}; {_FORMS}."
        )
    with reporting_damage(f"{kind} file"):
        if kind != "TIFF":
            return StoredBands(_read_picture(kind, data, spec.channels, max_pixels))
        from tifffile import TiffFile  # It is slow to import, and photos do without it.

        with TiffFile(io.BytesIO(data)) as file:
            return _read_tiff(file, spec, max_pixels)


def bands_of_array(array: NDArray[Any], channels: int, max_pixels: int) -> StoredBands:
    """Find which end of an array has the bands."""
    samples = _bands_last(array, channels)
    _admit(samples.shape, samples.itemsize, channels, max_pixels)
    return StoredBands(samples)


def _read_tiff(file: "TiffFile", spec: InputSpec, max_pixels: int) -> StoredBands:
    first = file.pages.first
    # Unless it is told otherwise, tifffile writes an (H, W, C) array as H pages of W by C.
    may_be_rows = first.is_shaped and first.samplesperpixel == 1
    may_be_rows &= first.imagewidth == spec.channels
    pages = _full_pages(file, math.inf if may_be_rows else MOST_BANDS)
    count, itemsize = sum(page.samplesperpixel for page in pages), first.bitspersample // 8 or 1
    shape = (first.imagelength, first.imagewidth, count)
    if is_array := may_be_rows and count > 1:
        shape = _bands_last(np.broadcast_to(0, (count, *shape[:2])), spec.channels).shape
    _admit(shape, itemsize, spec.channels, max_pixels)
    _check_order(_stored_names(file), spec)
    parts = [_planes(page, spec) for page in pages]
    planes = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return StoredBands(
        _bands_last(planes, spec.channels) if is_array else np.moveaxis(planes, 0, -1),
        nodata_of(first.tags.valueof(GDAL_NODATA)),
    )


def _full_pages(file: "TiffFile", most: float) -> list["TiffPage"]:
    """List the pages that hold bands, and so leave out overviews, thumbnails and masks."""
    first, pages = file.pages.first, []
    if first.is_reduced or first.imagedepth > 1:
        raise UnsupportedFormatError(
            "The TIFF starts with a preview or a volume; save it with the bands first."
        )
    for page in (each.aspage() for each in file.pages):
        is_as_large = page.shaped[1:4] == first.shaped[1:4]
        if is_as_large and not (page.is_reduced or page.is_mask):
            pages.append(page)
        if len(pages) > most:
            raise TooLargeError(f"The TIFF has more pages than the limit of {MOST_BANDS:,} bands.")
    return pages


def _planes(page: "TiffPage", spec: InputSpec) -> NDArray[Any]:
    """Decode a page as (C, H, W). An interleaved one keeps its order in memory."""
    is_rgb_in_jpeg = (page.photometric, page.compression) == (_YCBCR, _JPEG)
    plain = [_MINISBLACK, _RGB]
    if spec.has_bands:  # These only say how to show the samples, which matters to a photo alone.
        plain += [_MINISWHITE, _PALETTE, _SEPARATED]
    if page.photometric not in plain and not is_rgb_in_jpeg:
        kind = getattr(page.photometric, "name", page.photometric)
        raise UnsupportedFormatError(
            f"The TIFF's samples are not plain values, but {kind}; save it as MINISBLACK."
        )
    if len(page.dataoffsets) < math.prod(page.chunked):  # tifffile would make up the rest.
        raise ValueError("it has fewer strips or tiles than its size needs")
    try:
        samples = page_samples(page)[:, 0]
    except (ValueError, ImportError) as error:
        if "imagecodecs" not in str(error):
            raise
        raise UnsupportedFormatError(
            "This TIFF's compression needs an extra: pip install 'gradsight[tiff]'."
        ) from error
    return samples[..., 0] if len(samples) > 1 else np.moveaxis(samples[0], -1, 0)


def _stored_names(file: "TiffFile") -> dict[int, str]:
    """Give the names that GDAL or a microscope's OME metadata has for the bands, by their place."""
    if names := _OME_NAME.findall(file.ome_metadata or ""):
        return dict(enumerate(names))
    metadata = str(file.pages.first.tags.valueof(_GDAL_METADATA, ""))
    return dict(sorted((int(place), name) for place, name in _GDAL_NAME.findall(metadata)))


def _check_order(stored: dict[int, str], spec: InputSpec) -> None:
    """Refuse a file that has any of the model's bands in another place."""
    places = {name.casefold(): place for place, name in enumerate(spec.band_names or ())}
    own = {place: name for place, name in stored.items() if place < spec.channels}
    if any(places.get(name.casefold(), place) != place for place, name in own.items()):
        raise UserError(
            f"The file's bands are {', '.join(own.values())}, and the model takes "
            f"{', '.join(spec.bands)}; save them in that order."
        )


def _read_picture(kind: str, data: bytes, channels: int, max_pixels: int) -> NDArray[Any]:
    image = OPENERS[kind](io.BytesIO(data))
    mode = {"P": "RGB", "1": "L"}.get(image.mode, image.mode)
    count = 3 if mode == "RGB" else len(image.getbands())
    _admit((image.height, image.width, count), 2, channels, max_pixels)
    if not is_wide(image):
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image).convert(mode)))
    if mode != "RGB":
        raise UnsupportedFormatError(f"A {kind} file's 16-bit alpha is not read; {_FORMS}.")
    image.load()
    return wide_samples(image, OPENERS[kind](io.BytesIO(data)))


def _bands_last(array: NDArray[Any], channels: int) -> NDArray[Any]:
    try:
        return with_bands_last(array, channels)
    except ModelError as error:
        raise UserError(str(error)) from None


def _admit(shape: tuple[int, ...], itemsize: int, channels: int, max_pixels: int) -> None:
    """Check an (H, W, C) shape before any sample is decoded, and wait until it fits in memory."""
    height, width, count = shape
    if count > MOST_BANDS:
        raise TooLargeError(f"The image has {count:,} bands, and the limit is {MOST_BANDS:,}.")
    if count != channels:
        raise UserError(
            f"The image has {count} {'band' if count == 1 else 'bands'}, and the model takes "
            f"{channels}; give the bands that it was trained on, in their order, in one file."
        )
    if not height or not width:
        raise UserError("The image has no pixels; check how it was cropped or resized.")
    check_size((width, height), max_pixels)
    if (size := math.prod(shape) * itemsize) > (most := _MOST_BYTES_A_PIXEL * max_pixels):
        raise TooLargeError(
            f"The image's {count} bands take {size:,} bytes, and the limit is {most:,}; cut it "
            "into parts, or raise GRADSIGHT_MAX_IMAGE_PIXELS."
        )
    # What is done to a picture later is counted by the pixel, for three channels.
    reserve(height * width * math.ceil(count / 3), 3 * itemsize + _DRAWING_BYTES)
