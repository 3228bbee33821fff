"""`Model` gets logits from networks as people write them, or says why it cannot be sure."""

import copy
import warnings
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from gradsight.explain import GradCAM, Gradient, accelerate, compute_gradients
from gradsight.explain.screen.verification import verify_gradient
from gradsight.models import InputSpec, Model, ModelError
from support.loading import load_stated
from support.networks import images
from support.quirks import Quirky, autograd_gradient, ending_in, frozen, inferred

SPEC = InputSpec(16, mean=0.45, std=0.225)
X = images(3, 3, 16, 16)
Pair = namedtuple("Pair", "embedding scores")


@dataclass
class Record:
    embedding: torch.Tensor
    scores: torch.Tensor


def model_of(network, labels=None, **stated):
    return Model(network, labels, input=SPEC, **stated)


def caveats(model):
    return [note for note in model.notes if note.level == "warning"]


def assert_reads_the_logits(model, network):
    for each in (model.network, copy.deepcopy(model.network)):
        torch.testing.assert_close(each(X), network.logits(X))
    found = Gradient(model.network).explain(X, 0)
    torch.testing.assert_close(found.attributions, autograd_gradient(network.logits, X))
    assert not caveats(model)
    assert not found.remarks[0].warnings


def returning(pack):
    return Quirky(lambda net, x: pack(net, f := net.features(x), net.fc(f)))


@pytest.mark.parametrize(
    ("finish", "activation"),
    [
        (torch.nn.Softmax(1), "softmax"),
        (lambda z: F.log_softmax(z, -1), "softmax"),
        (lambda z: z.log_softmax(1).exp(), "softmax"),
        (lambda z: 100 * z.softmax(1), "softmax"),
        (lambda z: z[..., None, None].softmax(1).squeeze().double(), "softmax"),
        (lambda z: {"p": z.softmax(1), "gates": z.sigmoid().repeat(1, 2)[:, None]}, "softmax"),
        (torch.sigmoid, "sigmoid"),
        (F.logsigmoid, "sigmoid"),
    ],
)
def test_a_final_activation_is_left_out_even_where_it_saturates(finish, activation):
    network = ending_in(finish)
    network.fc.bias.data[0] = 30
    model = model_of(network)
    assert model.activation == activation
    assert any("logits before it" in note for note in model.notes)
    assert_reads_the_logits(model, network)


@pytest.mark.parametrize(
    ("finish", "total"),
    [
        (lambda z: (z.softmax(1) + (3 * z).softmax(1)) / 2, 1),
        (lambda z: z.softmax(1) + (3 * z).softmax(1), 2),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), 1),
        (lambda z: z.softmax(1) @ torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]), 1),
        (lambda z: z.softmax(1)[:, :2], 1),
        (lambda z: z.sigmoid().square(), 1),
        (lambda z: (1 * z).sigmoid_(), 1),
        (lambda z: 1 / (1 + (-z).exp()), 1),
        (F.hardsigmoid, 1),
    ],
)
def test_probabilities_after_arithmetic_are_not_activated_twice(finish, total):
    model = model_of(network := ending_in(finish))
    logits = model.network(X)
    shown = logits.softmax(1) if model.activation == "softmax" else logits.sigmoid()
    torch.testing.assert_close(shown, network(X) / total)
    assert 'returns = "probabilities"' in caveats(model)[0]
    assert not caveats(model_of(network, returns="probabilities"))


def test_one_column_of_a_softmax_is_read_as_the_margin():
    network = ending_in(lambda z: z.softmax(1)[:, 1], classes=2)
    torch.testing.assert_close(model_of(network).network(X), network.logits(X).diff())


def test_an_average_of_log_sigmoids_gives_its_own_probabilities():
    network = ending_in(lambda z: (F.logsigmoid(z) + F.logsigmoid(2 * z)) / 2)
    torch.testing.assert_close(model_of(network).network(X).sigmoid(), network(X).exp())


