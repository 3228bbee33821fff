"""A quick audit through each door."""

import json
from pathlib import Path

import pytest

from gradsight import app
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.audit.quick import shuffled
from gradsight.app.analyses.audit.record import UNUSED, AuditRecord
from gradsight.app.analyses.audit.replay import differences
from gradsight.app.cli import main
from gradsight.app.datasets import Item
from gradsight.app.errors import AbandonedError
from gradsight.app.imaging.sources import FileSource
from support.jobs import csv_rows, finished, photos, post, submit, write_all
from support.service import tiny_manifest, tiny_model
from support.tasks import TASKS, scene

# On the tiny network, this method's lead is clearly over 0.001, and the gradient's is close to it.
CLEAR = "guided_backprop"
CLOSE = {"methods": ["gradient", CLEAR], "params": {"verdicts": {"min_lead": 0.001}}}
IMAGES = photos(24)
ORDER = [list(IMAGES)[n] for n in shuffled([Item(name, FileSource(Path())) for name in IMAGES], 0)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("photos"), IMAGES)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def quick(folder, out):
    return app.audit(folder, tiny_model(), quick=True, out=out, **CLOSE)


def judged_on(record, method):
    return [gate.images for gate in record.verdicts[method].gates.values()]


def test_it_measures_only_open_gates_and_gets_the_full_audits_scores(quick, out, folder, tmp_path):
    full = app.audit(folder, tiny_model(), benchmarks=[], out=tmp_path, **CLOSE)
    assert judged_on(quick, CLEAR) == [16] * 3
    assert judged_on(quick, "gradient") == [24, 16, 24]
    for name, finding in full.verdicts.items():
        assert quick.verdicts[name].verdict == finding.verdict
    for row, wanted in zip(csv_rows(out), csv_rows(tmp_path), strict=True):
        is_open = row["method"] != CLEAR and row["benchmark"] != "randomisation"
        if is_open or row["name"] in ORDER[:16]:
            assert float(row["score"]) == pytest.approx(float(wanted["score"]), abs=1e-4)
        else:
            assert row["score"] == ""
            assert row["status"] == "skipped"

    lead, full_lead = (a.verdicts["gradient"].advantage["control_centre"] for a in (quick, full))
    assert lead.ci95[0] < full_lead.ci95[0] < full_lead.ci95[1] < lead.ci95[1]
    assert quick.record.exclusions == []
    assert quick.record.rules.looks == [16, 24]
    assert quick.exhibits.class_means[0].count == 16


def test_the_order_is_shuffled_by_the_seed_however_the_images_are_listed():
    items = [Item(name, FileSource(Path())) for name in reversed(IMAGES)]
    assert [items[n].name for n in shuffled(items, 0)] == ORDER
    assert {name < "0012" for name in ORDER[:8]} == {True, False}
    assert shuffled(items, 0) != shuffled(items, 1)


def test_a_job_makes_up_for_images_that_are_left_out_and_then_stops(serve):
    client = serve()
    images = IMAGES | {ORDER[0]: b"not a picture", ORDER[16]: IMAGES[ORDER[1]]}
    url = submit(client, images, audit="true", quick="true", methods="gradcam")
    status = finished(client, url)
    progress = status["progress"]
    assert progress["done"] == 18
    assert progress["total"] == 24
    assert status["failed_images"] == 1
    assert status["options"]["quick"] is True
    record = AuditRecord.parse(client.get(f"{url}/audit.json").content)
    why = {image.name: image.excluded for image in record.images}
    assert record.counted == 16
    assert why[ORDER[16]] == f"The file is a copy of {ORDER[1]}."
    assert {name for name in why if why[name] == UNUSED} == set(ORDER[18:])
    assert {
        row["name"] for row in map(json.loads, client.get(f"{url}/results.jsonl").iter_lines())
    } == set(ORDER[:18])
    report = " ".join(client.get(f"{url}/report.html").text.split())
    assert "Quick saliency audit of <b>tiny</b> on 16 of 24 images" in report
    assert UNUSED not in report


def test_a_job_gives_what_one_process_gives_and_a_skipped_score_is_no_failure(serve, quick):
    client, asked = serve(), {"methods": f"gradient,{CLEAR}", "params": json.dumps(CLOSE["params"])}
    url = submit(client, dict(reversed(IMAGES.items())), audit="true", quick="true", **asked)
    assert {each["failed"] for each in finished(client, url)["summary"]} == {0}
    record = AuditRecord.parse(client.get(f"{url}/audit.json").content)
    assert differences(quick.record, record).reproduced
    assert judged_on(record, "gradient") == judged_on(quick, "gradient")
    assert client.get(f"{url}/images", params={"only": "failed"}).json()["images"] == []


def test_an_interrupted_round_is_resumed(quick, folder, tmp_path, monkeypatch):
    measured, measure, stop_at = [], AuditAnalysis.measure, [20]

    def counting(self, cases, batch):
        if stop_at and len(measured) >= stop_at[0]:
            raise AbandonedError(stop_at.pop())
        measured.extend(case.item.name for case in cases)
        return measure(self, cases, batch)

    monkeypatch.setattr(AuditAnalysis, "measure", counting)
    with pytest.raises(AbandonedError):
        app.audit(folder, tiny_model(), quick=True, out=tmp_path, **CLOSE)
    resumed = app.audit(folder, tiny_model(), quick=True, out=tmp_path, **CLOSE)
    assert sorted(measured) == sorted(IMAGES)
    assert differences(quick.record, resumed.record).reproduced


def test_the_command_says_what_it_used_and_replays(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_manifest(tmp_path)
    write_all(Path("photos"), IMAGES)
    assert main(["audit", "photos", "--model", "tiny.toml", "--methods", "gradcam", "--quick"]) == 0
    out, err = capsys.readouterr()
    assert "This quick audit used 16 of 24 images." in out
    assert "The other 8 are used only while a verdict is open." in err

    for name in (ORDER[0], ORDER[-1]):
        Path("photos", name).rename(f"photos/renamed-{name}")
    replay = "audit photos --model tiny.toml --replay gradsight-out/audit.json"
    assert main(replay.split()) == 0
    assert "used 16 of 24 images" in capsys.readouterr().out
    assert main([*replay.split(), "--quick"]) != 0
    assert "leave out --quick" in capsys.readouterr().err


def test_it_refuses_what_decides_nothing_and_is_only_for_audits(serve):
    client = serve()
    beside = post(client, photos(1), audit="true", quick="true", benchmarks="robustness")
    assert beside.status_code == 422
    assert "leave out robustness" in beside.json()["detail"]
    assert "quick" in post(client, photos(1), quick="true").json()["detail"]


@pytest.mark.parametrize("readable", [0, 1])
def test_too_few_images_give_no_verdict(tmp_path, readable):
    write_all(tmp_path, {"bad.png": b""} | photos(readable))
    found = app.audit(tmp_path, tiny_model(), methods=["gradient"], quick=True)
    assert f"this one has {readable}" in found.record.summary


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_one(task):
    model, question = TASKS[task]
    found = app.audit([scene(0), scene(1)], model(), methods=["auto"], quick=True, **question)
    assert found.verdicts["auto"].scores["relevance_gain"].count == 2
