"""Precision by method: what may use a bfloat16 forward pass, and how far that moves it."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.explain.accelerate import calibration
from gradsight.explain.accelerate.building import build
from gradsight.explain.backend.runner import Rounded, Runner, RunnerOwner
from support import relative_error
from support.networks import images
from support.plans import FUSED, SAMPLES, needs_type, planned, small_resnet

SOFTMAX = nn.Softmax(-1)
X = images(6, 3, 32, 32)[4:]


class Rough(RunnerOwner):
    """A network whose rounded form is `distort` of its logits and images, on any CPU."""

    def __init__(self, distort):
        super().__init__()
        self.plain, self.rounded_images = small_resnet(), 0
        self.plain.fc.weight.data *= 10
        owner = self

        class Narrow(nn.Module):
            def forward(self, x):
                owner.rounded_images += len(x)
                return distort(owner.plain(x), x)

        narrow = Rounded(Runner(Narrow(), self.plain), SAMPLES[:2])
        self.runner = Runner(self.plain)
        self.runner.rounded = lambda inputs: narrow


def jitter(size):
    """Errors of about `size` in each logit, which differ from image to image, as rounding's do."""
    phases = torch.arange(6.0)
    return lambda logits, x: logits + size * (1e3 * x.mean((1, 2, 3))[:, None] + phases).sin()


def deletion(network, metric="DeletionAUC"):
    benchmark = gs.Faithfulness(6, SOFTMAX, metric, steps=4)
    return torch.from_numpy(benchmark.evaluate(gs.Gradient(network), X))


WORK = {
    "smoothgrad": lambda network: gs.SmoothGrad(network, samples=4)(X),
    "vargrad": lambda network: gs.VarGrad(network, samples=4)(X),
    "rise": lambda network: gs.RISE(network, SOFTMAX, masks=16, cells=4)(X),
    "deletion": deletion,
}
EXACT_WORK = {
    "gradient": lambda network: gs.Gradient(network)(X),
    "integrated_gradients": lambda network: (
        gs.IntegratedGradients(network, steps=3).explain(X).maps
    ),
    "occlusion": lambda network: gs.Occlusion(network, SOFTMAX, window=16)(X),
    "naive faithfulness": lambda network: deletion(network, "NaiveFaithfulness"),
    "robustness of smoothgrad": lambda network: torch.from_numpy(
        gs.Robustness(6, SOFTMAX, radius=0.01, num_perturbations=1, threshold=None).evaluate(
            gs.SmoothGrad(network, samples=2), X
        )
    ),
}


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_slight_rounding_is_used(work):
    network = Rough(jitter(1e-6))
    work(network)
    network.rounded_images = 0
    found = work(network)
    assert network.rounded_images >= 4 * len(X)
    assert relative_error(found, work(network.plain)) < 0.02


@pytest.mark.parametrize("size", [0.5, torch.nan])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_coarse_rounding_is_measured_once_and_never_used(work, size):
    network = Rough(jitter(size))
    assert torch.equal(work(network), work(network.plain))
    network.rounded_images = 0
    work(network)
    assert network.rounded_images == 0


@pytest.mark.parametrize("work", EXACT_WORK.values(), ids=EXACT_WORK)
def test_other_work_never_rounds(work):
    network = Rough(jitter(1e-6))
    work(network)
    assert network.rounded_images == 0


def test_the_prediction_beside_a_rounded_map_is_not_rounded():
    network = Rough(jitter(1e-6))
    found = gs.SmoothGrad(network, samples=2).explain(X)
    assert network.rounded_images > 0
    assert torch.equal(found.logits, network.plain(X))


def test_a_bias_is_borne_only_while_the_methods_own_noise_hides_it():
    network = Rough(lambda logits, x: 1.2 * logits)

    def rounds(samples):
        network.rounded_images = 0
        gs.SmoothGrad(network, samples=samples)(X[:1])
        return network.rounded_images >= samples

    rounds(2)
    assert rounds(2)
    assert not rounds(200)


def test_rise_takes_out_an_error_that_all_its_copies_share():
    network = Rough(lambda logits, x: logits * (1 + 1e-9) + 1e-4)

    def rise(each):
        return gs.RISE(each, lambda logits: logits + 5, masks=40, cells=4)(X)

    found = rise(network)
    assert network.rounded_images > 40
    assert (found - rise(network.plain)).abs().max() < 1e-5


@pytest.mark.slow
def test_real_bfloat16_stays_within_each_limit():
    needs_type("bfloat16")
    network = small_resnet()
    choice = calibration.ChosenRecipe(FUSED, 0.0, 8, rounds=True)
    fast = gs.accelerate(network, SAMPLES, device="cpu", choice=choice)
    assert fast.plan.name.endswith(calibration.BY_METHOD)
    one, other = (gs.SmoothGrad(network, samples=8, seed=seed)(X) for seed in (0, 1))
    assert relative_error(gs.SmoothGrad(fast, samples=8)(X), one) > 1e-4
    assert relative_error(gs.SmoothGrad(fast, samples=8)(X), one) < relative_error(other, one) / 2
    assert 0 < abs(np.mean(deletion(fast).numpy() - deletion(network).numpy())) < 0.005
    assert relative_error(fast(X), network(X).detach()) < 1e-5


@pytest.mark.parametrize(
    ("precision", "has_bfloat16", "seconds", "rounds"),
    [
        ("auto", True, 0.5, True),
        ("auto", True, 0.95, False),
        ("auto", False, 0.5, False),
        ("exact", True, 0.5, False),
    ],
)
def test_a_plan_rounds_only_where_that_is_allowed_and_measured_to_be_faster(
    monkeypatch, precision, has_bfloat16, seconds, rounds
):
    times = {}

    def timed_build(recipe, original, samples, size):
        built = build(calibration.FOLDED if recipe.folded else recipe, original, samples, size)
        times[id(built.engine)] = {"float32": 1, "bfloat16": seconds}[recipe.forward]
        times[id(built.engine)] += not recipe.folded
        return calibration.replace(built, recipe=recipe)

    monkeypatch.setattr(calibration, "recipes", lambda *_: [calibration.FOLDED])
    monkeypatch.setattr(calibration, "build", timed_build)
    monkeypatch.setattr(calibration, "has_bfloat16", lambda _: has_bfloat16)
    monkeypatch.setattr(calibration, "time_pass", lambda engine, *_: times[id(engine)])
    fast = gs.accelerate(small_resnet(), SAMPLES[:2], device="cpu", precision=precision)
    assert fast.choice.recipe == calibration.FOLDED
    assert fast.choice.rounds == rounds


def test_an_accelerated_network_is_freed_without_the_collector():
    fast = planned(small_resnet(), calibration.FOLDED)
    gs.Randomisation(stages=1).evaluate(gs.Gradient(fast), X[:1])
    gc.collect()
    engine = weakref.ref(fast.runner.network.build.engine)
    gc.disable()
    try:
        del fast
        assert engine() is None
    finally:
        gc.enable()
