"""Each kind of image, made here with known pixels."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageCms

from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import decode, from_pillow

RED, GREEN, BLUE, WHITE = [255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]
QUADRANTS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(16, 0).repeat(24, 1)

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def encode(image, kind, **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, kind, **options)
    return file.getvalue()


def turned(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(STORED[orientation](QUADRANTS), kind, exif=exif)


def png(width, depth, color_type, row, **chunks):
    """A one-row PNG written from the specification, for the kinds that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, 1, depth, color_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    bodies = [name.encode() + body for name, body in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        for body in bodies
    )


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


def pixels(picture):
    return np.asarray(picture.image).astype(int)


def row(data):
    return pixels(decode(data))[0].tolist()


def grays(*levels):
    return [[level] * 3 for level in levels]


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    exchanged = srgb_profile().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
    return exchanged.replace(b"?XYZ", b"bXYZ")


def linear_gray_profile():
    """A gray profile whose only tag is a tone curve with no points, which means identity."""
    header = srgb_profile()[:128].replace(b"RGB ", b"GRAY")
    body = struct.pack(">I4sII", 1, b"kTRC", 144, 12) + b"curv" + bytes(8)
    return struct.pack(">I", 128 + len(body)) + header[4:] + body


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "GIF", "JPEG", "WEBP", "AVIF"])
def test_an_ordinary_file_gives_its_pixels_and_no_warning(kind):
    picture = decode(encode(QUADRANTS, kind))
    assert picture.image.mode == "RGB"
    assert picture.warnings == ()
    lossy = kind in ("JPEG", "WEBP", "AVIF")
    assert np.abs(pixels(picture) - QUADRANTS).mean() <= (8 if lossy else 0)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation_comes_out_upright(kind, orientation):
    data = turned(kind, orientation)
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    for picture in decode(data), from_pillow(loaded):
        assert np.abs(pixels(picture) - QUADRANTS).mean() < 10


@pytest.mark.parametrize("orientation", [1, 6])
def test_no_metadata_is_left_to_be_applied_twice(orientation):
    image = decode(turned("JPEG", orientation)).image
    assert type(image) is Image.Image
    assert image.info == {}
    assert dict(image.getexif()) == {}


def test_damaged_exif_does_not_cost_the_picture():
    picture = decode(png(1, 8, 0, b"\x80", eXIf=b"not a TIFF header"))
    assert pixels(picture).tolist() == [grays(128)]
    assert "EXIF" in picture.warnings[0]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(2, 1, 0, b"\x40"), grays(0, 255)),
        (png(4, 2, 0, b"\x1b"), grays(0, 85, 170, 255)),
        (png(2, 4, 0, b"\x1f"), grays(17, 255)),
        (png(3, 16, 0, words(0, 257 * 100, 65535)), grays(0, 100, 255)),
        (png(2, 16, 0, words(257 * 90, 257 * 90)), grays(90, 90)),
        (png(1, 16, 2, words(257 * 10, 257 * 200, 0)), [[10, 200, 0]]),
        (png(2, 1, 3, b"\x40", PLTE=bytes(RED + BLUE)), [RED, BLUE]),
    ],
    ids=["1-bit", "2-bit", "4-bit", "16-bit", "flat 16-bit", "16-bit RGB", "palette"],
)
def test_png_depths_fill_the_8_bit_range(data, expected):
    assert row(data) == expected
    assert decode(data).warnings == ()


