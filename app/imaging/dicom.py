"""Reads a DICOM image. Importing this module needs pydicom, which is an extra."""

import io

from PIL import Image
from pydicom import Dataset, dcmread, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import pixel_array

from gradsight.app.errors import UnsupportedFormatError
from gradsight.app.imaging.budget import reserve
from gradsight.app.imaging.depth import Samples, to_8_bits
from gradsight.app.imaging.dicom_display import DicomFrame
from gradsight.app.imaging.raster import FIRST_FRAME, Raster, check_size
from gradsight.models.inputs.value_range import ValueRange

_DECOMPRESS = "decompress it first, for example with `gdcmconv --raw`"
_BYTES_A_SAMPLE = 24  # At the peak, while a window is applied in floating point.


def read_dicom(data: bytes, max_pixels: int, value_range: ValueRange | None = None) -> Raster:
    """Decode the first frame. A `value_range` takes the place of the file's window."""
    dataset = parse(data)
    if not has_pixels(dataset):
        raise UnsupportedFormatError(
            "The DICOM file holds no pixels: it is a report or an index, or was cut short; "
            "send one of the series' images."
        )
    check_size((dataset.Columns, dataset.Rows), max_pixels)
    channels = int(dataset.get("SamplesPerPixel") or 1)
    reserve(dataset.Columns * dataset.Rows, channels * _BYTES_A_SAMPLE)
    warnings = [FIRST_FRAME] if int(dataset.get("NumberOfFrames") or 1) > 1 else []
    stored = stored_frame(dataset, 0)
    frame = DicomFrame(stored, dataset, warnings)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        shown = frame.palette_colors()
    elif value_range and not frame.is_plain_8_bit:
        negative = stored.ndim == 2 and frame.is_negative()
        return Raster.in_range(frame.values, value_range, warnings, negative=negative)
    elif stored.ndim == 3:
        shown = stored if frame.is_plain_8_bit else to_8_bits(stored, dataset.BitsStored)
    else:
        shown = frame.gray()
    return Raster(Image.fromarray(shown), dataset.get("ICCProfile"), warnings=warnings)


def parse(data: bytes) -> Dataset:
    # pydicom inflates a deflated file whole before it reads any tag, so no size limit could be
    # enforced.
    if uid.DeflatedExplicitVRLittleEndian.encode() in data:
        raise UnsupportedFormatError(f"Deflated DICOM files are not read; {_DECOMPRESS}.")
    dataset = dcmread(io.BytesIO(data), force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # Old files are a bare data set.
        implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def has_pixels(dataset: Dataset) -> bool:
    return any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat"))


def stored_frame(dataset: Dataset, index: int) -> Samples:
    """Decode one frame's stored values."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_valid or not syntax.isprintable():
        raise ValueError("its transfer syntax is not a UID")
    try:
        available = get_decoder(syntax).is_available
    except NotImplementedError:
        available = False
    if not available:
        raise UnsupportedFormatError(
            f"The DICOM file is compressed as {syntax.name}, for which no decoder is installed; "
            f"pip install python-gdcm, or {_DECOMPRESS}."
        )
    try:
        return pixel_array(dataset, index=index)
    except RuntimeError as error:  # Every decoder failed, as Pillow does on 12-bit JPEG.
        raise UnsupportedFormatError(
            f"The DICOM file's pixels ({syntax.name}) are damaged, or are a variant that the "
            f"installed decoders cannot read; {_DECOMPRESS}."
        ) from error
