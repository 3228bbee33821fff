"""Annotations as their tools write them are read, and those that are not read are named."""

import json

import pytest

from gradsight.app.datasets import Annotations
from gradsight.app.errors import UserError
from support.datasets import annotated, voc, write_files

NAMES = ["data/a.jpg", "data/b.jpg"]
BOX = "0 0.5 0.5 0.8 0.6"
POINTS = "0.45 0.45 0.55 0.45 0.5 0.55"


def edges(item):
    return [(b.left, b.top, b.right, b.bottom) for b in item.boxes_on((100, 100))]


def yolo(*lines, others=(), **given):
    files = {f"labels/{stem}.txt": line for stem, line in zip("ab", lines, strict=True)}
    return annotated(NAMES, boxes=files | dict(others), **given).items[0]


@pytest.mark.parametrize("field", ["labels", "sidecars"])
@pytest.mark.parametrize(
    ("export", "truths"),
    [
        ({"classes": ["dog", "fish", "cat"], "labels": {"a": 0, "b": 2}}, [(1,), (0,)]),
        ({"classes": None, "labels": {"a": "dog", "b": None}}, [(1,), ()]),
        ({"labels": {"a": {"label": "dog", "confidence": 0.9}, "b": "cat"}}, [(1,), (0,)]),
        ({"classes": ["dog", "cat"], "labels": {"a": [1, 0], "b": [{"label": 0}]}}, [(0, 1), (1,)]),
    ],
)
def test_fiftyones_classifications(field, export, truths):
    read = annotated(NAMES, **{field: {"labels.json": json.dumps(export)}})
    assert [item.truths for item in read.items] == truths


def test_fiftyones_detections():
    found = [{"label": 0, "bounding_box": [0.1, 0.2, 0.3, 0.4]}]
    export = json.dumps({"classes": ["dog"], "labels": {"a": found, "b": found}})
    item = annotated(NAMES, sidecars={"labels.json": export}).items[0]
    assert edges(item) == [(10, 20, 40, 60)]
    assert item.truth == 1


@pytest.mark.parametrize("label", [1, -1])
def test_a_number_outside_fiftyones_classes_is_refused(label):
    with pytest.raises(UserError, match="not among its classes"):
        annotated(NAMES, labels=json.dumps({"classes": ["dog"], "labels": {"a": label}}))


@pytest.mark.parametrize("field", ["labels", "sidecars"])
def test_a_shards_class_files(field):
    names = ["s/0.jpg", "s/1.left.png", "s/1.right.png"]
    assert annotated(names, **{field: {"s/0.cls": "3", "s/1.cls": "0\n"}}).truths == [3, 0, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.cls": "9"},
        {"data/a.json": '{"shapes": [{"label": "cat", "points": [[1, 2], [3, 4]]}]}'},
        {"data/a.txt": "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12"},
        {"data/a.txt": "dog"},
        {"data/a.xml": '<image><box xtl="1"/></image>'},
        {"labels.json": '{"classes": ["cat", "dog", "bird"], "items": {"a": {"of": [1]}}}'},
        {"export.json": '{"project": {"files": {"one": {"path": "a.jpg", "tags": ["cat"]}}}}'},
        {"labels.yaml": "a.jpg: cat\nb.jpg: dog"},
        {"imagelabels.mat": b"MATLAB 5.0\0\xff"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_labels_that_are_not_read_are_named(files):
    read = annotated(NAMES, sidecars=files)
    assert read.truths == [None, None]
    assert next(iter(files)) in read.warnings


@pytest.mark.parametrize(
    ("rest", "given"),
    [
        (("7", "8"), {}),
        (("0.91 1", "0.85 2"), {}),
        (("0.4 0.4 2 0.6 0.5 1", "0.5 0.4 2.000000 0 0 0"), {}),
        ((POINTS, POINTS), {"others": {"hands-pose.yaml": "kpt_shape: [3, 2]\nnames: [cat]"}}),
        ((POINTS, POINTS), {"columns": "yolo=boxes"}),
    ],
    ids=["ids", "confidence and ids", "visibility", "any YAML", "stated"],
)
def test_what_follows_a_yolo_box_is_no_outline(rest, given):
    item = yolo(*(f"{BOX} {each}" for each in rest), **given)
    assert edges(item) == [(10, 20, 90, 80)]
    assert item.mask is None


@pytest.mark.parametrize("rest", [("", ""), ("0.9", "0.8"), ("1", "2"), ("0.9 1", "0.8 2")])
def test_what_follows_a_yolo_polygon_is_no_corner(rest):
    item = yolo(*(f"0 0.1 0.2 0.9 0.2 0.9 0.8 0.1 0.8 {each}" for each in rest))
    assert edges(item) == [(10, 20, 90, 80)]
    assert item.mask.pixels().mean() == pytest.approx(0.48, abs=0.005)


@pytest.mark.parametrize("rest", [POINTS, "0.9 1"])
def test_yolo_lines_that_fit_both_readings_are_refused(rest):
    lines = [f"{BOX} {rest}"] * 2
    with pytest.raises(UserError, match="yolo=boxes or yolo=polygons"):
        yolo(*lines)
    assert yolo(*lines, columns="yolo=polygons").mask


def test_a_yaml_file_of_any_name_is_found_above_the_labels(tmp_path):
    files = {"labels/val/a.txt": f"{BOX} {POINTS}", "ci.yml": "steps: ["}
    write_files(tmp_path, files | {"tiger-pose.yaml": "kpt_shape: [3, 2]\nnames: [cat]"})
    found = Annotations.at(None, tmp_path / "labels" / "val").boxes
    assert [file.name for file in found] == ["val/a.txt", "tiger-pose.yaml"]


@pytest.mark.parametrize(
    "files",
    [
        {"boxes.csv": "file,xmin,ymin,xmax,ymax\na.jpg,10,20,90,80\na.jpg,5,5,5,9"},
        {"a.txt": f"{BOX}\n0 0.5 0.5 0.1 0", "b.txt": ""},
        {"a.xml": voc("a.jpg", (100, 100), [("cat", (10, 20, 90, 80)), ("cat", (5, 5, 5, 9))])},
        {
            "coco.json": json.dumps(
                {
                    "images": [{"id": 1, "file_name": "a.jpg"}],
                    "annotations": [
                        {"image_id": 1, "bbox": box} for box in ([10, 20, 80, 60], [5, 5, 1.03, 0])
                    ],
                }
            )
        },
    ],
    ids=["table", "YOLO", "VOC", "COCO"],
)
def test_a_flat_box_is_left_out_alone(files):
    read = annotated(NAMES, boxes=files)
    assert edges(read.items[0]) == [(10, 20, 90, 80)]
    assert "no width or no height" in read.warnings


def test_xml_is_read_in_the_encoding_that_it_declares():
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>'
    text += voc("a.jpg", (100, 100), [("bébé", (10, 20, 90, 80))])
    assert edges(annotated(NAMES, boxes=text.encode("latin-1")).items[0]) == [(10, 20, 90, 80)]


def test_boxes_under_a_name_that_says_nothing_are_named_beside_class_folders():
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}
    read = annotated(["cat/a.jpg", "dog/b.jpg"], sidecars={"result.json": json.dumps(document)})
    assert "not used: 'result.json'" in read.warnings


@pytest.mark.parametrize(
    "corners", ["0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", "0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5 0.9"]
)
def test_a_centred_rotated_box_is_no_pose(corners):
    assert edges(yolo(f"0 {corners}", f"0 {corners}")) == [(40, 40, 60, 60)]
