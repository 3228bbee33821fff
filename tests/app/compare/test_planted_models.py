"""`compare` on models whose use of a planted mark is known, in a folder that found nothing."""

import copy
import json

import pytest
import torch

from gradsight import app
from gradsight.app.runs import local
from gradsight.app.service.served import ServedModel
from support.marked import head, marked_model, write_marked

pytestmark = pytest.mark.slow
QUICK = {"benchmarks": [], "methods": ["gradient"]}
OLD = head(obeys=16, knows=0)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("held-out"), each=40, seed=1)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("found"))


@pytest.fixture(scope="module")
def discovery(searched):
    found = app.discover(searched, marked_model(OLD), only="sick")
    assert found.cues[0].verdict == "relied_on"
    return found


@pytest.fixture(scope="module")
def mark(discovery):
    return {"id": discovery.cues[0].id, "change": discovery.cues[0].change}


@pytest.fixture
def judged(held_out, mark):
    def judge(model, **more):
        asked = QUICK | {"findings": mark, "forbid": [mark["id"]]} | more
        return app.compare(held_out, model, marked_model(OLD), **asked)

    return judge


def test_the_clean_twin_passes(judged):
    found = judged(marked_model())
    assert found.gate.passed, found.gate.reasons
    assert found.findings[0].change == "gone"
    assert found.findings[0].old.verdict == "relied_on"


def test_the_twin_passes_with_its_classes_in_another_order_and_another_input(judged):
    found = judged(marked_model(classes=["young", "sick", "well"], size=(48, 48)))
    assert found.gate.passed, found.gate.reasons
    assert found.findings[0].change == "gone"


@pytest.mark.parametrize(
    ("weights", "change"),
    [
        (OLD + 0.2 * torch.randn(3, 5, generator=torch.Generator().manual_seed(0)), "unchanged"),
        (head(obeys=3), "reduced"),
        (head(obeys=16), None),
    ],
    ids=["a new seed", "a partial fix", "knows the class but obeys the mark"],
)
def test_a_model_that_still_obeys_the_mark_is_stopped(judged, mark, weights, change):
    found = judged(marked_model(weights))
    assert found.accuracy.new == 1
    assert not found.gate.passed
    assert mark["id"] in " ".join(found.gate.reasons)
    assert found.findings[0].new.verdict == "relied_on"
    assert change in (None, found.findings[0].change)


@pytest.mark.parametrize(("obeys", "passes"), [(0.7, True), (2, False)], ids=["a trace", "more"])
def test_a_recheck_decides_as_a_comparison_does(judged, searched, discovery, mark, obeys, passes):
    model = marked_model(head(obeys=obeys))
    again = app.discover(searched, model, only="sick", recheck=discovery, forbid=[mark["id"]])
    assert again.gate.passed == passes, again.gate.reasons
    assert judged(model).gate.passed == passes


def test_a_negated_head_is_stopped(judged):
    found = judged(marked_model(-head()))
    assert found.accuracy.new == 0
    assert not found.gate.passed


def never_young():
    weights = head()
    weights[2] = 0
    return marked_model(weights)


@pytest.mark.parametrize("make", [never_young, lambda: marked_model(classes=["sick", "well"])])
def test_a_model_that_lost_one_class_is_stopped(judged, make):
    found = judged(make())
    assert {each.label: each.new for each in found.classes} == {"sick": 1, "well": 1, "young": 0}
    assert {name.partition("/")[0] for name in found.broken} == {"young"}
    assert not found.gate.passed
    assert "young" in " ".join(found.gate.reasons)


def test_a_crop_that_hides_the_mark_does_not_show_that_it_is_gone(judged):
    found = judged(marked_model(head(obeys=16), resize="crop", crop_fraction=0.3))
    assert found.findings[0].change != "gone"
    assert not found.gate.passed


def test_every_finding_has_the_effects_of_two_what_ifs(held_out, discovery):
    models = {"old": marked_model(OLD), "new": marked_model(head(obeys=3), size=(40, 40))}
    found = app.compare(held_out, models["new"], models["old"], findings=discovery, **QUICK)
    stored = [*discovery.cues, discovery.background, *discovery.probes]
    assert {each.id for each in found.findings} == {each.id for each in stored}
    kinds = {discovery.cues[0].id, "background", discovery.probes[0].id}
    for finding in (each for each in found.findings if each.id in kinds):
        for side, model in models.items():
            alone = app.what_if(held_out, model, findings=discovery, finding=finding.id).record
            paired = getattr(finding, side)
            assert paired.effect == pytest.approx(alone.effect, abs=0.002)
            assert (paired.accuracy, paired.flips) == (alone.accuracy, alone.flips)


def test_a_new_cue_takes_no_id_of_a_discovery_when_a_resumed_search_changes_network(
    judged, mark, monkeypatch
):
    def with_another_network(served, *_, **__):
        return ServedModel(served.model, served.settings, copy.deepcopy(served.model.network))

    monkeypatch.setattr(local, "model_for_job", with_another_network)
    weights, names = head(obeys_white=16), ["c0-2", "c1-2"]  # As if from what-ifs of second cues.
    weights[1, 4] = -4
    findings = {"cues": [mark | {"id": name} for name in names]}
    found = judged(marked_model(weights), findings=findings, forbid=[], discover=True)
    cues = [name for name in found.record.new_findings if name.startswith(("c0-", "c1-"))]
    assert min(int(name[3:]) for name in cues) >= 10_000


def test_discover_finds_the_shortcut_that_took_the_cured_ones_place(judged, mark, tmp_path):
    weights = head(obeys_white=16)
    weights[1, 4] = -4
    found = judged(marked_model(weights), discover=True, out=tmp_path)
    assert found.findings[0].change == "gone"
    cues = {cue["id"]: cue for cue in json.loads((tmp_path / "discovery.json").read_text())["cues"]}
    assert mark["id"] not in cues
    assert "well" in {cues[name]["class"] for name in found.record.new_findings if name in cues}
