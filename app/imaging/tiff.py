"""Corrects or refuses the TIFF files that Pillow would silently misread."""

import io

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from gradsight.app.errors import UnsupportedFormatError
from gradsight.app.imaging.depth import Samples
from gradsight.app.imaging.wide_color import rename_rawmodes
from gradsight.models.inputs.value_range import ValueRange

GDAL_NODATA = 42113  #: The tag with the value that marks a missing sample.
_UNSIGNED, _SIGNED = 1, 2
_WHITE_IS_ZERO, _YCBCR = 0, 6
_INTERLEAVED, _PLANAR = 1, 2
_UNSPECIFIED, _PREMULTIPLIED = 0, 1  # What an extra sample is.
#: By photometric interpretation: gray twice, RGB, palette, CMYK, YCbCr and Lab.
_COLOUR_BANDS: dict[int | None, int] = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}
_INTERLEAVE = "save it as plain gray or RGB with interleaved samples"

# libtiff returns samples in this machine's byte order, but Pillow unpacks these in the file's.
_NATIVE = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}


class _CheckedTiff(TiffImageFile):
    def _setup(self) -> None:
        """Check the tags before Pillow plans by them, since it drops bands that it cannot use."""
        tags = self.tag_v2
        _check_bands(tags)
        _check_compression(tags)
        if tags.get(Tag.SamplesPerPixel) == 1:
            # One plane is stored alike either way, but Pillow unpacks any plane as plain bytes.
            tags[Tag.PlanarConfiguration] = _INTERLEAVED
        super()._setup()

    def load_prepare(self) -> None:
        """Set the pixels' memory aside here, since Pillow would first apply its own limit."""
        if self.tile:
            size = self.tag_v2[Tag.ImageWidth], self.tag_v2[Tag.ImageLength]
            self.im = Image.new(self.mode, size, None).im
        super().load_prepare()


def open_tiff(stream: io.BytesIO) -> TiffImageFile:
    """Read the first page's header and correct Pillow's plan for unpacking it."""
    try:
        image = _CheckedTiff(stream)
    except SyntaxError as error:
        if "unknown pixel mode" not in str(error) and "samples per pixel" not in str(error):
            raise
        raise UnsupportedFormatError(
            "The TIFF's kind of samples is not read (such as 64-bit or floating-point colour); "
            "save it as plain gray or RGB with 8 or 16 bits a sample."
        ) from error
    tags = image.tag_v2
    if Tag.DNGVersion in tags or tags.get(Tag.NewSubfileType, 0) & 1:
        raise UnsupportedFormatError(
            "The file starts with a preview instead of the picture, as camera raw files do; "
            "export it as JPEG, PNG or plain TIFF."
        )
    if image.use_load_libtiff:
        rename_rawmodes(image, _NATIVE)
    if _is_planar(image):
        _correct_planes(image)
    return image


def _correct_planes(image: TiffImageFile) -> None:
    if image.use_load_libtiff:
        if image.mode not in ("LA", "PA"):
            return
    elif image.tag_v2.get(Tag.ExtraSamples) != (_PREMULTIPLIED,):
        if bits(image) == 16 and image.mode in ("RGB", "RGBA"):
            # Pillow unpacks uncompressed planes as 8-bit, whatever their depth.
            order = "B" if image.tag_v2.prefix == TiffImagePlugin.MM else "L"
            rename_rawmodes(image, {band: f"{band};16{order}" for band in "RGBA"})
            return
        is_ycbcr = image.tag_v2.get(Tag.PhotometricInterpretation) == _YCBCR
        if bits(image) == 8 and image.mode in ("RGB", "RGBA", "CMYK") and not is_ycbcr:
            return
    raise UnsupportedFormatError(
        f"The TIFF stores {bits(image)}-bit {image.mode} in separate planes of a kind that is not "
        f"read; {_INTERLEAVE}."
    )


