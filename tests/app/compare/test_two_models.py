"""Two models in one run: their numbers, their classes, their faults and their maps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import app
from gradsight.app.analyses.accuracy import Accuracy
from gradsight.app.analyses.compare import compare_within
from gradsight.app.analyses.compare.disagreement import SmallMap, disagreement
from gradsight.app.analyses.compare.side import ModelSide
from gradsight.app.datasets import Annotations, list_folder
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.runs.analysis import StageOutput
from gradsight.app.runs.local import run_locally
from gradsight.app.runs.pairs import JointClasses
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.service.factory import build_served
from gradsight.app.settings import Settings
from gradsight.explain.geometry import Frame, Region
from gradsight.models import InputSpec, Labels, Model
from support import tasks
from support.jobs import photos, write_all
from support.marked import head, marked_model, write_marked
from support.networks import Function, tiny_cnn
from support.service import LABELS, tiny_model

QUICK = {"methods": ["gradient"], "benchmarks": ["sparseness"]}
OCCLUSION = {"occlusion": {"window": 16, "stride": 8}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    images = {f"{LABELS[n % 2]}/{name}": data for n, (name, data) in enumerate(photos(8).items())}
    return write_all(tmp_path_factory.mktemp("photos"), images)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("marked"), each=6)


def other_model():
    """It has other layers, another input, and the classes the other way round."""
    network = tiny_cnn(activation=nn.GELU, seed=1)
    return tiny_model(network, LABELS[::-1], size=(24, 24), resize="squash", mean=0.4)


def test_a_model_against_itself_differs_in_nothing_and_passes(folder):
    found = app.compare(folder, tiny_model(), tiny_model())
    for mean in (found.accuracy, *found.classes, *found.scores):
        assert mean.difference == 0
    assert found.fixed == found.broken == found.record.changed == []
    assert {image.map_distance for image in found.record.images} == {0}
    assert found.gate.passed, found.gate.reasons


@pytest.mark.slow
@pytest.mark.parametrize("target", ["truth", 0])
def test_the_numbers_are_those_of_two_evaluations(folder, target):
    asked = {"methods": ["auto", "gradient"], "benchmarks": ["robustness", "focus"], "seed": 5}
    asked["params"] = {"robustness": {"num_perturbations": 2}}
    found = app.compare(folder, tiny_model(), other_model(), target=target, **asked)
    rows = [row for row in found.rows if row.benchmark != "map_agreement"]
    new = app.evaluate(folder, tiny_model(), target=target, **asked)
    old = app.evaluate(folder, other_model(), target="cat" if target == 0 else target, **asked)
    assert [row.score for row in rows] == pytest.approx([row.score for row in new.rows], abs=1e-5)
    assert [r.old_score for r in rows] == pytest.approx([r.score for r in old.rows], abs=1e-5)
    assert [r.old_predicted_label for r in rows] == [r.predicted_label for r in old.rows]
    for side, alone in (("old", old), ("new", new)):
        right = [row.predicted_label == row.truth_label for row in alone.rows]
        assert getattr(found.accuracy, side) == pytest.approx(np.mean(right))
        robustness = next(each for each in found.scores if each.benchmark == "robustness")
        assert getattr(robustness, side) == pytest.approx(alone.summary[0].mean, abs=1e-4)


def test_each_file_is_decoded_once_for_two_kinds_of_input(folder, monkeypatch):
    reads, read = [], ImageReader._read
    monkeypatch.setattr(ImageReader, "_read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr("gradsight.app.analyses.compare.analysis.pictured", lambda record: [])
    app.compare(folder, tiny_model(), other_model(), **QUICK)
    assert len(reads) == 8


def test_classes_are_matched_by_name_and_those_that_one_lacks_are_said(marked):
    new, old = marked_model(classes=["young", "sick"]), marked_model(classes=["well", "sick"])
    found = app.compare(marked, new, old, target="truth", **QUICK)
    assert (found.record.models.only_old, found.record.models.only_new) == (["well"], ["young"])
    accuracies = {each.label: (each.old, each.new) for each in found.classes}
    assert accuracies == {"sick": (1, 1), "well": (1, 0), "young": (0, 1)}
    assert {row.change for row in found.rows if row.truth_label == "well"} == {"broken"}
    assert "The new model lacks 1 of the other's classes: 'well'." in found.record.warnings


def test_images_in_memory_may_have_a_class_that_only_the_old_model_has(marked):
    images = [(path.read_bytes(), path.parent.name) for path in sorted(marked.glob("*/*.png"))]
    found = app.compare(images, marked_model(classes=["well", "sick"]), marked_model(), **QUICK)
    assert len(found.broken) == 6


def test_models_that_share_no_class_are_refused(folder):
    with pytest.raises(app.UserError, match=r"share none.*lists of classes"):
        app.compare(folder, tiny_model(), tiny_model(labels=list("abcd")))


def test_models_of_two_tasks_are_refused(folder):
    with pytest.raises(app.UserError, match=r"classification.*regression"):
        app.compare(folder, tiny_model(), tasks.regressor())


def test_any_order_of_any_classes_is_matched():
    draws, names = np.random.default_rng(0), [f"class_{letter}" for letter in "abcdefghij"]
    for _ in range(50):
        new, old = (draws.permutation(names)[: draws.integers(1, 11)].tolist() for _ in range(2))
        joint = JointClasses.of(Labels(new), Labels(name.upper() for name in old))
        assert [joint.labels[place].lower() for place in joint.of_old] == old
        assert set(joint.only_new) == set(new) - set(old)
        assert {name.lower() for name in joint.only_old} == set(old) - set(new)


def test_classes_of_one_name_are_matched_in_their_order():
    joint = JointClasses.of(
        Labels(["crane", "stork", "crane"]), Labels(["stork", "crane", "crane"])
    )
    assert joint.of_old == [1, 0, 2]


@pytest.mark.parametrize("fault", ["nan", "raises"])
def test_an_image_that_only_the_new_model_fails_on_counts_against_it(marked, fault):
    network = marked_model().network

    def fragile(images):
        is_green = (images[:, 1] - images[:, 0]).mean((1, 2)).sub(0.31).abs() < 0.02
        if fault == "raises" and is_green.any():
            raise RuntimeError("too green")
        return network(images) + torch.where(is_green, torch.nan, 0)[:, None]

    new = tiny_model(Function(fragile), ["sick", "well", "young"], std=0.5, resize="squash")
    found = app.compare(marked, new, marked_model(), **QUICK)
    failed = [image for image in found.record.images if image.new.error]
    assert [image.old.predicted for image in failed] == ["young"] * 6
    assert not found.gate.passed


def test_an_unreadable_file_fails_alone(tmp_path):
    write_all(tmp_path, photos(2) | {"torn.png": b"\x89PNG\r\n\x1a\n"})
    found = app.compare(tmp_path, tiny_model(), other_model(), **QUICK)
    assert [bool(image.old.error) for image in found.record.images] == [False, False, True]


def test_with_no_labels_the_predictions_and_the_findings_are_compared(marked):
    images = [path.read_bytes() for path in sorted(marked.glob("*/*.png"))]
    swap = {"id": "background", "change": {"kind": "swap", "regions": "border"}}
    found = app.compare(images, marked_model(head(knows=0)), marked_model(), findings=swap, **QUICK)
    assert found.accuracy is None
    assert len(found.record.changed) == 6
    assert found.findings[0].old.tested == found.findings[0].new.tested == 18


def test_the_maps_disagree_most_where_only_one_model_looks_at_the_mark(marked):
    new, old = marked_model(), marked_model(head(obeys=16, knows=0))
    found = app.compare(marked, new, old, methods=["occlusion"], benchmarks=[], params=OCCLUSION)
    ranked = sorted(found.record.images, key=lambda image: -(image.map_distance or 0))
    assert {image.truths[0] for image in ranked[:6]} == {"sick"}


def spot(region, side, centre):
    """A map of a round spot at this place on the photo."""
    steps = (torch.arange(side) + 0.5) / side
    x, y = region.left + steps * region.width, region.top + steps[:, None] * region.height
    values = torch.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / 200)
    return SmallMap.of(values[None], Frame(region, (300, 200), (side, side)), signed=False)


def test_maps_are_compared_on_the_photo_and_not_on_their_own_grids():
    whole, crop = Region(0, 0, 300, 200), Region(70, 20, 160, 160)
    assert disagreement(spot(whole, 224, (110, 60)), spot(crop, 48, (110, 60))) < 0.05
    assert disagreement(spot(whole, 224, (110, 60)), spot(crop, 48, (190, 140))) > 0.99
    mirrored = Region(230, 20, -160, 160)
    assert disagreement(spot(whole, 224, (110, 60)), spot(mirrored, 48, (110, 60))) < 0.05


def test_a_regressions_outputs_are_compared(folder):
    old, new = tasks.regressor(), tasks.regressor(offset=2.0)
    found = app.compare(folder, new, old, target="depth", **QUICK)
    assert {each.name: each.difference for each in found.record.outputs} == pytest.approx(
        {"age": 2, "depth": 2}, abs=1e-3
    )
    assert found.accuracy is None


def test_a_detector_that_finds_nothing_still_has_an_answer():
    images = [tasks.scene(0), tasks.patches(((250, 0, 0), (0, 0, 20, 22)))]
    tight = tasks.detector(size=(32, 32), resize="crop", crop_fraction=0.6)
    image = app.compare(images, tight, tasks.detector(), **QUICK).record.images[1]
    assert (image.old.predicted, image.new.predicted) == ("red", "nothing")


@pytest.mark.parametrize(
    ("task", "network", "others"),
    [("detection", tasks.Blobs, []), ("segmentation", tasks.Channels, ["background"])],
)
def test_a_small_object_under_another_name_is_a_lost_class(task, network, others):
    images = [tasks.patches(((250, 0, 0), (n, 0, n + 2, 2)), size=(32, 32)) for n in range(8)]
    old, new = (
        Model(
            network(),
            [*others, *names],
            input=InputSpec(32, resize="squash", **tasks.RAW),
            task=task,
        )
        for names in (["red", "green", "blue"], ["green", "red", "blue"])
    )
    found = app.compare(images, new, old, **QUICK)
    assert found.summary.startswith("The class 'red' is mostly missed")


@pytest.mark.parametrize("changed", [None, "new", "old"])
def test_a_run_resumes_only_with_both_of_its_models(marked, tmp_path, monkeypatch, changed):
    measured, results = [], ModelSide.results

    def until_the_ninth(side, cases):
        if len(measured) == 16:
            measured.append(None)
            raise KeyboardInterrupt
        measured.extend(cases)
        return results(side, cases)

    monkeypatch.setattr(ModelSide, "results", until_the_ninth)
    models = {"new": marked_model(), "old": marked_model(head(obeys=1))}
    with pytest.raises(KeyboardInterrupt):
        app.compare(marked, *models.values(), out=tmp_path, **QUICK)
    models |= {changed: marked_model(head(obeys=2))} if changed else {}
    app.compare(marked, *models.values(), out=tmp_path, **QUICK)
    assert len(measured[17:]) == 2 * (18 if changed else 10)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"forbid": "c0-1"}, "as findings"),
        ({"forbid": "c9", "findings": {"id": "change", "change": {}}}, "c9 is not among"),
        ({"min": {"acuracy": 0.9}}, "acuracy"),
        ({"target": "well"}, "old model has no 'well'"),
    ],
)
def test_a_request_that_could_not_be_answered_is_refused(marked, asked, message):
    with pytest.raises(app.UserError, match=message):
        app.compare(marked, marked_model(), marked_model(classes=["sick", "young"]), **asked)


def test_a_class_is_matched_by_its_alias():
    new, old = (
        Labels(["tench", "goldfish"], [["Tinca tinca"], []]),
        Labels(["goldfish", "Tinca tinca"]),
    )
    assert JointClasses.of(new, old).of_old == [1, 0]


def test_another_runs_stage_can_have_a_comparison_made(marked, tmp_path):
    found, steps = [], []

    class Judging(Accuracy):
        stages = ("judge",)

        def run_stage(self, stage, run):
            new = build_served(marked_model(head(knows=0)), self.served.settings)
            found.append(compare_within(run, new, self.served, run.items, **QUICK))
            return StageOutput({})

    served = build_served(marked_model(), Settings())
    items, _ = served.annotated(list_folder(marked, max_images=100), Annotations())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ANALYSES._entries, "judging", replace(ANALYSES["accuracy"], cls=Judging))
        with run_locally(Judging(served, {}), items, on_progress=steps.append):
            pass
    assert len(found[0].broken) == 6
    shown = [each.stages.step for each in steps if each.stages.step]
    assert ("comparison", 18) in [(step.about, step.total) for step in shown]
