"""A network that raises on red, gives NaN on green and ends its process on blue."""

import json
import subprocess

import pytest
from PIL import Image

from gradsight import app
from gradsight.app.cli import main
from support.jobs import assert_undisturbed, csv_rows, finished, photos, rows, submit, write_all
from support.service import GRADSIGHT, encoded, running_server, tiny_manifest

FAULTY = """
import os
import torch

class Faulty(nn.Sequential):
    def forward(self, x):
        means = x.detach().mean((2, 3))
        red, green, blue = ((means[:, c] > 1.8) & (means.sum(1) < -1.6) for c in range(3))
        if red.any():
            raise RuntimeError("a <b>red</b> image")
        if blue.any():
            os._exit(9)
        return super().forward(x) * torch.where(green, torch.nan, 1.0)[:, None]

def faulty():
    return Faulty(*build())
"""
GOOD = photos(16)
COLOURS = {"0003 red.png": "#f00", "0009 green.png": "#0f0"}
ERRORS = {"0003 red.png": "a <b>red</b> image", "0009 green.png": "not finite"}
IMAGES = dict(
    sorted((GOOD | {n: encoded(Image.new("RGB", (40, 40), c)) for n, c in COLOURS.items()}).items())
)
AUDIT = {"methods": ["gradient"], "benchmarks": []}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    manifest = tiny_manifest(tmp_path_factory.mktemp("faulty"))
    with manifest.with_name("net.py").open("a") as file:
        file.write(FAULTY)
    manifest.write_text(manifest.read_text().replace("net.py:build", "net.py:faulty"))
    return str(manifest)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_all(tmp_path_factory.mktemp("photos"), IMAGES))


@pytest.fixture(scope="module")
def service(model):
    with running_server(model, "--precision", "exact") as client:
        yield client


@pytest.fixture(scope="module")
def clean_audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return app.audit(write_all(folder / "photos", GOOD), tiny_manifest(folder), **AUDIT).record


@pytest.fixture(params=["here", "on a server"])
def where(request, model):
    if request.param == "here":
        return ["--model", model]
    return ["--server", str(request.getfixturevalue("service").base_url)]


def assert_only_the_faulty_failed(found):
    failed = {row["name"]: row["error"] for row in found if row["name"] in ERRORS}
    assert all(ERRORS[name] in failed[name] for name in ERRORS)
    assert_undisturbed([row for row in found if row["name"] not in ERRORS], GOOD)


def assert_only_the_faulty_are_excluded(record, clean):
    excluded = {image["name"]: image["excluded"] for image in record["images"] if image["excluded"]}
    assert excluded.keys() == ERRORS.keys()
    assert all(ERRORS[name] in excluded[name] for name in ERRORS)
    for name, finding in clean.verdicts.items():
        gain = record["verdicts"][name]["scores"]["relevance_gain"]
        assert gain["mean"] == pytest.approx(finding.scores["relevance_gain"].mean, abs=1e-4)


def test_evaluate_in_python(model, folder):
    assert_only_the_faulty_failed([dict(row) for row in app.evaluate(folder, model).rows])


def test_audit_in_python(model, folder, clean_audit):
    audit = app.audit(folder, model, **AUDIT)
    assert_only_the_faulty_are_excluded(audit.record.model_dump(), clean_audit)
    assert "a &lt;b&gt;red&lt;/b&gt; image" in audit.html


def test_the_evaluate_command(where, folder, tmp_path):
    assert main(["evaluate", folder, *where, "--out", str(tmp_path)]) == 0
    assert_only_the_faulty_failed(csv_rows(tmp_path))


@pytest.mark.parametrize("command", ["evaluate", "explain"])
@pytest.mark.parametrize("debug", ["", "1"])
def test_a_traceback_is_only_for_debugging(
    command, debug, model, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("GRADSIGHT_DEBUG", debug)
    main([command, folder, "--model", model, "--out", str(tmp_path)])
    err = capsys.readouterr().err
    assert ("Traceback" in err) == bool(debug)
    assert err.count("RuntimeError: a <b>red</b> image") == 1


def test_the_audit_command(where, folder, tmp_path, clean_audit):
    flags = ["--methods", "gradient", "--benchmarks", "", "--out", str(tmp_path)]
    assert main(["audit", folder, *where, *flags]) == 0
    assert_only_the_faulty_are_excluded(
        json.loads((tmp_path / "audit.json").read_text()), clean_audit
    )
    assert clean_audit.summary in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_explain_command(where, folder, tmp_path, capsys):
    assert main(["explain", folder, *where, "--npy", "--out", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "gradsight: 0003 red.png" in err
    assert "gradsight: 0009 green.png: The model's output for this image is not finite." in err
    assert "green" not in out
    assert list(tmp_path.glob("*green*")) == []
    assert all((tmp_path / name.replace(".png", ".auto.npy")).exists() for name in GOOD)


def test_the_check_command(where, folder, tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{n},dog\n" for n in IMAGES))
    model = where[1:] if where[0] == "--model" else ["tiny", *where]
    assert (
        main(["check", model[0], folder, *model[1:], "--labels", str(tmp_path / "labels.csv")]) == 0
    )
    assert "top-5 16/16, 2 unreadable or failed" in capsys.readouterr().out


def test_a_job_and_the_robustness_route_give_one_summary(service):
    url = submit(service, IMAGES)
    (summary,) = finished(service, url)["summary"]
    assert_only_the_faulty_failed(rows(service, url))
    answer = service.post("/v1/robustness", files=[("images", i) for i in IMAGES.items()]).json()
    named = {"method": "auto", "benchmark": "robustness"}
    assert_only_the_faulty_failed([result | named for result in answer["results"]])
    theirs = answer["summary"]
    assert theirs["count"] == 18
    assert theirs["scored"] == summary["count"]
    assert theirs["failed"] == 2
    assert theirs["ci95"] == pytest.approx(summary["ci95"], abs=1e-4)
    assert service.get("/readyz").is_success


def test_a_local_audit_gets_past_an_image_that_ends_its_process(model, tmp_path, clean_audit):
    images = IMAGES | {"0012 blue.png": encoded(Image.new("RGB", (40, 40), "#00f"))}
    line = ["audit", str(write_all(tmp_path / "photos", images)), "--model", model]
    line += ["--methods", "gradient", "--benchmarks", "", "--out", str(tmp_path)]
    assert [
        subprocess.run([*GRADSIGHT, *line], capture_output=True).returncode for _ in range(4)
    ] == [9, 9, 9, 0]
    record = json.loads((tmp_path / "audit.json").read_text())
    (blue,) = (image for image in record["images"] if "blue" in image["name"])
    assert "The process died" in blue["excluded"]
    record["images"].remove(blue)
    assert_only_the_faulty_are_excluded(record, clean_audit)
