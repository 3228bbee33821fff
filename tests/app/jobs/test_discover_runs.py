"""A discovery gives the same findings by every way in, and after a kill."""

import json

import pytest

from gradsight import app
from gradsight.app.cli import main
from gradsight.models import Model
from support.jobs import finished, killed_at, photos, submit, write_all
from support.pets import planted_project
from support.rigged import GATE
from support.service import running_server, tiny_model

FINDINGS = ("summary", "errors", "cues", "probes")


def assert_same(actual, expected):
    """The last digit of a figure depends on how the images were batched."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = ([each[key] for key in expected] for each in (actual, expected))
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == pytest.approx(expected, abs=0.003)


def findings(document):
    for cue in document["cues"]:
        cue["images"].sort(key=lambda image: image["name"])
    return {key: document[key] for key in FINDINGS}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = planted_project(tmp_path_factory.getbasetemp())
    images = {
        str(file.relative_to(folder / "photos")): file.read_bytes()
        for file in sorted(folder.glob("photos/*/0[0-5]*"))
    }
    images["coffee/051.png"] += GATE
    gated = write_all(tmp_path_factory.mktemp("photos"), images)
    expected = app.discover(gated, folder / "first.toml", seed=3).to_dict()
    assert expected["cues"][0]["verdict"] == "relied_on"
    return folder / "first.toml", gated, images, findings(expected)


def test_on_two_workers(project, workers, serve, gate):
    manifest, _, images, expected = project
    gate.open()
    client = serve(str(manifest), embedded_worker=False)
    workers(2, str(manifest))
    url = submit(client, images, analysis="discover", seed=3)
    assert finished(client, url)["files"] == ["discovery.json", "report.html", "cues.csv"]
    assert_same(findings(client.get(f"{url}/discovery.json").json()), expected)
    assert expected["summary"] in client.get(f"{url}/report.html").text


def test_after_a_kill_and_then_rechecked_on_a_server(project, gate, tmp_path):
    manifest, folder, _, expected = project
    line = ["discover", str(folder), "--seed", "3", "--out"]
    here = [*line, str(tmp_path / "here"), "--model", str(manifest)]
    killed_at(gate, here)
    assert main(here) == 0
    assert_same(findings(json.loads((tmp_path / "here/discovery.json").read_text())), expected)

    recheck = ["--recheck", str(tmp_path / "here/discovery.json"), "--forbid", "c0-1"]
    with running_server(manifest) as client:
        there = [*line, str(tmp_path / "there"), "--server", str(client.base_url)]
        assert main([*there, *recheck]) == 3
    document = json.loads((tmp_path / "there/discovery.json").read_text())
    (reason,) = document["gate"]["reasons"]
    assert reason.startswith("c0-1 is forbidden, but is still relied on.")
    again = findings(document)
    assert "There is no change" in again["summary"]
    assert_same(again | {"summary": expected["summary"]}, expected)


def test_a_class_with_a_comma_and_a_large_earlier_file_arrive_whole(serve):
    tiny = tiny_model()
    labels = ["red", "red, ripe", *map(str, range(len(tiny.labels) - 2))]
    client = serve(Model(tiny.network, labels, input=tiny.input))
    earlier = {"format_version": 1, "cues": [], "images": [], "summary": "long " * 300_000}
    fields = {"only": '["red, ripe"]', "recheck": json.dumps(earlier)}
    url = submit(client, photos(2), analysis="discover", **fields)
    finished(client, url)
    assert client.get(f"{url}/discovery.json").json()["plan"]["only"] == ["red, ripe"]
