"""Networks in the middle of training are explained as in eval mode, and are left as they were."""

import copy
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from gradsight.explain import (
    GradCAM,
    Gradient,
    GradOperation,
    GuidedBackprop,
    IntegratedGradients,
    Occlusion,
    accelerate,
    compute_gradients,
)
from gradsight.explain.screen.verification import verify_gradient
from gradsight.explain.state import evaluating
from gradsight.models import InputSpec, Model
from support.networks import SOFTMAX, fingerprint, images, seeded
from support.quirks import Quirky, autograd_gradient

X = images(2, 3, 16, 16)


def with_body(run):
    return Quirky(lambda net, x: net.fc(run(net.body, x).mean((2, 3))))


def compiled_in_place():
    network = Quirky()
    network.body.compile(backend=never_compiles)
    return network


def never_compiles(graph, inputs):
    raise AssertionError("the network was compiled")


AIDED = {
    "re-entrant": lambda: with_body(lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "not re-entrant": lambda: with_body(lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "sequential": lambda: with_body(
        lambda f, x: checkpoint_sequential(f, 2, x, use_reentrant=True)
    ),
    "compiled": lambda: torch.compile(Quirky(), backend=never_compiles),
    "compiled in place": compiled_in_place,
    "compiled function": lambda: Quirky(torch.compile(Quirky.logits, backend=never_compiles)),
}


@pytest.mark.parametrize("name", AIDED)
def test_checkpointing_and_compiling_change_no_result(name):
    network, plain = AIDED[name](), Quirky()
    for method in (
        Gradient,
        GuidedBackprop,
        lambda net: GradCAM(net, layer="body.2"),
        lambda net: IntegratedGradients(net, steps=8),
        lambda net: Occlusion(net, SOFTMAX, window=8, stride=8),
    ):
        torch.testing.assert_close(*(method(n).explain(X, 1).maps for n in (network, plain)))
    assert verify_gradient(network, X).outcome == "right"
    fast = accelerate(Model(network, input=InputSpec(16)).network, X, device="cpu")
    torch.testing.assert_close(compute_gradients(fast, X, 0), autograd_gradient(plain, X))


def test_grad_operation_goes_through_a_reentrant_checkpoint():
    gradient = GradOperation()(lambda x: checkpoint(torch.sin, x, use_reentrant=True))(X)
    torch.testing.assert_close(gradient, X.cos())


def test_checkpointing_is_untouched_for_other_threads_and_afterwards():
    def runs_of_a_checkpointed_function():
        runs = []
        for reentrant in (True, False):
            x = X.clone().requires_grad_()
            checkpoint(
                lambda x: runs.append(1) or x.sin(), x, use_reentrant=reentrant
            ).sum().backward()
        found.append(len(runs))

    found, before = [], dict(vars(torch.utils.checkpoint))
    with evaluating(None):
        runs_of_a_checkpointed_function()
        (thread := threading.Thread(target=runs_of_a_checkpointed_function)).start()
        thread.join()
    runs_of_a_checkpointed_function()
    assert found == [2, 4, 4]
    assert vars(torch.utils.checkpoint) == before


class Caching(Quirky):
    """Keeps a product of its weights in eval mode, as LeViT keeps its attention biases."""

    def __init__(self):
        super().__init__()
        self.in_dict, self.in_attribute, self.cached_size = {}, None, 0
        self.register_buffer("in_buffer", None, persistent=False)
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        if not self.training and not self.cached_size:
            self.cached_size = 4
            self.in_dict["cpu"] = self.in_attribute = self.in_buffer = self.fc.bias * 2
        self.peak.copy_(x.detach().max())
        return self.logits(x) * (self.fc.bias * 2 if self.training else self.in_dict["cpu"])


class Merging(Quirky):
    """Folds an update into a child's weights in `eval()`, and needs that in eval mode."""

    def train(self, mode=True):
        if getattr(self, "merged", False) == mode:
            self.fc.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        self.scale = 1.0 if mode else torch.tensor(3.0)
        self.side.requires_grad_(mode)
        return super().train(mode)

    def forward(self, x):
        return self.scale * self.logits(x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [Caching, Merging])
@pytest.mark.parametrize("wrapped", [False, True])
def test_caches_and_switches_act_as_in_eval_mode_and_leave_no_trace(kind, training, wrapped):
    network = kind().train(training)
    twin, before, attributes = (
        copy.deepcopy(network).eval(),
        fingerprint(network),
        dict(vars(network)),
    )
    explained = network
    if wrapped:
        explained = Model(network, input=InputSpec(16), returns="logits").network
    found = Gradient(explained).explain(X, 0).attributions
    GradCAM(explained).explain(X)
    torch.testing.assert_close(found, autograd_gradient(twin, X))
    assert fingerprint(network) == before
    assert vars(network).keys() == attributes.keys()
    assert all(value is attributes[name] for name, value in vars(network).items())
    if kind is Caching:
        assert network.in_dict == {}
        assert network.in_buffer is None


def test_a_lazy_layer_still_takes_its_shape():
    with seeded():
        network = nn.Sequential(
            nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3)
        )
        found = compute_gradients(network, X, 0)
    torch.testing.assert_close(found, autograd_gradient(network.eval(), X))
