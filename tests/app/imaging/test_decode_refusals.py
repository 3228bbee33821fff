"""Files that must be refused, with a `UserError` and never a wrong picture."""

import io
import random
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile

from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.formats import has_image_signature

KINDS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))

# Pillow also warns of the damage that it meets in TIFF directories.
damaged_tags = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


def encode(kind, image=NOISE, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_an_empty_file():
    with pytest.raises(UserError, match="empty"):
        decode(b"")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"BMW,3 series\nAudi,A4\n", "not a known kind"),
        (encode("TGA"), "not a known kind"),
        (encode("ICO"), "not a known kind"),
        (encode("EPS"), "PostScript"),
        (encode("PPM"), "Netpbm"),
        (encode("JPEG2000"), "JPEG 2000"),
        (b"%PDF-1.7", "PDF"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named_and_the_listed_ones_offered(data, cause):
    with pytest.raises(UnsupportedFormatError, match=f"{cause}.*JPEG, PNG"):
        decode(data)


def test_text_is_not_taken_for_an_image():
    assert not any(map(has_image_signature, [b"BMW,3 series", b"P1,cat", b"GIF,1", b"MM,2"]))


def test_without_the_heic_extra_the_message_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(UnsupportedFormatError, match=r"gradsight\[heic\]"):
        decode(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize("kind", KINDS)
def test_the_pixel_limit_is_exact(kind):
    assert decode(encode(kind), max_pixels=32 * 24).image.size == (32, 24)
    with pytest.raises(TooLargeError, match=r"32 x 24.*GRADSIGHT_MAX_IMAGE_PIXELS"):
        decode(encode(kind), max_pixels=32 * 24 - 1)


def test_a_huge_image_is_refused_from_its_header():
    data = encode("JPEG").replace(struct.pack(">HH", 24, 32), struct.pack(">HH", 60_000, 60_000), 1)
    with pytest.raises(TooLargeError, match="120 megapixels"):
        decode(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_pillows_own_limit_is_neither_applied_nor_changed(kind, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(encode(kind)).image.size == (32, 24)
    assert Image.MAX_IMAGE_PIXELS == 10


@damaged_tags
@pytest.mark.parametrize("lenient_host", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_never_filled_in(kind, lenient_host, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_host)
    data = encode(kind)
    assert decode(data).image.size == NOISE.size
    for length in range(20, len(data) - 20, len(data) // 25):
        with pytest.raises(UserError, match=r"cut short|kind of samples"):
            decode(data[:length])


def test_a_png_with_a_wrong_checksum():
    data = bytearray(encode("PNG"))
    data[-13] ^= 1
    with pytest.raises(UserError, match="checksum"):
        decode(bytes(data))


@damaged_tags
@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_gives_a_picture_or_a_one_line_refusal(kind):
    rng = random.Random(kind)
    exif = Image.Exif()
    exif[0x0112] = 6
    seed = encode(kind, NOISE if kind == "JPEG" else NOISE.convert("RGBA"), exif=exif)
    modes, refusals = set(), []
    for _ in range(200):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 6)):
            data[rng.randrange(rng.choice([min(300, len(data)), len(data)]))] = rng.randrange(256)
        try:
            modes.add(decode(bytes(data), max_pixels=10**6).image.mode)
        except UserError as error:
            refusals.append(str(error))
    assert modes <= {"RGB"}
    assert refusals
    assert all(message.isprintable() for message in refusals)
