"""Networks with further inputs, against autograd, Captum and networks with the values built in."""

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

from gradsight.explain import (
    BENCHMARKS,
    METHODS,
    CustomExplainer,
    GradCAM,
    Gradient,
    InputXGradient,
    IntegratedGradients,
    NotApplicableError,
    Occlusion,
    Randomisation,
    accelerate,
)
from gradsight.explain.accelerate import calibration
from gradsight.explain.backend.further import WithInputs
from support.plans import FUSED, let_folding_win
from support.two_inputs import Clinical, TwoViews, seeded

SOURCE = torch.Generator().manual_seed(0)
IMAGES, SIDES = torch.randn(2, 3, 3, 12, 12, generator=SOURCE)
AGE, LABS = torch.tensor([20.0, 55.0, 90.0]), torch.randn(3, 3, generator=SOURCE)
SITE = torch.tensor([3, 0, 1])
FURTHER, TARGETS = {"age": AGE, "labs": LABS, "site": SITE}, [2, 0, 1]
CLINICAL, TWO_VIEWS = seeded(Clinical), seeded(TwoViews)
QUICK = {"steps": 4, "samples": 24, "masks": 24, "window": 4, "segments": 4, "mosaics": 1}


def close(found, expected):
    torch.testing.assert_close(found, expected.detach().float(), rtol=1e-3, atol=1e-6)


class BuiltIn(nn.Module):
    """A network of one input, with one image's values as constants."""

    def __init__(self, row):
        super().__init__()
        self.network, self.row = CLINICAL, row

    def forward(self, images):
        rows = [self.row] * len(images)
        return self.network(images, AGE[rows].to(images), LABS[rows].to(images), SITE[rows])


def created(entry, **context):
    settings = entry.create(None, **context).settings.keys() - entry.preset.keys()
    return entry.create({name: QUICK[name] for name in settings & QUICK.keys()}, **context)


def test_gradients_equal_autograd():
    leaves = [each.clone().requires_grad_() for each in (IMAGES, AGE, LABS)]
    expected = torch.autograd.grad(CLINICAL(*leaves, SITE)[range(3), TARGETS].sum(), leaves)
    found = Gradient(CLINICAL).explain(IMAGES, TARGETS, further=FURTHER)
    close(found.attributions, expected[0])
    close(found.inputs["age"], expected[1])
    close(found.inputs["labs"], expected[2])
    products = InputXGradient(CLINICAL).explain(IMAGES, TARGETS, further=FURTHER)
    close(products.inputs["age"], AGE * expected[1])


def test_an_index_gets_the_fall_of_the_score_at_zero():
    found = Gradient(CLINICAL).explain(IMAGES, TARGETS, further=FURTHER)
    falls = CLINICAL(IMAGES, AGE, LABS, SITE) - CLINICAL(IMAGES, AGE, LABS, 0 * SITE)
    close(found.inputs["site"], falls[range(3), TARGETS])
    methods = {"age": "gradient", "labs": "gradient", "site": "occlusion"}
    assert found.remarks[0].details["inputs_method"] == methods


def test_integrated_gradients_equal_captums_and_are_complete():
    expected = attr.IntegratedGradients(CLINICAL).attribute(
        (IMAGES, AGE, LABS), target=TARGETS, additional_forward_args=SITE, n_steps=20
    )
    found = IntegratedGradients(CLINICAL, steps=20).explain(IMAGES, TARGETS, further=FURTHER)
    close(found.attributions, expected[0])
    close(found.inputs["age"], expected[1])
    close(found.inputs["labs"], expected[2])
    assert max(each.details["completeness_gap"] for each in found.remarks) < 0.01


def test_gradcam_equals_captums():
    cam = attr.LayerGradCam(CLINICAL, CLINICAL.features).attribute(
        IMAGES, TARGETS, additional_forward_args=(AGE, LABS, SITE), relu_attributions=True
    )
    found = GradCAM(CLINICAL, layer="features").explain(IMAGES, TARGETS, further=FURTHER)
    close(found.maps, attr.LayerAttribution.interpolate(cam, (12, 12), "bilinear"))


