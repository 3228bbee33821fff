"""Repairing planted models, judged on pictures that the repair never saw."""

import math
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

from gradsight.app.analyses.findings.changes import Transform
from gradsight.app.analyses.repair import training
from gradsight.app.analyses.repair.choosing import Chooser
from gradsight.app.analyses.repair.splits import ImageFacts, Splits
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.app.datasets import Item
from gradsight.app.imaging.sources import FileSource
from gradsight.app.runs.analysis import LostImagesError
from gradsight.app.service.factory import build_served
from gradsight.app.settings import Settings
from gradsight.explain.training.objective import Objective
from gradsight.models import Model
from support import bars
from support.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.slow
TAG = {"tag": FindingsFile.of(bars.tag_finding()).restored()}


class KilledError(Exception):
    pass


def trainer(model, samples, folder, changes=TAG, *, seed=0, labelled=True, **hooks):
    folder.mkdir(exist_ok=True)
    served, items, facts = build_served(model, Settings()), [], {}
    logits = served.runner.logits(served.runner.place(tensors := bars.inputs(samples))).cpu()
    for n, (picture, group) in enumerate(samples):
        picture.save(file := folder / f"{n}.png")
        items.append(item := Item(file.name, FileSource(file), group if labelled else None))
        digest, independent = item.source.digest().hex(), model.activation == "sigmoid"
        facts[n] = ImageFacts.of(digest, tensors[n], logits[n], item.truths, independent)
    splits, work = Splits.of(facts, seed), folder / "work"
    return training.Trainer(
        served,
        changes,
        items,
        facts,
        splits,
        seed=seed,
        folder=work,
        on_device=served.call,
        **hooks,
    )


def loaded(trained, outputs=2):
    network = bars.network(outputs)
    network.load_state_dict(trained.trainee.state_dict())
    return network.eval()


@pytest.fixture(autouse=True)
def _few_epochs(monkeypatch):
    monkeypatch.setattr(training, "_MOST_EPOCHS", 2)


@pytest.mark.parametrize(
    ("outputs", "activation", "labelled"),
    [(2, "softmax", True), (2, "softmax", False), (1, "sigmoid", True), (2, "sigmoid", True)],
)
def test_a_tag_on_every_image_of_a_class_is_removed(tmp_path, outputs, activation, labelled):
    model = bars.planted(outputs=outputs, activation=activation)
    before = {key: value.clone() for key, value in model.network.state_dict().items()}

    trained = trainer(model, bars.pictures(100, [0]), tmp_path, labelled=labelled).train()

    assert bars.group_accuracies(model.network).min() < 0.5
    assert bars.group_accuracies(loaded(trained, outputs)).min() > 0.9
    torch.testing.assert_close(dict(model.network.state_dict()), before, atol=0, rtol=0)
    after = trained.trainee.state_dict()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed <= set(trained.record.parameters)


def test_the_last_layer_alone_is_trained_if_that_is_enough(tmp_path):
    trained = trainer(bars.planted(), bars.pictures(100, [0]), tmp_path).train()

    assert trained.record.parameters == ["9.weight", "9.bias"]
    assert [attempt.layers for attempt in trained.record.attempts] == ["last_layer"]


def blind_model():
    """Its last layer is given one feature, which was learnt where only the tag told the classes."""
    network = bars.network()
    network[9] = nn.Sequential(nn.Linear(24, 1), nn.Linear(1, 2))
    bars.trained(network, bars.pictures(96, [0], contrast=0))
    return Model(network, bars.LABELS[:2], input=bars.SPEC)


def test_it_gives_up_where_nothing_else_tells_the_classes_apart(tmp_path):
    samples = bars.pictures(60, [0], contrast=0)

    trained = trainer(bars.planted(contrast=0), samples, tmp_path).train()

    assert trained.trainee is None
    assert "nothing else in these images" in trained.record.reason


def test_a_twin_that_never_relied_on_the_tag_is_left_alone(tmp_path):
    samples = bars.pictures(48, [0, 1], seed=2) + bars.pictures(48, [], seed=3)
    twin = Model(bars.trained(bars.network(), samples), bars.LABELS[:2], input=bars.SPEC)

    trained = trainer(twin, bars.pictures(100, [0]), tmp_path).train()

    assert trained.trainee is None
    assert "nothing to remove" in trained.record.reason


