"""Evaluations beside each other: which model each gets, who waits, and what the status says."""

import errno
import json
import threading
import time
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from torch import nn

from gradsight.app import create_app
from gradsight.app.jobs import worker, workflow
from gradsight.app.runs import progress
from gradsight.app.runs.folder import RunFolder
from support.jobs import assert_undisturbed, finished, photos, post, rows, submit, until
from support.networks import tiny_cnn
from support.service import tiny_model, wait_for

HOURS = {
    "methods": "smoothgrad",
    "params": json.dumps(
        {"smoothgrad": {"samples": 10_000}, "robustness": {"num_perturbations": 1000}}
    ),
}


def with_tanh(name="tanh"):
    return tiny_model(tiny_cnn(activation=nn.Tanh), name=name)


def in_progress(tmp_path, url):
    return list(tmp_path.glob(f"data/evaluations/{url.rpartition('/')[2]}/attempts/*"))


def test_models_with_equal_weights_each_get_their_own_jobs(serve):
    models = {"tiny": tiny_model(), "tanh": with_tanh()}
    client = serve(*models.values())
    cards = [client.get(f"/v1/models/{name}").json() for name in models]
    assert cards[0]["sha256"] == cards[1]["sha256"]
    assert cards[0]["identity"] != cards[1]["identity"]
    for name, model in models.items():
        finished(
            client, url := submit(client, photos(4), model=name, benchmarks="sparseness", key=name)
        )
        assert_undisturbed(rows(client, url), photos(4), model, benchmarks=["sparseness"])
    retry = post(client, photos(4), model="tanh", benchmarks="sparseness", key="tiny")
    assert "use a new key" in retry.json()["detail"]


def test_a_model_that_was_trained_since_it_was_hashed_is_another_model(serve):
    model = tiny_model()
    before = model.sha256
    nn.init.zeros_(model.network[8].bias)
    assert serve(model).get("/v1/models/tiny").json()["sha256"] != before


@pytest.mark.parametrize("model", ["tiny", "tanh"])
def test_images_that_take_hours_hold_up_no_other_job(serve, tmp_path, model):
    client = serve(tiny_model(), with_tanh())
    costly = submit(client, photos(4), model="tiny", **HOURS)
    wait_for(lambda: len(in_progress(tmp_path, costly)) == 2)
    finished(client, submit(client, photos(2), model=model))
    assert client.get(costly).json()["progress"]["done"] == 0


def test_a_job_that_gets_no_turn_is_told_why(serve, tmp_path):
    client = serve()
    urls = [submit(client, photos(2), **HOURS) for _ in range(worker.EVALUATIONS_AT_ONCE)]
    wait_for(lambda: all(len(in_progress(tmp_path, url)) == 2 for url in urls))
    last = submit(client, photos(1))
    assert (
        "8 evaluations of tiny are running"
        in until(client, last, lambda s: s["waiting"])["waiting"]
    )
    client.delete(urls[0])
    finished(client, last)


def test_a_job_that_waits_for_a_suspect_is_told_why(serve, gate, tmp_path):
    with TestClient(create_app(tiny_model(), data_dir=tmp_path / "data")) as client:
        suspect = submit(client, photos(1), **HOURS)
        attempts = wait_for(lambda: in_progress(tmp_path, suspect))[0].parent
    for mark in ("chunk-0-1.a", "image-0.b"):
        (attempts / mark).touch()
    client = serve()
    wait_for(lambda: len(in_progress(tmp_path, suspect)) == 3)
    other = submit(client, photos(1))
    assert "After a crash" in until(client, other, lambda s: s["waiting"])["waiting"]
    client.delete(suspect)
    finished(client, other)


def test_a_map_of_too_many_passes_is_refused(serve, tmp_path):
    params = {"samples": 10_000, "method": "integrated_gradients", "method_params": {"steps": 2000}}
    asked = {"methods": "smoothgrad", "params": json.dumps({"smoothgrad": params})}
    client = serve()
    for analysis in ("scores", "audit"):
        answer = post(client, photos(1), analysis=analysis, **asked)
        assert answer.status_code == 422
        assert "40,020,001" in answer.text
    strict = serve(max_map_passes=1, data_dir=tmp_path / "other")
    assert "GRADSIGHT_MAX_MAP_PASSES" in post(strict, photos(1)).json()["detail"]


def test_the_status_says_why_rows_cannot_be_stored(serve, monkeypatch):
    def denied(*_):
        raise OSError(errno.EACCES, "Permission denied")

    client = serve()
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_chunk", denied)
        url = submit(client, photos(2))
        assert "Permission denied" in until(client, url, lambda s: s["waiting"])["waiting"]
    assert finished(client, url)["waiting"] is None


def test_it_says_so_for_another_machines_worker_too(workers, serve, gate, tmp_path):
    client = serve(embedded_worker=False)
    workers(1)
    url = submit(client, photos(1, gate_at=0))
    gate.holder()
    (evaluation,) = tmp_path.glob("data/evaluations/*/")
    (stored := evaluation / "rows").touch()
    gate.open()
    assert "File exists" in until(client, url, lambda s: s["waiting"])["waiting"]
    stored.unlink()
    finished(client, url)


def test_a_new_workflow_version_takes_over_a_queued_job(serve, tmp_path, monkeypatch):
    """The first server queues the job, but listens to no queue."""
    with monkeypatch.context() as patch:
        patch.setattr(
            "dbos.DBOS.listen_queues",
            lambda queues, listen=workflow.DBOS.listen_queues: listen(["none"]),
        )
        queued, enqueue = threading.Event(), workflow.enqueue
        patch.setattr(workflow, "enqueue", lambda *given: enqueue(*given) or queued.set())
        with TestClient(create_app(tiny_model(), data_dir=tmp_path / "data")) as client:
            url = submit(client, photos(2))
            assert queued.wait(120)
            assert client.get(url).json()["status"] == "queued"
    monkeypatch.setattr(workflow, "VERSION", "next")
    finished(serve(), url)


def test_the_time_left_leaves_out_downtime_and_follows_parallel_workers(
    serve, gate, tmp_path, monkeypatch
):
    client = serve()
    url = submit(client, photos(1, gate_at=0))
    gate.holder()
    folder, now = RunFolder(next(tmp_path.glob("data/evaluations/*"))), time.time()

    def left_after(ended, images, seconds):
        monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: now + ended))
        progress.log_pace(folder, images, seconds)
        return client.get(url).json()["progress"]["seconds_left"]

    assert left_after(0, images=2, seconds=4) == 2
    assert left_after(3600, images=2, seconds=4) == 2
    assert left_after(3600, images=4, seconds=4) == 1