def test_occlusion_equals_captums():
    expected = attr.Occlusion(
        lambda images, labs, age, site: CLINICAL(images, age, labs, site).softmax(1)
    ).attribute(
        (IMAGES, LABS),
        sliding_window_shapes=((3, 4, 4), (1,)),
        strides=((3, 4, 4), (1,)),
        target=TARGETS,
        additional_forward_args=(AGE, SITE),
    )
    found = Occlusion(CLINICAL, nn.Softmax(1), window=4).explain(IMAGES, TARGETS, further=FURTHER)
    close(found.maps, expected[0][:, :1])
    close(found.inputs["labs"], expected[1])


def test_a_second_view_equals_captums():
    window, further = (3, 4, 4), {"side": SIDES}
    _, expected = attr.Occlusion(lambda *views: TWO_VIEWS(*views).softmax(1)).attribute(
        (IMAGES, SIDES), (window, window), (window, window), target=TARGETS
    )
    found = Occlusion(TWO_VIEWS, nn.Softmax(1), window=4).explain(IMAGES, TARGETS, further=further)
    close(found.inputs["side"], expected)
    _, expected = attr.IntegratedGradients(TWO_VIEWS).attribute(
        (IMAGES, SIDES), target=TARGETS, n_steps=8
    )
    found = IntegratedGradients(TWO_VIEWS, steps=8).explain(IMAGES, TARGETS, further=further)
    close(found.inputs["side"], expected)


@pytest.mark.parametrize("method", ["gradcam", "auto"])
def test_a_tower_that_both_views_share_is_read_on_the_image(method):
    own = TWO_VIEWS.features(IMAGES)
    both = [each.relu().mean((2, 3)) for each in (own, TWO_VIEWS.features(SIDES))]
    scores = TWO_VIEWS.head(torch.tanh(4 * torch.cat(both, 1)))[range(3), TARGETS]
    (gradient,) = torch.autograd.grad(scores.sum(), own)
    cam = (gradient.mean((2, 3), keepdim=True) * own).sum(1, keepdim=True).relu()
    explainer = METHODS[method].create(None, network=TWO_VIEWS)
    found = explainer.explain(IMAGES, TARGETS, further={"side": SIDES})
    close(found.maps, nn.functional.interpolate(cam, (12, 12), mode="bilinear"))


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"integrated_gradients"}))
def test_each_image_keeps_its_own_values_in_every_method(method):
    context = {"activation_fn": nn.Softmax(1), "seed": 0}
    explainer = created(METHODS[method], network=CLINICAL, **context)
    found = explainer.explain(IMAGES, TARGETS, further=FURTHER)
    expected = created(METHODS[method], network=BuiltIn(2), **context).explain(IMAGES[2:], 1)
    close(found.maps[2:], expected.maps)
    assert {name: x.shape for name, x in found.inputs.items()} == {
        name: x.shape for name, x in FURTHER.items()
    }


@pytest.mark.parametrize(
    "name", [name for name in BENCHMARKS if not BENCHMARKS[name].cls.needs_masks]
)
def test_each_image_keeps_its_own_values_in_every_benchmark(name):
    benchmark = created(BENCHMARKS[name], num_labels=3, activation_fn=nn.Softmax(1), seed=0)
    found = benchmark.measure(InputXGradient(CLINICAL), IMAGES, TARGETS, further=FURTHER)
    expected = benchmark.measure(InputXGradient(BuiltIn(2)), IMAGES, TARGETS)
    np.testing.assert_allclose(found[2].value, expected[2].value, rtol=2e-3, atol=1e-5)


def test_an_input_that_comes_in_before_the_cams_layer_has_its_whole_gradient():
    class Early(Clinical):
        def forward(self, images, age, labs, site):
            return super().forward(images * labs[:, :, None, None], age, labs, site.long())

    network, labs = seeded(Early), LABS.clone().requires_grad_()
    (expected,) = torch.autograd.grad(network(IMAGES, AGE, labs, SITE)[:, 1].sum(), labs)
    further = FURTHER | {"site": SITE.float()}
    found = GradCAM(network, layer="features").explain(IMAGES, 1, further=further)
    close(found.inputs["labs"], LABS * expected)
    assert found.remarks[0].details["inputs_method"]["site"] == "occlusion"


