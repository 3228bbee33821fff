import pytest
import torch
from torchvision.ops import box_area

from gradsight.explain.geometry import (
    Frame,
    PixelBox,
    Region,
    UnitBox,
    VolumeRegion,
    VoxelBox,
    area,
    overlap,
    spans,
)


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


def test_a_frame_of_a_volume_indexes_its_input_depth_first():
    region = VolumeRegion(left=10, top=0, width=40, height=30, front=8, depth=-8)
    frame = Frame(region, picture=(60, 30, 8), size=(4, 10, 20))
    assert frame.steps == (2, 3, -2)
    assert frame.seen == VoxelBox(10, 0, 0, 50, 30, 8)
    assert frame.cells(VoxelBox(14, 3, 0, 20, 9, 2)) == (slice(3, 4), slice(1, 3), slice(2, 5))
    assert frame.to_picture(VoxelBox(2, 1, 3, 5, 3, 4)) == (14, 3, 0, 20, 9, 2)
    assert region.flipped_axes == (0,)
    assert region.unflipped() == VolumeRegion(10, 0, 40, 30, front=0, depth=8)


def test_a_plain_frame_sees_all_of_its_input():
    assert Frame.plain(2, 3) == Frame(Region(0, 0, 3, 2), (3, 2), (2, 3))
    assert Frame.plain(2, 3, 4).seen == VoxelBox(0, 0, 0, 4, 3, 2)
