"""Good and bad repairs whose weights are set by hand, judged on few images."""

from types import SimpleNamespace

import pytest
from PIL import Image

from gradsight import app
from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.app.analyses.repair.judging import checks_of, grown_findings
from gradsight.app.analyses.repair.report import growth_warning, summary_of
from gradsight.models import Model
from support.marked import CLASSES, Marked, head, marked_model, write_marked

pytestmark = pytest.mark.slow


def mark(name, colour, favours):
    patch = Patch.of(Image.new("RGB", (12, 12), colour))
    return {"id": name, "change": Paste(patches=[patch], favours=favours).stored()}


FINDINGS = {"cues": [mark("red", "red", "sick"), mark("white", "white", "well")]}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("photos"), each=6)


def compared(photos, new, old):
    models = marked_model(head(**new)), marked_model(head(**old))
    asked = {"methods": ["gradient"], "benchmarks": [], "findings": FINDINGS, "forbid": ["red"]}
    return app.compare(photos, *models, **asked).record


def verdicts(comparison):
    return {check.name: check.verdict for check in checks_of(comparison)}


def test_a_good_repair_is_kept_though_the_images_are_too_few_for_the_gate(photos):
    comparison = compared(photos, {}, {"obeys": 20})
    assert not comparison.gate.passed
    assert verdicts(comparison) == {"remove red": "pass", "accuracy": "inconclusive"}
    assert grown_findings(comparison) == []


@pytest.mark.parametrize(
    ("new", "old", "failure"),
    [
        ({"obeys": 19}, {"obeys": 20}, "remove red"),
        ({"obeys": 40}, {"obeys": 20}, "remove red"),
        ({"knows": 0}, {"obeys": 20}, "accuracy:sick"),
        ({}, {}, "need"),
    ],
)
def test_a_bad_or_a_needless_repair_fails(photos, new, old, failure):
    assert verdicts(compared(photos, new, old))[failure] == "fail"


def test_a_shortcut_that_took_the_others_place_is_named(photos):
    comparison = compared(photos, {"obeys_white": 20}, {"obeys": 20})
    assert [each.id for each in grown_findings(comparison)] == ["white"]

    # Where the classes offset each other, the mean effect can fall while each class's grows.
    [white] = grown = grown_findings(comparison)
    white.old.share, white.new.share, white.difference = -0.26, -0.24, 0.4
    old_flips, white.old.flips = white.old.flips, white.new.flips
    assert "white, whose effect grows by 40% of the gap" in growth_warning(grown)

    white.change, white.old.flips = "unclear", old_flips
    summary = summary_of(SimpleNamespace(layers="last_layer"), [], comparison)
    assert summary.endswith("last layer. More images now flip under white.")


def test_a_cue_that_is_far_weaker_but_still_decides_the_answers_fails(photos):
    comparison = compared(photos, {"obeys": 14, "knows": 40}, {"obeys": 200})
    (red,) = (each for each in comparison.findings if each.id == "red")
    assert red.change == "reduced"
    assert red.new.flips == red.old.flips
    assert verdicts(comparison)["remove red"] == "fail"


def test_a_multi_label_model_that_ranks_well_but_finds_nothing_fails(photos):
    def sigmoid(weights, bias):
        weights[:, -1] += bias
        model = marked_model(weights)
        return Model(Marked(weights), CLASSES, input=model.input, activation="sigmoid")

    asked = {"methods": ["gradient"], "benchmarks": [], "findings": FINDINGS, "forbid": ["red"]}
    old = sigmoid(head(obeys=20), -2)
    good, mute = (app.compare(photos, sigmoid(head(), b), old, **asked).record for b in (-2, -30))
    assert "fail" not in verdicts(good).values()
    assert mute.accuracy.new == 1
    assert verdicts(mute)["label:young"] == "fail"
