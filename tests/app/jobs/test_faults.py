"""Trouble that one process can stage: bad images, disks, other weights and other applications."""

import errno
import os
import threading
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from filelock import FileLock
from torch import nn

from gradsight.app import create_app
from gradsight.app.analyses.scores import Scores
from gradsight.app.jobs.store import Store
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.options.checking import checked
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.planning import record_for
from gradsight.app.runs.precision import model_for_job
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import read_settings
from gradsight.explain.accelerate import plans
from gradsight.explain.backend.runner import Runner
from support.jobs import ROUTE, assert_undisturbed, finished, photos, post, rows, submit, until
from support.networks import tiny_cnn
from support.service import photo, tiny_model, wait_for


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def new_folder(path, record):
    folder = RunFolder(path)
    folder.create(record)
    return folder


@pytest.fixture
def interrupted(gate, tmp_path):
    """The URL and images of an evaluation whose server was shut down in the middle of it."""
    images = photos(40, gate_at=39)
    with TestClient(create_app(tiny_model(), data_dir=tmp_path / "data")) as client:
        url = submit(client, images)
        gate.holder()
        until(client, url, lambda status: status["progress"]["done"])
        client.app.state.jobs.worker.stopping.set()
        threading.Timer(0.2, gate.open).start()
    assert not list(tmp_path.glob("data/evaluations/*/attempts/*"))
    return url, images


