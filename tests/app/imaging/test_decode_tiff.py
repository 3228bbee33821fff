"""TIFF's many layouts, written by tifffile, which shares no code with Pillow."""

import io
import struct

import numpy as np
import pytest
import tifffile

from gradsight.app.errors import UnsupportedFormatError, UserError
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.depth import UnstatedRangeError

LEVELS = np.random.default_rng(0).permutation(np.arange(20 * 24 * 3) % 256).reshape(20, 24, 3)
GRAY = np.arange(20 * 24).reshape(20, 24) % 256

either_order = pytest.mark.parametrize("byteorder", "<>")
either_compression = pytest.mark.parametrize("compression", [None, "zlib"])


def read(samples, value_range=None, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    picture = decode(file.getvalue(), value_range=value_range)
    return np.asarray(picture.image), picture.warnings


@either_order
@either_compression
@pytest.mark.parametrize(
    ("samples", "needs_range"),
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
def test_gray_samples(samples, needs_range, byteorder, compression):
    options = {"byteorder": byteorder, "compression": compression}
    if needs_range:
        with pytest.raises(UserError, match="--input value_range="):
            read(samples, **options)
        options["value_range"] = float(samples.min()), float(samples.max())
    assert (read(samples, **options)[0] == GRAY[..., None]).all()


@pytest.mark.parametrize("hot", [0, 20_000, 65_535])
def test_a_hot_pixel_changes_no_other(hot):
    scans = [(GRAY * step).astype("u2") for step in (16, 128)]
    for scan in scans:
        scan[0, 0] = hot
    with pytest.raises(UserError, match=r"value_range = \[0, 4095\]"):
        read(scans[0])
    assert (read(scans[1])[0][1:, :, 0] == np.rint(GRAY[1:] * 128 / 257)).all()


def test_a_refused_image_can_be_seen_in_the_range_that_it_uses():
    samples = (GRAY / 40 - 3).astype("f4")
    with pytest.raises(UnstatedRangeError) as refusal:
        read(samples)
    assert (read(samples, refusal.value.used)[0] == GRAY[..., None]).all()


def test_unsigned_32_bit_samples_do_not_wrap():
    samples = (GRAY * 16_000_000).astype("u4")
    assert (read(samples, (0, 255 * 16_000_000))[0] == GRAY[..., None]).all()


@pytest.mark.parametrize(
    ("samples", "value_range"),
    [(GRAY.astype("u1"), None), ((GRAY * 257).astype("u2"), None), (GRAY.astype("f4"), (0, 255))],
)
def test_white_is_zero(samples, value_range):
    pixels, _ = read(samples, value_range, photometric="miniswhite")
    assert (pixels == 255 - GRAY[..., None]).all()


@either_order
@either_compression
@pytest.mark.parametrize(("step", "value_range"), [(257, None), (16, (0, 4080))])
def test_16_bit_colour(step, value_range, byteorder, compression):
    options = {"byteorder": byteorder, "compression": compression}
    pixels, warnings = read((LEVELS * step).astype("u2"), value_range, **options)
    assert (pixels == LEVELS).all()
    assert not warnings


@either_order
@either_compression
def test_16_bit_colour_in_separate_planes(byteorder, compression):
    planes = np.moveaxis(LEVELS * 257, -1, 0).astype("u2")
    options = {"byteorder": byteorder, "compression": compression}
    assert (read(planes, photometric="rgb", planarconfig="separate", **options)[0] == LEVELS).all()


def test_tiles_and_bigtiff():
    assert (read(LEVELS.astype("u1"), tile=(16, 16), bigtiff=True)[0] == LEVELS).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.5])
def test_a_blank_float_image_needs_a_range_too(value):
    with pytest.raises(UserError, match="value_range=0,1 "):
        read(np.full((2, 2), value, "f4"))


def with_bands(count, planes, **options):
    samples = np.dstack([LEVELS, GRAY, GRAY])[..., :count].astype("u1")
    samples = np.moveaxis(samples, -1, 0) if planes == "separate" else samples
    return read(samples, planarconfig=planes, **options)


@either_compression
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    ("count", "photometric", "extra"),
    [(4, "rgb", [0]), (5, "rgb", [2, 0]), (2, "minisblack", [0]), (3, "minisblack", [0, 0])],
)
def test_a_band_is_never_dropped(count, photometric, extra, planes, compression):
    options = {"photometric": photometric, "extrasamples": extra, "compression": compression}
    with pytest.raises(UnsupportedFormatError, match=f"has {count} bands"):
        with_bands(count, planes, **options)


@either_compression
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_alpha_is_no_band(planes, compression):
    pixels, _ = with_bands(4, planes, photometric="rgb", extrasamples=[2], compression=compression)
    opacity = GRAY[..., None] / 255
    assert np.abs(pixels - (LEVELS * opacity + 255 * (1 - opacity))).max() <= 1


def retagged(samples, old, new, **options):
    """tifffile keeps some tags to itself, so they are renumbered in the file."""
    file = io.BytesIO()
    tifffile.imwrite(file, samples, byteorder="<", **options)
    entry = struct.Struct("<HHI").pack
    return file.getvalue().replace(entry(old, 3, 1), entry(new, 3, 1), 1)


def test_an_undeclared_fourth_band_is_alpha_only_if_it_is_opaque():
    opaque, varied = (
        retagged(np.dstack([LEVELS, band]).astype("u1"), 338, 400, photometric="rgb")
        for band in (np.full_like(GRAY, 255), GRAY)
    )
    assert (np.asarray(decode(opaque).image) == LEVELS).all()
    with pytest.raises(UnsupportedFormatError, match="has 4 bands"):
        decode(varied)


@pytest.mark.parametrize("samples", [(255 - GRAY).astype("u1"), (65535 - GRAY * 257).astype("u2")])
def test_gray_in_one_separate_plane(samples):
    data = retagged(samples, 285, 284, photometric="miniswhite", extratags=[(285, "H", 1, 2)])
    assert (np.asarray(decode(data).image) == GRAY[..., None]).all()


@either_compression
def test_planes_that_are_not_read_are_not_called_damaged(compression):
    with pytest.raises(UnsupportedFormatError, match="separate planes"):
        with_bands(
            2, "separate", photometric="minisblack", extrasamples=[2], compression=compression
        )


def test_a_range_is_never_applied_to_high_bytes_alone():
    planes = np.moveaxis(LEVELS * 16, -1, 0).astype("u2")
    options = {"photometric": "rgb", "planarconfig": "separate"}
    assert (read(planes, (0, 4080), **options)[0] == LEVELS).all()
    with pytest.raises(UnsupportedFormatError, match="Only 8 of this TIFF's 16 bits"):
        read(planes, (0, 4080), compression="zlib", **options)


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


def test_an_unknown_compression_is_not_called_damage():
    with pytest.raises(UnsupportedFormatError, match=r"compression \(number 34712\) is not read"):
        read(LEVELS.astype("u1"), compression="jpeg2000")
