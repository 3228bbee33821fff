"""Choosing a plan, and remembering it."""

import json
import logging
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from gradsight.explain import SettingError, accelerate, compute_gradients
from gradsight.explain.accelerate import calibration, plan_cache
from gradsight.explain.accelerate.known_gradients import KnownGradients
from gradsight.explain.accelerate.plans import FOLDED, recipes
from gradsight.explain.accelerate.replay import programs
from gradsight.explain.state import interruptible
from support import relative_error
from support.networks import Function, fingerprint, linear, tiny_cnn
from support.plans import FUSED, HALF, MIXED, SAMPLES, needs_type, small_resnet


@pytest.fixture(autouse=True)
def first_is_fastest(monkeypatch, caplog):
    """In place of the clock: any candidate beats the plain network, and no other candidate."""
    plain = []
    race = calibration.Calibration._fastest

    def noting_plain(self, candidate, reference):
        plain.append(candidate.build.engine)
        return race(self, candidate, reference)

    def time_pass(engine, images, cotangents):
        return 2.0 if any(engine is each for each in plain) else 1.0

    monkeypatch.setattr(calibration.Calibration, "_fastest", noting_plain)
    monkeypatch.setattr(calibration, "time_pass", time_pass)
    caplog.set_level(logging.INFO, "gradsight")


def on_cpu(network, **options):
    return accelerate(network, SAMPLES, device="cpu", **options)


def offer(monkeypatch, *candidates):
    monkeypatch.setattr(calibration, "recipes", lambda *_: list(candidates))


@pytest.fixture
def distort(monkeypatch):
    """Offer `MIXED` and then `FUSED`, on any CPU, and return a function that distorts `MIXED`.

    Calibration holds `MIXED` to the limits for a rounded backward pass, but here its programs
    compute in float32, so that no bfloat16 kernel is needed. `distort(change)` applies `change` to
    the gradient that each of them gives.
    """
    offer(monkeypatch, MIXED, FUSED)
    monkeypatch.setattr(plan_cache, "recipes", calibration.recipes)
    changes = []

    class Distorted(programs.Program):
        changes = ()

        def __init__(self, recorded, arithmetic):
            super().__init__(recorded, replace(arithmetic, backward=torch.float32))
            self.changes = changes if arithmetic.backward == torch.bfloat16 else ()

        def backward(self, cotangents, kept):
            gradients = super().backward(cotangents, kept)
            for change in self.changes:
                gradients = list(map(change, gradients))
            return gradients

    monkeypatch.setattr(programs, "Program", Distorted)
    return changes.append


def test_the_reported_error_is_the_distance_from_float64():
    needs_type("bfloat16")
    network = small_resnet()
    fast = on_cpu(network)
    targets = network(SAMPLES).argmax(1)
    true = compute_gradients(small_resnet().double(), SAMPLES.double(), targets)
    found = compute_gradients(fast, SAMPLES, targets)
    errors = torch.tensor([relative_error(*pair) for pair in zip(found, true, strict=True)])
    assert fast.plan.name == MIXED.name
    assert fast.plan.precision == "auto"
    assert fast.plan.error == pytest.approx(float(errors.quantile(0.5)), rel=0.01)
    assert 1e-4 < fast.plan.error < 0.02


def test_exact_is_float32_on_any_device(monkeypatch):
    assert on_cpu(small_resnet(), precision="exact").plan.error < 1e-5
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    offered = recipes(torch.device("cuda"), "exact")
    assert {(each.forward, each.backward) for each in offered} == {("float32", "float32")}


def test_the_callers_network_is_left_alone():
    network = small_resnet().train()
    before = fingerprint(network)
    with torch.inference_mode():
        fast = on_cpu(network)
    compute_gradients(fast, SAMPLES, 0)
    assert fast.plan.name != "plain"
    assert fingerprint(network) == before
    assert fast.original is not network
    assert not any(layer.training for layer in fast.original.modules())