@pytest.mark.parametrize("queue", ["kept", "deleted", "garbled"])
def test_a_restart_continues_whatever_became_of_the_queue(interrupted, serve, tmp_path, queue):
    url, images = interrupted
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*/*/rows/*")}
    if queue != "kept":
        for path in tmp_path.glob("data/queue.sqlite*"):
            path.unlink()
    if queue == "garbled":
        (tmp_path / "data/queue.sqlite").write_bytes(photo())
    client = serve()
    finished(client, url)
    assert_undisturbed(rows(client, url), images)
    assert before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize("other", [{"network": tiny_cnn(seed=1)}, {"crop_fraction": 0.9}])
def test_an_evaluation_waits_for_its_own_model(interrupted, serve, other):
    url, images = interrupted
    client = serve(tiny_model(**other))
    done = client.get(url).json()["progress"]["done"]
    finished(client, submit(client, photos(2)))
    status = client.get(url).json()
    assert status["status"] == "running"
    assert status["progress"]["done"] == done
    assert f"weights {tiny_model().sha256[:12]}" in status["waiting"]

    serve(tiny_model(name="renamed"))
    finished(client, url)
    assert_undisturbed(rows(client, url), images)


def test_of_two_models_with_one_identity_a_job_runs_on_its_own(serve, monkeypatch):
    monkeypatch.setattr("gradsight.app.service.served.architecture_digest", lambda *_: "alike")
    models = [tiny_model(tiny_cnn(activation=a), name=a.__name__) for a in (nn.ReLU, nn.Tanh)]
    client = serve(*models)
    urls = [submit(client, photos(2), model=model.name) for model in models]
    assert len({finished(client, url)["identity"] for url in urls}) == 1
    for url, model in zip(urls, models, strict=True):
        assert_undisturbed(rows(client, url), photos(2), model)


def test_a_coarser_worker_continues_on_the_plain_network(tmp_path):
    with Catalog(read_settings(precision="exact"), [tiny_model()]) as catalog:
        served = catalog.get()
        record = record_for(Scores(served, checked(ScoresOptions, {})), [])

        def keeps_its_plan(evaluation, asked, plan):
            served.network.plan = plan
            asked = record.model_copy(update={"precision": asked})
            folder = new_folder(tmp_path / evaluation, asked)
            network = model_for_job(served, folder, shares_device=False).network
            assert network in (served.network, served.network.original)
            return network is served.network

        half = plans.Plan("float16", "auto", 0.01)
        single = plans.Plan("float32, folded", "auto", 1e-6)
        assert keeps_its_plan("a", "auto", single)
        assert not keeps_its_plan("a", "auto", half)
        assert keeps_its_plan("b", "auto", half)
        assert keeps_its_plan("b", "auto", single)
        assert not keeps_its_plan("b", "auto", replace(half, name="bfloat16", error=0.015))
        assert not keeps_its_plan("c", "exact", half)


def test_a_server_on_a_cpu_keeps_only_its_jobs_batches_small(tmp_path):
    with Catalog(read_settings(), [tiny_model(size=(224, 224))]) as catalog:
        served = catalog.get()
        served.runner.max_pixels = 8 * 224 * 224
        record = record_for(Scores(served, checked(ScoresOptions, {})), [])
        sharing = model_for_job(served, new_folder(tmp_path, record), shares_device=True)
        image = served.samples()[:1]
        assert sharing.explainer("gradient", None, None, 0).runner.batch_size(image) == 3
        assert served.runner.batch_size(image) == 8


@pytest.fixture
def faulty_image(monkeypatch):
    """Makes measuring 0005.png raise an error that nothing expects."""
    measure = Scores.measure

    def faulty(analysis, cases, batch):
        if any(case.item.name == "0005.png" for case in cases):
            raise RuntimeError("a surprise")
        return measure(analysis, cases, batch)

    monkeypatch.setattr(Scores, "measure", faulty)


def test_an_unexpected_error_fails_only_its_image(serve, faulty_image):
    client = serve()
    url = submit(client, photos(12))
    finished(client, url)
    found = rows(client, url)
    assert "a surprise" in found.pop(5)["error"]
    assert_undisturbed(found, {k: v for k, v in photos(12).items() if k != "0005.png"})


def test_a_passing_fault_of_the_device_is_waited_out(serve, gate, monkeypatch, caplog):
    client, images = serve(), photos(3, gate_at=0)
    url = submit(client, images)
    gate.holder()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "place", lambda *_: 1 / 0)
        gate.open()
        wait_for(lambda: "Waiting for the device" in caplog.text)
    finished(client, url)
    assert_undisturbed(rows(client, url), images)


def test_a_broken_device_blames_no_image(serve, gate, monkeypatch):
    monkeypatch.setattr("gradsight.app.jobs.worker._DEVICE_PATIENCE_SECONDS", 0)
    monkeypatch.setattr("gradsight.app.service.device_thread._RECHECK_SECONDS", 0.05)
    client = serve()
    url = submit(client, photos(3, gate_at=0))
    gate.holder()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "place", lambda *_: 1 / 0)
        gate.open()
        status = until(client, url, lambda status: status["waiting"])
    assert "no longer runs" in status["waiting"]
    assert rows(client, url) == []
    wait_for(lambda: "stopped evaluations" in client.get("/readyz").text)
    serve()
    assert finished(client, url)["summary"][0]["failed"] == 0


def test_a_full_disk_refuses_uploads_and_only_delays_evaluations(
    serve, gate, monkeypatch, tmp_path
):
    client, images = serve(), photos(6, gate_at=0)
    url = submit(client, images)
    gate.holder()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        refused = post(client, photos(2))
        assert refused.status_code == 507
        assert "disk is full" in refused.text
        assert not list(tmp_path.glob("data/incoming/*"))

        gate.open()
        gate.holder()  # Storing the chunk failed, and it is being tried again.
        patch.setattr(Store, "nearly_full", True)
        assert "disk is full" in client.get(url).json()["waiting"]
        assert post(client, photos(2)).status_code == 507
    finished(client, url)
    assert_undisturbed(rows(client, url), images)
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_span_whose_checkpoints_fail_is_run_again(serve, gate, monkeypatch):
    from dbos._sys_db import SystemDatabase

    client, failures = serve(), []
    url = submit(client, photos(3, gate_at=0))
    gate.holder()
    with monkeypatch.context() as patch:
        for name in ("record_operation_result", "update_workflow_outcome"):
            patch.setattr(
                SystemDatabase, name, lambda *_, name=name, **__: full_disk(failures.append(name))
            )
        gate.open()
        wait_for(lambda: "update_workflow_outcome" in failures)
    assert finished(client, url)["summary"][0]["count"] == 3


def test_two_applications_in_one_process_take_turns(serve, gate, tmp_path):
    first, second = serve(), serve(data_dir=tmp_path / "other")
    held = submit(first, photos(1, gate_at=0))
    gate.holder()
    queued = submit(second, photos(2))
    assert "Another application" in until(second, queued, lambda s: s["waiting"])["waiting"]
    assert second.post("/v1/robustness", files={"images": photo()}).status_code == 200
    gate.open()
    finished(first, held)
    finished(second, queued)


def test_a_second_server_on_one_data_folder_waits_for_the_queue(serve, tmp_path):
    client = serve()
    with FileLock(tmp_path / "data/queue.lock"):
        url = submit(client, photos(2))
        assert "Another server" in until(client, url, lambda s: s["waiting"])["waiting"]
        assert client.post("/v1/saliency", files={"image": photo()}).status_code == 200
    finished(client, url)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data_dir": __file__}, "GRADSIGHT_DATA_DIR"),
        ({"database_url": "postgresql://me:secret%zz@127.0.0.1/db"}, "URL is malformed"),
    ],
)
def test_only_evaluations_need_the_data_folder_and_the_database(serve, settings, words):
    client = serve(**settings)
    answer = post(client, photos(1))
    assert answer.status_code == 503
    assert words in answer.text
    assert "secret" not in answer.text
    assert client.post("/v1/predict", files={"image": photo()}).status_code == 200


def test_a_damaged_evaluation_harms_no_other(interrupted, serve, tmp_path):
    url, _ = interrupted
    next(tmp_path.glob("data/evaluations/*/evaluation.json")).write_text("{")
    client = serve()
    other = finished(client, submit(client, photos(1)))
    assert "damaged" in client.get(url).json()["detail"]
    assert client.get(ROUTE).json()["evaluations"] == [other]
    assert client.delete(url).status_code == 204
