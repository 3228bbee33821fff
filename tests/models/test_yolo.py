import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from gradsight.app import explain, predict
from gradsight.models import Model, ModelError, load_model
from support import yolo

pytestmark = pytest.mark.slow

INPUT = {"size": yolo.SIDE, "mean": 0, "std": 1, "resize": "pad", "pad_color": 114}
SCENES = [yolo.scene(np.random.default_rng(seed)) for seed in range(100, 104)]


def live(ending=None, labels=yolo.NAMES, **keywords):
    network = yolo.Ending(yolo.trained(), ending).eval() if ending else yolo.trained()
    return Model(network, labels, task="detection", input=INPUT, **keywords)


def with_keypoints(anchors):
    return torch.cat([anchors, anchors[:, :2], anchors[:, 4:5]], 1)


def with_objectness(anchors):
    """YOLOv5's layout, with the same scores once its two factors are multiplied."""
    rows = anchors.transpose(1, 2)
    objectness = (1 + rows[..., 4:].amax(2, keepdim=True)) / 2
    return torch.cat([rows[..., :4], objectness, rows[..., 4:] / objectness], 2)


def with_corners(anchors):
    centres, halves = anchors[:, :2], anchors[:, 2:4] / 2
    return torch.cat([centres - halves, centres + halves, anchors[:, 4:]], 1)


def rows_with_centres(anchors):
    """All anchors as (N, 64, 6), with a centre and a size where corners are expected."""
    return torch.cat([anchors[:, :5], 0 * anchors[:, 5:]], 1).transpose(1, 2)


@pytest.fixture(
    scope="module", params=["module", "onnx", "segment", "pose", "v5", "rows", "onnx rows"]
)
def detector(request, tmp_path_factory):
    """A model, and the overlap at which its anchors are suppressed, if it returns those."""
    path = tmp_path_factory.mktemp("yolo") / "best.onnx"
    match request.param:
        case "module":
            return live(), 0.7
        case "pose":
            return live(with_keypoints), 0.7
        case "rows":
            return live(yolo.best_rows), None
        case "onnx":
            return load_model(yolo.export(path)), 0.7
        case "v5":
            return load_model(yolo.export(path, with_objectness, task=None, imgsz=None)), 0.45
        case "segment":
            yolo.export(path, lambda x: (torch.cat([x, -x], 1), x.mean(2)), task="segment")
            return load_model(path), 0.7
    return load_model(yolo.export(path, yolo.best_rows, end2end=True)), None


def test_detections_are_those_of_a_plain_decoder(detector):
    model, overlap = detector
    for picture in map(yolo.drawn, SCENES):
        anchors = yolo.trained()(yolo.as_tensor(picture)[None])[0].detach()
        rows = [(row[4], int(row[5]), row[:4]) for row in yolo.best_rows(anchors)[0].tolist()]
        expected = (
            yolo.decoded(anchors[0], overlap) if overlap else [r for r in rows if r[0] > 0.25]
        )
        found = predict(picture, model)
        assert [each.label for each in found] == [yolo.NAMES[kind] for _, kind, _ in expected]
        for each, (score, _, box) in zip(found, expected, strict=True):
            assert each.probability == pytest.approx(score, abs=1e-4)
            assert tuple(each.box) == pytest.approx(np.clip(box, 0, yolo.SIDE), abs=0.01)


def test_each_map_lies_on_its_own_object(detector):
    model, _ = detector
    for shapes in SCENES[:2]:
        picture = yolo.drawn(shapes)
        found = predict(picture, model)
        for _, box in shapes:
            place = max(range(len(found)), key=lambda n: yolo.overlap(found[n].box, box))
            result = explain(picture, model, detection=place)
            left, top, right, bottom = box
            assert result.target.value == pytest.approx(found[place].probability, abs=1e-4)
            assert result.map[top:bottom, left:right].sum() > 0.5 * result.map.sum()


