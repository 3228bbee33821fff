"""What a format's reader hands on: pixels of 8 bits a sample, not yet upright or sRGB."""

from dataclasses import dataclass, field

from PIL import Image

from gradsight.app.errors import TooLargeError

FIRST_FRAME = "The file holds several frames or pages; only the first is used."


@dataclass
class Raster:
    """An image in any of Pillow's 8-bit modes, with the metadata that says how to show it."""

    image: Image.Image
    profile: bytes | None = None
    gamma: float | None = None
    orientation: int = 1
    warnings: list[str] = field(default_factory=list)


def check_size(size: tuple[int, int], max_pixels: int) -> None:
    """Refuse an image from the size in its header, before memory is set aside for it."""
    width, height = size
    if width * height > max_pixels:
        raise TooLargeError(
            f"The image is {width} x {height} pixels, past the limit of {max_pixels / 1e6:g} "
            "megapixels; scale it down or raise GRADSIGHT_MAX_IMAGE_PIXELS."
        )
