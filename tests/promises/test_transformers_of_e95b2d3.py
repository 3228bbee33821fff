"""What e95b2d3 stored for transformers models, whose pictures it resized with Pillow."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.runs.loop import Run
from gradsight.app.runs.upgrades.inputs import is_earlier_input
from gradsight.models import InputSpec
from support.jobs import finished, rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("e95b2d3") / "transformers.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GRADSIGHT_PRECISION", "exact")
        yield json.loads(Path("answers.json").read_text())


@pytest.fixture(scope="module")
def client(recorded):
    with TestClient(app.create_app("resnet", data_dir="data")) as client:
        yield client


def scores(table):
    return pytest.approx([float(row["score"]) for row in table], abs=1e-5)


def test_an_ended_evaluations_map_is_drawn(client, recorded):
    drawn = client.get(f"{recorded['uncut']}/images/0/thumbnail?method=gradient")
    now, then = (np.asarray(Image.open(x), float) for x in (io.BytesIO(drawn.content), "map.jpg"))
    assert np.abs(now - then).mean() < 0.1


def test_a_job_that_was_cut_off_finishes_on_the_pixels_that_it_began_with(client, recorded):
    finished(client, recorded["cut"])
    assert [row["score"] for row in rows(client, recorded["cut"])] == scores(recorded["rows"])


def test_new_work_gets_the_processors_own_pixels(client):
    assert client.get("/v1/models/resnet").json()["input"]["resizer"] == "torch"


def test_an_unfinished_command_resumes_on_those_pixels(recorded, monkeypatch):
    starts, measure = [], Run.measure
    monkeypatch.setattr(Run, "measure", lambda *x: (starts.append(x[1].start), measure(*x)))
    assert main(["evaluate", "photos", "--model", "resnet", "--out", "unfinished"]) == 0
    assert starts[0] > 0
    with Path("unfinished/results.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["score"]) for row in csv.DictReader(file)] == scores(recorded["rows"])


@pytest.mark.parametrize("model", [None, "resnet"])
def test_an_audit_replays(recorded, model):
    differences = app.audit("photos", model, replay="audit/audit.json").differences
    assert differences.reproduced, differences


def test_a_saved_vector_is_still_a_reference(recorded):
    found = app.predict("photos/0000.png", "backbone", reference="vector.json")
    assert found[0].value == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("arch", "today", "is_same"),
    [
        (None, {"stride": 32}, True),
        (None, {"resizer": "opencv"}, False),
        (None, {"stride": 32, "mean": 0.1}, False),
        ("transformers:ViT", {"resizer": "torch", "resize": "squash"}, False),
        ("transformers:Yolos", {"transform": "af91", "size": (800, 1120)}, True),
        ("transformers:Yolos", {"transform": "af91", "mean": 0.1}, False),
    ],
)
def test_only_an_earlier_reading_of_the_same_input_counts(arch, today, is_same):
    then = {"size": (800, 1333), "mean": 0.5, "std": 0.5, "resize": "fit"}
    stored, now = InputSpec(**then).stored(), InputSpec(**then | today).stored()
    assert is_earlier_input(stored, now, arch) == is_same
