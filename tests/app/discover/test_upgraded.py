"""A discovery that an earlier release left unfinished had fewer stages, and other stage files."""

import tarfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from gradsight.app import create_app
from support import ROOT
from support.jobs import ROUTE, finished


@pytest.mark.slow
def test_its_stages_start_again(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/promises/e95b2d3/stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    (run,) = (file.parent for file in Path("data/evaluations").glob("*/discovery.json"))
    for file in (run / "outcome.json", run / "stages/report.json", *Path("data").glob("queue.*")):
        file.unlink()
    with TestClient(create_app("first.toml", data_dir="data")) as client:
        finished(client, url := f"{ROUTE}/{run.name}")
        found = client.get(f"{url}/discovery.json").json()
    assert found["headline"] == found["cues"][0]["sentence"]
    assert found["background"]["tested"] > 0
