"""A run is stopped and repeated: by signals, with files that change, and across an upgrade."""

import json
import shutil
import signal
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from gradsight import app
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.scores import Scores
from gradsight.app.calls import remote
from gradsight.app.calls.remote.run import RemoteRun
from gradsight.app.cli import main
from gradsight.app.datasets import list_folder
from gradsight.app.runs.local import plan_run
from gradsight.app.runs.loop import Run
from gradsight.app.service.factory import build_served
from gradsight.app.settings import read_settings
from support.jobs import ROUTE, assert_undisturbed, csv_rows, photos, write_all
from support.service import photo, tiny_manifest, tiny_model

IMAGES = photos(10)
PLAN = {"methods": ["gradient"], "benchmarks": ["sparseness"]}


@pytest.fixture(autouse=True)
def project(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    tiny_manifest(tmp_path)
    write_all(Path("photos"), IMAGES)


def ctrl_c(*arguments, **keywords):
    raise KeyboardInterrupt


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(
    "call",
    [
        lambda: main(["evaluate", "photos.zip", "--model", "tiny.toml", "--out", "o"]),
        lambda: main(["explain", "photos.zip", "--model", "tiny.toml", "--out", "o"]),
        lambda: app.evaluate(list(IMAGES.values()), tiny_model(), out="o"),
    ],
    ids=["evaluate", "explain", "Python"],
)
def test_a_signal_leaves_no_crash_mark_and_no_copies(monkeypatch, call, stop):
    def send(*arguments):
        assert signal.getsignal(stop) is not signal.SIG_DFL
        signal.raise_signal(stop)

    shutil.make_archive("photos", "zip", "photos")
    (scratch := Path("scratch").absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(Run, "_measured", send)
    before = signal.signal(stop, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + stop)):
            call()
    finally:
        after = signal.signal(stop, before)
    assert after is signal.SIG_DFL
    (attempts,) = Path("o").glob(".unfinished-*/attempts")
    assert not list(attempts.iterdir())
    assert not list(scratch.glob("gradsight-*"))


@pytest.mark.parametrize("benchmark", ["sparseness", "focus"])
@pytest.mark.parametrize("change", ["away", "another"])
def test_rows_of_a_file_that_was_otherwise_for_a_while_are_measured_again(
    monkeypatch, change, benchmark
):
    """`focus` puts the other images into each image's mosaic."""
    plan, path = PLAN | {"benchmarks": [benchmark]}, Path("photos/0003.png")
    original = Run.measure

    def measure(run, span):
        path.rename("aside.png")
        if change == "another":
            path.write_bytes(photo(99))
        original(run, span)
        Path("aside.png").replace(path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "measure", measure)
        with pytest.raises(KeyboardInterrupt):
            app.evaluate("photos", tiny_model(), out="o", **plan)
    resumed = app.evaluate("photos", tiny_model(), out="o", **plan).rows
    fresh = app.evaluate("photos", tiny_model(), **plan).rows
    assert [row.score for row in resumed] == pytest.approx([row.score for row in fresh], abs=1e-6)


def test_the_other_chunks_are_kept(monkeypatch):
    loaded, load, images = [], Scores.load, photos(24)
    write_all(Path("photos"), images)

    def changing(analysis, position, item):
        if position == 23:
            item.file.write_bytes(photo(99))
        return load(analysis, position, item)

    with monkeypatch.context() as patch:
        patch.setattr(Scores, "load", changing)
        patch.setattr(Run, "summary", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            app.evaluate("photos", tiny_model(), out="o", **PLAN)
    write_all(Path("photos"), images)
    monkeypatch.setattr(Scores, "load", lambda a, n, i: loaded.append(n) or load(a, n, i))
    app.evaluate("photos", tiny_model(), out="o", **PLAN)
    assert 23 in loaded
    assert 0 not in loaded
    assert_undisturbed(csv_rows(Path("o")), images, **PLAN)


def test_an_upload_that_lacked_a_file_is_not_followed_again(monkeypatch):
    line = ["evaluate", "photos", "--server", "x", "--out", "o", "--benchmarks", "sparseness"]
    post = remote.Service.post

    def without_one(*arguments):
        Path("photos/0003.png").rename("aside.png")
        answer = post(*arguments)
        Path("aside.png").rename("photos/0003.png")
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(remote.Service, "post", without_one)
        patch.setattr(RemoteRun, "wait", ctrl_c)
        assert main(line) == 130
    assert main(line) == 0
    assert not any(row["error"] for row in csv_rows(Path("o")))


def test_two_equal_commands_on_a_server_both_finish(monkeypatch):
    line = ["explain", "photos", "--server", "x", "--out", "o", "--method", "gradient"]
    follow = RemoteRun.wait

    def overtaken(run, on_status):
        monkeypatch.setattr(RemoteRun, "wait", follow)
        assert main(line) == 0
        follow(run, on_status)

    monkeypatch.setattr(RemoteRun, "wait", overtaken)
    assert main(line) == 0
    assert len(list(Path("o").glob("*.png"))) == len(IMAGES)


def test_an_evaluation_that_began_under_the_former_default_keeps_it(client):
    files = sorted(Path("photos").iterdir())
    parts = [("images", (file.name, file.read_bytes())) for file in files]
    begun = client.post(ROUTE, files=parts, data={"methods": "gradient"}).json()
    receipt = {"request": "0123", "key": "k", "id": begun["id"]}
    write_all(Path("o"), {".submitted.json": json.dumps(receipt).encode()})
    assert {row.method for row in app.Client("x").evaluate("photos", out="o").rows} == {"gradient"}
    assert not Path("o/.submitted.json").exists()


def test_an_audit_that_began_with_three_perturbations_keeps_them(monkeypatch):
    def earlier_run(record, images, keep_in, served):
        return record.plan["params"]["robustness"]["num_perturbations"] == 3

    def perturbations():
        served, items = build_served(tiny_model(), read_settings()), list_folder(Path("photos"))
        analysis = plan_run(AuditAnalysis, served, {"methods": ["gradient"]}, items.images, Path())
        return analysis.options["params"]["robustness"]["num_perturbations"]

    monkeypatch.setattr("gradsight.app.runs.upgrades.local_runs.earlier_run", earlier_run)
    assert perturbations() == 1
    Path(".unfinished-" + "0" * 16).mkdir()
    assert perturbations() == 3
