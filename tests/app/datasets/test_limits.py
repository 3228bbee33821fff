"""Input past a limit is refused before the work begins, and ordinary input is within it."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from gradsight.app.datasets import Mask
from gradsight.app.datasets.in_memory import spooled
from gradsight.app.errors import TooLargeError, UserError
from gradsight.models.labels import Labels
from support.datasets import annotated

ZIGZAG = [value for k in range(90) for value in (k % 2 * 9999, k * 100)]


class Long(Dataset):
    def __init__(self):
        self.read = 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.read += 1
        return Image.new("RGB", (4, 4))


@pytest.fixture
def never_filled(monkeypatch):
    monkeypatch.setattr(coco, "frPyObjects", lambda *_: pytest.fail("a polygon was filled"))


@pytest.mark.usefixtures("never_filled")
@pytest.mark.parametrize(("images", "each"), [(1, 6), (40, 1)], ids=["an image", "a batch"])
def test_long_coco_outlines(images, each):
    names = [f"{n}.png" for n in range(images)]
    entries = [{"id": name, "file_name": name, "width": 10**4, "height": 10**4} for name in names]
    objects = [{"image_id": n, "bbox": [1, 1, 5, 5], "segmentation": [ZIGZAG]} for n in names]
    document = json.dumps({"images": entries, "annotations": objects * each})
    with pytest.raises(TooLargeError, match=r"5,000,000 pixels.*xywh=bbox"):
        annotated(names, boxes=document)
    assert len(annotated(names, boxes=document, columns="xywh=bbox").items[0].boxes) == each


@pytest.mark.usefixtures("never_filled")
def test_long_yolo_outlines():
    line = "0 " + " ".join(str(value / 10**4) for value in ZIGZAG) + "\n"
    with pytest.raises(TooLargeError, match="5,000,000 pixels"):
        annotated(["a.png"], boxes={"a.txt": line * 60})


def test_a_crowd_of_outlines_is_united():
    corners = [(4 * x, 4 * y) for x in range(20) for y in range(20)]
    squares = [[x, y, x + 2, y, x + 2, y + 2, x, y + 2] for x, y in corners]
    stripes = np.arange(80) % 4 < 2
    assert np.array_equal(Mask.of_polygons(squares, (80, 80)).pixels(), np.outer(stripes, stripes))


@pytest.mark.parametrize(
    "wrap",
    [lambda d: d, lambda d: DataLoader(d, 500), lambda d: DataLoader(d, None)],
    ids=["Dataset", "batches", "samples"],
)
def test_a_long_dataset_is_refused_unread(wrap):
    dataset = Long()
    with pytest.raises(TooLargeError), spooled(wrap(dataset), None, max_images=10):
        pass
    assert dataset.read == 0


def test_a_few_images_of_a_long_dataset_are_read():
    loader = DataLoader(Long(), 2, sampler=SubsetRandomSampler(range(3)), collate_fn=list)
    with spooled(loader, None, max_images=3) as (items, _):
        assert len(items) == 3


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"a.png": "cat"}, r"items\(\)"),
        (io.BytesIO(b"a\nb"), "not a BytesIO"),
    ],
)
def test_what_iterates_over_other_things_than_images_is_refused(given, advice):
    with pytest.raises((UserError, TypeError), match=advice), spooled(given, None, max_images=9):
        pass


def test_a_one_hot_table_of_21000_classes():
    names = [f"kind {n:05d}x" for n in range(21000)]
    rows = [["file", *names], ["a.png", *("01"[n == 20999] for n in range(21000))]]
    table = "\n".join(map(",".join, rows))
    assert annotated(["a.png"], labels=table, classes=Labels(names)).truths == [20999]
