"""Each method against Captum or its paper's formula, and what they have in common."""

import itertools

import captum.attr as captum
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from gradsight import explain as gs
from gradsight.explain.state import interruptible
from support import relative_error
from support.networks import (
    SOFTMAX,
    Counted,
    Function,
    images,
    linear,
    tiny_cnn,
    with_cue,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
X, TARGETS = images(3, 3, 24, 24), torch.tensor([1, 4, 0])


def build(name, network, **params):
    return gs.METHODS[name].create(params, network=network, activation_fn=SOFTMAX)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (gs.Gradient, captum.Saliency, {"abs": False}),
        (gs.InputXGradient, captum.InputXGradient, {}),
        (gs.GuidedBackprop, captum.GuidedBackprop, {}),
        (gs.Deconvolution, captum.Deconvolution, {}),
        (gs.IntegratedGradients, captum.IntegratedGradients, {}),
        (
            lambda n: gs.IntegratedGradients(n, steps=7, baseline=0.5),
            captum.IntegratedGradients,
            {"n_steps": 7, "baselines": 0.5},
        ),
        (
            lambda n: gs.GuidedGradCAM(n, "relu2"),
            lambda n: captum.GuidedGradCam(n, n.relu2),
            {"interpolate_mode": "bilinear"},
        ),
    ],
)
def test_attributions_match_captum(cnn, ours, theirs, options):
    expected = theirs(cnn).attribute(X.clone().requires_grad_(), target=TARGETS, **options)
    assert relative_error(ours(cnn).explain(X, TARGETS).attributions, expected.detach()) < 1e-4


def test_gradcam_and_hirescam_match_captum(cnn):
    cam = captum.LayerGradCam(cnn, cnn.relu2).attribute(X, TARGETS, relu_attributions=True)
    hires = (
        captum.LayerGradientXActivation(cnn, cnn.relu2).attribute(X, TARGETS).sum(1, True).relu()
    )
    for method, coarse in [(gs.GradCAM, cam), (gs.HiResCAM, hires)]:
        expected = captum.LayerAttribution.interpolate(coarse.detach(), (24, 24), "bilinear")
        assert relative_error(method(cnn).explain(X, TARGETS).maps, expected) < 1e-5


def test_occlusion_matches_captum(cnn):
    theirs = captum.Occlusion(lambda x: SOFTMAX(cnn(x)))
    expected = theirs.attribute(X, (3, 8, 8), (3, 4, 4), target=TARGETS)[:, :1]
    assert_close(gs.Occlusion(cnn, SOFTMAX, window=8, stride=4)(X, TARGETS), expected)


def test_occlusion_covers_every_pixel_by_default():
    network, inputs = linear(3, 8, 67)[0], images(1, 3, 8, 67)
    assert gs.Occlusion(network, lambda logits: logits)(inputs, 0).all()


def test_occlusion_says_what_it_leaves_uncovered(cnn):
    with pytest.warns(gs.ExplanationWarning, match="4 rows and 4 columns"):
        maps = gs.Occlusion(cnn, SOFTMAX, window=10)(X, TARGETS)
    assert not maps[..., 20:].any()


@pytest.mark.parametrize("name", ["smoothgrad", "vargrad", "gradient_shap"])
def test_random_methods_converge_to_captum(name):
    network, x = tiny_cnn(activation=nn.Tanh), images(1, 3, 6, 6)
    torch.manual_seed(0)
    if name == "gradient_shap":
        pool = images(2, 3, 6, 6, seed=1)
        explainer = gs.GradientShap(network, samples=3000, baseline=pool, noise=0.2)
        expected = captum.GradientShap(network).attribute(x, pool, 20_000, 0.2, target=1)
    else:
        explainer = build(name, network, samples=3000)
        expected = captum.NoiseTunnel(captum.Saliency(network)).attribute(
            x, name, 20_000, stdevs=0.15 * float(x.max() - x.min()), target=1, abs=False
        )
    assert relative_error(explainer.explain(x, 1).attributions, expected.detach()) < 0.06


