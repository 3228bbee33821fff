"""What `auto` picks, and that its maps are the pick's own."""

import pytest
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.models import load_model
from support.families import FAMILIES, SIDE, awake
from support.networks import Function, images, linear, tiny_cnn

X = images(2, 3, SIDE, SIDE)


class Ensemble(nn.Module):
    def __init__(self, stem):
        super().__init__()
        self.stem, self.first, self.second = stem, tiny_cnn(), tiny_cnn(seed=1)

    def forward(self, x):
        x = self.stem(x)
        return self.first(x) + self.second(x)


@pytest.mark.parametrize(
    ("build", "method", "layer"),
    [
        (FAMILIES["timm vit"], "libragrad", "blocks.0"),
        (FAMILIES["torchvision vit"], "libragrad", "encoder.layers.encoder_layer_0"),
        (FAMILIES["torchvision swin"], "libragrad", "features.3.0"),
        (FAMILIES["timm mobilevit"], "libragrad", "stages.4.1"),
        (FAMILIES["timm resnet"], "gradcam", "layer4"),
        (FAMILIES["timm efficientnet"], "gradcam", "bn2"),
        (lambda: linear(3, SIDE, SIDE)[0], "gradient", ""),
        (lambda: Ensemble(torch.clone), "gradient", ""),
    ],
)
def test_it_gives_the_maps_of_the_method_that_it_names(build, method, layer):
    network = awake(build)
    auto = gs.Auto(network)
    result = auto.explain(X, 1)
    details = result.remarks[0].details
    assert details["method"] == method
    assert details["layer"] == layer
    named = gs.METHODS[method].create(auto.method_params, network=network).explain(X, 1)
    assert torch.equal(result.maps, named.maps)
    assert result.sign == named.sign
    assert (result.attributions is None) == (named.attributions is None)


def test_its_settings_hold_the_pick_and_override_a_new_one():
    vit = awake(FAMILIES["timm vit"])
    auto = gs.Auto(vit, method_params={"views": 1})
    auto(X)
    params = {"layer": "blocks.0", "views": 1, "fill_sinks": True}
    assert auto.settings == {"method": "libragrad", "method_params": params}
    pinned = gs.Auto(vit, method="gradcam", method_params={"layer": "blocks.1"})
    assert torch.equal(pinned(X), gs.GradCAM(vit, layer="blocks.1")(X))


def test_one_class_against_another_is_signed():
    auto = gs.Auto(awake(FAMILIES["timm vit"]))
    torch.testing.assert_close(auto(X, 1, versus=2), -auto(X, 2, versus=1))


def test_a_network_that_branches_early_gets_a_warning():
    with pytest.warns(gs.ExplanationWarning, match="branches early"):
        gs.Auto(Ensemble(nn.Conv2d(3, 3, 2, 2)), sign="signed")(X)


def test_a_product_with_weights_is_not_taken_for_attention():
    network = tiny_cnn()
    weights = nn.Parameter(images(4, 4))
    network.append(Function(lambda x: x @ weights.T))
    assert gs.Auto(network).explain(X).remarks[0].details["method"] == "gradcam"


def test_falling_back_to_the_gradient_gets_a_warning():
    with pytest.warns(gs.ExplanationWarning, match="the plain gradient"):
        gs.Auto(Ensemble(torch.clone))(X)


def test_smoothgrad_takes_the_sign_of_the_pick_from_its_first_map_on():
    smooth = gs.SmoothGrad(linear(3, SIDE, SIDE)[0], method="auto", samples=2)
    assert smooth.explain(X).sign == "absolute"


class Routed(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.route, self.first, self.second = route, tiny_cnn(), tiny_cnn(seed=1)

    def forward(self, x):
        return self.route(x, self.first, self.second)


def exits_early(x, network, _):
    features = network[0](x)
    return features.mean((2, 3))[:, :3] if features.mean() > 100 else network[1:](features)


@pytest.mark.parametrize(
    "build",
    [
        lambda: linear(3, SIDE, SIDE)[0],
        lambda: nn.Sequential(nn.BatchNorm2d(3), linear(3, SIDE, SIDE)[0]),
        lambda: Ensemble(nn.BatchNorm2d(3)),
        lambda: nn.Sequential(Function(lambda x: x[:, :, 8:-8, 8:-8]), tiny_cnn()),
        lambda: Routed(lambda x, network, _: network(x.flip(-1))),
        lambda: Routed(lambda x, network, _: network(x.mT)),
        lambda: Routed(lambda x, first, second: first(x) if x.max() > 2 else second(x)),
        lambda: Routed(exits_early),
    ],
    ids=["mlp", "norm", "ensemble", "crop", "mirror", "turn", "experts", "early exit"],
)
def test_where_no_layer_stands_for_the_image_it_is_the_gradient_and_says_so(build):
    network = build().eval()
    result = gs.Auto(network).explain(X[:1] / 10)
    assert torch.equal(result.maps, gs.Gradient(network).explain(X[:1] / 10).maps)
    assert any("the plain gradient" in warning for warning in result.remarks[0].warnings)


def test_a_mirror_is_noticed_in_an_exported_network_too(tmp_path):
    network, path = Routed(lambda x, network, _: network(x.flip(-1))).eval(), tmp_path / "a.pt2"
    torch.export.save(torch.export.export(network, (X,)), path)
    loaded = load_model(path, input={"mean": 0, "std": 1, "resize": "squash"}).network
    assert gs.Auto(loaded).explain(X).remarks[0].details["method"] == "gradient"


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x / 255 if x.max() > 100 else x, lambda x: nn.functional.interpolate(x, 48)],
    ids=["range", "resize"],
)
def test_preparing_the_whole_image_keeps_the_layer(prepare):
    auto = gs.Auto(nn.Sequential(Function(prepare), tiny_cnn()))
    assert auto.explain(X).remarks[0].details["method"] == "gradcam"
