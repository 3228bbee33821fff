"""Reads the formats that Pillow and its HEIC plug-in decode.

Each format's class is called directly. `Image.open` would apply Pillow's process-wide pixel limit
instead of ours, and could reach any decoder that the host program has registered.
"""

import io
import math
from collections.abc import Callable

from PIL import ImageFile
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gradsight.app.errors import UnsupportedFormatError
from gradsight.app.imaging.budget import reserve
from gradsight.app.imaging.raster import FIRST_FRAME, Raster, check_size, to_raster
from gradsight.app.imaging.tiff import open_tiff
from gradsight.app.imaging.wide_color import is_wide, rawmodes, wide_samples
from gradsight.models.inputs.value_range import ValueRange

Opener = Callable[[io.BytesIO], ImageFile.ImageFile]

# The most memory that a pixel takes on its way to a network's input, which `benchmarks/memory.py`
# measures. Pillow holds a colour pixel in 4 bytes, and turning or converting it takes a copy.
_EIGHT_BIT_BYTES = 10
_WHOLE_FRAME_BYTES = 18  # These decoders have a picture of their own, which Pillow then copies.
_DEEP_BYTES = 24


def read_pillow(
    opener: Opener, data: bytes, max_pixels: int, value_range: ValueRange | None, draft: int | None
) -> Raster:
    """Decode the first frame of the file that `opener` understands."""
    stream = _StrictStream(data)
    image = opener(stream)
    check_size(image.size, max_pixels)
    if draft:
        image.draft(None, (draft, draft))
    several = getattr(image, "is_animated", False)
    wide = is_wide(image)
    reserve(image.width * image.height, _bytes_a_pixel(image, wide))
    stream.must_not_end = ImageFile.LOAD_TRUNCATED_IMAGES
    image.load()
    samples = wide_samples(image, opener(_StrictStream(data))) if wide else None
    raster = to_raster(image, value_range, samples)
    if several:
        raster.warnings.append(FIRST_FRAME)
    return raster


def read_heic(data: bytes, max_pixels: int) -> Raster:
    """Decode the primary image, which libheif turns upright itself."""
    try:
        import pi_heif
    except ImportError:
        raise UnsupportedFormatError(
            "HEIC images need an extra: pip install 'gradsight[heic]', or export a JPEG."
        ) from None
    file = pi_heif.open_heif(io.BytesIO(data))
    check_size(file.size, max_pixels)
    reserve(math.prod(file.size), _WHOLE_FRAME_BYTES)
    raster = to_raster(file.to_pillow(), None)
    if len(file) > 1:
        raster.warnings.append("The file holds several images; only the primary one is used.")
    return raster


def _bytes_a_pixel(image: ImageFile.ImageFile, wide: bool) -> int:
    if wide or image.mode.startswith(("I", "F")):
        return _DEEP_BYTES
    return _WHOLE_FRAME_BYTES if image.format in ("WEBP", "AVIF") else _EIGHT_BIT_BYTES


def _open_png(stream: io.BytesIO) -> PngImageFile:
    PngImageFile(stream).verify()  # Loading skips the checksums of the pixel data.
    stream.seek(0)
    image = PngImageFile(stream)
    # Pillow widens 2-bit and 4-bit grays to 8 bits, but not the gray that is keyed out.
    step = {"L;2": 85, "L;4": 17}.get(rawmodes(image).pop())
    if step and "transparency" in image.info:
        image.info["transparency"] *= step
    return image


OPENERS: dict[str, Opener] = {
    "JPEG": jpeg_factory,
    "PNG": _open_png,
    "WebP": WebPImageFile,
    "AVIF": AvifImageFile,
    "TIFF": open_tiff,
    "BMP": BmpImageFile,
    "GIF": GifImageFile,
}


class _StrictStream(io.BytesIO):
    """A stream that raises on a read past its end, once `must_not_end` is set.

    Training code often sets `LOAD_TRUNCATED_IMAGES`, after which Pillow fills the missing part of
    any image in the process with gray.
    """

    must_not_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self.must_not_end and size and not chunk:
            raise EOFError("image file is truncated")
        return chunk
