"""A new analysis gets every way to run, with no change outside its own file."""

import io
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from gradsight.app.cli import main
from support.jobs import csv_rows, finished, killed_at, photos, post, rows, submit, until, write_all
from support.rigged import RIGGED
from support.service import tiny_manifest, tiny_model

TOY = str(Path(__file__).with_name("toy_analysis.py"))
pytestmark = pytest.mark.usefixtures("own_registries")


def brightness(images):
    pictures = (Image.open(io.BytesIO(data)) for data in images.values())
    model = tiny_model()
    return [float(model.preprocess(picture)[0].mean()) for picture in pictures]


def brightest(images):
    return max(zip(brightness(images), images, strict=True))[1]


@pytest.fixture
def command(tmp_path):
    def line(images):
        folder, model = write_all(tmp_path / "photos", images), tiny_manifest(tmp_path / "model")
        flags = ["--analysis", "brightness", "--plugin", TOY, "--out", tmp_path / "out"]
        return list(map(str, ["evaluate", folder, "--model", model, *flags]))

    return line


def test_it_is_short():
    assert len(Path(TOY).read_text().splitlines()) < 60


def test_it_runs_locally_and_resumes_after_a_kill(command, gate, tmp_path, capsys):
    images = photos(30, gate_at=29)
    killed_at(gate, command(images))
    assert main(command(images)) == 0
    assert "2 processes measured" in capsys.readouterr().err
    found = [float(row["brightness"]) for row in csv_rows(tmp_path / "out")]
    assert found == pytest.approx(brightness(images), abs=1e-5)
    assert (tmp_path / "out/brightest.txt").read_text() == brightest(images)
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {
        "results.csv",
        "brightest.txt",
    }


def test_it_runs_as_a_job_with_its_own_options_and_files(serve):
    client, images = serve(plugins=[TOY]), photos(12)
    url = submit(client, images | {"bad.png": b"\0"}, analysis="brightness", scale=2, name="<b>")
    status = finished(client, url)
    assert status["analysis"] == "brightness"
    assert status["name"] == "<b>"
    assert status["options"] == {"scale": 2}
    assert status["progress"]["stages"] == {"done": 2, "total": 2, "running": None}
    *found, bad = rows(client, url)
    assert [row["brightness"] / 2 for row in found] == pytest.approx(brightness(images), abs=1e-5)
    assert bad["error"]
    assert client.get(f"{url}/brightest.txt").text == brightest(images)
    for private in ("ranking.json", "evaluation.json"):
        assert client.get(f"{url}/{private}").status_code == 404
    for fields in ({"analysis": "brightness", "methods": "gradient"}, {"scale": 2}):
        assert "Unknown option" in post(client, images, **fields).json()["detail"]


def test_two_workers_share_it_and_one_is_killed(workers, serve, gate):
    client, pair = serve(embedded_worker=False, plugins=[TOY]), workers(2, "--plugin", TOY)
    images = photos(200, gate_at=100)
    url = submit(client, images, analysis="brightness")
    pair.pop(gate.holder()).kill()
    gate.open()
    finished(client, url)
    assert {gate.holder()} == pair.keys()
    found = [row["brightness"] for row in rows(client, url)]
    assert found == pytest.approx(brightness(images), abs=1e-5)
    assert client.get(f"{url}/brightest.txt").text == brightest(images)


def test_it_waits_for_a_worker_that_has_the_very_same_plugin(workers, serve, tmp_path):
    edited = shutil.copy(TOY, tmp_path / "edited.py")
    edited.write_text(edited.read_text().replace(".mean((1, 2, 3))", ".amax((1, 2, 3))"))
    client, images = serve(embedded_worker=False, plugins=[TOY]), photos(40)
    workers(1, "--plugin", edited)
    url = submit(client, images, analysis="brightness")
    until(client, url, lambda status: "the analysis brightness" in (status["waiting"] or ""))
    workers(1, "--plugin", TOY)
    finished(client, url)
    found = [row["brightness"] for row in rows(client, url)]
    assert found == pytest.approx(brightness(images), abs=1e-5)


def test_a_stage_that_keeps_dying_fails_the_job_and_keeps_its_rows(
    server, gate, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRADSIGHT_TEST_DEADLY_STAGE", str(tmp_path))
    with server("--plugin", TOY) as client:
        url = submit(client, photos(3, gate_at=0), analysis="brightness")
        gate.open()
        assert client.process.wait(120) == 9
    ranked = next(tmp_path.glob("data/evaluations/*/ranking.json")).stat().st_mtime_ns
    line = [*RIGGED, "serve", tmp_path / "model/tiny.toml", "--data-dir", tmp_path / "data"]
    for _ in range(2):
        run = subprocess.run(
            [*line, "--plugin", TOY, "--port", "0"], capture_output=True, timeout=300
        )
        assert run.returncode == 9
    with server("--plugin", TOY) as client:
        status = finished(client, url, "failed")
        assert "died 3 times in the name stage" in status["error"]
        assert status["progress"]["stages"]["done"] == 1
        assert len(rows(client, url)) == 3
    assert next(tmp_path.glob("data/evaluations/*/ranking.json")).stat().st_mtime_ns == ranked
