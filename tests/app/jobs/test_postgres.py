"""Real workers on a real Postgres. The server, in this process, takes no work itself."""

import signal

import pytest

from gradsight.app.cli import main
from support.jobs import ENDLESS, assert_undisturbed, finished, photos, post, rows, submit, until
from support.networks import tiny_cnn
from support.service import photo, tiny_manifest, tiny_model, wait_for


def test_the_other_worker_finishes_when_the_parents_is_killed_and_the_store_stops(
    s3, workers, serve, gate, monkeypatch
):
    monkeypatch.setenv("GRADSIGHT_ALLOWED_URLS", s3.url)
    client, pair = serve(embedded_worker=False), workers(2)
    images = photos(120, gate_at=0)  # The first image is in the chunk that the root span keeps.
    for name, data in images.items():
        s3.put(name, data)
    url = submit(client, {}, url=s3.url)
    victim = pair.pop(gate.holder())
    until(client, url, lambda status: status["progress"]["done"])
    s3.stop()
    victim.kill()
    gate.open()
    until(client, url, lambda status: f"The store of {s3.url}" in (status["waiting"] or ""))
    assert post(client, {}, url=s3.url).status_code == 424
    s3.start()
    finished(client, url)
    assert {gate.holder()} == pair.keys()
    assert_undisturbed(rows(client, url), images)


def test_postgres_restarts_in_mid_job(postgres, workers, serve, gate):
    client, pair = serve(embedded_worker=False), workers(2)
    images = photos(200, gate_at=20)
    url = submit(client, images)
    gate.holder()
    postgres.crash()
    try:
        gate.open()
        refused = post(client, photos(1))
        assert refused.status_code == 503
        assert "secret" not in refused.text
        assert "The database cannot be used (Connection refused)" in refused.json()["detail"]
        assert client.post("/v1/saliency", files={"image": photo()}).status_code == 200
        assert client.get(url).status_code == 200
    finally:
        postgres.start()
    finished(client, url)
    assert_undisturbed(rows(client, url), images)
    finished(client, submit(client, photos(2)))
    assert [process.poll() for process in pair.values()] == [None, None]


def test_a_paused_worker_doubles_no_row_and_sigterm_drains(workers, serve, gate, query, tmp_path):
    other = tiny_model(tiny_cnn(seed=1), name="other")
    client, pair = serve(tiny_model(), other, embedded_worker=False), workers(2)
    foreign = submit(client, photos(2), model="other")
    images = photos(60, gate_at=30)
    url = submit(client, images, model="tiny")
    paused = pair.pop(gate.holder())
    paused.send_signal(signal.SIGSTOP)
    assert {gate.holder()} == pair.keys()
    paused.send_signal(signal.SIGCONT)
    gate.open()
    finished(client, url)
    assert_undisturbed(rows(client, url), images)
    status = client.get(foreign).json()
    assert status["status"] == "queued"
    assert "No worker here has other" in status["waiting"]

    endless = submit(client, photos(9), model="tiny", **ENDLESS)
    attempts = tmp_path / "data/evaluations" / endless.rpartition("/")[2] / "attempts"
    wait_for(lambda: len(list(attempts.glob("*"))) > 2)
    for process in (paused, *pair.values()):
        process.terminate()
        assert process.wait(120) == 0
    assert list(attempts.iterdir()) == []
    assert query("SELECT id FROM gradsight_members WHERE models <> '{}'") == []
    assert client.get(endless).json()["status"] == "running"


def test_a_database_that_lost_its_tables_is_rebuilt(query, serve, gate):
    client, images = serve(), photos(40, gate_at=20)
    url = submit(client, images)
    gate.holder()
    query("DROP SCHEMA dbos CASCADE; DROP TABLE gradsight_members")
    gate.open()
    finished(client, url)
    assert_undisturbed(rows(client, url), images)
    finished(client, submit(client, photos(2)))


def test_a_worker_with_another_data_folder_is_refused(query, serve, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_WORKER_TIMEOUT_SECONDS", "600")
    client = serve()
    finished(client, submit(client, photos(1)))
    line = ["worker", str(tiny_manifest(tmp_path / "model")), "--data-dir", str(tmp_path / "own")]
    assert main(line) == 1
    assert "another data folder" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["", "mysql://me:secret@host/db"])
def test_a_worker_needs_postgres(monkeypatch, capsys, url):
    monkeypatch.setenv("GRADSIGHT_DATABASE_URL", url)
    code, error = main(["worker"]), capsys.readouterr().err
    assert code == 1
    assert "GRADSIGHT_DATABASE_URL" in error
    assert "secret" not in error
