"""Traits of files that give the class away."""

import math

import numpy as np
import pytest
from PIL import Image, ImageCms

from gradsight.app import discover
from support.whatif import tagged_model

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save(file, number, size=(40, 40), mode="RGB", kind="JPEG", **options):
    noise = np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), np.uint8)
    file.parent.mkdir(exist_ok=True)
    Image.fromarray(noise).convert(mode).save(file, kind, **options)


def leaks(folder, options_of, count=24, names=("dark", "light")):
    for number in range(count):
        save(folder / names[number % 2] / f"{number}.jpg", number, **options_of(number))
    return discover(folder, tagged_model()).record.leaks


@pytest.mark.parametrize(
    ("dark", "light", "trait", "description"),
    [
        ({}, {"size": (60, 40)}, "shape", "are square"),
        ({}, {"size": (50, 50)}, "size", "are 40 x 40 pixels"),
        ({}, {"kind": "PNG"}, "format", "are JPEG files"),
        ({}, {"mode": "L"}, "colour_mode", "are stored as RGB"),
        ({"quality": 40}, {"quality": 90}, "compression", "have a JPEG quality of about 40"),
        ({"icc_profile": PROFILE}, {}, "colour_profile", "have a colour profile"),
    ],
)
def test_each_trait_is_told_once(tmp_path, dark, light, trait, description):
    (leak,) = leaks(tmp_path, lambda number: (dark, light)[number % 2])
    assert leak.trait == trait
    assert f"100% of the images of “dark” {description}, against 0% of the others" in leak.sentence


def test_the_chance_is_fishers_times_the_number_of_tests(tmp_path):
    (leak,) = leaks(tmp_path, lambda number: {"kind": ("JPEG", "PNG")[number % 2]})
    assert leak.p == pytest.approx(2 * 2 / math.comb(24, 12))  # Two formats, and two classes.


def test_sizes_that_all_differ_are_cut_in_two(tmp_path):
    (leak,) = leaks(tmp_path, lambda number: {"size": (40 + number + 30 * (number % 2),) * 2})
    assert "have a short side of" in leak.description


def test_traits_that_vary_within_the_classes_are_no_leak(tmp_path):
    def mixed(number):
        draws = np.random.default_rng(number)
        return {"size": tuple(draws.integers(30, 60, 2)), "quality": int(draws.choice([50, 90]))}

    assert leaks(tmp_path, mixed, count=40) == []


def test_predictions_do_not_stand_in_for_labels(tmp_path):
    for number in range(24):
        level, width = ((90, 40), (160, 60))[number % 2]
        Image.new("RGB", (width, 40), (level + number,) * 3).save(tmp_path / f"{number}.png")
    assert discover(tmp_path, tagged_model()).record.leaks == []
