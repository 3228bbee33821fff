"""Replayed passes give what the network gives, and what no graph stands for runs as written."""

import random
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from gradsight.explain import (
    DeepLift,
    GradCAM,
    Gradient,
    GuidedBackprop,
    LibraGrad,
)
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.known_gradients import KnownGradients, RejectedPlanError
from gradsight.explain.accelerate.plans import Recipe, recipes
from gradsight.explain.accelerate.replay import products
from gradsight.explain.accelerate.replay.products import Convolution
from gradsight.explain.backend.readout import Quantity, Readout, Traits
from support import relative_error
from support.networks import images, seeded
from support.plans import FUSED, MIXED, SAMPLES, needs_type, planned, small_resnet, with_statistics
from support.pretend_gpu import pretend_gpu

X = images(3, 3, 12, 12)
ONE_DEAD = torch.tensor([1.0, 0.0, 1.0]).view(3, 1, 1)


class Wired(nn.Module):
    """Layers, joined as `wiring` says. `runs` counts the calls that Python has made."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.runs = wiring, [0]
        self.conv, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
        self.linear, self.norm = nn.Linear(12, 12), nn.BatchNorm2d(3)

    def forward(self, x):
        self.runs[0] += 1
        return self.wiring(self, x)


def wired(wiring):
    with seeded():
        return with_statistics(nn.Sequential(Wired(wiring), nn.Flatten(), nn.Linear(432, 4)))


def fused(network, recipe=FUSED, x=X):
    return build(recipe, network, x, 8).network


def gradient(network, x):
    source = x.clone().requires_grad_()
    return torch.autograd.grad(network(source.clone())[:, 1].sum(), source)[0]


def assert_same(rewritten, network):
    """The first input is recorded, and the second is only replayed."""
    for x in (X, images(3, 3, 12, 12, seed=1)):
        assert relative_error(rewritten(x.clone()), network(x.clone()).detach()) < 1e-5
        assert relative_error(gradient(rewritten, x), gradient(network, x)) < 1e-5


def is_replayed(rewritten):
    before = rewritten[0].runs[0]
    gradient(rewritten, X)
    return rewritten[0].runs[0] == before


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def residual(m, x):
    y = m.conv(x)
    y += m.other(x)
    return F.relu(y, inplace=True)


def frozen_gate(m, x):
    with torch.no_grad():
        gate = m.other(x).sigmoid()
    return m.conv(x) * gate


def pooled_after(activation):
    return lambda m, x: F.max_pool2d(activation(m.conv(x) - 0.5), 3, 1, 1)


def masked_attention(m, x):
    mask = x.new_zeros(12, 12)
    mask[:6, 6:] = -100
    return F.scaled_dot_product_attention(m.linear(x), m.conv(x), x, mask)


REPLAYED = {
    "residual": residual,
    "two readers": lambda m, x: (y := m.conv(x)).relu() + y,
    "doubled": lambda m, x: (y := m.conv(x)) + y,
    "scaled sum": lambda m, x: torch.add(m.conv(x), x, alpha=2),
    "broadcast sum": lambda m, x: m.conv(x) + F.max_pool2d(x, 12),
    "pooled ReLU": pooled_after(F.relu),
    "pooled, shifted ReLU": pooled_after(lambda y: y.relu() + 1),
    "unfolded norm": lambda m, x: m.conv(m.norm(x).relu_()),
    "excitation": lambda m, x: (y := m.conv(x)) * m.other(F.adaptive_avg_pool2d(y, 1)).sigmoid(),
    "smooth, in place": lambda m, x: F.silu(m.conv(x), inplace=True),
    "linear, in place": lambda m, x: F.layer_norm(m.linear(x.mT).relu_(), [12]),
    "constant written to": lambda m, x: torch.ones(len(x), 3, 12, 12).add_(m.conv(x)),
    "split and joined": lambda m, x: torch.cat(m.conv(x).chunk(2, 2)[::-1], 2),
    "a norm, also of zeros": lambda m, x: x + (m.conv(x) * ONE_DEAD).norm(2, (2, 3), True),
    "pooled tokens": lambda m, x: x * F.adaptive_avg_pool1d(m.conv(x).flatten(2), 1)[..., None],
    "detached": lambda m, x: m.conv(x) * x.detach(),
    "no_grad": frozen_gate,
    "own derivative": lambda m, x: StraightThrough.apply(m.conv(x)),
    "attention": masked_attention,
}


@pytest.mark.parametrize("case", REPLAYED)
def test_a_replay_gives_the_networks_output_and_gradient(case):
    network = wired(REPLAYED[case])
    rewritten = fused(network)
    assert_same(rewritten, network)
    assert is_replayed(rewritten)


def write_through_a_view(m, x):
    y = m.conv(x)
    y[:, :1] *= 2
    return y


def change_a_constant_after_use(m, x):
    shift = torch.ones(1)
    y = (m.conv(x) + shift).tanh()
    return y + shift.mul_(3)


def select_by_contents(m, x):
    y = m.conv(x)
    return y * y[y > 0].mean()


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.numpy())


NOT_REPLAYED = {
    "written to through a view": write_through_a_view,
    "constant changed after use": change_a_constant_after_use,
    "selected by contents": select_by_contents,
    "input written to": lambda m, x: m.conv(x.relu_()),
    "gradient through numpy": lambda m, x: ThroughNumpy.apply(m.conv(x)),
    "rebuilt from a list": lambda m, x: m.conv(x) * torch.tensor([x.detach().max()]),
    "rebuilt by a method": lambda m, x: m.conv(x) * x.new_tensor([x.detach().max()]),
    "numpy, only in a batch": lambda m, x: m.conv(x) * (len(x) < 2 or x.detach().numpy().max()),
    "random": lambda m, x: m.conv(x) + 0 * torch.randn(1),
}


@pytest.mark.parametrize("case", NOT_REPLAYED)
def test_a_pass_that_no_graph_stands_for_runs_as_written(case):
    network = wired(NOT_REPLAYED[case])
    rewritten = fused(network)
    assert_same(rewritten, network)
    assert not is_replayed(rewritten)


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_of_those_passes_keep_their_gradients(seed):
    steps = random.Random(seed).choices([*REPLAYED.values(), *NOT_REPLAYED.values()], k=4)
    with seeded():
        body = [module for step in steps for module in (Wired(step), nn.LeakyReLU())]
        network = with_statistics(nn.Sequential(*body, nn.Flatten(), nn.Linear(432, 4)))
    assert_same(fused(network), network)


class Stashing(nn.Module):
    """Its first layer leaves a tensor aside, and its second returns an object."""

    def __init__(self):
        super().__init__()
        self.first = Wired(lambda m, x: m.runs.append(y := m.conv(x)) or y.relu())
        self.second = Wired(lambda m, x: SimpleNamespace(features=m.conv(x)))
        self.last = nn.Flatten()

    def forward(self, x):
        return self.last(self.second(self.first(x)).features + self.first.runs.pop())


def test_tensors_that_leave_a_layer_by_another_way_are_never_stale():
    with seeded():
        network = Stashing().eval()
    rewritten = fused(network)
    with rewritten.last.register_forward_hook(lambda *_: None):  # The root then runs as written.
        assert_same(rewritten, network)


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Wired(lambda m, x: (y := m.conv(x), y.clone())), nn.Flatten()

    def forward(self, x):
        one, other = self.first(x)
        return self.last(one.mul_(3) + other)


def test_a_write_to_one_output_leaves_its_copy_alone():
    with seeded():
        network = Twins().eval()
    rewritten = fused(network)
    with rewritten.last.register_forward_hook(lambda *_: None):
        assert_same(rewritten, network)


def test_a_network_whose_buffer_remembers_an_image_gets_no_plan():
    network = wired(lambda m, x: m.conv(x) * m.norm.running_mean.copy_(x.detach().max())[0])
    with pytest.raises(RejectedPlanError, match="may depend on the image"):
        fused(network)


def test_a_computed_weight_is_packed_once_for_all_batch_sizes():
    rewritten = fused(wired(lambda m, x: F.conv2d(x, m.conv.weight.tanh(), padding=1)))
    known = rewritten.forward.arithmetic.products._known
    gradient(rewritten, X)
    count = len(known)
    gradient(rewritten, X[:2])
    assert len(known) == count


def test_a_hook_on_an_inner_layer_is_called():
    rewritten, seen = fused(wired(residual)), []
    rewritten(X)
    with rewritten[0].other.register_forward_hook(lambda *call: seen.append(call[2].shape)):
        rewritten(X)
    assert seen == [X.shape]


def test_a_first_image_of_nans_does_not_cost_the_replay():
    rewritten = fused(wired(residual))
    assert rewritten(X * torch.nan).isnan().all()
    rewritten(X)
    before = rewritten[0].runs[0]
    rewritten(X)
    assert rewritten[0].runs[0] == before


@pytest.mark.parametrize("size", [(11, 14), (12, 13)])
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-5), ("bfloat16", 0.01)])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "dilation", "groups"),
    [
        (3, (7, 7), (2, 2), (3, 3), (1, 1), 1),
        (3, (4, 4), (4, 4), (0, 0), (1, 1), 1),
        (1, (2, 5), (3, 3), (1, 0), (1, 1), 1),
        (3, (3, 3), (2, 1), (1, 1), (1, 1), 1),
        (8, (3, 5), (1, 1), (0, 2), (1, 1), 1),
        (8, (1, 1), (1, 1), (2, 1), (1, 1), 1),
        (8, (1, 1), (2, 3), (0, 0), (1, 1), 1),
        (8, (3, 3), (2, 2), (1, 1), (1, 1), 1),
        (8, (3, 3), (2, 2), (2, 2), (2, 2), 1),
        (8, (3, 3), (1, 1), (1, 1), (2, 3), 2),
        (8, (3, 3), (1, 1), (1, 1), (1, 1), 8),
        (8, (5, 3), (2, 2), (2, 0), (1, 2), 8),
        (4, (3, 3), (2, 1), (1, 1), (1, 1), 4),
    ],
)
def test_a_convolution_and_its_transpose_match_torch(
    size, dtype, limit, channels, kernel, stride, padding, dilation, groups
):
    needs_type(dtype)
    weight, bias = images(8, channels // groups, *kernel), images(8)
    convolution, dtype = (
        Convolution(weight, bias, stride, padding, dilation, groups),
        getattr(torch, dtype),
    )
    for count in (1, 2):
        x = images(count, channels, *size, seed=1).requires_grad_()
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        cotangent = images(*y.shape, seed=2)
        y.backward(cotangent)
        assert relative_error(convolution(x.detach().to(dtype)).float(), y.detach()) < limit
        gradient = convolution.transposed(cotangent.to(dtype), size)
        assert relative_error(gradient.float(), x.grad) < limit


ARCHITECTURES = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=5),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=5, ls_init_value=0.5),
    "vit": lambda: timm.create_model("test_vit", num_classes=5, img_size=48),
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [1, 2], [3, 3]),
}


def architecture(name):
    with seeded():
        return with_statistics(ARCHITECTURES[name]())


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(("recipe", "limit"), [(FUSED, 1e-4), (MIXED, 0.02)], ids=["32", "16"])
def test_real_architectures_are_replayed_whole_and_keep_their_gradients(
    name, recipe, limit, caplog
):
    needs_type(recipe.backward)
    caplog.set_level("DEBUG", "gradsight")
    network, x = architecture(name), images(2, 3, 48, 48)
    built = build(recipe, network, x, 8)
    assert KnownGradients.in_float64(network, x).errors(built.engine, 2).max() < limit
    assert "as written" not in caplog.text


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_bfloat16_forward_pass_rounds_inside_and_gives_float32(name):
    needs_type("bfloat16")
    network, x = architecture(name), images(2, 3, 48, 48)
    recipe = Recipe(True, True, True, forward="bfloat16", backward="bfloat16")
    logits = fused(network, recipe, x)(x)
    assert logits.dtype == torch.float32
    assert 1e-5 < relative_error(logits, network(x).detach()) < 0.02


@pytest.mark.parametrize("method", [LibraGrad, DeepLift, GuidedBackprop, GradCAM])
def test_rules_and_cams_give_the_plain_networks_maps_by_packed_weights(method):
    needs_type("bfloat16")
    network = small_resnet()
    explainer = method(planned(network, MIXED))
    explainer(SAMPLES, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        maps = explainer(SAMPLES, 1)
    assert relative_error(maps, method(network)(SAMPLES, 1)) < (0.02 if method is GradCAM else 1e-3)
    assert "aten::mkldnn_convolution" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", ["vit", "swin", "efficientnet"])
def test_libragrad_is_replayed_and_stays_complete_on_other_images(name, caplog):
    needs_type("bfloat16")
    caplog.set_level("DEBUG", "gradsight")
    network, x, other = architecture(name), images(2, 3, 48, 48), images(2, 3, 48, 48, seed=1)
    explainer = LibraGrad(planned(network, MIXED, x))
    explainer(x, 0)
    ours, plain = explainer.explain(other, 1), LibraGrad(network).explain(other, 1)
    assert relative_error(ours.maps, plain.maps) < 1e-4
    assert all(remarks.details["completeness_gap"] < 1e-3 for remarks in ours.remarks)
    assert not any(remarks.warnings for remarks in ours.remarks)
    assert "as written" not in caplog.text


def test_a_replayed_libragrad_still_names_an_operation_that_has_no_rule():
    explainer = LibraGrad(planned(wired(lambda m, x: m.conv(x).sin()), FUSED, X), layer="")
    for x in (X, 2 * X):
        assert "no rule for sin" in explainer.explain(x, 0).remarks[0].warnings[0]


class Column(Quantity):
    def __init__(self, column):
        self.column = column

    def __call__(self, output, size):
        return output[:, self.column, None]


@pytest.mark.parametrize("trial_size", [None, (32, 32)], ids=["one size", "sizes vary"])
def test_a_fused_readout_answers_each_question_at_each_size(trial_size):
    network = small_resnet()
    readout = Readout(network, lambda net, x: net(x), Column(0), Traits(trial_size=trial_size))
    rewritten = fused(readout, x=SAMPLES)
    for column, x in enumerate([SAMPLES, SAMPLES, images(1, 3, 40, 36)]):
        found = Gradient(rewritten.of(Column(column)), sign="signed")(x, 0)
        assert relative_error(found, Gradient(network, sign="signed")(x, column)) < 1e-3


def test_no_plan_on_a_gpu_is_a_replay():
    with pretend_gpu():
        assert not any(recipe.fused for recipe in recipes(torch.device("cuda"), "fast"))
        with pytest.raises(RejectedPlanError, match="only on a CPU"):
            build(FUSED, small_resnet().cuda(), SAMPLES.cuda(), 8)


@pytest.mark.parametrize("most_channels", [7, 4], ids=["by oneDNN", "too wide for it"])
def test_a_linear_layer_is_the_same_as_a_convolution(monkeypatch, most_channels):
    monkeypatch.setattr(products, "_PREFERS_CONVOLUTIONS", True)
    monkeypatch.setattr(products, "_MOST_POINTWISE_CHANNELS", most_channels)
    with seeded():
        weight, bias, x, addend = map(torch.randn, [(5, 7), (5,), (7, 9), (5, 9)])
    linear = products.Linear(weight, bias)
    true = (F.linear(x.T, weight, bias) + addend.T).relu()
    assert relative_error(linear(x.T, addend.T, relu=True), true) < 1e-6
    assert relative_error(linear.transposed(addend.T, (0, 0)), addend.T @ weight) < 1e-6
