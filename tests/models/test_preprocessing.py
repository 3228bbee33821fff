import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from gradsight.models import InputSpec, ModelError
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import crop_fraction

RAW = {"mean": 0, "std": 1}
sides = st.integers(8, 150)
quick = settings(derandomize=True, database=None, deadline=None)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@quick
@given(
    picture=st.tuples(sides, sides),
    size=st.sampled_from([(32, 32), (33, 33), (24, 40), (41, 20)]),
    modes=st.sampled_from([("crop", "center"), ("squash", "squash"), ("pad", "border")]),
    fraction=st.sampled_from([1.0, 0.95, 0.875, 1.15]),
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
)
def test_equals_timm_bit_for_bit(picture, size, modes, fraction, interpolation):
    spec = InputSpec(size, resize=modes[0], crop_fraction=fraction, interpolation=interpolation)
    transform = create_transform(
        (3, *size), crop_mode=modes[1], crop_pct=fraction, interpolation=interpolation
    )
    image = noise(*picture)
    assert torch.equal(preprocess(image, spec)[0], transform(image))


@quick
@given(st.integers(100, 255), st.integers(100, 255), st.sampled_from(["crop", "squash"]))
def test_the_region_is_where_the_pixels_came_from(width, height, resize):
    rows, columns = np.mgrid[:height, :width].astype(np.uint8)
    image = Image.fromarray(np.dstack([columns, rows, rows]))
    spec = InputSpec((20, 30), resize=resize, crop_fraction=0.8, **RAW)
    values, region = preprocess(image, spec)
    x = region.left + (np.arange(30) + 0.5) * region.width / 30 - 0.5
    y = region.top + (np.arange(20) + 0.5) * region.height / 20 - 0.5
    np.testing.assert_allclose(values[0, 10] * 255, x, atol=0.6)
    np.testing.assert_allclose(values[1, :, 15] * 255, y, atol=0.6)


@pytest.mark.parametrize("turn", [False, True])
def test_a_thin_strip_is_cropped_without_being_enlarged_whole(turn):
    strip = np.zeros((1, 3_000_001), np.uint8)
    strip[0, 1_499_998:1_500_003] = 255
    values, region = preprocess(Image.fromarray(strip.T if turn else strip), InputSpec(**RAW))
    assert values.min() == 1
    assert max(region.left, region.top) == pytest.approx(1_500_000, abs=0.01)
    assert (region.width, region.height) == pytest.approx((1, 1))


def test_the_shortcut_for_strips_agrees_with_timm_to_a_level_or_two():
    image = noise(4000, 10)
    expected = create_transform(224, crop_pct=1.0, mean=(0,) * 3, std=(1,) * 3)(image)
    torch.testing.assert_close(preprocess(image, InputSpec(**RAW))[0], expected, atol=0.008, rtol=0)


@pytest.mark.parametrize("resize", ["squash", "pad"])
def test_a_thin_strip_is_seen_whole(resize):
    image = Image.new("RGB", (1, 30_000), "white")
    values, region = preprocess(image, InputSpec(resize=resize, **RAW))
    assert (values.amax(2) == 1).all()
    assert (region.top, region.height) == pytest.approx((0, 30_000))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
@pytest.mark.parametrize(("channels", "target"), [(1, "L"), (3, "RGB")])
def test_other_modes_are_converted_before_resizing(mode, channels, target):
    image = noise(50, 40).convert(mode)
    expected = np.atleast_3d(image.convert(target).resize((16, 8), Image.Resampling.BILINEAR))
    values, _ = preprocess(image, InputSpec((8, 16), channels, resize="squash", **RAW))
    np.testing.assert_allclose(values.permute(1, 2, 0) * 255, expected, atol=1e-3)


def test_bgr_swaps_channels_before_normalising():
    spec = InputSpec((2, 2), mean=(0, 0, 0.5), std=1, channel_order="bgr")
    assert preprocess(Image.new("RGB", (2, 2), "red"), spec)[0][:, 0, 0].tolist() == [0, 0, 0.5]


def test_sixteen_bit_images_are_refused_and_not_clipped():
    with pytest.raises(ModelError, match="8 bits"):
        preprocess(Image.new("I;16", (4, 4), 1000), InputSpec())


def test_crop_fraction_gives_back_every_resize():
    pairs = [(size, resized) for size in range(200, 300) for resized in range(size, 400)]
    assert all(math.floor(size / crop_fraction(size, to)) == to for size, to in pairs)


@pytest.mark.parametrize(
    "change",
    [
        {"size": (0, 4)},
        {"size": (3, 224, 224)},
        {"size": "224"},
        {"channels": 4096},
        {"mean": (0.5, 0.5)},
        {"mean": math.nan},
        {"std": 0},
        {"resize": "stretch"},
        {"crop_fraction": 87.5},
        {"color_management": "no"},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        dataclasses.replace(InputSpec(), **change)
