"""A model in memory gets a plan once its work repays one, and the plan follows its weights."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import app
from gradsight.app.service import factory
from gradsight.app.service.snapshots import snapshot_of
from gradsight.explain import CustomExplainer, Gradient
from gradsight.explain.accelerate import calibration
from gradsight.models import Model, QuestionError
from support import tasks
from support.plans import FUSED
from support.tasks import SPEC, pooled_cnn, scene, seeded


@pytest.fixture(autouse=True)
def races(monkeypatch, tmp_path):
    """Tiny networks get the fused plan at their third map. Lists each time that one is measured."""
    measured, choose = [], calibration.Calibration.choose
    monkeypatch.setenv("GRADSIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(factory, "_PASSES_SPENT_TO_CALIBRATE", 4)
    monkeypatch.setattr(calibration, "_MIN_PARAMETERS", 0)
    monkeypatch.setattr(calibration, "recipes", lambda *_: [FUSED])
    monkeypatch.setattr(calibration, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(calibration.Calibration, "_beats_plain", lambda *_: True)
    monkeypatch.setattr(
        calibration.Calibration, "choose", lambda self: measured.append(1) or choose(self)
    )
    return measured


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = pooled_cnn(3)
        self.config, self.table = SimpleNamespace(scale=1.0), {"scale": 1.0}
        self.loose = torch.ones(())
        self.register_buffer("unsaved", torch.ones(()), persistent=False)

    def forward(self, x):
        return self.body(x * self.loose * self.unsaved) * self.config.scale * self.table["scale"]


def classifier():
    return Model(seeded(Scaled), input=SPEC)


def explained(model, times=1, **question):
    question = question or {"target": 0}
    return [app.explain(scene(0), model, method="gradient", **question) for _ in range(times)][-1]


def has_plan(model):
    return any(snapshot_of(model).networks.values())


def assert_close(found, wanted):
    np.testing.assert_allclose(found.map, wanted.map, atol=1e-4 * np.abs(wanted.map).max())
    assert found.target.value == pytest.approx(wanted.target.value, rel=1e-4)


def test_a_plan_comes_once_enough_has_been_spent_and_changes_no_answer(races):
    model = classifier()
    weights = copy.deepcopy(model.network.state_dict())
    before = explained(model, 2)
    assert not races
    after = explained(model, 3)
    assert races == [1]
    assert has_plan(model)
    assert_close(after, before)
    assert after.sha256 == before.sha256
    torch.testing.assert_close(model.network.state_dict(), weights, rtol=0, atol=0)


def test_one_long_call_gets_its_plan_first(monkeypatch):
    monkeypatch.setattr(factory, "_PASSES_AHEAD_TO_CALIBRATE", 20)
    app.explain(scene(0), model := classifier(), method="rise", params={"masks": 20})
    assert has_plan(model)


CHANGES = {
    "weights": lambda network: network.body[-1].weight.data.mul_(2),
    "one value": lambda network: network.body[1][0].weight.data[5, 3, 1, 1].add_(9),
    "configuration": lambda network: setattr(network.config, "scale", 2.0),
    "dict": lambda network: network.table.update(scale=2.0),
    "tensor": lambda network: network.loose.data.mul_(2),
    "unsaved buffer": lambda network: network.unsaved.data.mul_(2),
    "hook": lambda network: network.body.register_forward_hook(lambda *call: 2 * call[2]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_change_is_answered_from_the_old_copy(change):
    used, new = classifier(), classifier()
    before = explained(used, 3)
    assert has_plan(used)
    change(used.network)
    change(new.network)
    wanted = explained(new)
    assert not np.allclose(wanted.map, before.map, rtol=0.01, atol=0)
    assert_close(explained(used), wanted)
    assert_close(explained(used, 2), wanted)


def test_training_is_followed_with_no_new_measuring(races):
    model = classifier()
    explained(model, 3)
    for _ in range(2):
        model.network.body[-1].weight.data.mul_(1.5)
        explained(model)
        assert not has_plan(model)
        explained(model, 2)
        assert has_plan(model)
    assert races == [1]


def test_after_a_step_auto_runs_only_the_maps_own_pass():
    model, passes = classifier(), []
    model.network.register_forward_hook(lambda *_: passes.append(1))
    app.explain(scene(0), model, method="auto")
    model.network.body[-1].weight.data.mul_(1.5)
    passes.clear()
    app.explain(scene(0), model, method="auto")
    assert len(passes) == 1


def test_a_network_with_hooks_keeps_running_itself(races):
    model, passes = classifier(), []
    model.network.register_forward_hook(lambda module, *_: passes.append(module))
    explained(model, 4)
    assert not races
    assert passes[-1] is model.network


def test_a_model_and_its_copy_are_compared_by_one_plan():
    used, new = classifier(), classifier()
    explained(used, 3)
    app.compare([scene(n) for n in range(2)], new, used)
    assert has_plan(new)


@pytest.mark.slow
def test_a_custom_explainer_still_gets_its_own_network():
    model = classifier()
    explained(model, 3)
    mine = CustomExplainer(model.network, lambda x, target: Gradient(model.network)(x, target))
    found = app.audit([scene(0)], model, methods=["gradient"], benchmarks=[], custom={"mine": mine})
    assert found.record.environment.plan == "plain"
    assert found.verdicts["mine"].scores["randomisation"].count == 1


@pytest.mark.parametrize("task", ["regression", "embedding", "segmentation"])
def test_other_tasks_get_a_plan(task, caplog):
    build, question = tasks.TASKS[task]
    model = build.__wrapped__()
    before = explained(model, **question)
    after = explained(model, 3, **question)
    assert has_plan(model)
    assert_close(after, before)
    assert "Ran the plain network" not in caplog.text


def test_a_question_with_no_answer_is_refused_under_a_plan_too(caplog):
    model = tasks.segmenter()
    explained(model, 3, target="cell")
    assert has_plan(model)
    with pytest.raises(QuestionError):
        explained(model, target="cell", box=[500, 500, 600, 600])
    assert "Ran the plain network" not in caplog.text