def test_a_slower_plan_is_not_taken(monkeypatch):
    monkeypatch.setattr(calibration, "time_pass", lambda *_: 1.0)
    assert on_cpu(small_resnet()).plan.name == "plain"


def test_a_later_plan_takes_the_lead_only_by_winning_every_turn(monkeypatch):
    offer(monkeypatch, FUSED, FOLDED)

    monkeypatch.setattr(calibration.Calibration, "_sizes", [1])
    monkeypatch.setattr(calibration.Calibration, "_beats_plain", lambda *_: True)

    def race(*turns):
        """After each has warmed up, the challenger's times, each followed by the leader's."""
        times = iter([0, 0, *(time for turn in turns for time in (turn, 1))])
        monkeypatch.setattr(calibration, "time_pass", lambda *_: next(times))
        return on_cpu(small_resnet(), precision="exact").plan.name

    assert race(0.9, 0.9, 0.9) == FOLDED.name
    assert race(0.9, 0.9, 0.99) == FUSED.name
    assert race(0.5) == FOLDED.name


@pytest.mark.parametrize("is_slow", [lambda n, _: n > 1, lambda n, _: n == 1, lambda _, g: not g])
def test_a_plan_that_loses_at_one_batch_size_or_with_no_gradient_is_not_taken(monkeypatch, is_slow):
    offer(monkeypatch, FOLDED)
    usual = calibration.time_pass

    def time_pass(engine, images, cotangents):
        if usual(engine, images, cotangents) == 2:
            return 2.0
        return 2.2 if is_slow(len(images), cotangents is not None) else 0.5

    assert on_cpu(small_resnet()).plan.name == FOLDED.name
    monkeypatch.setattr(calibration, "time_pass", time_pass)
    assert on_cpu(small_resnet()).plan.name == "plain"


def test_a_plan_that_is_off_is_dropped_unless_speed_is_all(distort, caplog):
    distort(lambda gradient: 1.1 * gradient)
    assert on_cpu(small_resnet()).plan.name == FUSED.name
    assert f"Dropped the plan '{MIXED.name}': its gradients are" in caplog.text
    fastest = on_cpu(small_resnet(), precision="fast").plan
    assert fastest.name == MIXED.name
    assert fastest.error > 0.05


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda g: g * torch.nan, "nan%"),
        (lambda g: g[:, :1, :, :, 0], "indices"),
        (lambda g: g if len(g) > 1 else -2 * g, "in a batch of 1"),
        (lambda g: torch.cat([g[:-1], 8 * g[-1:]]), "in a batch of 4"),
    ],
    ids=["not finite", "raises", "wrong alone", "one picture wrong"],
)
def test_a_broken_plan_is_dropped_even_for_speed(distort, caplog, change, reason):
    distort(change)
    assert on_cpu(small_resnet(), precision="fast").plan.name == FUSED.name
    assert reason in caplog.text


def test_a_network_that_refuses_channels_last_is_still_folded():
    body = list(small_resnet().children())[:-3]
    network = nn.Sequential(*body, Function(lambda x: x.view(len(x), -1)), nn.Linear(192, 600))
    assert on_cpu(network).plan.name == "float32, folded"


class Doubling(nn.Identity):
    def bprop(self, x, out, dout):
        return 2 * dout


def test_a_bprop_still_applies():
    network = small_resnet()
    fast = on_cpu(nn.Sequential(network, Doubling()))
    assert fast.plan.name == "plain"
    assert torch.allclose(
        compute_gradients(fast, SAMPLES, 0), 2 * compute_gradients(network, SAMPLES, 0)
    )


def test_a_hook_still_applies():
    network = small_resnet()
    network.layer1[0].conv1.register_forward_hook(lambda module, args, output: -output)
    fast = on_cpu(network)
    assert fast.plan.name == "plain"
    assert torch.equal(fast(SAMPLES), network(SAMPLES))


def test_a_tiny_network_is_measured_but_not_raced():
    plan = on_cpu(tiny_cnn()).plan
    assert plan.name == "plain"
    assert plan.error < 1e-5


