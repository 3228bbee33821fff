"""Label and box files as annotation tools export them."""

import json

import pytest

from gradsight.app.datasets.matching import NameIndex
from gradsight.app.errors import UserError
from support.datasets import annotated

NAMES = ["pets/cat one (2).jpg", "pets/rex.png"]
HASH = "0123456789abcdef0123456789abcdef"


@pytest.mark.parametrize(
    ("name", "position"),
    [
        ("/data/upload/3/8f2a1b3c-rex.png", 1),
        ("/data/upload/3/12345678-cat_one_2.jpg", 0),
        ("http://studio:8080/data/upload/3/8f2a1b3c-rex.png", 1),
        ("/data/local-files/?d=pets/cat%20one%20%282%29.jpg", 0),
        ("https://bucket.example/pets/rex.png?X-Amz-Signature=a/b", 1),
        ("images/8f2a1b3c-rex", 1),
        ("8f2a1b3c__rex.png", 1),
        (f"rex_png.rf.{HASH}.jpg", 1),
        (f"rex_png.rf.{HASH}", 1),
        ("20240101-rex.png", None),
        ("wild/8f2a1b3c-rex.png", None),
    ],
)
def test_a_tools_name_finds_the_original(name, position):
    assert NameIndex(dict(enumerate(NAMES))).find(name)[0] == (
        () if position is None else (position,)
    )


def test_an_original_name_finds_the_tools_but_another_upload_does_not():
    index = NameIndex({0: "images/8f2a1b3c-rex.png"})
    assert (index.find("rex.png")[0], index.find("aaaa1111-rex.png")[0]) == ((0,), ())


def studio(*results, cancelled=False):
    annotations = [{"result": [result], "was_cancelled": cancelled} for result in results]
    return {
        "id": 1,
        "data": {"image": "/data/upload/1/8f2a1b3c-rex.png"},
        "annotations": annotations,
    }


def choice(name):
    return {"type": "choices", "from_name": "animal", "value": {"choices": [name]}}


def test_label_studios_choices_are_labels():
    assert annotated(NAMES, labels=json.dumps([studio(choice("dog"))])).truths == [None, 1]


def test_label_studios_rectangles_are_in_percent():
    value = {"x": 10, "y": 20, "width": 30, "height": 40.125, "rectanglelabels": ["dog"]}
    boxes = json.dumps([studio({"type": "rectanglelabels", "value": value})])
    table = "file,xmin,ymin,xmax,ymax\nrex.png,0.1,0.2,0.4,0.60125"
    found, wanted = (annotated(NAMES, boxes=each).items[1].boxes[0] for each in (boxes, table))
    assert tuple(found) == pytest.approx(tuple(wanted))


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (studio(choice("dog"), choice("cat")), "2 annotations that differ"),
        (studio({"type": "polygonlabels", "value": {}}), "export the project as COCO"),
        (studio({"value": 3}), "export it again"),
    ],
)
def test_what_label_studios_file_leaves_open_is_refused(task, reason):
    with pytest.raises(UserError, match=reason):
        annotated(NAMES, labels=json.dumps([task]))


NESTED = {
    "LabelMe": {"imagePath": "rex.png", "shapes": [{"label": "dog", "points": [[1, 2], [3, 4]]}]},
    "VIA": {"rex.png12": {"filename": "rex.png", "regions": [{"shape_attributes": {"x": 1}}]}},
    "Create ML": [{"image": "rex.png", "annotations": [{"label": "dog", "coordinates": {"x": 1}}]}],
    "JSON-MIN": [{"image": "rex.png", "label": [{"x": 1, "rectanglelabels": ["dog"]}]}],
}


@pytest.mark.parametrize("role", ["labels", "boxes"])
@pytest.mark.parametrize("content", NESTED.values(), ids=NESTED)
def test_other_nested_json_is_called_that(content, role):
    with pytest.raises(UserError, match=r"is nested JSON.*export it as COCO"):
        annotated(NAMES, **{role: json.dumps(content)})