@pytest.mark.parametrize("finish", [lambda z: 5 * z.sigmoid() - 1, lambda z: (z.tanh() + 1) / 2])
def test_a_doubtful_output_is_used_as_it_is_until_the_user_says_what_it_is(finish):
    model = model_of(network := ending_in(finish))
    assert model.network is network
    assert 'returns = "logits"' in caveats(model)[0]
    settled = model_of(network, returns="logits")
    assert not caveats(settled)
    assert torch.equal(settled.network(X), network(X))
    Gradient(settled.network)(X)


def test_two_activations_in_a_row_get_a_warning():
    assert "follows another" in caveats(model_of(ending_in(lambda z: z.sigmoid().softmax(1))))[0]


@pytest.mark.parametrize(
    "pack",
    [
        lambda net, f, z: (z, f),
        lambda net, f, z: [f, z],
        lambda net, f, z: (F.normalize(f), z),
        lambda net, f, z: (f.detach(), z),
        lambda net, f, z: (z.softmax(1), z),
        lambda net, f, z: (z, z.sigmoid(), z.argmax(1), z.sum(), None, "text"),
        lambda net, f, z: (f, z.log_softmax(1)),
        lambda net, f, z: (z, z),
        lambda net, f, z: {
            "features": f,
            "heads": {"kind": z},
            "grid": f[..., None].expand(-1, -1, 2),
        },
        lambda net, f, z: Pair(f, z),
        lambda net, f, z: Record(f, z),
    ],
)
def test_the_logits_are_found_among_other_outputs(pack):
    assert_reads_the_logits(model_of(network := returning(pack)), network)


def test_several_heads_are_told_apart_by_the_labels_or_by_output():
    named = returning(lambda net, f, z: {"colour": net.other(f), "kind": z})
    with pytest.raises(ModelError, match=r'"colour" \(7 values\).*output = "kind"'):
        model_of(named)
    assert_reads_the_logits(model_of(named, list("abcd")), named)
    assert_reads_the_logits(model_of(named, output="kind"), named)

    ordered = returning(lambda net, f, z: (net.other(f), z))
    with pytest.raises(ModelError, match="output = 1"):
        model_of(ordered)
    assert_reads_the_logits(model_of(ordered, output=1), ordered)


@pytest.mark.parametrize(
    ("network", "stated", "message"),
    [
        (ending_in(lambda z: z.softmax(0)), {}, "dim=1"),
        (ending_in(lambda z: z.softmax(1), classes=1), {}, "two or more classes"),
        (ending_in(torch.sigmoid), {"activation": "softmax"}, "are a sigmoid's"),
        (ending_in(lambda z: z - 5), {"returns": "probabilities"}, "gave values from -"),
        (Quirky(), {"returns": "scores"}, "one of logits"),
        (ending_in(lambda z: {"a": z}), {"output": "b"}, 'one of "a"'),
        (Quirky(), {"channels_last": True}, r"shape \(2, 16, 16, 3\)"),
        (ending_in(lambda z: z.tolist()), {}, "holds no tensor"),
        (ending_in(lambda z: z.softmax(1).topk(3)), {}, "without max, topk or sort"),
        (ending_in(lambda z: z.softmax(1).max(1)), {}, "without max, topk or sort"),
        (ending_in(lambda z: 100 * z.softmax(1).amax(1)), {}, "without max, topk or sort"),
        (ending_in(lambda z: (z, z.numpy())), {}, "not while its gradient is recorded.*numpy"),
        (inferred(Quirky), {}, "made in inference mode"),
    ],
)
def test_what_cannot_be_right_is_refused(network, stated, message):
    with pytest.raises(ModelError, match=message):
        model_of(network, **stated)


def test_a_network_that_takes_channels_last_is_given_that():
    network = Quirky(lambda net, x: net.logits(x.permute(0, 3, 1, 2)))
    model = model_of(network)
    assert_reads_the_logits(model, network)
    torch.testing.assert_close(GradCAM(model.network)(X), GradCAM(Quirky())(X))


