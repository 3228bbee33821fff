"""Marks with the same pixels, drawn at known places on crops of photos."""

import random

import numpy as np
import pytest
import torch

from gradsight.explain.cues.detectors import least_strength
from gradsight.explain.cues.grouping import Examples, find_groups
from gradsight.explain.cues.stamps import Edges, Stamp
from support.marks import as_tensor, crops, with_bracket

SIZE = (120, 88)


def marked(count, size=SIZE, width=48):
    draws = random.Random(0)
    pairs = [with_bracket(photo, draws, width) for photo in crops(count, size, draws)]
    return as_tensor([photo for photo, _ in pairs]), np.array([box for _, box in pairs])


def rough_places(boxes, size=SIZE):
    """The marks' middles, off by as much as a network's cells would put them."""
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2 / size
    errors = np.random.default_rng(0).uniform(-0.06, 0.06, middles.shape)
    return dict(enumerate(middles + errors))


def in_pixels(matches, size=SIZE):
    return np.array([match.box for match in matches]) * (*size, *size)


@pytest.fixture(scope="module")
def stamp():
    images, boxes = marked(12)
    return Stamp.learnt(Edges.of(images), rough_places(boxes))


def test_a_stamp_gives_the_whole_mark_in_new_images(stamp):
    images, boxes = marked(40)
    assert in_pixels(stamp.matches(Edges.of(images[12:]))) == pytest.approx(boxes[12:], abs=3)


def test_a_stamp_tells_the_marked_images_from_the_rest(stamp):
    plain = as_tensor(crops(20, SIZE, random.Random(1)))
    matches = stamp.matches(Edges.of(torch.cat([marked(32)[0][12:], plain])))
    least = least_strength(1, [match.rival for match in matches])
    assert [match.strength >= least for match in matches] == [True] * 20 + [False] * 20


def test_a_mark_that_the_crop_cuts_has_the_box_of_what_is_left(stamp):
    images, boxes = marked(1)
    cut = boxes[0, 0] + 10
    (match,) = stamp.matches(Edges.of(images[..., cut:]))
    assert match.box.left == 0
    assert match.box.right * (SIZE[0] - cut) == pytest.approx(boxes[0, 2] - cut, abs=3)


def test_a_large_input_is_pooled_and_its_boxes_still_fit():
    size = (300, 280)
    images, boxes = marked(10, size, width=100)
    edges = Edges.of(images)
    stamp = Stamp.learnt(edges, rough_places(boxes, size))
    assert edges.size == (140, 150)
    assert in_pixels(stamp.matches(edges), size) == pytest.approx(boxes, abs=6)


def test_flat_images_have_no_stamp():
    edges = Edges.of(torch.zeros(12, 3, 64, 64))
    assert Stamp.learnt(edges, dict.fromkeys(range(12), (0.5, 0.5))) is None


@pytest.mark.parametrize("has_mark", [True, False])
def test_a_group_gets_a_stamp_only_if_its_pixels_recur(has_mark):
    """The features show the cue in only half of the images, and never its whole width."""
    images, boxes = marked(24)
    if not has_mark:
        images = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(0)
    cells, cue = (torch.randn(*shape, 64, generator=generator) for shape in ((24, 8, 8), (1,)))
    for image, (x, y) in list(rough_places(boxes).items())[:12]:
        cells[image, int(8 * y), int(8 * x)] += 3 * cue[0]
    cells = torch.nn.functional.normalize(cells, dim=-1)
    groups = find_groups(Examples([cells], [torch.ones(24, 8, 8)], [cells[:0]], Edges.of(images)))
    (group,) = (each for each in groups if each.typical > 0.5)
    assert isinstance(group.detector, Stamp) == has_mark
    assert len(group.members) == (24 if has_mark else 12)


def test_copies_of_one_picture_are_too_large_for_a_stamp():
    copies = marked(1)[0].repeat(8, 1, 1, 1)
    assert Stamp.learnt(Edges.of(copies), dict.fromkeys(range(8), (0.5, 0.5))) is None


def test_a_correlation_is_the_sum_of_products_at_each_shift():
    generator = torch.Generator().manual_seed(0)
    steps, template = (
        torch.randn(n, 2, side, side + 3, generator=generator) for n, side in ((3, 9), (1, 4))
    )
    expected = torch.nn.functional.conv2d(steps, template)[:, 0]
    torch.testing.assert_close(Edges(steps).correlated(template[0])[:, :6, :6], expected)
