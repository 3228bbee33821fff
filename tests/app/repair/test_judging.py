"""Good and bad repairs whose weights are set by hand, judged on few images."""

import pytest
from PIL import Image

from gradsight import app
from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.app.analyses.repair.judging import checks_of, grown_findings
from support.marked import head, marked_model, write_marked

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