def test_classes_that_the_folder_lacks_are_kept(tmp_path):
    model = bars.planted(classes=4)

    trained = trainer(model, bars.pictures(100, [0]), tmp_path).train()

    before, after = (bars.group_accuracies(n, 4) for n in (model.network, loaded(trained, 4)))
    assert trained.record.kept_classes == 2
    assert before[:, :2].min() < 0.5
    assert after[:, :2].min() > 0.6
    assert (after[0, 2:] >= before[0, 2:] - 0.05).all()


def test_several_findings_go_at_once_with_as_many_layers_as_that_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_MOST_EPOCHS", 6)

    def bluer(samples):
        blue = Image.new("RGB", (bars.SIDE,) * 2, "blue")
        return [(Image.blend(p, blue, 0.15) if group == 0 else p, group) for p, group in samples]

    network = bars.trained(bars.network(), bluer(bars.pictures(96, [0], seed=1)))
    model = Model(network, bars.LABELS[:2], input=bars.SPEC)
    changes = TAG | {"blue": Transform(name="colour_blue_yellow", amount=0.1)}

    trained = trainer(model, bluer(bars.pictures(100, [0])), tmp_path, changes).train()

    assert trained.record.layers != "last_layer"
    assert trained.record.attempts[0].shortfall
    assert bars.group_accuracies(network).min() < 0.5
    assert bars.group_accuracies(loaded(trained)).min() > 0.75


@pytest.mark.parametrize(("swing", "is_enough"), [(0.5, True), (1.8, False)])
def test_a_change_that_cancels_only_on_average_asks_for_more_layers(swing, is_enough):
    truths = torch.eye(2).repeat(10, 1)
    margins = torch.tensor([2, 2, 2 + swing, 2, 2 - swing])  # As it is, then two pairs.
    logits = truths[:, None] * margins[:, None]
    objective = Objective(independent=False, taught=torch.ones(2, dtype=torch.bool))
    chooser = Chooser(objective, bars.LABELS, TAG, logits, truths, torch.zeros(20, 2))
    assert (chooser.shortfall(logits) is None) == is_enough


def test_a_killed_repair_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_FEWEST_AN_EPOCH", 1)
    monkeypatch.setattr(training, "_CLEAR_GAIN", math.inf)  # So the deepest weights are compared.
    model, samples, reports = blind_model(), bars.pictures(120, [0]), []
    unbroken = trainer(model, samples, tmp_path / "whole", on_progress=reports.append)
    whole = unbroken.train()
    kills = [("measuring the pairs", 72), ("training the later stages", 100)]

    def kill(progress):
        if kills and progress.step == kills[0][0] and progress.done >= kills[0][1]:
            del kills[0]
            raise KilledError

    for _ in range(len(kills)):
        with pytest.raises(KilledError):
            trainer(model, samples, tmp_path / "killed", on_progress=kill).train()
    later = []
    resumed = trainer(model, samples, tmp_path / "killed", on_progress=later.append)

    assert resumed.train().record == whole.record
    states = resumed._trainee.state_dict(), unbroken._trainee.state_dict()
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert next(each.done for each in later if each.step == "training the later stages") > 0
    assert all(each.done <= each.total for each in reports)


def test_saved_work_of_another_seed_is_not_used(tmp_path):
    model, samples = bars.planted(), bars.pictures(60, [0])
    first = trainer(model, samples, tmp_path).train().trainee.state_dict()

    second = trainer(model, samples, tmp_path, seed=1).train().trainee.state_dict()

    assert not torch.equal(first["9.weight"], second["9.weight"])


def test_an_image_that_changes_meanwhile_is_named(tmp_path):
    repair = trainer(bars.planted(), bars.pictures(60, [0]), tmp_path)
    for file in tmp_path.glob("*.png"):
        Image.new("RGB", (8, 8)).save(file)

    with pytest.raises(LostImagesError, match="changed during the repair"):
        repair.train()


def test_every_tensor_is_where_a_gpu_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_MOST_EPOCHS", 1)
    monkeypatch.setattr(training, "_FEWEST_AN_EPOCH", 1)
    stream = SimpleNamespace(is_capturing=lambda: False)  # Adam asks torch's real driver.
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    model = blind_model()
    with pretend_gpu():
        model.network.to("cuda")
        repair = trainer(model, bars.pictures(40, [0]), tmp_path)
        trained = repair.train()

        assert len(trained.record.attempts) > 1
        assert all(each.is_cuda for each in repair._trainee.network.parameters())
        assert all(each.is_cpu for each in repair._trainee.state_dict().values())