def _check_bands(tags: ImageFileDirectory_v2) -> None:
    """Refuse any band beyond those of the colours and one of alpha."""
    colours = _COLOUR_BANDS.get(tags.get(Tag.PhotometricInterpretation))
    extra = tags.get(Tag.ExtraSamples, ())
    bands = tags.get(Tag.SamplesPerPixel, 1)
    if colours and bands > colours and (bands > colours + 1 or _UNSPECIFIED in extra):
        raise _too_many_bands(bands, colours)


def _check_compression(tags: ImageFileDirectory_v2) -> None:
    """Refuse one that Pillow does not know, for which it would call the file damaged."""
    if (code := tags.get(Tag.Compression, 1)) not in TiffImagePlugin.COMPRESSION_INFO:
        raise UnsupportedFormatError(
            f"The TIFF's compression (number {code}) is not read; save it with JPEG or Deflate."
        )


def check_nothing_is_lost(
    image: TiffImageFile, value_range: ValueRange | None, *, has_low_bytes: bool
) -> None:
    """Refuse a loaded page of which Pillow has dropped a band, or bits that the model needs."""
    tags = image.tag_v2
    _check_bands(tags)
    # Some writers do not declare their alpha. Only where it is all opaque is it surely no data.
    is_undeclared = image.mode == "RGBA" and Tag.ExtraSamples not in tags
    if is_undeclared and image.getchannel("A").getextrema() != (255, 255):
        raise _too_many_bands(4, 3)
    # libtiff's planes are always unpacked to their high bytes.
    is_cut = not has_low_bytes or (_is_planar(image) and image.use_load_libtiff)
    is_deep_colour = bits(image) == 16 and len(image.getbands()) > 1
    if is_deep_colour and is_cut and value_range not in (None, (0, 2**16 - 1)):
        raise UnsupportedFormatError(
            "Only 8 of this TIFF's 16 bits could be read, which is too few for the model's "
            f"value_range; {_INTERLEAVE}, and give the file itself."
        )


def bits(image: TiffImageFile) -> int:
    """The depth of a sample in the file."""
    return int(image.tag_v2.get(Tag.BitsPerSample, (1,))[0])


def is_signed_8_bit(image: Image.Image) -> bool:
    """Whether Pillow has taken signed bytes for unsigned ones."""
    return isinstance(image, TiffImageFile) and image.mode == "L" and _format(image) == _SIGNED


def true_samples(image: TiffImageFile) -> Samples:
    """A gray page's samples with the file's signedness, which Pillow's modes cannot all hold."""
    samples = np.asarray(image)
    if is_signed_8_bit(image):
        return samples.view(np.int8)
    if image.mode == "I" and _format(image) == _UNSIGNED:
        return samples.view(np.uint32)
    return samples


def is_negative(image: TiffImageFile) -> bool:
    """Whether zero means white. Pillow inverts such a page only up to 8 bits."""
    return bool(image.tag_v2.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO)


def nodata_of(tag: object) -> float | None:
    """Read the value of a `GDAL_NODATA` tag, which is a number as text."""
    return float(str(tag)) if tag else None


def with_nodata_as_nan(samples: Samples, image: TiffImageFile) -> Samples:
    """Mark the samples that a GeoTIFF says are missing, as a file of bands has them marked."""
    nodata = nodata_of(image.tag_v2.get(GDAL_NODATA))
    with np.errstate(over="ignore"):
        if nodata is None or not (missing := samples == nodata).any():
            return samples
    return np.where(missing, np.float32("nan"), samples)


def _format(image: TiffImageFile) -> int:
    return int(image.tag_v2.get(Tag.SampleFormat, (_UNSIGNED,))[0])


def _is_planar(image: TiffImageFile) -> bool:
    return bool(image.tag_v2.get(Tag.PlanarConfiguration) == _PLANAR)


def _too_many_bands(bands: int, colours: int) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"The TIFF has {bands} bands, of which it declares {colours} as gray or colour, and not "
        "the rest as one alpha; save the bands that the model takes as plain gray or RGB, with 8 "
        f"or 16 bits a sample. If the model takes them all, state channels = {bands} and their "
        "band_names in its input."
    )
