"""Each task's number and its gradient, against plain autograd on the network itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from gradsight import app
from gradsight.app.options.analyses import Question
from gradsight.app.options.checking import checked
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.explain import METHODS, ClassSensitivity, Gradient, NotApplicableError
from gradsight.models import InputSpec, Model, ModelError, QuestionError
from support.tasks import (
    RAW,
    SPEC,
    TASKS,
    Channels,
    UNet,
    detector,
    embedder,
    patches,
    regressor,
    scene,
    seeded,
    segmenter,
    torchvision_detector,
)

PICTURE = scene(0)


def assert_is_autograd(found, model, number, picture=PICTURE):
    """`number` makes a scalar of what the bare network returns."""
    image = model.preprocess(picture)[0][None].requires_grad_()
    value = number(model.network.wrapped(image))
    (gradient,) = torch.autograd.grad(value, image)
    assert gradient.any()
    assert found.target.value == pytest.approx(value.item(), rel=1e-5, abs=1e-6)
    assert np.abs(found.channels - gradient[0].numpy()).max() <= 1e-4 * gradient.abs().max()


@pytest.mark.parametrize(("target", "index"), [(None, 0), ("depth", 1), (1, 1)])
def test_a_regression_explains_its_output_whatever_the_sign(target, index):
    found = app.explain(PICTURE, model := regressor(), target=target, method="gradient")
    assert_is_autograd(found, model, lambda output: output[0, index])
    assert [each.label for each in found.predictions] == ["age", "depth"]
    assert found.predictions[1].value < 0
    assert found.target.probability is None


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_a_single_negative_output_is_not_flipped_or_undone(ending):
    network = nn.Sequential(*regressor().network.wrapped, seeded(lambda: nn.Linear(2, 1)), ending)
    network[-2].weight.data, network[-2].bias.data = torch.tensor([[0, 0.05]]), torch.zeros(1)
    model = Model(network, input=SPEC, task="regression")
    found = app.explain(PICTURE, model, method="gradient")
    assert_is_autograd(found, model, lambda output: output.sum())
    on_tensors = Gradient(model.network).explain(model.preprocess(PICTURE)[0][None])
    np.testing.assert_allclose(on_tensors.attributions[0], found.channels, atol=1e-7)
    assert not found.warnings


def test_a_bare_single_output_is_refused_until_something_settles_it():
    network = nn.Sequential(*regressor().network.wrapped, nn.Linear(2, 1))
    for labels in (None, ["age"]):
        with pytest.raises(ModelError, match=r"--task regression.*--task classification"):
            Model(network, labels, input=SPEC)
    assert Model(nn.Sequential(network, nn.Sigmoid()), input=SPEC).activation == "sigmoid"
    for said in ({"task": "classification"}, {"activation": "sigmoid"}, {"labels": ["no", "yes"]}):
        assert not app.predict(PICTURE, Model(network, input=SPEC, **said)).warnings


def test_a_regressions_map_keeps_what_lowers_the_output():
    found = app.explain(PICTURE, regressor(), target="depth", method="auto")
    assert found.sign == "signed"
    assert found.legend == "Red: these pixels raise the output. Blue: they lower it."
    occluded = app.explain(PICTURE, regressor(), method="occlusion", params={"window": 32})
    blank = regressor().network.wrapped(torch.zeros(1, 3, 32, 32))[0, 0].item()
    assert occluded.map[0, 0] == pytest.approx(occluded.target.value - blank, abs=1e-4)


def test_an_embedding_explains_the_cosine_with_an_image_or_its_vector():
    model, other = embedder(), scene(1)
    predicted = app.predict(other, model)
    with torch.no_grad():
        vector = model.network.wrapped(model.preprocess(other)[0][None])
    np.testing.assert_allclose(predicted.vector, vector[0], atol=1e-6)
    forms = (other, np.asarray(other), predicted, predicted.vector, 1e30 * vector.double())
    for reference in forms:
        found = app.explain(PICTURE, model, reference=reference, method="gradient")
        assert_is_autograd(found, model, lambda own: F.cosine_similarity(own, vector)[0])
    swapped = app.explain(other, model, reference=PICTURE, method="gradient")
    assert swapped.target.value == pytest.approx(found.target.value, abs=1e-6)


def test_a_segmentation_explains_a_class_over_a_box_or_its_own_pixels():
    model = segmenter()
    boxed = app.explain(PICTURE, model, target="wall", box=[12, 8, 60, 48], method="gradient")
    assert_is_autograd(boxed, model, lambda logits: logits[0, 2, 4:24, 4:20].mean())
    assert boxed.target.box == (12, 8, 60, 48)
    found = app.explain(PICTURE, model, method="gradient")
    index = found.target.index
    assert index == next(each.index for each in found.predictions if each.label != "background")
    assert_is_autograd(found, model, lambda z: z[0, index][z[0].argmax(0) == index].mean())


class Reshaped(nn.Module):
    def __init__(self, ending, classes=3):
        super().__init__()
        self.unet, self.ending = seeded(lambda: UNet(classes)), ending

    def forward(self, x):
        return self.ending(self.unet(x))


def coarse(logits):
    return F.avg_pool2d(logits, 4)


@pytest.mark.parametrize(
    ("classes", "ending", "before"),
    [
        (3, lambda z: {"aux": -z, "out": z}, None),
        (3, lambda z: [coarse(-z), z], None),
        (3, lambda z: z.softmax(1), None),
        (3, lambda z: z.log_softmax(1), None),
        (3, torch.sigmoid, None),
        (1, lambda z: z, None),
        (1, lambda z: z.sigmoid().squeeze(), None),
        (3, coarse, lambda z: F.interpolate(coarse(z), 32, mode="bilinear")),
    ],
)
def test_segmenters_as_people_end_them(classes, ending, before):
    model = Model(network := Reshaped(ending, classes), input=SPEC, task="segmentation")
    found = app.explain(PICTURE, model, target=1, box=[12, 8, 60, 48], method="gradient")
    network.ending = before or (lambda z: z)
    assert_is_autograd(found, model, lambda z: z[0, int(classes > 1), 4:24, 4:20].mean())
    assert not found.warnings


def test_an_output_that_lacks_a_border_is_doubted():
    model = Model(Reshaped(lambda z: z[..., 3:-3, 3:-3]), input=SPEC, task="segmentation")
    assert "unpadded" in app.predict(PICTURE, model).warnings[0]


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet", "FCOS"])
def test_torchvisions_detectors(kind):
    model = Model(network := seeded(lambda: torchvision_detector(kind)), task="detection")
    with torch.no_grad():
        (own,) = network([torch.from_numpy(np.array(PICTURE)).permute(2, 0, 1) / 255])
    predicted = app.predict(PICTURE, model)
    assert [each.index for each in predicted] == own["labels"].tolist()
    np.testing.assert_allclose([each.box for each in predicted], own["boxes"], atol=1e-3)
    assert not predicted.warnings
    for place in (0, len(predicted) // 2):
        found = app.explain(PICTURE, model, detection=place, method="gradient")
        assert_is_autograd(found, model, lambda output, n=place: output[0]["scores"][n])
    auto = app.explain(PICTURE, model, method="auto")
    assert auto.method == "libragrad"
    assert auto.warnings == []
    assert auto.map.any()


RED, DARK = (230, 0, 0), (150, 0, 0)
LEFT, RIGHT = (4, 4, 14, 14), (24, 12, 36, 24)


def as_input(*boxes):
    return detector().preprocess(patches(*boxes, size=(48, 32)))[0]


def test_a_detection_is_followed_by_its_place_and_class_and_never_by_its_index():
    asked = detector().ask(as_input((RED, LEFT), (DARK, RIGHT)), detection=1)
    assert asked.target.box == RIGHT
    copies = {
        "now the best": ([((100, 0, 0), LEFT), ((200, 0, 0), RIGHT)], 200),
        "now the only one": ([(DARK, RIGHT)], 150),
        "moved a little": ([(RED, LEFT), (DARK, (26, 12, 38, 24))], 150),
        "moved away": ([(RED, LEFT), (DARK, (32, 12, 44, 24))], 0),
        "of another class": ([(RED, LEFT), ((0, 0, 150), RIGHT)], 0),
        "gone": ([(RED, LEFT)], 0),
        "all gone": ([], 0),
    }
    images = torch.stack([as_input(*boxes) for boxes, _ in copies.values()])
    scores = (255 * asked.network(images)[:, 0]).round().tolist()
    assert dict(zip(copies, scores, strict=True)) == {k: v for k, (_, v) in copies.items()}
    assert not Gradient(asked.network).explain(images[-2:]).maps.any()


class Twins(nn.Module):
    """Two detections of one class that overlap by 0.67. The weaker goes if its pixel is dark."""

    def forward(self, images):
        boxes = torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10]])
        each = [(image[0, 0, :2], image[0, 0, :2] > 0.1) for image in images]
        return [{"scores": s[k], "boxes": boxes[k], "labels": k[k].long()} for s, k in each]


def test_an_overlapping_neighbour_never_stands_in_for_a_detection():
    model = Model(Twins(), input=InputSpec((16, 16), **RAW), task="detection")
    images = torch.zeros(2, 3, 16, 16)
    images[:, 0, 0, 0], images[0, 0, 0, 1] = 0.9, 0.6
    assert model.ask(images[0], detection=1).network(images)[:, 0].tolist() == [
        pytest.approx(0.6),
        0,
    ]


def test_an_image_with_no_detections_gets_a_plain_answer():
    assert app.predict(patches(), detector()) == []
    with pytest.raises(QuestionError, match="detects nothing"):
        app.explain(patches(), detector())
    with pytest.raises(QuestionError, match="finds 3 in this image; make it from 0 to 2"):
        app.explain(PICTURE, detector(), detection=3)


@pytest.mark.parametrize("resize", ["fit", "limit", "crop", "squash", "pad"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_boxes_and_masks_are_in_the_upright_uploads_pixels(resize, orientation, tmp_path):
    box, exif = (150, 60, 240, 150), Image.Exif()
    upright, exif[274] = patches(((0, 250, 0), box), size=(360, 210)), orientation
    upright.rotate({1: 0, 3: 180, 6: 90, 8: 270}[orientation], expand=True).save(
        path := tmp_path / "turned.png", exif=exif
    )
    spec = {"size": (70, 120) if resize in ("fit", "limit") else (70, 70), "resize": resize}
    found = app.explain(path, detector(**spec), method="gradient")
    np.testing.assert_allclose(found.target.box, box, atol=5.2)
    green = np.argwhere((np.asarray(found.overlay) == (0, 255, 135)).all(-1))
    np.testing.assert_allclose([*green.min(0)[::-1], *green.max(0)[::-1] + 1], box, atol=5.7)

    model = Model(Channels(), input=InputSpec(**spec, **RAW), task="segmentation")
    predicted, wanted = app.predict(path, model), np.asarray(upright)[..., 1] > 0
    assert ((predicted.mask == 2) != wanted).sum() < 0.1 * wanted.sum()
    assert predicted[1].area == pytest.approx(wanted.sum(), rel=0.1)
    assert (predicted.mask == 255).any() == (resize == "crop")
    assert sum(each.area for each in predicted) == pytest.approx((predicted.mask < 255).sum(), 0.03)
    boxed = app.explain(path, model, box=box, method="gradient")
    assert boxed.target.index == 2
    lit = np.argwhere(boxed.aligned > np.nanmax(boxed.aligned) / 2)
    np.testing.assert_allclose([*lit.min(0)[::-1], *lit.max(0)[::-1] + 1], box, atol=3.1)


@pytest.mark.parametrize("task", TASKS)
def test_every_method_explains_the_same_number(task):
    model, question = TASKS[task][0](), TASKS[task][1]
    value = app.explain(PICTURE, model, **question).target.value
    cheap = {"occlusion": {"window": 8}, "rise": {"masks": 16}, "libragrad": {"views": 8}}
    for method in METHODS:
        found = app.explain(PICTURE, model, method=method, params=cheap.get(method), **question)
        assert found.target.value == pytest.approx(value, rel=1e-5), method
        assert np.isfinite(found.map).all(), method
        if method in ("libragrad", "deeplift") and task != "detection":
            assert found.details["completeness_gap"] < 0.01, method


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_shifted_and_mirrored_views_ask_about_the_same_place(task):
    picture = patches((RED, (8, 8, 40, 40)), (DARK, (56, 16, 88, 48)))
    network = nn.Sequential(detector().network.wrapped.mix, Channels())
    model = (
        Model(network, input=detector().input, task=task) if task == "segmentation" else detector()
    )
    question = {"box": [56, 16, 88, 48]} if task == "segmentation" else {"detection": 1}
    one, eight = (
        app.explain(picture, model, method="libragrad", params={"views": n}, **question).map
        for n in (1, 8)
    )
    np.testing.assert_allclose(eight, one, atol=1e-6)


@pytest.mark.parametrize("task", ["segmentation", "detection"])
@pytest.mark.parametrize("method", ["gradient", "auto"])
def test_a_question_about_the_prediction_costs_no_pass_of_its_own(task, method):
    model = segmenter() if task == "segmentation" else detector()
    request = SaliencyRequest(ServedModel(model, Settings()), checked(Question, {"method": method}))
    request.answer(scene(1))
    passes = []
    model.network.wrapped.register_forward_hook(lambda *_: passes.append(1))
    request.answer(scene(2).crop((0, 0, 70, 64)))
    assert len(passes) == 1


@pytest.mark.parametrize(
    ("task", "question", "message"),
    [
        ("regression", {"versus": "age"}, "versus does not apply .* regression"),
        ("regression", {"box": [0, 0, 9, 9]}, "box does not apply .* Ask with target"),
        ("embedding", {}, "give that image, or its vector, as reference"),
        ("embedding", {"target": 0}, "target does not apply"),
        ("embedding", {"reference": [1, 2]}, "has 2 numbers, but this model's vectors have 6"),
        ("embedding", {"reference": [0] * 6}, "no direction"),
        ("embedding", {"reference": [[1, 2]]}, "flat list"),
        ("embedding", {"reference": b"\x00 not a picture"}, "^reference: "),
        ("segmentation", {"detection": 0}, "detection does not apply"),
        ("segmentation", {"box": [10, 10, 5, 20]}, "not a width and a height"),
        ("segmentation", {"box": [1, 2, 3]}, "four numbers"),
        ("segmentation", {"box": [100, 0, 120, 9]}, r"outside .* \[0, 0, 96, 64\]"),
        ("detection", {"target": "red"}, "target does not apply .* Ask with detection"),
        ("detection", {"detection": -1}, "greater than or equal to 0"),
    ],
)
def test_a_question_that_does_not_fit_is_refused(task, question, message):
    with pytest.raises(ValueError, match=message):
        app.explain(PICTURE, TASKS[task][0](), **question)


def test_a_class_with_no_pixels_needs_a_box():
    model = Model(Channels(), list("-rgb"), input=InputSpec((32, 48), **RAW), task="segmentation")
    with pytest.raises(QuestionError, match=r"No pixel is predicted as 'g'; give a box.* 'r'"):
        app.explain(PICTURE, model, target="g")


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (UNet, {}, "set its task"),
        (Twins, {}, 'task = "detection"'),
        (UNet, {"task": "detection"}, "no detections were found"),
        (UNet, {"task": "regression"}, "A regression returns a number"),
        (UNet, {"task": "segmentaton"}, "Did you mean 'segmentation'"),
        (UNet, {"task": "segmentation", "labels": ["a", "b"]}, "2 labels"),
        (UNet, {"task": "segmentation", "threshold": 0.5}, "threshold does not apply"),
        (lambda: regressor().network.wrapped, {"task": "segmentation"}, "A segmenter returns"),
        (Twins, {"task": "detection", "threshold": 50}, "from 0 to below 1"),
    ],
)
def test_a_network_that_does_not_fit_its_task_is_refused(network, options, message):
    with pytest.raises(ModelError, match=message):
        Model(seeded(network), input=SPEC, **options)


def test_class_benchmarks_refuse_a_single_number_on_tensors():
    image = regressor().preprocess(PICTURE)[0]
    with pytest.raises(NotApplicableError, match="needs a classifier"):
        ClassSensitivity().evaluate(Gradient(regressor().ask(image).network), image[None])