@pytest.mark.parametrize(
    "data",
    [
        png(3, 16, 0, words(10, 1610, 4090)),
        png(3, 16, 2, words(*[10] * 3, *[1610] * 3, *[4090] * 3)),
        png(3, 16, 4, words(10, 65535, 1610, 65535, 4090, 65535)),
        png(3, 16, 6, words(*[10] * 3, 65535, *[1610] * 3, 65535, *[4090] * 3, 65535)),
    ],
    ids=["gray", "RGB", "gray and alpha", "RGBA"],
)
def test_12_bits_stored_in_16_need_their_range(data):
    with pytest.raises(UserError, match=r"value_range = \[0, 4095\]"):
        decode(data)
    assert pixels(decode(data, value_range=(10, 4090))).tolist() == [grays(0, 100, 255)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(2, 1, 0, b"\x40", tRNS=words(0)), grays(255, 255)),
        (png(4, 2, 0, b"\x1b", tRNS=words(1)), grays(0, 255, 170, 255)),
        (png(2, 4, 0, b"\x12", tRNS=words(1)), grays(255, 34)),
        (png(2, 8, 0, b"\x01\x02", tRNS=words(1)), grays(255, 2)),
        (png(3, 16, 0, words(25699, 25700, 51400), tRNS=words(25699)), grays(255, 100, 200)),
        (png(2, 8, 2, bytes([1, 2, 3, 1, 2, 4]), tRNS=words(1, 2, 3)), [WHITE, [1, 2, 4]]),
        (png(2, 16, 2, words(65534, 0, 0, 65534, 0, 1), tRNS=words(65534, 0, 0)), [WHITE, RED]),
        (png(2, 1, 3, b"\x40", PLTE=bytes(RED + BLUE), tRNS=b"\0"), [WHITE, BLUE]),
        (png(2, 1, 3, b"\x40", PLTE=bytes(RED + BLUE), tRNS=b"\x33"), [[255, 204, 204], BLUE]),
        (png(2, 8, 4, bytes([0, 51, 9, 255])), grays(204, 9)),
    ],
    ids=["1", "2", "4", "8", "16", "RGB", "RGB 16", "palette", "palette alpha", "gray alpha"],
)
def test_exactly_the_transparent_pixels_turn_white(data, expected):
    assert row(data) == expected
    assert decode(data).warnings == ("Transparent pixels were laid over white.",)


def test_a_gif_keys_out_its_transparent_colour():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette(RED + BLUE)
    assert row(encode(image, "GIF", transparency=1)) == [RED, WHITE]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(arrays(np.uint8, (3, 5, 4)), st.sampled_from(["PNG", "TIFF", "WEBP"]))
def test_alpha_follows_the_over_operator(rgba, kind):
    picture = decode(encode(rgba, kind, lossless=True))
    alpha = rgba[..., 3:] / 255
    assert np.abs(pixels(picture) - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 1
    assert bool(picture.warnings) == (alpha < 1).any()


def test_png_gamma_is_reported_but_not_applied():
    linear = png(1, 8, 0, b"\x40", gAMA=struct.pack(">I", 100_000))
    assert row(linear) == grays(64)
    assert "gamma" in decode(linear).warnings[0]
    assert decode(png(1, 8, 0, b"\x40", gAMA=struct.pack(">I", 45_455))).warnings == ()


def test_an_hdr_transfer_curve_is_reported():
    data = encode(QUADRANTS, "AVIF")
    curve = data.index(b"colrnclx") + 11
    assert "colour space" in decode(data[:curve] + b"\x10" + data[curve + 1 :]).warnings[0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_profile_is_applied_unless_colour_management_is_off(kind):
    data = encode(QUADRANTS, kind, icc_profile=swapped_profile())
    assert np.abs(pixels(decode(data)) - QUADRANTS[..., ::-1]).mean() < 8
    assert np.abs(pixels(decode(data, color_management=False)) - QUADRANTS).mean() < 8


def test_a_profile_reaches_palettes_and_transparent_images():
    profile = b"swapped\0\0" + zlib.compress(swapped_profile())
    data = png(2, 1, 3, b"\x40", iCCP=profile, PLTE=bytes(GREEN + RED), tRNS=b"\0")
    assert row(data) == [WHITE, BLUE]


def test_a_gray_profile_is_applied():
    levels = np.array([[0, 64, 128, 255]], np.uint8)
    expected = 255 * (1.055 * (levels / 255) ** (1 / 2.4) - 0.055).clip(0)
    picture = decode(encode(levels, "PNG", icc_profile=linear_gray_profile()))
    assert np.abs(pixels(picture) - expected[..., None]).max() <= 1


def test_an_srgb_profile_costs_no_transform(monkeypatch):
    data = encode(QUADRANTS, "PNG", icc_profile=srgb_profile())
    decode(data)
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    assert (pixels(decode(data)) == QUADRANTS).all()


@pytest.mark.parametrize("profile", [srgb_profile(), b"junk" * 50], ids=["mismatched", "damaged"])
def test_a_profile_that_does_not_fit_is_ignored_and_reported(profile):
    picture = decode(encode(np.full((2, 2), 77, np.uint8), "PNG", icc_profile=profile))
    assert (pixels(picture) == 77).all()
    assert "profile" in picture.warnings[0]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_without_a_profile_is_not_a_negative(kind):
    picture = decode(encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind))
    assert np.abs(pixels(picture) - RED).max() <= 2
    assert "CMYK" in picture.warnings[0]


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "MPO", "PNG", "WEBP", "AVIF"])
def test_the_first_frame_is_used_and_the_rest_reported(kind):
    first, second = (Image.new("RGB", (16, 16), color) for color in ("red", "blue"))
    picture = decode(encode(first, kind, save_all=True, append_images=[second]))
    assert np.abs(pixels(picture) - RED).max() <= 5
    assert "only the first" in picture.warnings[0]


