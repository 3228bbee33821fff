"""Files from cameras, scanners and conformance suites, against their documented values."""

import numpy as np
import pytest
from PIL import Image

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.decode import decode
from support import DATA, needs_data

pytestmark = needs_data
FORMATS = DATA / "formats"


def read(name, **options):
    picture = decode((FORMATS / name).read_bytes(), **options)
    return np.asarray(picture.image).astype(np.int16), " ".join(picture.warnings)


def pixels(name, **options):
    return read(name, **options)[0]


def naive(name):
    with Image.open(FORMATS / name) as image:
        return np.asarray(image.convert("RGB"))


def off_by(first, second):
    return np.abs(first - second).mean()


@pytest.mark.parametrize("kind", ["0g01", "0g16", "2c08", "3p08", "6a08"])
def test_an_interlaced_png_equals_its_twin(kind):
    assert off_by(pixels(f"png/basi{kind}.png"), pixels(f"png/basn{kind}.png")) == 0


@pytest.mark.parametrize(
    ("name", "mean"), [("basn0g16", 144), ("g03n2c08", 92), ("g10n2c08", 72), ("g25n2c08", 52)]
)
def test_png_means(name, mean):
    assert round(pixels(f"png/{name}.png").mean()) == mean


@pytest.mark.parametrize(("name", "keyed"), [("tbbn0g04", 464), ("tbwn0g16", 453)])
def test_keyed_grays(name, keyed):
    levels, warnings = read(f"png/{name}.png")
    assert (levels == 255).all(-1).sum() == keyed
    assert "over white" in warnings


@pytest.mark.parametrize(
    "name",
    [
        *(f"png/{name}.png" for name in ("basn4a08", "basn6a08", "basn6a16", "tm3n3p02")),
        "other/cutout-rgba.png",
        "webp/transparent.webp",
        "avif/transparent.avif",
    ],
)
def test_alpha_is_laid_over_white(name):
    with Image.open(FORMATS / name) as image:
        expected = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    assert off_by(pixels(name), np.asarray(expected)[..., :3]) < 0.5


def test_deep_tiffs():
    for name in ("gray16-le", "gray16-be", "float32"):
        with pytest.raises(UserError, match="--input value_range="):
            read(f"tiff/{name}.tif")
    little = pixels("tiff/gray16-le.tif", value_range=(291, 694))
    assert off_by(little, pixels("tiff/gray16-be.tif", value_range=(291, 694))) == 0
    assert little.min() == 0
    assert little.max() == 255
    color = pixels("tiff/rgb16.tif")
    assert color.shape == (40, 100, 3)
    assert color.max() == 154


@pytest.mark.parametrize("orientation", range(2, 9))
def test_portraits_are_upright(orientation):
    upright = naive("orientation/Portrait_1.jpg")
    assert off_by(pixels(f"orientation/Portrait_{orientation}.jpg"), upright) < 2.5


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("other/hopper.bmp", 0),
        ("webp/hopper.webp", 5),
        ("avif/hopper.avif", 5),
        ("orientation/hopper_6.webp", 8),
    ],
)
def test_one_photo_in_several_formats(name, tolerance):
    assert off_by(pixels(name), naive("other/hopper.png")) <= tolerance


def test_a_turned_avif_has_its_sky_on_top():
    levels = pixels("orientation/rot1mir0.avif")
    assert levels.shape == (427, 640, 3)
    assert levels[:50, :, 2].mean() > levels[-50:, :, 2].mean() + 100


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cmyk-swop", 12.5),
        ("icc-p3", 3.4),
        ("icc-adobe-rgb", 4.4),
        ("icc-swapped-primaries", 158),
        ("progressive", 9.1),
        ("gray-with-rgb-profile", 0),
        ("cmyk-no-profile", 0),
    ],
)
def test_profiles_change_the_colours_by_the_known_amount(name, change):
    name = f"jpeg/{name}.jpg"
    assert off_by(pixels(name), naive(name)) == pytest.approx(change, rel=0.02)
    assert off_by(pixels(name, color_management=False), naive(name)) == 0


def test_swapped_primaries_come_out_red():
    red, green, blue = pixels("jpeg/icc-swapped-primaries.jpg")[300, 500]
    assert red > 200 > 100 > max(green, blue)


@pytest.mark.parametrize(
    "name", ["jpeg/two-frames.mpo", "other/animated.gif", "tiff/three-pages.tif"]
)
def test_first_frames(name):
    levels, warnings = read(name)
    assert off_by(levels, naive(name)) == 0
    assert "only the first" in warnings


def test_an_iphone_photo_is_upright_and_converted_from_display_p3():
    levels = pixels("heic/iphone.heic")[::8, ::8]
    assert levels.shape == (4032 // 8, 3024 // 8, 3)
    ink = levels[..., 1] < 70
    rows = np.flatnonzero(ink.any(1))
    tip, tail = (np.ptp(np.nonzero(ink[band])[1]) for band in (rows[:20], rows[-20:]))
    assert tip < tail / 2
    assert 0.3 < off_by(levels, pixels("heic/iphone.heic", color_management=False)[::8, ::8]) < 5


def test_10_bit_heif_and_its_refusals():
    levels = pixels("heic/rgb10.heif")
    assert levels.shape == (128, 128, 3)
    assert round(levels.mean()) == 127
    data = (FORMATS / "heic/rgb10.heif").read_bytes()
    with pytest.raises(TooLargeError):
        decode(data, max_pixels=100)
    with pytest.raises(UserError, match="HEIC file is damaged"):
        decode(data[: len(data) // 2])


def test_dicom_scans():
    with pytest.raises(UserError, match=r"DICOM file has no window.*-896 to 1167"):
        read("dicom/ct-monochrome2.dcm")
    assert read("dicom/mr-monochrome2.dcm")[1] == ""
    leg = pixels("dicom/cr-monochrome1-j2k.dcm")
    bone, air = leg[850:900, 860:900].mean(), leg[1000:1100, 500:540].mean()
    assert bone > air + 100
