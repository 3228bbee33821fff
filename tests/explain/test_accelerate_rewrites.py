"""Folding: what it rewrites gives the same answers, and what is unsafe is left."""

import copy

import pytest
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn

from gradsight.explain import compute_gradients
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.folding import fold_batch_norms
from gradsight.explain.accelerate.known_gradients import RejectedPlanError
from gradsight.explain.accelerate.plans import FOLDED
from gradsight.explain.accelerate.trace import trace
from support import relative_error
from support.networks import images, seeded
from support.plans import with_statistics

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


def assigned(x):
    buffer = x.new_zeros(x.shape)
    buffer[:] = x
    return buffer


def written_through_a_view(x):
    buffer = x.new_zeros(x.shape)
    buffer[0].add_(x[0])
    return buffer


@pytest.mark.parametrize("seen", [lambda x: x, assigned, written_through_a_view])
def test_a_network_that_branches_on_its_image_is_not_rewritten(seen):
    network = wired(lambda m, x: chain(m, x) if seen(x).mean() < 5 else m.conv(x))
    with pytest.raises(RejectedPlanError, match="may depend on the image"):
        build(FOLDED, network, X, 8)


def test_a_network_that_branches_on_a_constant_mask_is_rewritten():
    network = wired(lambda m, x: chain(m, x) if x.new_ones(3).all() else m.conv(x))
    built = build(FOLDED, network, X, 8)
    assert built.changed_layers == {"0.conv"}
    assert_same(built.network, network)
