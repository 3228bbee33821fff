"""Choosing a GPU and a plan for it, under a stand-in."""

import gc
import json
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from gradsight.explain import Gradient, SettingError, accelerate, compute_gradients
from gradsight.explain.accelerate import calibration
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.known_gradients import KnownGradients, RejectedPlanError
from gradsight.explain.accelerate.plans import FOLDED, recipes
from gradsight.explain.backend.devices import pick_device
from gradsight.explain.state import exact_arithmetic
from support import relative_error
from support.networks import images, tiny_cnn
from support.plans import let_folding_win, with_statistics
from support.pretend_gpu import pretend_gpu

X = images(4, 3, 8, 8)
GRAPHS = replace(FOLDED, graphs=True)


def cnn():
    return with_statistics(nn.Sequential(tiny_cnn()))


@pytest.fixture
def machine():
    with pretend_gpu() as pretended:
        yield pretended


@pytest.fixture
def race(monkeypatch):
    let_folding_win(monkeypatch)


@pytest.mark.parametrize(
    ("claims", "chosen", "said"),
    [
        ({}, "cuda:0", ""),
        ({"gpus": 0}, "cpu", ""),
        ({"capabilities": {0: (7, 0)}}, "cuda:1", ""),
        ({"capabilities": {0: (7, 5)}}, "cuda:0", ""),
        ({"gpus": 1, "capabilities": {0: (7, 0)}}, "cpu", "older than the compute capability 7.5"),
        ({"driver_works": False}, "cpu", "update the driver"),
    ],
)
def test_auto_takes_a_gpu_that_works_or_says_why_not(claims, chosen, said, caplog):
    with pretend_gpu(**claims):
        assert str(pick_device("auto")) == chosen
        assert caplog.text.count(said) == 1
        if chosen == "cpu":
            with pytest.raises(SettingError, match=f"use one of auto, cpu.*{said}"):
                pick_device("cuda")


@pytest.mark.parametrize("graphs", [False, True])
def test_each_gpu_recipe_keeps_to_its_device_and_never_waits_in_a_capture(machine, graphs):
    network, samples = cnn().to("cuda:1"), X.to("cuda:1")
    reference = KnownGradients.in_float64(network, samples)
    for recipe in recipes(samples.device, "fast"):
        with exact_arithmetic():
            built = build(replace(recipe, graphs=graphs), network, samples, 1)
            limit = 0.02 if recipe.forward == "float32" else 0.3
            assert reference.check(built.engine, built.sizes, limit) < limit


def test_graphs_outlive_any_number_of_other_plans(machine):
    network, samples = cnn().cuda(), X[:1].cuda()
    kept = build(GRAPHS, network, samples, 1)
    for _ in range(33):  # torch's streams come round again after 32.
        torch.cuda.Stream(samples.device)
        torch.cuda.Stream(samples.device)
        build(GRAPHS, network, samples, 1)
    assert KnownGradients.of(network, samples).check(kept.engine) < 1e-5


def test_with_every_stream_taken_a_plan_gets_no_graphs(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: "the only stream")
    network, samples = cnn().cuda(), X.cuda()
    first = build(GRAPHS, network, samples, 1)
    with pytest.raises(RejectedPlanError, match="every stream"):
        build(GRAPHS, network, samples, 1)
    del first
    assert build(GRAPHS, network, samples, 1).recipe.graphs


def test_the_winner_is_built_after_every_candidate_is_gone(machine, race, monkeypatch):
    alive = []

    def counting(recipe, *arguments):
        alive.extend([len(machine.graphs)] * recipe.graphs)
        return build(recipe, *arguments)

    monkeypatch.setattr(calibration, "build", counting)
    fast = accelerate(cnn(), X)
    assert fast.plan.name == GRAPHS.name
    assert alive == [0, 0]
    assert len(machine.graphs) == 4
    assert relative_error(Gradient(fast)(X, 1), Gradient(cnn())(X, 1)) < 1e-5
    assert any(graph.kernels.replays for graph in machine.graphs)


def test_graphs_can_be_turned_off_even_once_a_plan_is_cached(machine, race, tmp_path):
    cache = {"cache_dir": tmp_path, "weights_id": "a"}
    assert accelerate(cnn(), X, **cache).plan.name == GRAPHS.name
    gc.collect()
    assert accelerate(cnn(), X, cuda_graphs=False, **cache).plan.name == FOLDED.name
    assert not machine.graphs


def test_a_choice_made_while_memory_was_short_is_not_cached(machine, race, monkeypatch, tmp_path):
    def short(recipe, *arguments):
        if recipe.folded:
            raise torch.OutOfMemoryError
        return build(recipe, *arguments)

    cache = {"cache_dir": tmp_path, "weights_id": "a", "cuda_graphs": False}
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "build", short)
        assert accelerate(cnn(), X, **cache).plan.name == "plain"
    assert accelerate(cnn(), X, **cache).plan.name == FOLDED.name
    assert [json.loads(p.read_text())["recipe"]["folded"] for p in tmp_path.iterdir()] == [True]


class KeepsFeatures(nn.Sequential):
    def forward(self, x):
        self.features = self[0][:6](x)
        self.cache = {"cpu": [2 * self[0][8].bias]}
        return self[0][6:](self.features)


def test_a_network_that_keeps_results_goes_to_the_gpu(machine, race):
    network = KeepsFeatures(*cnn())
    network(X)
    kept = network.features
    fast = accelerate(network, X, cuda_graphs=False)
    assert fast.plan.error < 1e-5
    assert next(fast.original.parameters()).is_cuda
    assert network.features is kept
    found = compute_gradients(fast, X, 0).cpu()
    assert relative_error(found, compute_gradients(network, X, 0)) < 1e-5


def test_a_network_that_cannot_be_copied_is_not_moved_behind_its_owners_back(machine):
    network = cnn()
    network.lock = threading.Lock()
    with pytest.raises(SettingError, match="move it to cuda:0 yourself"):
        accelerate(network, X)
    assert next(network.parameters()).is_cpu
