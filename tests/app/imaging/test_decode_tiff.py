"""TIFF's many layouts, written by tifffile, which shares no code with Pillow."""

import io

import numpy as np
import pytest
import tifffile

from gradsight.app.errors import UnsupportedFormatError, UserError
from gradsight.app.imaging.decode import decode

LEVELS = np.random.default_rng(0).permutation(np.arange(20 * 24 * 3) % 256).reshape(20, 24, 3)
GRAY = np.arange(20 * 24).reshape(20, 24) % 256

either_order = pytest.mark.parametrize("byteorder", "<>")
either_compression = pytest.mark.parametrize("compression", [None, "zlib"])


def read(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    picture = decode(file.getvalue())
    return np.asarray(picture.image), picture.warnings


@either_order
@either_compression
@pytest.mark.parametrize(
    ("samples", "stretched"),
    [
        (GRAY.astype("u1"), False),
        ((GRAY * 257).astype("u2"), False),
        ((GRAY * 4 + 30_000).astype("u2"), True),
        ((GRAY - 128).astype("i1"), True),
        ((GRAY * 100 - 9000).astype("i2"), True),
        ((GRAY * 9999 - 70_000).astype("i4"), True),
        ((GRAY / 40 - 3).astype("f4"), True),
    ],
    ids=["u1", "u2", "narrow u2", "i1", "i2", "i4", "f4"],
)
def test_gray_samples(samples, stretched, byteorder, compression):
    pixels, warnings = read(samples, byteorder=byteorder, compression=compression)
    assert (pixels == GRAY[..., None]).all()
    assert any("stretched" in warning for warning in warnings) == stretched


def test_unsigned_32_bit_samples_do_not_wrap():
    assert (read((GRAY * 16_000_000).astype("u4"))[0] == GRAY[..., None]).all()


@pytest.mark.parametrize(
    "samples", [GRAY.astype("u1"), (GRAY * 257).astype("u2"), GRAY.astype("f4")]
)
def test_white_is_zero(samples):
    assert (read(samples, photometric="miniswhite")[0] == 255 - GRAY[..., None]).all()


@either_order
@either_compression
@pytest.mark.parametrize("step", [257, 16])
def test_16_bit_colour(step, byteorder, compression):
    pixels, warnings = read(
        (LEVELS * step).astype("u2"), byteorder=byteorder, compression=compression
    )
    assert (pixels == LEVELS).all()
    assert bool(warnings) == (step == 16)


@either_order
@either_compression
def test_16_bit_colour_in_separate_planes(byteorder, compression):
    planes = np.moveaxis(LEVELS * 257, -1, 0).astype("u2")
    options = {"byteorder": byteorder, "compression": compression}
    assert (read(planes, photometric="rgb", planarconfig="separate", **options)[0] == LEVELS).all()


def test_tiles_and_bigtiff():
    assert (read(LEVELS.astype("u1"), tile=(16, 16), bigtiff=True)[0] == LEVELS).all()


def test_nan_and_infinity_do_not_spoil_the_range():
    pixels, warnings = read(np.array([[np.nan, -np.inf, 1, 2, 6, np.inf]], "f4"))
    assert pixels[0, :, 0].tolist() == [0, 0, 0, 51, 255, 255]
    assert "NaN" in warnings[0]
    with pytest.raises(UserError, match="Every pixel"):
        read(np.full((2, 2), np.nan, "f4"))


def test_a_constant_float_image_is_reported_as_blank():
    assert "blank" in read(np.full((2, 2), 0.5, "f4"))[1][0]


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (GRAY.astype("f8"), {}),
        (LEVELS.astype("f4"), {"photometric": "rgb"}),
        (np.zeros((8, 8, 13), "u2"), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.zeros((2, 8, 8), "u2"), {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
    ids=["double", "float colour", "multispectral", "two planes"],
)
def test_other_samples_are_refused(samples, options):
    with pytest.raises(UnsupportedFormatError, match="8 or 16 bits"):
        read(samples, **options)


@pytest.mark.parametrize(
    "options", [{"subfiletype": 1}, {"extratags": [(50706, "B", 4, (1, 4, 0, 0))]}]
)
def test_a_raw_file_is_not_mistaken_for_its_thumbnail(options):
    with pytest.raises(UnsupportedFormatError, match="camera raw"):
        read(LEVELS.astype("u1"), **options)
