"""Stating a network's further inputs, and keeping them through a manifest, a save and ONNX."""

import tomllib
import warnings

import pytest
import torch
from torch import nn

from gradsight.explain import ExplanationWarning, Gradient
from gradsight.models import Model, ModelError, load_model
from support import two_inputs
from support.two_inputs import DEFAULTS, INPUT, Clinical, TwoViews, seeded, tower

SOURCE = torch.Generator().manual_seed(0)
IMAGES, SIDES = torch.randn(2, 2, 3, 16, 16, generator=SOURCE)
FURTHER = {
    "age": torch.tensor([20.0, 90.0]),
    "labs": torch.randn(2, 3, generator=SOURCE),
    "site": torch.tensor([3, 1]),
}
PREPROCESSING = '[input]\nsize = 16\nmean = 0.5\nstd = 0.5\nresize = "squash"\n'
STATED = "[inputs]\nage = 50\nlabs = [0, 0, 0]\nsite = 0\n"


def assert_same(model, network, further):
    found, expected = (
        Gradient(each).explain(IMAGES, 1, further=further) for each in (model.network, network)
    )
    for name in ("logits", "attributions", "inputs"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def test_the_network_says_which_defaults_are_indices():
    inputs = Model(seeded(Clinical), input=INPUT, inputs=DEFAULTS).inputs
    assert [(each.shape, each.kind, each.categories) for each in inputs.values()] == [
        ((), "float", None),
        ((3,), "float", None),
        ((), "integer", 4),
    ]


@pytest.mark.parametrize("join", ["column", "added"])
def test_one_number_goes_as_a_column_where_the_network_needs_one(join):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.features, self.head = tower(), nn.Linear(7 if join == "column" else 6, 1)

        def forward(self, images, age):
            features = self.features(images).mean((2, 3))
            if join == "column":
                return self.head(torch.cat([features, age], 1))
            return self.head(features) + age

    model = Model(seeded(Joined), input=INPUT, inputs={"age": 50}, task="regression")
    assert model.inputs["age"].shape == (1,)
    asked = model.ask(IMAGES[0], inputs={"age": 7})
    expected = seeded(Joined)(IMAGES[:1], torch.tensor([[7.0]]))
    assert asked.target.value == pytest.approx(expected.item())
    torch.testing.assert_close(asked.network(IMAGES[:1]), expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, r'needs age, labs, site.*inputs=\{"age": 0.0.*below \[inputs\]'),
        (DEFAULTS | {"agee": 1}, "'agee' is unknown. Did you mean 'age'"),
        (DEFAULTS | {"images": 1}, "'images' is forward's first argument"),
        (DEFAULTS | {"labs": [0.0]}, r"labs of shape \(7, 1\)"),
        (DEFAULTS | {"age": "old"}, "default of the input age is 'old'"),
        (DEFAULTS | {"age": float("nan")}, "default of the input age is nan"),
    ],
)
def test_a_wrong_statement_is_refused(inputs, message):
    with pytest.raises(ModelError, match=message):
        Model(seeded(Clinical), input=INPUT, inputs=inputs)


def test_the_defaults_are_never_silent():
    model = Model(seeded(Clinical), input=INPUT, inputs=DEFAULTS)
    with pytest.warns(ExplanationWarning, match="every image has the default age, labs, site"):
        Gradient(model.network)(IMAGES)


def test_a_manifest_states_them(tmp_path):
    torch.save(seeded(Clinical).state_dict(), tmp_path / "net.pt")
    head = f'checkpoint = "net.pt"\narch = "{two_inputs.__file__}:Clinical"\n{PREPROCESSING}'
    (manifest := tmp_path / "model.toml").write_text(head)
    with pytest.raises(ModelError, match=r"age = 0.0 below \[inputs\]"):
        load_model(manifest)
    manifest.write_text(head + STATED)
    assert_same(load_model(manifest), seeded(Clinical), FURTHER)


@pytest.mark.parametrize(
    ("kind", "defaults", "further"),
    [(Clinical, DEFAULTS, FURTHER), (TwoViews, {"side": "image"}, {"side": SIDES})],
)
def test_a_saved_model_keeps_them(tmp_path, kind, defaults, further):
    model = Model(seeded(kind), input=INPUT, inputs=defaults)
    loaded = load_model(model.save(tmp_path))
    assert loaded.inputs == model.inputs
    assert_same(loaded, seeded(kind), further)


@pytest.mark.parametrize(
    ("kind", "stated", "further"),
    [(Clinical, STATED, FURTHER), (TwoViews, '[inputs]\nside = "image"', {"side": SIDES})],
)
def test_an_onnx_graph_takes_them(tmp_path, kind, stated, further):
    example = tuple(values[:1] for values in (IMAGES, *further.values()))
    with warnings.catch_warnings(action="ignore"):
        names = ["pixels", *further]
        torch.onnx.export(
            seeded(kind), example, tmp_path / "n.onnx", dynamo=False, input_names=names
        )
    with pytest.raises(ModelError, match=r"Below \[inputs\] in a manifest"):
        load_model(tmp_path / "n.onnx", input=INPUT)
    (manifest := tmp_path / "model.toml").write_text(
        f'checkpoint = "n.onnx"\n{PREPROCESSING}{stated}'
    )
    assert_same(model := load_model(manifest), seeded(kind), further)
    stated = tomllib.loads(manifest.read_text())["inputs"]
    assert load_model(tmp_path / "n.onnx", input=INPUT, inputs=stated).inputs == model.inputs
    assert "site" not in further or model.inputs["site"].categories == 4


def test_a_live_model_of_texts_and_images_is_told_how_to_load():
    class TwoTowers(torch.nn.Module):
        def forward(self, input_ids=None, pixel_values=None):
            return pixel_values.mean((2, 3)) * input_ids

    with pytest.raises(ModelError, match="Call save_pretrained"):
        Model(TwoTowers())