def test_a_network_that_works_in_place_leaves_the_values_alone():
    class InPlace(Clinical):
        def forward(self, images, age, labs, site):
            return super().forward(images, age.mul_(2).div_(4).mul_(2), labs.add_(1) - 1, site)

    found = Gradient(seeded(InPlace)).explain(IMAGES, TARGETS, further=FURTHER)
    close(found.logits, CLINICAL(IMAGES, AGE, LABS, SITE))


class Stashing(Clinical):
    """It hands the age to a layer by an attribute, which a replay of that layer cannot see."""

    class Scaled(nn.Sequential):
        def forward(self, images):
            return super().forward(images) * self.scale

    def __init__(self):
        super().__init__()
        self.features = self.Scaled(*self.features)

    def forward(self, images, age, labs, site):
        self.features.scale = age.view(-1, 1, 1, 1) / 50
        return super().forward(images, age, labs, site)


class Branching(Clinical):
    def forward(self, images, age, labs, site):
        return super().forward(images if age[0] > 60 else -images, age, labs, site)


@pytest.mark.parametrize("kind", [Clinical, Stashing, Branching])
def test_each_image_keeps_its_own_values_under_a_plan(kind, monkeypatch):
    let_folding_win(monkeypatch)
    monkeypatch.setattr(calibration, "recipes", lambda *_: [FUSED])
    monkeypatch.setattr(calibration, "_MIN_PARAMETERS", 0)
    network = WithInputs(seeded(kind), {name: values[:1] for name, values in FURTHER.items()})
    fast = accelerate(network, IMAGES, device="cpu")
    assert kind is not Clinical or "fused" in fast.plan.name
    for method in ("gradient", "gradcam", "libragrad", "occlusion", "integrated_gradients"):
        explainers = [
            created(METHODS[method], network=each, activation_fn=nn.Softmax(1))
            for each in (fast, network)
        ]
        found, expected = (each.explain(IMAGES, TARGETS, further=FURTHER) for each in explainers)
        close(found.maps, expected.maps)
        close(found.inputs["age"], expected.inputs["age"])
    found, expected = (
        Randomisation().measure(Gradient(each), IMAGES, TARGETS, further=FURTHER)[2].value
        for each in (fast, network)
    )
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_network_in_training_is_explained_in_eval_mode():
    class Dropping(Clinical):
        def forward(self, images, age, labs, site):
            return super().forward(
                images, age, nn.functional.dropout(labs, 0.9, self.training), site
            )

    network = seeded(Dropping).train()
    found = Gradient(network).explain(IMAGES, TARGETS, further=FURTHER)
    close(found.logits, CLINICAL(IMAGES, AGE, LABS, SITE))
    assert network.training


def test_values_for_other_images_are_refused():
    with pytest.raises(ValueError, match=r"'age'.* shape \(2,\), but needs \(3,\)"):
        Gradient(CLINICAL)(IMAGES, further=FURTHER | {"age": AGE[:2]})


def test_a_custom_explainer_is_refused():
    with pytest.raises(NotApplicableError, match="no further inputs"):
        CustomExplainer(CLINICAL, lambda images, _: images)(IMAGES, further=FURTHER)


@pytest.mark.parametrize("shape", [(3, 32, 32), (2, 8, 16, 16), (2048,)])
def test_a_large_input_is_hidden_in_parts_that_add_up(shape):
    side, place = torch.zeros(1, *shape), (0, *(side // 3 for side in shape))
    side[place] = 3

    class Reader(nn.Module):
        def forward(self, images, side):
            return (images.flatten(1).sum(1) + side.flatten(1).sum(1))[:, None].expand(-1, 2)

    explainer = Occlusion(Reader(), nn.Identity(), window=4)
    found = explainer.explain(torch.zeros(1, 3, 4, 4), 0, further={"side": side}).inputs["side"]
    assert found.sum() == pytest.approx(3)
    assert found[place] > 0
    assert found.count_nonzero() <= 12
