"""Results that go to S3, on 127.0.0.1."""

import shutil

import pytest

from gradsight import app
from gradsight.app.calls.here import Here
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from gradsight.app.runs.loop import Run
from gradsight.models.stores import StoreError
from support.jobs import photos, write_all
from support.service import tiny_manifest, tiny_model

QUICK = {"methods": ["gradient"], "benchmarks": ["deletion"]}
MODEL = tiny_model()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return write_all(tmp_path / "photos", photos(3))


def test_a_store_gets_what_a_folder_does_and_keeps_other_files(s3, folder, tmp_path):
    out = f"{s3.url}/runs/1"
    s3.put("runs/1/notes.txt", b"mine")
    app.evaluate(folder, MODEL, out=tmp_path / "out", **QUICK)
    app.evaluate(folder, MODEL, out=out, **QUICK)
    first = s3.get("runs/1/results.csv")
    assert first == (tmp_path / "out/results.csv").read_bytes()
    assert s3.fetched() == []

    shutil.rmtree(tmp_path / "cache")  # From here on, it is as if on another machine.
    app.evaluate(folder, MODEL, out=f"{out}/", **QUICK)
    with pytest.raises(UserError, match=f"{out}/results.csv is the result of another run"):
        app.evaluate(folder, MODEL, out=out, target=1, **QUICK)
    app.evaluate(folder, MODEL, out=out, target=1, overwrite=True, **QUICK)
    assert s3.get("runs/1/results.csv") != first

    s3.put("runs/1/results.csv", b"edited")
    with pytest.raises(UserError, match=f"{out}/results.csv is in the way"):
        app.evaluate(folder, MODEL, out=out, overwrite=True, **QUICK)
    assert s3.get("runs/1/results.csv") == b"edited"
    assert s3.get("runs/1/notes.txt") == b"mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out", "photos"]


def test_results_outlast_an_outage_and_a_file_that_came_meanwhile(s3, folder, monkeypatch):
    calls = Here()
    calls.observer = observer = type(calls.observer)()
    observer.starting = lambda *about: s3.stop()
    with pytest.raises(StoreError, match=s3.url):
        calls.evaluate(folder, MODEL, out=s3.url, **QUICK)
    s3.start()
    monkeypatch.setattr(Run, "measure", lambda *span: pytest.fail("It measured again."))
    observer.starting = lambda *about: s3.put("results.csv", b"mine")
    with pytest.raises(UserError, match=f"saved in {s3.url}/scores-2"):
        calls.evaluate(folder, MODEL, out=s3.url, **QUICK)
    assert s3.get("results.csv") == b"mine"
    assert s3.get("scores-2/results.csv").count(b"\n") == 4


def test_a_place_that_takes_no_results_is_refused_before_the_run(s3, folder, monkeypatch):
    monkeypatch.setattr(Run, "measure", lambda *span: pytest.fail("It measured."))
    with pytest.raises(UserError, match="is a file"):
        app.evaluate(folder, MODEL, out=s3.put("a.csv", b"mine"), **QUICK)
    with pytest.raises(UserError, match="cannot be listed"):
        app.evaluate(folder, MODEL, out=f"{s3.endpoint}/out", **QUICK)
    with pytest.raises(StoreError, match="bucket does not exist"):
        app.evaluate(folder, MODEL, out=f"{s3.url}-2/out", **QUICK)
    s3.refuse = lambda key: ".gradsight" in key
    with pytest.raises(StoreError, match="refuses to let it be written"):
        app.evaluate(folder, MODEL, out=f"{s3.url}/out", **QUICK)


def test_maps_join_those_in_the_store_and_are_named_by_their_urls(
    s3, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "300")
    out, model = f"{s3.url}/maps", str(tiny_manifest(tmp_path / "model"))
    s3.put("maps/0000.gradient.png", b"mine")
    assert main(["explain", str(folder), "--model", model, "--method=gradient", "--out", out]) == 0
    printed = capsys.readouterr().out
    assert f"{out}/0000.gradient-2.png" in printed
    assert f"{out}/index.csv lists all 3 maps" in printed
    assert s3.get("maps/0000.gradient.png") == b"mine"

    shutil.rmtree(tmp_path / "cache")
    maps = app.explain_many(folder, MODEL, method="gradcam", out=out)
    assert maps[1].files[0].read_bytes() == s3.get("maps/0001.gradcam.png")
    assert s3.get("maps/index.csv").count(b"\n") == 7


def test_a_name_that_s3fs_would_cut_short_replaces_no_file(s3, folder):
    s3.put("out/a", b"mine")
    sample = {"id": "a?versionId=1", "image": folder / "0000.png"}
    with pytest.raises(StoreError, match="cannot take the name"):
        app.explain_many([sample], MODEL, method="gradient", out=f"{s3.url}/out")
    assert s3.get("out/a") == b"mine"
