"""What every registered method promises, on every family of network."""

import pytest
import timm
import torch
from torch import nn

from gradsight import explain as gs
from support import relative_error
from support.networks import SOFTMAX, fingerprint, images, seeded

SIZE = (64, 96)
NETWORKS = {
    "resnet": lambda: timm.models.ResNet(
        timm.models.resnet.BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 16), zero_init_last=False
    ),
    "densenet": lambda: timm.models.DenseNet(8, (2, 2, 2)),
    "efficientnet": lambda: timm.create_model("test_efficientnet_evos", norm_layer=nn.BatchNorm2d),
    "convnext": lambda: timm.models.ConvNeXt(
        depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=1.0
    ),
    "vit": lambda: timm.models.VisionTransformer(SIZE, embed_dim=32, depth=2, num_heads=2),
    "swin": lambda: timm.models.SwinTransformer(
        SIZE, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4
    ),
}
WITH_RELU = {"resnet", "densenet"}
NEED_RELU = {"deconvolution", "guided_backprop", "guided_gradcam"}
CHEAP = {"steps": 4, "samples": 4, "masks": 12, "window": 32}
X, TARGETS = images(2, 3, *SIZE), [3, 7]


@pytest.fixture(scope="module", params=NETWORKS)
def family(request):
    """Left in training mode, with its first parameter frozen."""
    with seeded():
        network = NETWORKS[request.param]()
        with torch.no_grad():  # Running statistics that fit the inputs keep the signal alive.
            for _ in range(30):
                network(images(4, 3, *SIZE))
    next(network.parameters()).requires_grad_(False)
    return request.param, network


def build(name, network, seed=0):
    entry = gs.METHODS[name]
    params = {key: value for key, value in CHEAP.items() if key in entry.schema()["properties"]}
    sign = "signed" if "signed" in entry.cls.signs else None
    return entry.create(params, network=network, activation_fn=SOFTMAX, seed=seed, sign=sign)


@pytest.mark.parametrize("name", gs.METHODS)
def test_contract(name, family):
    kind, network = family
    before, inputs = fingerprint(network), X.clone()
    if name in NEED_RELU and kind not in WITH_RELU:
        with pytest.raises(gs.NotApplicableError, match="no ReLU"):
            build(name, network)(inputs, TARGETS)
        assert fingerprint(network) == before
        return

    result = build(name, network).explain(inputs, TARGETS)
    maps = result.maps
    assert maps.shape == (2, 1, *SIZE)
    assert maps.isfinite().all()
    assert maps.any()
    assert not maps.requires_grad
    if result.attributions is not None:
        assert result.attributions.shape == X.shape

    with torch.inference_mode():
        assert torch.equal(build(name, network).explain(X.clone(), TARGETS).maps, maps)
    singles = [build(name, network).explain(X[i : i + 1], TARGETS[i]).maps for i in (1, 0)]
    assert relative_error(torch.cat(singles[::-1]), maps) < 5e-3
    assert torch.equal(inputs, X)
    assert fingerprint(network) == before

    def fail(*_):
        raise MemoryError

    explainer = build(name, network)
    explainer.explain(X, TARGETS)
    with network.register_forward_hook(fail), pytest.raises(MemoryError):
        explainer(X, TARGETS)
    assert fingerprint(network) == before


@pytest.mark.parametrize("name", ["smoothgrad", "vargrad", "gradient_shap", "rise", "lime"])
def test_another_seed_gives_another_map(name):
    network = NETWORKS["resnet"]()
    first, second = (build(name, network, seed).explain(X, TARGETS).maps for seed in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", gs.METHODS)
def test_training_mode_and_frozen_weights_change_nothing(name):
    with seeded():
        network = NETWORKS["densenet"]()
    expected = build(name, network.eval()).explain(X, TARGETS).maps
    found = build(name, network.train().requires_grad_(False)).explain(X, TARGETS).maps
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9)
