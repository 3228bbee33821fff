"""Folding and fusing: what they rewrite gives the same answers, and what is unsafe is left."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn

from gradsight.explain import compute_gradients
from gradsight.explain.accelerate.blocks import Block
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.convolutions import Convolution
from gradsight.explain.accelerate.folding import fold_batch_norms
from gradsight.explain.accelerate.fusing import fuse_blocks
from gradsight.explain.accelerate.known_gradients import KnownGradients, RejectedPlanError
from gradsight.explain.accelerate.plans import FOLDED, Recipe
from gradsight.explain.accelerate.trace import trace
from support import relative_error
from support.networks import images, seeded
from support.plans import needs_type, with_statistics

X = images(3, 3, 12, 12)


class Wired(nn.Module):
    """Layers, joined as `wiring` says."""

    def __init__(self, wiring, conv=nn.Conv2d, norm=nn.BatchNorm2d):
        super().__init__()
        self.wiring, self.conv, self.norm = wiring, conv(3, 3, 3, padding=1), norm(3)
        self.other = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.wiring(self, x)


def wired(*args, **kwargs):
    with seeded():
        body = Wired(*args, **kwargs)
        return with_statistics(nn.Sequential(body, nn.Flatten(), nn.Linear(3 * 12 * 12, 4)))


def assert_same(rewritten, network):
    assert relative_error(rewritten(X).detach(), network(X).detach()) < 1e-5
    gradients = (compute_gradients(each, X, 1) for each in (rewritten, network))
    assert relative_error(*gradients) < 1e-5


def folded(network):
    network = copy.deepcopy(network).requires_grad_(False)
    return network, fold_batch_norms(network, trace(network, X[:1]))


def fused(network):
    network, _ = folded(network)
    fuse_blocks(network, trace(network, X[:1]), torch.float32)
    modules = network.named_modules()
    return network, {name for name, m in modules if isinstance(vars(m).get("forward"), Block)}


def chain(m, x):
    return m.norm(m.conv(x))


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d, BatchNormAct2d, lambda n: nn.BatchNorm2d(n, eps=0.1, affine=False)],
    ids=["plain", "with its activation", "not affine"],
)
def test_batch_norm_is_folded(norm):
    network = wired(chain, norm=norm)
    rewritten, changed = folded(network)
    assert changed == {"0.conv"}
    assert "batch_norm" not in {op.name for op in trace(rewritten, X).ops}
    assert_same(rewritten, network)


def test_a_container_that_ends_in_a_folded_convolution_has_changed_too():
    network = nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1)), nn.BatchNorm2d(3), nn.Flatten())
    assert folded(network.eval())[1] == {"0", "0.0"}


UNSAFE_TO_FOLD = {
    "output read twice": {"wiring": lambda m, x: m.norm(y := m.conv(x)) + y},
    "output written to": {"wiring": lambda m, x: m.norm(m.conv(x).relu_())},
    "convolution reused": {"wiring": lambda m, x: m.conv(chain(m, x))},
    "norm reused": {"wiring": lambda m, x: m.norm(m.other(chain(m, x)))},
    "weight reused": {"wiring": lambda m, x: F.conv2d(chain(m, x), m.conv.weight, padding=1)},
    "weight standardised": {"wiring": chain, "conv": StdConv2d},
    "batch statistics": {
        "wiring": chain,
        "norm": lambda n: nn.BatchNorm2d(n, track_running_stats=False),
    },
}


@pytest.mark.parametrize("case", UNSAFE_TO_FOLD)
def test_batch_norm_is_left_where_folding_would_change_the_answer(case):
    network = wired(**UNSAFE_TO_FOLD[case])
    rewritten, changed = folded(network)
    assert not changed
    assert_same(rewritten, network)


def test_a_network_that_branches_on_its_image_is_not_rewritten():
    network = wired(lambda m, x: chain(m, x) if x.mean() < 5 else m.conv(x))
    with pytest.raises(RejectedPlanError, match="may depend on the image"):
        build(FOLDED, network, X, 8)


def residual(m, x):
    y = chain(m, x)
    y += m.other(x)
    return F.relu(y, inplace=True)


@pytest.mark.parametrize(
    "wiring",
    [
        residual,
        lambda m, x: x + chain(m, x.relu()),
        lambda m, x: (y := chain(m, x)).relu() + y,
        lambda m, x: (y := chain(m, x)) + y,
        lambda m, x: F.max_pool2d(F.dropout(chain(m, x), 0.5, False).relu(), 3, 1, 1),
    ],
    ids=["residual", "pre-activation", "two readers", "doubled", "pooled"],
)
def test_a_module_of_known_steps_becomes_one_block(wiring):
    network = wired(wiring)
    rewritten, blocks = fused(network)
    assert blocks == {"0"}
    assert_same(rewritten, network)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: chain(m, x).tanh(),
        lambda m, x: chain(m, x.relu_()),
        lambda m, x: torch.add(chain(m, x), x, alpha=2),
        lambda m, x: chain(m, x) + F.max_pool2d(x, 12),
        lambda m, x: chain(m, x) + x.detach(),
        lambda m, x: StraightThrough.apply(chain(m, x)),
    ],
    ids=["unknown", "writes its input", "scaled sum", "broadcast", "detached", "own derivative"],
)
def test_any_other_module_runs_as_written_around_its_fused_layers(wiring):
    network = wired(wiring)
    rewritten, blocks = fused(network)
    assert blocks == {"0.conv"}
    assert_same(rewritten, network)


@pytest.mark.parametrize("size", [(11, 14), (12, 13)])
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
        (8, (3, 3), (1, 1), (1, 1), (1, 1), 8),
    ],
)
def test_a_convolution_and_its_transpose_match_torch(
    size, channels, kernel, stride, padding, dilation, groups
):
    weight, bias = images(8, channels // groups, *kernel), images(8)
    convolution = Convolution(weight, bias, stride, padding, dilation, groups)
    for count in (1, 2):
        x = images(count, channels, *size, seed=1).requires_grad_()
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        cotangent = images(*y.shape, seed=2)
        y.backward(cotangent)
        assert relative_error(convolution(x.detach()), y.detach()) < 1e-5
        assert relative_error(convolution.transposed(torch.float32)(cotangent, size), x.grad) < 1e-5


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize(("backward", "limit"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_real_architectures_keep_their_gradients(name, backward, limit):
    needs_type(backward)
    with seeded():
        network = with_statistics(timm.create_model(name, num_classes=5))
    x = images(2, 3, *[160 if name == "test_vit" else 48] * 2)
    built = build(
        Recipe(folded=True, channels_last=True, fused=True, backward=backward), network, x, 8
    )
    assert KnownGradients.in_float64(network, x).errors(built.engine, 2).max() < limit