def test_with_no_gradient_to_compare_there_is_no_error_and_no_optimisation():
    network, weights = linear(3, 32, 32, classes=40)
    weights.zero_()
    plan = on_cpu(network).plan
    assert plan.name == "plain"
    assert plan.error is None


def test_a_network_that_cannot_be_copied_runs_as_it_is():
    network = tiny_cnn().train()
    network.lock = threading.Lock()
    found = compute_gradients(on_cpu(network), SAMPLES, 0)
    assert torch.equal(found, compute_gradients(network, SAMPLES, 0))
    assert network.training


def test_bad_arguments_are_refused():
    with pytest.raises(SettingError, match="auto, exact or fast"):
        on_cpu(tiny_cnn(), precision="half")
    with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
        accelerate(tiny_cnn(), SAMPLES[0])


class TestCache:
    @pytest.fixture
    def load(self, tmp_path, monkeypatch):
        """Gives the plan, and whether it had to be measured."""
        measured, real = [], KnownGradients.in_float64
        monkeypatch.setattr(KnownGradients, "in_float64", lambda *a: measured.append(1) or real(*a))

        def load(samples=SAMPLES, **options):
            measured.clear()
            options = {"cache_dir": tmp_path, "weights_id": "a", "device": "cpu"} | options
            fast = accelerate(small_resnet(), samples, **options)
            return (fast.plan, fast.runner.max_pixels), bool(measured)

        return load

    def test_other_work_runs_between_steps_and_an_interruption_is_not_cached(self, load, tmp_path):
        pauses = []
        with interruptible(lambda: pauses.append(torch.backends.cudnn.conv.fp32_precision)):
            load(cache_dir=None)
        assert len(pauses) > 2 * len(SAMPLES)
        assert set(pauses) == {torch.backends.cudnn.conv.fp32_precision}

        def stop_before_the_last_step():
            if len(pauses) <= 2:
                raise InterruptedError
            pauses.pop()

        with pytest.raises(InterruptedError), interruptible(stop_before_the_last_step):
            load()
        assert not list(tmp_path.iterdir())

    def test_a_restart_measures_nothing(self, load, tmp_path):
        plan, _ = load()
        assert load() == (plan, False)
        assert [path.suffix for path in tmp_path.iterdir()] == [".json"]

    def test_anything_that_could_change_the_plan_is_in_the_key(self, load, monkeypatch):
        load()
        assert load(weights_id="b")[1]
        assert load(precision="exact")[1]
        assert load(SAMPLES[:, :, :24])[1]
        monkeypatch.setattr(torch, "__version__", "0.0")
        assert load()[1]

    @pytest.mark.parametrize(
        "spoil",
        [
            lambda saved: "{",
            lambda saved: "[]",
            lambda saved: json.dumps(saved | {"batch_size": 0}),
            lambda saved: json.dumps(saved | {"recipe": {"unheard_of": True}}),
            lambda saved: json.dumps(saved | {"recipe": vars(replace(HALF, channels_last=True))}),
        ],
    )
    def test_a_corrupt_file_is_replaced(self, load, tmp_path, caplog, spoil):
        plan, _ = load()
        (path,) = tmp_path.iterdir()
        path.write_text(spoil(json.loads(path.read_text())))
        assert load() == (plan, True)
        assert "Ignoring the cached plan" in caplog.text
        assert load() == (plan, False)

    def test_a_folder_that_cannot_be_written_costs_a_log_line(self, load, tmp_path, caplog):
        (tmp_path / "file").touch()
        assert load(cache_dir=tmp_path / "file" / "plans")[1]
        assert "Could not cache the plan" in caplog.text

    def test_a_cached_plan_is_checked_again(self, load, distort, caplog):
        chosen, _ = load()
        assert chosen[0].name == MIXED.name
        assert load() == (chosen, False)
        distort(lambda gradient: 1.1 * gradient)
        (plan, _), measured = load()
        assert plan.name == FUSED.name
        assert measured
        assert "Dropped the cached plan" in caplog.text