def test_rise_shifts_by_a_cell_so_that_its_grid_does_not_show():
    """A mask varies most at a cell's centre, unless the centres fall everywhere alike."""
    explainer = gs.RISE(tiny_cnn(), SOFTMAX, cells=4)
    masks = explainer.draw_masks(gs.Batch(explainer.runner, images(1, 3, 8, 200)), 0, range(1500))
    assert masks.shape == (1500, 1, 8, 200)
    spread = masks[:, 0, 4, 40:160].var(0)
    assert spread.max() / spread.min() < 1.25


def test_rise_finds_a_cue_that_barely_moves_the_probability():
    network = Function(lambda x: 1e-3 * x[:, 0, 4:8, 16:20].mean((1, 2)))
    for_it, against = (gs.RISE(network, torch.sigmoid, masks=500)(X[:1].abs(), c) for c in (1, 0))
    assert divmod(int(for_it.argmax()), 24) in itertools.product(range(4, 8), range(16, 20))
    assert relative_error(against, -for_it) < 0.05


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_torchscript_network(cnn):
    frozen = torch.jit.freeze(torch.jit.trace(cnn, X))
    assert_close(gs.Gradient(frozen)(X, TARGETS), gs.Gradient(cnn)(X, TARGETS))


def test_smoothgrad_around_another_method():
    """For score = w·x, input × gradient has mean w·x and variance (w·s)²."""  # noqa: RUF002
    (network, w), x = linear(1, 3, 3), images(1, 1, 3, 3)
    mean = gs.SmoothGrad(network, method=gs.InputXGradient(network), samples=2000)
    variance = gs.VarGrad(network, method="input_x_gradient", samples=2000)
    assert relative_error(mean(x, 0), w[0] * x) < 0.04
    assert relative_error(variance(x, 0), (w[0] * 0.15 * (x.max() - x.min())) ** 2) < 0.08


def test_gradcam_plus_plus_and_layercam_follow_their_formulas():
    """The score is Σ w·A with A the input, so the gradient at the layer is w."""
    head, w = linear(2, 3, 3)
    network, a = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), head), images(1, 2, 3, 3).abs()
    network[0].weight.data = torch.eye(2)[:, :, None, None]
    g, plus = w[1], torch.zeros(3, 3)
    for k in range(2):
        alpha = g[k] ** 2 / (2 * g[k] ** 2 + a[0, k].sum() * g[k] ** 3)
        plus += (alpha * g[k].relu()).sum() * a[0, k]
    assert_close(gs.GradCAMPlusPlus(network)(a, 1)[0, 0], plus.relu())
    assert_close(gs.LayerCAM(network)(a, 1)[0, 0], (g.relu() * a[0]).sum(0))


@pytest.mark.parametrize(
    "baseline", ["zero", "blur", "noise", [0.1, -1, 2], images(3, 16, 16, seed=4)]
)
def test_integrated_gradients_are_complete(baseline):
    network = tiny_cnn(activation=nn.Tanh)
    result = gs.IntegratedGradients(network, baseline=baseline).explain(images(2, 3, 16, 16) + 1, 2)
    assert all(r.details["completeness_gap"] < 1e-3 and not r.warnings for r in result.remarks)


def test_integrated_gradients_report_a_large_gap():
    """One step on x³ from 0 to 1 samples the slope at 0.5: 0.75 instead of 1."""
    network = Function(lambda x: (x**3).flatten(1).expand(-1, 3))
    (remarks,) = gs.IntegratedGradients(network, steps=1).explain(torch.ones(1, 1, 1, 1), 0).remarks
    assert remarks.details["completeness_gap"] == pytest.approx(0.25)
    assert "25%" in remarks.warnings[0]