def test_an_exports_pictures_are_letterboxed_in_gray(tmp_path):
    model = load_model(yolo.export(tmp_path / "best.onnx"))
    shapes = [(0, (20, 20, 74, 74)), (1, (120, 40, 174, 94))]
    picture = yolo.drawn(shapes, (192, 120))
    tensor, _ = model.preprocess(picture.point(lambda level: 255))
    assert (tensor[:, 12:52] == 1).all()
    assert (tensor[:, :12] * 255).round().unique().tolist() == [114]
    found = predict(picture, model)
    for kind, box in shapes:
        assert max(yolo.overlap(x.box, box) for x in found if x.index == kind) > 0.75


def test_a_saved_export_finds_the_same_objects(tmp_path):
    model, picture = (
        load_model(yolo.export(tmp_path / "best.onnx")),
        yolo.drawn(SCENES[0], (80, 64)),
    )
    model.save(tmp_path / "saved")
    found, expected = (predict(picture, each) for each in (load_model(tmp_path / "saved"), model))
    np.testing.assert_allclose([x.box for x in found], [x.box for x in expected], atol=0.01)


def test_a_threshold_applies_before_suppression():
    picture = yolo.drawn(SCENES[0])
    found = predict(picture, live(threshold=0.001))
    assert len(found) > len(predict(picture, live()))
    for place, first in enumerate(found):
        alike = [each for each in found[:place] if each.index == first.index]
        assert all(yolo.overlap(first.box, each.box) < 0.8 for each in alike)


def test_a_live_modules_names_are_its_labels():
    network = yolo.Ending(yolo.trained(), lambda anchors: anchors).eval()
    network.names = {0: "ball", 1: "box"}
    assert list(Model(network, task="detection", input=INPUT).labels) == ["ball", "box"]


def test_a_yolo_classifier_is_a_classifier(tmp_path):
    path = yolo.export(tmp_path / "c.onnx", lambda x: x[:, 4:].mean(2).softmax(1), task="classify")
    model = load_model(path)
    assert model.task == "classification"
    assert list(model.labels) == yolo.NAMES
    assert model.input.resize == "crop"
    assert not model.input.guessed


def test_rotated_boxes_are_refused(tmp_path):
    with pytest.raises(ModelError, match="the task 'obb'"):
        load_model(yolo.export(tmp_path / "obb.onnx", task="obb"))


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda x: x.transpose(1, 2), "none of YOLO's layouts"),
        (with_corners, "seem to be corners"),
        (rows_with_centres, "none of YOLO's layouts"),
        (lambda x: torch.cat([x[:, :4] / yolo.STRIDE, x[:, 4:]], 1), "or of its cells"),
        (lambda x: torch.cat([x, x[:, 4:5] - 0.5], 1), "not all from 0 to 1"),  # A box's angle.
        (lambda x: torch.cat([x[:, :4], x[:, 4:].logit(1e-6)], 1), "not all from 0 to 1"),
        (lambda x: torch.cat([x[:, :4] / yolo.SIDE, x[:, 4:]], 1), "shares of the image"),
        (lambda x: torch.cat([x, x[:, 4:5]], 1), "2 labels"),
    ],
)
def test_another_layout_is_refused(ending, cause):
    with pytest.raises(ModelError, match=cause):
        live(ending)


def test_one_class_with_objectness_is_told_from_a_list_of_detections():
    def sure_of_its_class(anchors):
        return torch.cat([anchors[:, :5], torch.ones_like(anchors[:, 5:])], 1).transpose(1, 2)

    picture = yolo.drawn([(0, (36, 8, 54, 26))])
    found, expected = predict(picture, live(sure_of_its_class, ["disc"])), predict(picture, live())
    assert found[0].label == "disc"
    assert found[0].box == pytest.approx(expected[0].box)
    with pytest.raises(ModelError, match="none of YOLO's layouts"):
        live(rows_with_centres, ["disc"])
    with pytest.raises(ModelError, match="and give the labels"):
        live(with_objectness, None)


def test_an_ultralytics_pickle_is_told_how_to_export(tmp_path, monkeypatch):
    name, path = "ultralytics.nn.tasks", tmp_path / "best.pt"
    kind = type("DetectionModel", (nn.Sequential,), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("ultralytics", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(DetectionModel=kind))
        torch.save({"model": kind(nn.Conv2d(3, 4, 3))}, path)
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ModelError, match=f"yolo export model={path} format=onnx"):
        load_model(path)
