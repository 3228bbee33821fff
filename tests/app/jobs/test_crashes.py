"""Real processes on SQLite, stopped by real signals."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from torch import nn

from gradsight import app
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.analyses.audit.replay import differences
from gradsight.app.analyses.scores import Scores
from gradsight.app.cli import main
from gradsight.app.runs.folder import RunFolder
from support.jobs import (
    ROUTE,
    assert_undisturbed,
    csv_rows,
    finished,
    killed_at,
    photos,
    rows,
    submit,
    until,
    write_all,
)
from support.networks import tiny_cnn
from support.rigged import POISON, RIGGED
from support.service import photo, tiny_manifest, tiny_model


def test_kill_9_and_sigterm_in_mid_job(server, gate, tmp_path):
    images = photos(120, gate_at=60)
    with server() as client:
        url = submit(client, images)
        gate.holder()
        until(client, url, lambda status: status["progress"]["done"])
        client.process.kill()
    with server() as client:
        gate.holder()
        assert client.get(url).json()["status"] == "running"
        client.process.terminate()
        gate.open()
        assert client.process.wait(120) in (0, -signal.SIGTERM)
    assert not list(tmp_path.glob("data/evaluations/*/attempts/image*"))
    with server() as client:
        finished(client, url)
        assert_undisturbed(rows(client, url), images)


def test_an_image_that_kills_the_server_fails_alone(server, gate, serve, tmp_path):
    images = photos(30, gate_at=0)
    images["0003.png"] += POISON
    with server() as client:
        url = submit(client, images)
        gate.open()
        assert client.process.wait(120) == -signal.SIGKILL
    line = [*RIGGED, "serve", tmp_path / "model/tiny.toml", "--data-dir", tmp_path / "data"]
    for _ in range(2):
        run = subprocess.run([*line, "--port", "0"], capture_output=True, timeout=300)
        assert run.returncode == -signal.SIGKILL
    with server() as client:
        finished(client, url)
        found = rows(client, url)
    assert "The process died 3 times" in found.pop(3)["error"]
    del images["0003.png"]
    assert_undisturbed(found, images)


def test_evaluate_resumes_after_kill_9(gate, tmp_path, capsys, loaded):
    images, out = photos(40, gate_at=39), tmp_path / "out"
    line = ["evaluate", str(write_all(tmp_path / "photos", images)), "--out", str(out)]
    line += ["--model", str(tiny_manifest(tmp_path / "model"))]
    killed_at(gate, line)
    done = RunFolder(next(out.iterdir())).done()

    assert main([*line, "--seed", "1"]) == 0
    assert loaded == list(range(40))
    loaded.clear()
    assert main([*line, "--overwrite"]) == 0
    assert 0 < done == 40 - len(loaded)
    assert f"resuming: {done} of 40" in capsys.readouterr().err
    assert [path.name for path in out.iterdir() if path.name != ".gradsight"] == ["results.csv"]
    assert_undisturbed(csv_rows(out), images)


def test_evaluate_on_a_server_finds_its_evaluation_again(server, gate, tmp_path, capsys):
    images, out = photos(12, gate_at=0) | {"dog/é.png": photo(50)}, tmp_path / "out"
    (tmp_path / "labels.csv").write_text("file,label\n0001.png,dog\n")
    with server() as client:
        line = ["evaluate", str(write_all(tmp_path / "photos", images)), "--out", str(out)]
        line += ["--server", str(client.base_url), "--labels", str(tmp_path / "labels.csv")]
        line += ["--params", '{"robustness": {"radius": 0.1}}']
        killed_at(gate, line)
        assert main(line) == 0
        (evaluation,) = client.get(ROUTE).json()["evaluations"]
        assert f"{evaluation['summary'][0]['mean']:.3f}" in capsys.readouterr().out
        assert csv_rows(out)[1]["truth"] == "1"
        assert_undisturbed(csv_rows(out), images, params={"robustness": {"radius": 0.1}})

        for extra, words in [("--methods=nope", "unknown method"), ("--device=cpu", "--device")]:
            assert main([*line, extra, "--overwrite"]) == 1
            assert words in capsys.readouterr().err
        client.process.kill()
        client.process.wait()
        assert main(line) == 1
        assert "Cannot reach" in capsys.readouterr().err


@pytest.fixture
def loaded(monkeypatch):
    """The positions of the images that this process has measured."""
    positions, load = [], Scores.load
    monkeypatch.setattr(Scores, "load", lambda a, n, i: positions.append(n) or load(a, n, i))
    return positions


def test_an_audit_resumes_after_ctrl_c(gate, tmp_path, monkeypatch):
    folder, out = write_all(tmp_path / "photos", photos(18, gate_at=17)), tmp_path / "out"
    line = ["audit", str(folder), "--model", str(tiny_manifest(tmp_path / "model"))]
    line += ["--methods", "gradient", "--benchmarks", "", "--out", str(out)]
    with subprocess.Popen([*RIGGED, *line], stderr=subprocess.DEVNULL) as process:
        gate.holder()
        assert main(line) == 1, "two processes must not share one run"
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    gate.open()
    assert not list(out.glob("*/attempts/*"))
    done = RunFolder(next(out.iterdir())).done()
    measured, measure = [], AuditAnalysis.measure

    def noting(analysis, cases, batch):
        measured.extend(case.position for case in cases)
        return measure(analysis, cases, batch)

    monkeypatch.setattr(AuditAnalysis, "measure", noting)
    assert main(line) == 0
    assert done > 0
    assert measured == list(range(done, 18))
    whole = app.audit(folder, tmp_path / "model/tiny.toml", methods=["gradient"], benchmarks=[])
    assert differences(
        whole.record, AuditRecord.parse((out / "audit.json").read_bytes())
    ).reproduced


@pytest.mark.parametrize(("activation", "resumes"), [(nn.ReLU, True), (nn.Tanh, False)])
def test_a_python_call_resumes_only_on_the_same_network(
    tmp_path, loaded, monkeypatch, activation, resumes
):
    folder, out = write_all(tmp_path / "photos", photos(12)), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(
            RunFolder, "discard_damaged_chunks", lambda _: signal.raise_signal(signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            app.evaluate(folder, tiny_model(), out=out)
    loaded.clear()
    model = tiny_model(tiny_cnn(activation=activation))
    app.evaluate(folder, model, out=out)
    assert loaded == ([] if resumes else list(range(12)))
    assert_undisturbed(csv_rows(out), photos(12), model)


def test_an_audit_on_a_server_replays_here_and_there(server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_all(tmp_path / "photos", photos(3))
    Path("labels.csv").write_text("file,label\n0001.png,label:3\n")
    Path("boxes.csv").write_text("file,xmin,ymin,xmax,ymax\n0001.png,0,0,30.5,40\n")
    with server() as client:
        there = ["--server", str(client.base_url)]
        first = "audit photos --methods gradient --labels labels.csv --boxes boxes.csv --name mine"
        assert main([*first.split(), *there, "--require", "gradient"]) == 3
        assert [each["name"] for each in client.get(ROUTE).json()["evaluations"]] == ["mine"]
        Path("photos/0001.png").rename("photos/renamed.png")
        replay = ["audit", "photos", "--replay", "gradsight-out/audit.json"]
        for where in (there, ["--model", "model/tiny.toml"]):
            assert main([*replay, *where, "--overwrite"]) == 0, capsys.readouterr()
            then, now = (
                json.loads(p.read_bytes()) for p in Path("gradsight-out").rglob("audit.json")
            )
            assert now["images"] == then["images"]
        assert main([*first.split(), *there, "--require", "gradcam", "--overwrite"]) == 1
        assert len(client.get(ROUTE).json()["evaluations"]) == 2
