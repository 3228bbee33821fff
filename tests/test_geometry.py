import pytest
import torch
from torchvision.ops import box_area

from gradsight.explain.geometry import PixelBox, Region, UnitBox, area, overlap, spans


def test_a_region_converts_between_fractions_and_pixels():
    region = Region(left=10, top=-20, width=200, height=100)
    assert region.to_pixels(UnitBox(0, 0.25, 0.5, 1)) == (10, 5, 110, 80)
    assert region.to_unit(PixelBox(10, 5, 110, 80)) == (0, 0.25, 0.5, 1)


def test_the_area_is_torchvisions():
    box = PixelBox(1, 2, 4.5, 8)
    assert area(box) == box_area(torch.tensor([box])).item()


@pytest.mark.parametrize(
    ("other", "expected"), [((2, 2, 3, 3), 1), ((3, 0, 5, 2), 0.5), ((5, 5, 6, 6), 0)]
)
def test_overlap_is_a_fraction_of_the_smaller_box(other, expected):
    assert overlap(PixelBox(0, 0, 4, 4), PixelBox(*other)) == expected


def test_edges_are_paired_on_any_number_of_axes():
    assert spans((1, 2, 3, 4, 5, 6)) == [(1, 4), (2, 5), (3, 6)]
