"""Outputs that are easy to misread: squeezed, transposed, wrapped, or beside another head."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from gradsight import app
from gradsight.explain import ExplanationWarning
from gradsight.models import InputSpec, Model, ModelError, load_model
from support.tasks import (
    RAW,
    SPEC,
    Channels,
    UNet,
    embedder,
    patches,
    pooled_cnn,
    regressor,
    scene,
    seeded,
    segmenter,
    torchvision_detector,
)

PICTURE = scene(0)
IMAGE = segmenter().preprocess(PICTURE)[0][None]


class Ending(nn.Module):
    def __init__(self, network, ending=lambda output: output):
        super().__init__()
        self.network, self.ending = network, ending

    def forward(self, images):
        return self.ending(self.network(images))


@pytest.mark.parametrize(
    "ending",
    [
        torch.squeeze,
        lambda z: z.softmax(1).squeeze(0),
        lambda z: z.permute(0, 2, 3, 1),
        lambda z: z.permute(0, 2, 3, 1).squeeze(),
        lambda z: {"logits": z.mean((2, 3)), "mask": z},
    ],
)
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_a_segmenters_layout_does_not_change_its_answer(ending, size):
    spec = InputSpec(size, mean=0.5, std=0.25, resize="squash")
    plain = segmenter(input=spec)
    model = Model(Ending(plain.network.wrapped, ending), input=spec, task="segmentation")
    np.testing.assert_array_equal(
        app.predict(PICTURE, model).mask, app.predict(PICTURE, plain).mask
    )
    own, wanted = (app.explain(PICTURE, each, target=1) for each in (model, plain))
    np.testing.assert_allclose(own.map, wanted.map, atol=1e-7)
    assert not own.warnings


def test_a_table_of_classes_by_pixels_is_no_mask():
    with pytest.raises(ModelError, match=r"\(2, 3, 1024\) .* A segmenter returns"):
        Model(Ending(UNet(), lambda z: z.flatten(2)), input=SPEC, task="segmentation")


def test_where_no_overlapping_class_is_present_the_likeliest_is_explained():
    network, spec = Ending(Channels(), lambda z: z - 2), InputSpec((32, 48), **RAW)
    model = Model(network, input=spec, task="segmentation", activation="sigmoid")
    picture = patches(((0, 255, 0), (10, 10, 40, 40)))
    assert app.explain(picture, model, box=[12, 12, 38, 38]).target.index == 2


def test_a_box_of_fractions_is_doubted():
    (warning,) = app.explain(PICTURE, segmenter(), box=[0.1, 0.2, 0.9, 1]).warnings
    assert "not fractions" in warning


def test_keypoints_are_outputs_point_by_point():
    network = seeded(lambda: pooled_cnn(6))
    model = Model(Ending(network, lambda z: z.view(-1, 3, 2)), input=SPEC, task="regression")
    values = [each.value for each in app.predict(PICTURE, model)]
    assert values == pytest.approx(network(IMAGE)[0].tolist())


@pytest.mark.parametrize("task", ["regression", "embedding"])
def test_class_logits_beside_the_answer_are_not_taken_for_it(task):
    network = Ending(pooled_cnn(6), lambda z: {"logits": z[:, :2], "own": z[:, 2:]})
    with pytest.raises(ModelError, match="several heads"):
        Model(network, input=SPEC, task=task)


def with_class_token(grid):
    return torch.cat([grid.mean((2, 3))[:, None], grid.flatten(2).mT], 1)


@pytest.mark.parametrize(
    "ending",
    [
        torch.squeeze,
        lambda grid: grid.permute(0, 2, 3, 1),
        lambda grid: grid.flatten(2).mT,
        with_class_token,
        lambda grid: with_class_token(grid).squeeze(0),
    ],
)
def test_a_vector_stands_for_the_whole_image_and_never_for_a_corner(ending):
    cut = seeded(lambda: nn.Conv2d(3, 7, 8, 8))
    vector = app.predict(PICTURE, Model(Ending(cut, ending), input=SPEC, task="embedding")).vector
    np.testing.assert_allclose(vector, cut(IMAGE).mean((2, 3))[0].detach(), atol=1e-6)


def test_imagenets_logits_are_doubted_as_a_vector():
    model = Model(pooled_cnn(1000), input=SPEC, task="embedding")
    assert "take the head off" in app.predict(PICTURE, model).warnings[0]


@pytest.mark.parametrize("arch", ["timm:test_resnet", "torchvision:shufflenet_v2_x0_5"])
@pytest.mark.parametrize("saved_with_head", [False, True])
def test_a_checkpoint_without_its_head_is_an_embedding(arch, saved_with_head, tmp_path):
    family, name = arch.split(":")
    build = timm.create_model if family == "timm" else torchvision.models.get_model
    network = seeded(lambda: build(name, num_classes=5))
    whole, network.fc = network.state_dict(), nn.Identity()
    torch.save(whole if saved_with_head else network.state_dict(), tmp_path / "best.pt")
    ignore = 'ignore = ["fc"]\n' * saved_with_head
    (tmp_path / "model.toml").write_text(
        f'arch = "{arch}"\ncheckpoint = "best.pt"\ntask = "embedding"\n{ignore}[input]\nsize = 32'
    )
    with torch.no_grad():
        assert torch.equal(load_model(tmp_path / "model.toml").network(IMAGE), network(IMAGE))


def test_an_image_as_its_own_reference_is_doubted(tmp_path):
    model, saved = embedder(), tmp_path / "answer.json"
    saved.write_text(json.dumps(app.predict(PICTURE, model).to_dict()))
    for reference in (PICTURE, saved, str(saved)):
        assert "only rounding" in app.explain(PICTURE, model, reference=reference).warnings[0]
    rows = app.evaluate([PICTURE, scene(1)], model, reference=PICTURE).rows
    assert [len(row.warnings) for row in rows] == [1, 0]
    with pytest.warns(ExplanationWarning, match="only rounding"):
        model.ask(IMAGE, reference=IMAGE)


@pytest.mark.parametrize("sign", ["absolute", "positive", "signed"])
def test_rise_does_not_depend_on_where_a_numbers_zero_is(sign):
    question = {"method": "rise", "params": {"masks": 16}, "sign": sign, "target": "depth"}
    low, high = (app.explain(PICTURE, regressor(offset=n), **question).map for n in (0, 100))
    assert low.any()
    np.testing.assert_allclose(low, high, atol=1e-4)


def test_a_torchvision_detector_is_normalised_once_even_inside_a_wrapper():
    network = seeded(lambda: torchvision_detector("RetinaNet"))
    bare = Model(network, task="detection")
    with pytest.raises(ModelError, match="does not say how its images are prepared"):
        app.predict(PICTURE, Model(Ending(network), task="detection"))
    wrapped = Model(Ending(network), task="detection", input=bare.input)
    assert app.predict(PICTURE, wrapped) == app.predict(PICTURE, bare)
    assert len(wrapped.labels) == 3
    twice = Model(network, task="detection", input=InputSpec((64, 96), mean=0.5, std=0.5))
    assert "normalised twice" in app.predict(PICTURE, twice).warnings[0]


@pytest.mark.parametrize(
    ("stated", "activation"),
    [
        ({}, None),
        ({"labels": ["cat", "dog", "no object"]}, None),
        ({"labels": ["cat", "dog"]}, "softmax"),
        ({"activation": "sigmoid"}, "sigmoid"),
    ],
)
def test_the_queries_activation_is_never_guessed(stated, activation):
    def queries(rows):
        logits, boxes = rows.view(len(rows), 2, 7).split([3, 4], 2)
        return {"pred_logits": logits, "pred_boxes": F.sigmoid(boxes)}

    network = Ending(pooled_cnn(14), queries)
    if activation is None:
        with pytest.raises(ModelError, match='activation = "softmax"'):
            Model(network, input=SPEC, task="detection", **stated)
    else:
        assert Model(network, input=SPEC, task="detection", **stated).activation == activation