class TestReluRules:
    @staticmethod
    def network(relu):
        first, second = tiny_cnn()[0], tiny_cnn()[3]
        return Function(lambda x: relu(second(relu(first(x)))).flatten(1)[:, ::7].sin().cumsum(1))

    def in_place_and_discarded(x):  # noqa: N805
        x.view(-1).relu_()
        return x

    @pytest.mark.parametrize("method", [gs.GuidedBackprop, gs.Deconvolution])
    @pytest.mark.parametrize(
        "relu",
        [
            nn.ReLU(inplace=True),
            F.relu,
            torch.relu,
            torch.relu_,
            torch.Tensor.relu,
            nn.ReLU6(True),
            F.relu6,
            torch.ops.aten.relu.default,
            in_place_and_discarded,
        ],
    )
    def test_every_form_of_relu(self, method, relu):
        x = images(2, 3, 8, 8)
        expected = method(self.network(nn.ReLU()))(x, 12)
        assert_close(method(self.network(relu))(x, 12), expected)
        assert relative_error(gs.Gradient(self.network(relu))(x, 12), expected) > 0.1

    @pytest.mark.parametrize("method", [gs.GuidedBackprop, gs.Deconvolution, gs.GuidedGradCAM])
    def test_no_relu_is_refused(self, method):
        with pytest.raises(gs.NotApplicableError, match="no ReLU"):
            method(tiny_cnn(activation=nn.GELU))(X, 0)

    def test_a_relu_off_the_path_does_not_count(self):
        network = Function(lambda x: (x.flatten(1) * 2, x.relu()))
        with pytest.raises(gs.NotApplicableError):
            gs.GuidedBackprop(network)(X, 0)


class TestTargetsAndSigns:
    def test_signs(self):
        network, w = linear(3, 24, 24)
        expected = {
            "absolute": w[2].abs().amax(0),
            "signed": w[2].sum(0),
            "positive": w[2].sum(0).relu(),
        }
        for sign, wanted in expected.items():
            assert_close(gs.Gradient(network, sign=sign)(X, 2)[0, 0], wanted)

    def test_versus_is_signed_and_turns_over(self, cnn):
        explainer = gs.Gradient(cnn)
        assert_close(explainer(X, 1, versus=2), -explainer(X, 2, versus=1))
        assert_close(explainer(X, weights={1: 1, 2: -1}), explainer(X, 1, versus=2))
        assert_close(explainer(X, weights=[0, 1, -1, 0, 0]), explainer(X, 1, versus=2))

    def test_the_default_is_the_prediction(self, cnn):
        assert_close(gs.Gradient(cnn)(X), gs.Gradient(cnn)(X, cnn(X).argmax(1)))

    @pytest.mark.parametrize("finish", [lambda z: z, torch.squeeze])
    @pytest.mark.parametrize("count", [1, 3])
    def test_a_single_logit_is_two_classes(self, finish, count):
        head, w = linear(3, 24, 24, classes=1)
        explainer = gs.Gradient(nn.Sequential(head, Function(finish)))
        assert_close(explainer(X[:count], 1)[0, 0], w[0].sum(0))
        assert_close(explainer(X[:count], 0)[0, 0], -w[0].sum(0))

    def test_several_targets_share_a_forward_pass(self, cnn):
        network = Counted(cnn)
        maps = gs.Gradient(network)(X, [[0, 1], [2, 3], [4, 0]])
        assert network.forwards == 3
        assert network.backwards == 6
        assert_close(maps[:, 1:], gs.Gradient(cnn)(X, [1, 3, 0]))

    @pytest.mark.parametrize(
        "arguments",
        [
            {"targets": 5},
            {"targets": -1},
            {"targets": [0, 1]},
            {"targets": 1, "versus": 1},
            {"weights": [1, 2]},
            {"weights": {7: 1}},
            {"targets": 0, "weights": {1: 1}},
        ],
    )
    def test_bad_targets(self, cnn, arguments):
        with pytest.raises(ValueError, match=r"target|weights"):
            gs.Gradient(cnn)(X, **arguments)

    def test_empty_and_broken_maps_are_flagged(self):
        for factor, words in [(0, "all zero"), (float("nan"), "not finite")]:
            with pytest.warns(gs.ExplanationWarning, match=words):
                gs.Gradient(Function(lambda x, k=factor: k * x.flatten(1)[:, :3]))(X, 0)


