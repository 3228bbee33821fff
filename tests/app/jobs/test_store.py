import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from gradsight.app.jobs import versions
from gradsight.app.jobs.store import Store
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import RunOutcome
from gradsight.app.runs.spans import cut, gaps
from support.jobs import ROUTE, finished, photos, post, rows
from support.networks import tiny_cnn
from support.service import photo, tiny_model, wait_for

FORMATS = Path(__file__).with_name("formats")
spans = st.builds(range, st.integers(0, 60), st.integers(0, 60)).filter(len)


@pytest.fixture
def data(tmp_path):
    """Format 1. Oldest first, its evaluations are succeeded, cancelled and half done."""
    return shutil.copytree(FORMATS / "1", tmp_path / "data")


@pytest.fixture
def model():
    network = tiny_cnn()
    network.load_state_dict(load_file(FORMATS / "weights.safetensors"))
    return tiny_model(network)


def test_the_present_format_has_a_fixture():
    assert (FORMATS / f"{versions.VERSION}.tar.gz").is_file()


def test_format_1_opens_and_its_unfinished_evaluation_continues(data, model, serve):
    client = serve(model)
    half, cancelled, whole = (f"{ROUTE}/{e['id']}" for e in client.get(ROUTE).json()["evaluations"])
    assert client.get(cancelled).json()["status"] == "cancelled"
    assert [(s["count"], s["failed"]) for s in finished(client, whole)["summary"]] == [(3, 1)] * 2
    finished(client, half)
    for new, old in zip(rows(client, half), rows(client, whole), strict=True):
        assert (new["name"], new["truth"]) == (old["name"], old["truth"])
        assert new["score"] == pytest.approx(old["score"], abs=0.005)


def test_format_2_opens_and_its_unfinished_evaluation_continues(tmp_path, model, serve):
    with tarfile.open(FORMATS / "2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    client = serve(model)
    half, whole = (f"{ROUTE}/{e['id']}" for e in client.get(ROUTE).json()["evaluations"])
    assert [finished(client, url)["name"] for url in (half, whole)] == ["cut off", "whole"]
    new, old = (client.get(f"{url}/audit.json").json()["verdicts"] for url in (half, whole))
    gains = [verdicts["gradient"]["scores"]["relevance_gain"]["mean"] for verdicts in (new, old)]
    assert gains[0] == pytest.approx(gains[1], abs=1e-4)


def test_migrations_run_in_order_and_once(data, monkeypatch):
    ran = []
    monkeypatch.setattr(versions, "VERSION", 3)
    monkeypatch.setattr(versions, "MIGRATIONS", {n: lambda _, n=n: ran.append(n) for n in (1, 2)})
    assert Store(data).ids() == Store(data).ids() != []
    assert (ran, json.loads((data / "format.json").read_text())["version"]) == ([1, 2], 3)


def test_a_newer_format_is_refused_and_left_alone(data, serve):
    (data / "format.json").write_text('{"version": 99, "id": "0"}')
    before, client = sorted(data.rglob("*")), serve(retention_days=1e-9)
    for answer in (client.get(ROUTE), post(client, photos(1))):
        assert (answer.status_code, "upgrade Gradsight" in answer.text) == (503, True)
    assert client.post("/v1/predict", files={"image": photo()}).status_code == 200
    assert sorted(data.rglob("*")) == before


def test_retention_removes_only_what_has_ended_long_enough_ago(data, serve):
    store = Store(data)
    unfinished, *ended = store.ids()
    for evaluation in ended:
        outcome = RunOutcome(status="cancelled", at="2020-01-01T00:00:00Z")
        record = store.folder(evaluation).record.model_copy(update={"created_at": outcome.at})
        (store.folder(evaluation).path / "evaluation.json").write_text(record.model_dump_json())
        (store.folder(evaluation).path / "outcome.json").write_text(outcome.model_dump_json())
    for days in (None, 100_000):
        store.tidy(days)
        assert len(store.ids()) == 3
    serve(tiny_model(crop_fraction=1.0), retention_days=1)
    wait_for(lambda: store.ids() == [unfinished])


def test_only_uploads_that_went_silent_are_cleared(tmp_path):
    store = Store(tmp_path)
    with store.draft() as live, store.draft() as dead:
        for path in (dead.images, dead.path):
            os.utime(path, (0, 0))
        store.tidy(None)
        assert (live.path.exists(), dead.path.exists()) == (True, False)


def test_images_that_were_measured_twice_are_read_once(data):
    store = Store(data)
    folder = store.folder(store.ids()[0])  # It has two rows an image.
    for path in folder.path.glob("rows/*"):
        path.unlink()
    for span in (range(3, 6), range(4), range(1, 2), range(8, 9), range(3, 5)):
        folder.save_chunk(span, [json.dumps([n, m]) for n in span for m in "ab"], [])
    expected = [[n, m] for n in (0, 1, 2, 3, 4, 5, 8) for m in "ab"]
    assert list(map(json.loads, folder.rows())) == expected


def test_the_first_outcome_stands(tmp_path):
    folder = RunFolder(tmp_path)
    first = folder.end(RunOutcome(status="cancelled"))
    assert folder.end(RunOutcome(status="succeeded")) == first == folder.outcome()


@settings(deadline=None)
@given(st.lists(spans, max_size=5), spans, st.integers(1, 20))
def test_sharing_out_reaches_each_missing_image_once(done, whole, size):
    measured, queue = [], [whole]
    while queue:
        parts = cut(gaps(done, queue.pop()), size)
        assert all(len(chunk) <= 1.5 * size for chunk in parts[:1])
        measured += [position for chunk in parts[:1] for position in chunk]
        queue += parts[1:]
    assert sorted(measured) == [n for n in whole if not any(n in span for span in done)]
