"""Masks and swaps, on drawn pictures whose true mask is known."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from gradsight.explain.cues.subject import find_subject
from gradsight.explain.cues.swapping import in_surroundings, inside_border, without_subject

SIZE = (160, 120)
GROUNDS = {
    "plain": lambda y, x: np.full_like(x, 150),
    "stripes": lambda y, x: 150 + 50 * np.sin(x / 3),
    "slope": lambda y, x: 60 + y,
    "grain": lambda y, x: np.random.default_rng(0).normal(150, 25, x.shape),
}


def ovals(*boxes):
    mask = Image.new("1", SIZE)
    for box in boxes:
        ImageDraw.Draw(mask).ellipse(box, 1)
    return np.asarray(mask)


def drawn(mask, ground="plain"):
    gray = GROUNDS[ground](*np.indices(SIZE[::-1])).clip(0, 255)
    return Image.fromarray(np.where(mask[..., None], (40, 140, 30), gray[..., None]).astype("u1"))


@pytest.mark.parametrize("ground", GROUNDS)
@pytest.mark.parametrize("box", [(30, 15, 135, 105), (100, 25, 126, 50)])
def test_the_mask_is_the_drawn_one(ground, box):
    truth = ovals(box)
    subject = find_subject(drawn(truth, ground))
    found = np.asarray(Image.fromarray(subject.mask).resize(SIZE))
    assert subject.doubt is None
    assert (found & truth).sum() / (found | truth).sum() > 0.75


@pytest.mark.parametrize(
    ("boxes", "doubt"),
    [
        ([], "no subject stands out"),
        ([(25, 35, 65, 85), (95, 35, 135, 85)], "several things stand out"),
    ],
)
def test_a_picture_without_one_clear_subject_is_doubtful(boxes, doubt):
    assert find_subject(drawn(ovals(*boxes))).doubt == doubt


def test_a_picture_of_one_pixel_is_doubtful():
    assert find_subject(Image.new("RGB", (1, 1))).doubt


def test_noise_is_doubtful():
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    assert find_subject(Image.fromarray(noise)).doubt


@pytest.mark.parametrize(
    ("kind", "mask"),
    [("slope", (40, 30, 120, 90)), ("plain", (48, 36, 112, 84))],
    ids=["exact mask", "short mask"],
)
def test_a_fill_continues_the_ground_and_leaves_nothing_of_the_subject(kind, mask):
    picture, ground = (drawn(ovals(*boxes), kind) for boxes in ([(40, 30, 120, 90)], []))
    filled = without_subject(np.asarray(picture, np.float32) / 255, ovals(mask))
    assert np.abs(255 * filled - np.asarray(ground)).max() < 6


def test_a_border_takes_fifteen_percent_of_each_side():
    host, donor = np.ones((100, 200, 3), np.float32), np.zeros((30, 30, 3), np.float32)
    kept = in_surroundings(host, inside_border(), [donor], blend=0.02)[0][..., 0] > 0.5
    assert kept[50].tolist() == [False] * 30 + [True] * 140 + [False] * 30
    assert kept[:, 100].tolist() == [False] * 15 + [True] * 70 + [False] * 15


def test_a_fill_has_the_grounds_stripes():
    mask = ovals((40, 30, 120, 90))
    filled = 255 * without_subject(np.asarray(drawn(mask, "stripes"), np.float32) / 255, mask)
    middle = filled[45:75, 60:100, 0]
    assert middle.std() == pytest.approx(50 / 2**0.5, rel=0.2)
    assert np.abs(np.diff(middle, axis=0)).mean() < np.abs(np.diff(middle, axis=1)).mean() / 3
