"""What e95b2d3 stored opens whole: each analysis, a job that `kill -9` cut off, and a discovery."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from gradsight.app import create_app
from gradsight.app.cli import main
from gradsight.app.runs.loop import Run
from support.jobs import ROUTE, finished, rows, submit
from support.stored import assert_extends, assert_holds

ENDED = ["scores", "maps", "audit", "quick", "discovery"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The server's answers. The walkthrough's project and the data are in the working directory."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("e95b2d3") / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GRADSIGHT_PRECISION", "exact")
        answers = json.loads(Path("answers.json").read_text())
        results = ("audit.json", "discovery.json", "report.html", "cues.csv", "maps.zip")
        paths = [path for name in results for path in Path("data/evaluations").glob(f"*/{name}")]
        answers["files"] = {f"{ROUTE}/{p.parent.name}/{p.name}": p.read_bytes() for p in paths}
        yield answers


@pytest.fixture(scope="module")
def client(recorded):
    with TestClient(create_app("first.toml", data_dir="data")) as client:
        yield client


@pytest.mark.parametrize("name", ENDED)
def test_an_ended_evaluation_answers_as_it_did(client, recorded, name):
    url, then = recorded["urls"][name], recorded["ended"][name]
    identity = client.get("/v1/models/first").json()["identity"]
    assert_holds(client.get(url).json(), then["status"] | {"identity": identity})
    assert_holds(rows(client, url), then["rows"])
    assert_extends(client.get(f"{url}/results.csv").text, then["results.csv"])
    assert_holds(client.get(f"{url}/images").json(), then["images"])
    assert client.get(f"{url}/images/0").content == min(Path().glob("photos/*/*")).read_bytes()
    method = [*then["status"]["methods"], "auto"][0]
    assert client.get(f"{url}/images/0/thumbnail?method={method}").is_success


def test_the_files_of_results_are_unchanged(client, recorded):
    assert len(recorded["files"]) == 8
    for url, content in recorded["files"].items():
        assert client.get(url).content == content


def test_the_job_that_was_cut_off_finishes_with_the_method_it_began_with(client, recorded):
    assert finished(client, recorded["urls"]["cut"])["methods"] == ["gradient"]
    found, uncut = rows(client, recorded["urls"]["cut"]), recorded["ended"]["uncut"]["rows"]
    assert [row["name"] for row in found] == [row["name"] for row in uncut]
    assert [row["score"] for row in found] == pytest.approx([r["score"] for r in uncut], abs=1e-4)


def test_its_images_and_labels_can_be_used_again(client, recorded):
    source = recorded["urls"]["scores"].rpartition("/")[2]
    finished(client, url := submit(client, {}, source=source, analysis="accuracy"))
    assert [row["truth_label"] for row in rows(client, url)][:4] == [
        "cat",
        "cat",
        "coffee",
        "coffee",
    ]


def test_its_discovery_shows_its_cues(client, recorded):
    url = recorded["urls"]["discovery"]
    assert client.get(f"{url}/cues").json()["cues"][0]["id"] == "c0-1"
    assert client.get(f"{url}/images?cue=c0-1").json()["total"] == 51


@pytest.mark.parametrize(("model", "code"), [("first", 3), ("second", 0)])
def test_its_discovery_is_rechecked_and_gated(recorded, capsys, model, code):
    line = f"discover photos --model {model}.toml --recheck first/discovery.json --forbid c0-1"
    assert main([*line.split(), "--out", f"rechecked-{model}"]) == code, capsys.readouterr()
    earlier = json.loads(Path("first/discovery.json").read_text())["cues"][0]
    sticker = json.loads(Path(f"rechecked-{model}/discovery.json").read_text())["recheck"][0]
    assert sticker["id"] == "c0-1"
    assert sticker["before"]["paste"]["effect"] == pytest.approx(earlier["paste"]["effect"])


@pytest.mark.parametrize("name", ["audit", "quick"])
def test_its_audit_replays(recorded, capsys, name):
    folder = Path("data/evaluations", recorded["urls"][name].rpartition("/")[2])
    images = shutil.copytree(folder / "images", f"images-{name}")
    (Path(images) / "000004").rename(Path(images) / "bad.png")
    line = ["audit", images, "--replay", folder / "audit.json", "--model", "first.toml"]
    assert main([*map(str, line), "--out", f"replayed-{name}"]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    ("line", "table", "images"),
    [
        ("evaluate photos --benchmarks relevance_gain --out evaluate", "results.csv", 120),
        ("explain photos/cat --out explain", "index.csv", 60),
    ],
)
def test_its_unfinished_command_resumes_with_the_method_it_began_with(
    recorded, monkeypatch, line, table, images
):
    out = Path(line.split()[-1])
    with tarfile.open(Path(__file__).with_name("e95b2d3") / "unfinished.tar.xz") as archive:
        archive.extractall(
            members=[m for m in archive if m.name.startswith(out.name)], filter="data"
        )
    starts, measure = [], Run.measure

    def noting(run, span):
        starts.append(span.start)
        measure(run, span)

    monkeypatch.setattr(Run, "measure", noting)
    assert main([*line.split(), "--model", "first.toml"]) == 0
    assert starts[0] > 0
    with (out / table).open(encoding="utf-8-sig") as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["gradient"] * images
    assert not list(out.glob(".unfinished-*"))