@pytest.mark.parametrize(
    ("name", "params", "words"),
    [
        ("gradient", {"steps": 3}, "no parameter 'steps'"),
        ("integrated_gradients", {"steps": 0}, "whole number from 1 up to 2,000"),
        ("integrated_gradients", {"steps": True}, "whole number"),
        ("integrated_gradients", {"baseline": "black"}, "one of zero, blur, noise"),
        ("smoothgrad", {"noise": float("nan")}, "noise must be a number"),
        ("smoothgrad", {"method": "rise"}, "gradient method"),
        ("smoothgrad", {"method": "gradcam", "method_params": {"layer": "x"}}, "unknown layer"),
        ("saliency", {}, "unknown method 'saliency'; use one of"),
    ],
)
def test_bad_settings(cnn, name, params, words):
    with pytest.raises(gs.SettingError, match=words):
        build(name, cnn, **params)


@pytest.mark.parametrize("name", gs.METHODS)
def test_the_stated_cost_is_the_real_one_and_batches_are_bounded(name):
    network = Counted(tiny_cnn())
    explainer = build(name, network, **({"masks": 100} if name == "rise" else {}))
    explainer.runner.max_pixels = 5 * 24 * 24
    explainer.explain(X[:1], 0)  # A CAM finds its layer on the first call.
    network.forwards = network.backwards = 0
    explainer.explain(X[:1], 0)
    assert network.forwards + network.backwards == explainer.passes((24, 24))
    assert network.largest <= 5


def test_batches_halve_when_memory_runs_out(cnn):
    def cramped(x):
        if len(x) > 3:
            raise torch.OutOfMemoryError
        return cnn(x)

    found = gs.SmoothGrad(Function(cramped))(images(5, 3, 24, 24), 1)
    assert_close(found, gs.SmoothGrad(cnn)(images(5, 3, 24, 24), 1))


def test_work_can_be_interrupted_between_passes(cnn):
    network = Counted(cnn)

    def stop():
        if network.forwards > 40:
            raise InterruptedError

    with interruptible(stop), pytest.raises(InterruptedError):
        gs.RISE(network, SOFTMAX)(X, 0)
    assert network.forwards < 100


@pytest.mark.parametrize(
    "name", sorted(set(gs.METHODS) - {"deconvolution", "guided_backprop", "gradient", "vargrad"})
)
def test_class_specific_methods_point_at_their_own_cue(cue_network, name):
    """Both cues are in the picture, so only a method that heeds the class can pass."""
    inputs, _, masks = with_cue(2, seed=1)
    both = torch.where(masks[1] > 0, inputs[1], inputs[0]).expand(2, -1, -1, -1)
    params = {"rise": {"masks": 1500}, "occlusion": {"window": 4, "stride": 2}}.get(name, {})
    explainer = build(name, cue_network, **params)
    hits = gs.Localization(3, tolerance=3).evaluate(explainer, both, [0, 1], mask=masks)
    assert hits.tolist() == [1, 1]


@pytest.mark.parametrize("method", [gs.Gradient, gs.GuidedBackprop])
def test_magnitude_methods_point_at_a_lone_cue(cue_network, method):
    """A unit that sees the cue also sees up to 4 pixels past its edge."""
    inputs, classes, masks = with_cue(4, seed=1)
    hits = gs.Localization(3, tolerance=5).evaluate(
        method(cue_network), inputs, classes, mask=masks
    )
    assert hits.all()


def test_a_baseline_may_be_a_colour_shaped_to_broadcast():
    x, colour = images(2, 3, 8, 8), torch.tensor([0.5, -1.0, 2.0])
    shaped, flat = (
        gs.IntegratedGradients(tiny_cnn(), baseline=baseline).explain(x, 1).maps
        for baseline in (colour.view(1, 3, 1, 1), colour)
    )
    assert torch.equal(shaped, flat)
