"""An image that is spooled from memory is read as the image itself, and as its upload, would be."""

import hashlib
import io

import numpy as np
import pytest
import torch
from PIL import Image

from gradsight.app.errors import TooLargeError
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.imaging.sources import spool
from gradsight.models import InputSpec

READER = ImageReader(InputSpec(size=16), max_bytes=10**6, max_pixels=10**4)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)


def turned():
    image = Image.fromarray(PIXELS[..., :3])
    image.getexif()[0x0112] = 6
    return image


IMAGES = {
    "rgb": PIXELS[..., :3],
    "rgba": PIXELS,
    "gray": PIXELS[..., 0],
    "deep": PIXELS[..., 0].astype(np.uint16) * 200,
    "channels first": torch.from_numpy(PIXELS[..., :3]).permute(2, 0, 1),
    "palette": Image.fromarray(PIXELS[..., :3]).quantize(),
    "turned": turned(),
    "preprocessed": torch.linspace(-2, 2, 3 * 16 * 16).reshape(3, 16, 16),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_a_spooled_image_and_its_upload_give_the_images_own_input(kind, tmp_path):
    source = spool(IMAGES[kind], tmp_path / "0")
    expected = READER.prepare(IMAGES[kind]).tensor
    assert torch.equal(READER.prepare(source).tensor, expected)
    with source.open() as file:
        upload = file.read()
    assert torch.equal(READER.prepare(upload).tensor, expected)
    assert source.file_digest() == hashlib.sha256(upload).digest()


def test_an_array_is_encoded_only_once_it_is_opened(tmp_path):
    source = spool(PIXELS, tmp_path / "0")
    READER.prepare(source)
    source.digest()
    assert [path.suffix for path in tmp_path.iterdir()] == [".npy"]
    with source.open() as file:
        assert np.array_equal(Image.open(io.BytesIO(file.read())), PIXELS)


def test_the_limit_on_pixels_holds_for_a_spooled_array(tmp_path):
    source = spool(np.zeros((100, 101), np.uint8), tmp_path / "0")
    with pytest.raises(TooLargeError, match="101 x 100"):
        READER.prepare(source)