def test_a_backbone_under_no_grad_gets_its_whole_gradient():
    network = Quirky(lambda net, x: net.with_side(x, frozen(net.features, x)).softmax(1))
    expected = autograd_gradient(lambda x: network.with_side(x, network.features(x)), X)
    model = model_of(network)
    for each in (model.network, accelerate(model.network, X, device="cpu")):
        torch.testing.assert_close(compute_gradients(each, X, 0), expected)
    assert any("no_grad() at quirks.py" in note for note in model.notes)


@pytest.mark.parametrize(
    "quirk",
    [
        lambda net, x: inferred(lambda: net.logits(x.mul_(1)).softmax(1)),
        lambda net, x: net.fc(inferred(net.features, x)),
        lambda net, x: net.fc(inferred(frozen, net.features, x).clone()),
    ],
    ids=["whole", "backbone", "cloned"],
)
def test_a_block_in_inference_mode_gets_its_whole_gradient(quirk):
    model = model_of(network := Quirky(quirk))
    assert_reads_the_logits(model, network)
    assert any("inference_mode()" in note for note in model.notes)
    assert verify_gradient(model.network, X).outcome == "right"
    torch.testing.assert_close(GradCAM(model.network)(X, 1), GradCAM(Quirky())(X, 1))
    fast = accelerate(model.network, X, device="cpu")
    torch.testing.assert_close(compute_gradients(fast, X, 0), autograd_gradient(network.logits, X))
    for block in (frozen, inferred):  # The caller's own block still holds.
        assert not block(lambda: model.network(X.clone())).requires_grad


def test_torchscript_that_needs_reading_is_wrapped_and_checked():
    network = returning(lambda net, f, z: (f, z))
    with warnings.catch_warnings(action="ignore"):
        model = model_of(torch.jit.trace(network, X))
    assert_reads_the_logits(model, network)
    assert verify_gradient(model.network, X).outcome == "right"


def test_a_no_grad_block_that_cannot_be_recorded_is_left_and_reported():
    def features(net, x):
        return torch.from_numpy(net.features(x).numpy())

    network = Quirky(lambda net, x: net.with_side(x, frozen(features, net, x)))
    assert model_of(network).network is network
    assert "no_grad()" in Gradient(network).explain(X).remarks[0].warnings[0]


@pytest.mark.parametrize("std", [(58.4, 57.1, 57.4), (1, 1, 1)])
def test_a_mean_and_std_in_gray_levels_give_the_input_that_was_meant(std):
    mean, colour = (123.7, 116.3, 103.5), (200, 30, 90)
    model = Model(Quirky(), input=InputSpec(16, mean=mean, std=std))
    found = model.preprocess(Image.new("RGB", (16, 16), colour))[0][:, 0, 0]
    torch.testing.assert_close(
        found, (torch.tensor(colour) - torch.tensor(mean)) / torch.tensor(std)
    )
    assert not caveats(model)


@pytest.mark.parametrize("given", [{"mean": 0, "std": 255}, {"mean": 127.5, "std": 0.5}])
def test_mixed_units_get_a_warning(given):
    assert "seem too large" in caveats(Model(Quirky(), input=InputSpec(16, **given)))[0]


def test_a_manifest_states_the_same_things(tmp_path, net, saved, manifest, same_logits):
    with (tmp_path / "net.py").open("a") as file:
        file.write(
            "\n\nclass Heads(Net):\n    def forward(self, x):\n"
            "        z = super().forward(x.permute(0, 3, 1, 2).contiguous())\n"
            "        return {'a': -z, 'b': (z.tanh() + 1) / 2}\n"
        )
    saved(net.state_dict())
    model = load_stated(
        manifest(
            'arch = "net.py:Heads"\ncheckpoint = "best.pt"\n'
            'output = "b"\nreturns = "probabilities"\nchannels_last = true\n'
        )
    )
    same_logits(model, lambda x: 2 * net(x), atol=1e-5)