def test_threads_that_share_a_transform_get_the_serial_result():
    noise = np.random.default_rng(0).integers(0, 256, (8, 200, 200, 3), np.uint8)
    files = [encode(image, "TIFF", icc_profile=swapped_profile()) for image in noise] * 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(decode, files)) == list(map(decode, files))


class TestFromPillow:
    @pytest.mark.parametrize("mode", ["RGB", "RGBA", "RGBX", "RGBa", "P", "YCbCr", "HSV", "LAB"])
    def test_takes_any_colour_mode(self, mode):
        image = Image.fromarray(QUADRANTS).convert("RGBA" if mode == "RGBa" else "RGB")
        picture = from_pillow(image.convert(mode))
        assert np.abs(pixels(picture) - QUADRANTS).mean() < 8  # 8-bit Lab is that coarse.
        assert picture.warnings == ()

    @pytest.mark.parametrize("dtype", [bool, np.uint16, np.int32, np.float32])
    def test_takes_any_gray_mode(self, dtype):
        image = Image.fromarray(np.array([[0, 1000]]).astype(dtype))
        assert pixels(from_pillow(image, value_range=(0, 1000))).tolist() == [grays(0, 255)]

    @pytest.mark.parametrize("orientation", [1, 6])
    def test_leaves_the_image_alone(self, orientation):
        image = Image.open(io.BytesIO(turned("PNG", orientation)))
        before = image.tobytes(), dict(image.info)
        from_pillow(image).image.paste("black", (0, 0, 9, 9))
        assert (image.tobytes(), image.info) == before

    def test_reads_an_unloaded_image_from_its_file(self):
        image = Image.open(io.BytesIO(png(1, 16, 2, words(0, 1600, 4080))))
        assert pixels(from_pillow(image, value_range=(0, 4080))).tolist() == [[[0, 100, 255]]]
        assert image.getpixel((0, 0)) == (0, 6, 15)

    def test_keeps_the_frame_or_draft_size_that_was_chosen(self):
        pages = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
        data = encode(pages[0], "TIFF", save_all=True, append_images=pages[1:])
        image = Image.open(io.BytesIO(data))
        image.seek(1)
        assert (pixels(from_pillow(image)) == BLUE).all()
        image = Image.open(io.BytesIO(encode(QUADRANTS, "JPEG")))
        image.draft("RGB", (24, 16))
        assert from_pillow(image).image.size == (24, 16)

    def test_refuses_an_image_without_pixels(self):
        with pytest.raises(UserError, match="no pixels"):
            from_pillow(Image.new("RGB", (0, 5)))
