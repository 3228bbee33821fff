import math

import numpy as np
import pytest
import timm
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks.base import ExplainedBatch
from gradsight.explain.benchmarks.cascade import cascade
from gradsight.explain.benchmarks.randomisation import similarity
from gradsight.explain.methods.controls import CONTROLS
from gradsight.explain.targets import Target
from support.networks import Function, fingerprint, images, linear, seeded, tiny_cnn

X = images(2, 3, 32, 32)


def changed(stage, network):
    own = stage.runner.original.state_dict()
    return {name for name, value in network.state_dict().items() if not value.equal(own[name])}


def trained_looking(network):
    with seeded(), torch.no_grad():
        for tensor in network.state_dict().values():
            tensor += 0.1 * torch.rand(tensor.shape) if tensor.is_floating_point() else 0
    return network


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(4, 3), nn.Linear(4, 3)
        self.top, self.neck, self.stem = nn.Conv2d(4, 4, 1), nn.Linear(4, 4), nn.Conv2d(3, 4, 3)

    def forward(self, x):
        features = self.top(self.stem(x.to(self.head.weight.dtype)).relu())
        return self.head(self.neck(features.mean((2, 3))))


class TestCascade:
    def test_goes_by_the_order_of_use_and_starts_below_the_head(self):
        network = HeadFirst()
        first, last = cascade(Runner(network), X, 4, 0)
        assert {name.split(".")[0] for name in changed(first, network)} == {"head", "neck", "top"}
        assert changed(last, network) - changed(first, network) == {"stem.weight", "stem.bias"}

    def test_reaches_attention_and_embeddings(self):
        network = trained_looking(timm.models.VisionTransformer(32, embed_dim=24, depth=4))
        stages = [changed(stage, network) for stage in cascade(Runner(network), X, 4, 0)]
        assert stages[0] < stages[1] < stages[2] < stages[3] == set(network.state_dict())
        assert "blocks.3.attn.qkv.weight" in stages[0]
        assert "pos_embed" not in stages[2]

    def test_reaches_torchs_own_attention_and_running_statistics(self):
        network = nn.Sequential(
            nn.BatchNorm2d(3, affine=False),
            nn.Flatten(1, 2),
            nn.TransformerEncoderLayer(32, 2, 8, batch_first=True),
            nn.Flatten(),
            nn.Linear(3072, 2),
        )
        last = cascade(Runner(trained_looking(network)), X, 4, 0)[-1]
        assert set(network.state_dict()) - changed(last, network) == {"0.num_batches_tracked"}

    def test_is_kept_for_the_next_chunk_and_follows_the_seed(self):
        runner = Runner(tiny_cnn())
        stages = cascade(runner, X, 4, 0)
        assert cascade(runner, X[:1], 4, 0) is stages
        logits = stages[0].runner.logits(X)
        assert cascade(Runner(tiny_cnn()), X, 4, 0)[0].runner.logits(X).equal(logits)
        assert not cascade(runner, X, 4, 1)[0].runner.logits(X).equal(logits)


class TestRandomisation:
    def test_a_linear_models_gradient_is_lost_whole(self):
        scores = gs.Randomisation().evaluate(gs.Gradient(linear(3, 32, 32)[0]), X)
        assert scores == pytest.approx(0.5, abs=0.05)

    @pytest.mark.parametrize("name", CONTROLS)
    def test_a_control_survives_every_stage(self, name):
        scores = gs.Randomisation().measure(CONTROLS[name].create(network=tiny_cnn()), X)
        assert [(s.value, s.details["similarity"]) for s in scores] == [(0, [1, 1])] * 2
        assert name not in gs.METHODS

    def test_a_function_that_holds_the_network_meets_the_randomised_weights(self):
        network = tiny_cnn()
        before = fingerprint(network)
        custom = gs.CustomExplainer(
            network, lambda x, c: gs.compute_gradients(network, x, c), sign="absolute"
        )
        expected = gs.Randomisation().evaluate(gs.Gradient(network), X)
        assert gs.Randomisation().evaluate(custom, X) == pytest.approx(expected, abs=1e-4)
        assert fingerprint(network) == before

    @pytest.mark.parametrize("noise", [0.7, 10])
    def test_fresh_noise_is_not_taken_for_dependence_on_the_model(self, noise):
        generator = torch.Generator().manual_seed(1)
        noisy = gs.CustomExplainer(
            tiny_cnn(), lambda x, _: x + noise * torch.randn(x.shape, generator=generator)
        )
        for score in gs.Randomisation().measure(noisy, X):
            assert "from run to run" in score.reason if noise > 1 else score.value < 0.05

    def test_scrambled_signs_are_no_change(self):
        assert similarity(X[0], X[0] * X[1].sign()) == pytest.approx(1)
        assert similarity(X[0], X[1]) == pytest.approx(0, abs=0.06)

    def test_a_dead_copy_lets_no_method_through(self):
        network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 4), nn.Threshold(90, 0))
        nn.init.constant_(network[1].bias, 100)
        (score,) = gs.Randomisation().measure(gs.Gradient(network), X[:1])
        assert math.isnan(score.value)
        assert "ignores its input" in score.reason

    def test_one_methods_refusal_is_not_anothers(self):
        fast = gs.accelerate(tiny_cnn(), X, device="cpu", precision="exact")
        batch, custom = Batch(fast.runner, X), gs.CustomExplainer(fast, lambda x, _: x)
        explained_batches = [
            ExplainedBatch.run(e, batch, [Target()] * 2) for e in (custom, gs.Gradient(fast))
        ]
        refused, scored = gs.Randomisation().scores(explained_batches)
        assert "give it the plain one" in refused[0].reason
        assert scored[0].value > 0

    def test_a_network_without_weights_has_no_score(self):
        (score,) = gs.Randomisation().measure(gs.Gradient(Function(lambda x: x[:, :, 0, 0])), X[:1])
        assert "no weight matrices" in score.reason

    def test_an_accelerated_network_in_inference_mode_gives_the_same(self):
        network = tiny_cnn()
        expected = gs.Randomisation().evaluate(gs.GradCAM(network, sign="signed"), X)
        fast = gs.accelerate(network, X, device="cpu", precision="exact")
        with torch.inference_mode():
            found = gs.Randomisation().evaluate(gs.GradCAM(fast, sign="signed"), X)
        assert found == pytest.approx(expected, abs=1e-3)


def test_the_centre_and_edge_controls_are_what_they_say():
    image = torch.zeros(1, 3, 9, 13)
    image[:, 1, :, 10:] = 1
    network = tiny_cnn()
    centre, edge = (
        CONTROLS[name].create(network=network)(image)[0, 0]
        for name in ("control_centre", "control_edge")
    )
    assert divmod(int(centre.argmax()), 13) == (4, 6)
    assert edge.tolist() == [[0] * 9 + [4, 4, 0, 0]] * 9


@pytest.mark.parametrize(("limit", "takes_all_steps"), [(-1, True), (2, False)])
def test_first_steps_serve_only_while_the_maps_are_unlike(monkeypatch, limit, takes_all_steps):
    monkeypatch.setattr("gradsight.explain.benchmarks.randomisation._NEEDS_ALL_STEPS", limit)
    method, inputs = gs.IntegratedGradients(tiny_cnn(), steps=9), images(2, 3, 16, 16)
    whole = gs.Randomisation().evaluate(method, inputs)
    found = gs.Randomisation(first_steps=4).evaluate(method, inputs)
    assert np.allclose(found, whole, rtol=0, atol=1e-7) == takes_all_steps
    np.testing.assert_allclose(found, whole, atol=0.02)
