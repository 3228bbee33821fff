"""What d3217ac stored opens whole: two ended evaluations, and two that `kill -9` cut off."""

import csv
import io
import json
import tarfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from torch import nn

from gradsight.app import create_app
from gradsight.app.cli import main
from gradsight.models import load_model
from support.jobs import ROUTE, finished, post, rows, until
from support.service import photo
from support.stored import assert_extends, assert_holds


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """The server's answers. Its model and its data folder are in the working directory."""
    with tarfile.open(Path(__file__).with_name("d3217ac") / "stored.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_DATA_DIR", "data")
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    return json.loads(Path("answers.json").read_text())


def folder_of(url):
    return Path("data/evaluations", url.rpartition("/")[2])


def stored_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def with_tanh(name):
    model = load_model("tiny.toml", name=name)
    model.network[2] = model.network[5] = nn.Tanh()
    return model


def assert_the_cut_scores_finish(client, recorded):
    finished(client, recorded["urls"]["cut_scores"])
    found, whole = rows(client, recorded["urls"]["cut_scores"]), recorded["rows_of_cut_scores"]
    assert [row["name"] for row in found] == [row["name"] for row in whole]
    assert [r["score"] for r in found] == pytest.approx([r["score"] for r in whole], abs=1e-4)


def test_ended_evaluations_answer_as_they_did(recorded):
    with TestClient(create_app("tiny.toml")) as client:
        assert len(client.get(ROUTE).json()["evaluations"]) == 4
        identity = client.get("/v1/models/tiny").json()["identity"]
        for name, then in recorded["ended"].items():
            url = recorded["urls"][name]
            assert_holds(client.get(url).json(), then["status"] | {"identity": identity})
            assert_extends(client.get(f"{url}/results.csv").text, then["results.csv"])
            assert client.get(f"{url}/images/1").content == photo(1, (18, 12))
        for file in ("audit.json", "report.html"):
            url = recorded["urls"]["audit"]
            assert client.get(f"{url}/{file}").content == (folder_of(url) / file).read_bytes()
        (folder_of(url) / "report.html").write_text("<!doctype html><p>cut")
        assert client.get(f"{url}/report.html").status_code == 409


def test_an_ended_evaluation_is_a_gallery(recorded):
    """Its rows name neither the true nor the predicted class."""
    url = recorded["urls"]["scores"]
    table = csv.DictReader(io.StringIO(recorded["ended"]["scores"]["results.csv"]))
    stored = [
        row for row in table if (row["method"], row["benchmark"]) == ("gradcam", "sparseness")
    ]
    stored.sort(key=lambda row: float(row["score"] or "inf"))
    with TestClient(create_app("tiny.toml")) as client:
        query = {"method": "gradcam", "benchmark": "sparseness", "sort": "score"}
        images = client.get(f"{url}/images", params=query).json()["images"]
        assert [image["name"] for image in images] == [row["name"] for row in stored]
        labelled = {i["name"]: i["truth_label"] for i in images if i["truth_label"]}
        assert labelled == {"00.png": "dog", "01.png": "cat"}
        assert client.get(f"{url}/confusion").json()["compared"] == 2
        for name in ("scores", "audit"):
            thumbnail = f"{recorded['urls'][name]}/images/1/thumbnail"
            assert client.get(thumbnail).is_success
            assert client.get(thumbnail, params={"method": "gradient"}).is_success


def test_the_jobs_that_were_cut_off_finish_and_keep_their_rows(recorded):
    before = {path: stored_rows(path) for path in Path("data/evaluations").glob("*/rows/*")}
    with TestClient(create_app("tiny.toml")) as client:
        assert_the_cut_scores_finish(client, recorded)
        finished(client, recorded["urls"]["cut_audit"])
        cut, whole = (
            client.get(f"{recorded['urls'][k]}/audit.json").json() for k in ("cut_audit", "audit")
        )
    for name, finding in whole["verdicts"].items():
        gains = (each["scores"]["relevance_gain"] for each in (cut["verdicts"][name], finding))
        assert next(gains)["mean"] == pytest.approx(next(gains)["mean"], abs=1e-4)
    assert_holds({path: stored_rows(path) for path in before}, before)


def test_a_retry_with_its_idempotency_key_is_still_the_same_evaluation(recorded):
    images = {f"{n:02d}.png": photo(n, (18, 12)) for n in range(4)} | {"bad.png": bytes(300)}
    asked = {"methods": "gradient,gradcam", "benchmarks": "robustness,sparseness", "seed": 3}
    with TestClient(create_app("tiny.toml")) as client:
        labels = "file,label\n00.png,dog\n01.png,cat\n"
        answer = post(client, images, key="released", labels=labels, **asked)
    assert answer.headers["Location"] == recorded["urls"]["scores"]


def test_among_models_with_its_weights_a_job_takes_the_one_with_its_name(recorded):
    with TestClient(create_app(with_tanh("first"), "tiny.toml", with_tanh("last"))) as client:
        assert_the_cut_scores_finish(client, recorded)


def test_a_renamed_model_is_taken_only_if_no_other_fits_and_the_status_says_so(recorded):
    url, renamed = recorded["urls"]["cut_scores"], load_model("tiny.toml", name="renamed")
    with TestClient(create_app(with_tanh("other"), renamed)) as client:
        assert "has tiny with" in until(client, url, lambda status: status["waiting"])["waiting"]
    with TestClient(create_app(renamed)) as client:
        assert_the_cut_scores_finish(client, recorded)
        assert "continued on renamed" in client.get(url).json()["warnings"][0]


def test_the_audit_replays(recorded, capsys):
    folder = folder_of(recorded["urls"]["audit"])
    line = ["audit", folder / "images", "--replay", folder / "audit.json", "--model", "tiny.toml"]
    code, (out, err) = main([*map(str, line), "--out", "again"]), capsys.readouterr()
    assert code == 0, out + err
    assert "The audit is reproduced." in out
    with Path("again/results.csv").open(newline="") as now:
        then = io.StringIO(recorded["ended"]["audit"]["results.csv"])
        assert next(now).startswith(next(then).rstrip())


def test_a_setting_that_was_added_since_is_spelled_out(recorded):
    with TestClient(create_app("tiny.toml")) as client:
        status = client.get(recorded["urls"]["audit"]).json()
        audit = client.get(f"{recorded['urls']['audit']}/audit.json").json()
    assert status["params"]["relevance_gain"]["fill"] == "zero"
    assert audit["verdicts"]["gradcam"]["params"] == {"layer": None}
