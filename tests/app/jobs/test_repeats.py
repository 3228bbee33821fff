"""A command is interrupted, something changes, and the command is repeated."""

import contextlib
import sys
from pathlib import Path

import pytest

from gradsight.app.calls import remote
from gradsight.app.calls.remote.run import RemoteRun
from gradsight.app.cli import main
from gradsight.app.runs.loop import Run
from gradsight.explain import BENCHMARKS, METHODS
from support.jobs import ROUTE, assert_undisturbed, csv_rows, finished, photos, write_all
from support.networks import tiny_cnn
from support.service import tiny_manifest, tiny_model

pytestmark = pytest.mark.usefixtures("own_registries")
IMAGES = photos(10)
PLUGIN = """
from dataclasses import dataclass

from gradsight.explain import BENCHMARKS, METHODS, Benchmark, Score, SmoothGrad, each_image

class Config:
    pass

CONFIG = Config()
CONFIG.shift = 0.0
SCALE = 1.0  # A comment.

@BENCHMARKS.register("constant")
@dataclass(eq=False, kw_only=True)
class Constant(Benchmark):
    value: float = 0.25

    def scores(self, trials):
        return each_image(trials, lambda *_: Score(SCALE * self.value + CONFIG.shift))

    def passes(self, size, explainer):
        return 0

METHODS.register("mine", samples=3)(SmoothGrad)
"""
HERE = "evaluate photos --model tiny.toml --out out"
WITH_PLUGIN = f"{HERE} --plugin plugged.py --benchmarks constant"
ON_SERVER = "evaluate photos --server http://testserver --out out"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, and gives its standard error."""
    monkeypatch.chdir(tmp_path)
    tiny_manifest(tmp_path)
    write_all(tmp_path / "photos", IMAGES)
    Path("plugged.py").write_text(PLUGIN)

    def command(line, code=0):
        ended, err = main(line.split()), capsys.readouterr().err
        assert ended == code, err
        return err

    return command


@pytest.fixture
def interrupt(run, monkeypatch):
    """Runs a command, with Ctrl-C after its first chunk or once it has submitted."""

    def ctrl_c(*arguments, **keywords):
        raise KeyboardInterrupt

    def command(line):
        with monkeypatch.context() as patch:
            patch.setattr(RemoteRun, "wait", ctrl_c)
            if "--server" not in line:
                patch.setattr(Run, "finish", ctrl_c)
            run(line, 130)

    return command


@pytest.fixture
def restart(serve, monkeypatch):
    """Puts a new server, on the same data folder, at the commands' address."""

    def start(*models, **settings):
        client = serve(*models, **settings)
        service = contextlib.nullcontext(remote.Service(client))
        monkeypatch.setattr(remote, "connect", lambda *_: service)
        return client

    return start


def edit_plugin(old, new):
    """As if in a new process."""
    assert old in PLUGIN
    Path("plugged.py").write_text(PLUGIN.replace(old, new) + "# Longer, for Python's cache.\n")
    del sys.modules["plugged"], BENCHMARKS._entries["constant"], METHODS._entries["mine"]


def scores():
    return {float(row["score"]) for row in csv_rows(Path("out"))}


@pytest.mark.parametrize(
    ("old", "new", "score"),
    [("0.25", "0.75", 0.75), ("SCALE = 1.0", "SCALE = 2.0", 0.5), ("t = 0.0", "t = 0.5", 0.75)],
    ids=["class field", "global", "object"],
)
def test_an_edited_plugin_starts_afresh(run, interrupt, old, new, score):
    interrupt(WITH_PLUGIN)
    (left,) = Path("out").glob(".unfinished-*")
    edit_plugin(old, new)
    err = run(WITH_PLUGIN)
    assert scores() == {score}
    assert "Starting afresh" in err
    assert str(left) in err


def test_so_does_a_constant_that_changes_within_the_process(run, interrupt):
    interrupt(WITH_PLUGIN)
    sys.modules["plugged"].SCALE = 2.0
    run(WITH_PLUGIN)
    assert scores() == {0.5}


@pytest.mark.parametrize(
    ("old", "new", "resumes"), [("samples=3", "samples=2", False), ("A comment", "A remark", True)]
)
def test_a_built_in_methods_preset_counts_and_a_comment_does_not(run, interrupt, old, new, resumes):
    interrupt(line := f"{HERE} --plugin plugged.py --methods mine --benchmarks sparseness")
    edit_plugin(old, new)
    assert ("resuming" in run(line)) == resumes


@pytest.mark.parametrize("document", ["start.json", "evaluation.json"])
def test_a_damaged_local_run_starts_afresh(run, interrupt, document):
    interrupt(HERE)
    next(Path("out").glob(f".unfinished-*/{document}")).write_text("{")
    err = run(HERE)
    assert "is damaged" in err
    assert "resuming" not in err
    assert_undisturbed(csv_rows(Path("out")), IMAGES)


@pytest.mark.parametrize(("seed", "evaluations"), [(0, 1), (1, 2)], ids=["same", "new"])
def test_a_server_restarts_with_weights_under_the_old_name(
    run, interrupt, restart, seed, evaluations
):
    client = restart()
    interrupt(ON_SERVER)
    finished(client, f"{ROUTE}/{client.get(ROUTE).json()['evaluations'][0]['id']}")
    client = restart(model := tiny_model(tiny_cnn(seed=seed)))
    assert ("Starting afresh" in run(ON_SERVER)) == (evaluations == 2)
    assert len(client.get(ROUTE).json()["evaluations"]) == evaluations
    assert_undisturbed(csv_rows(Path("out")), IMAGES, model)


def test_or_with_an_edited_plugin(run, interrupt, restart):
    client = restart(plugins=["plugged.py"])
    interrupt(line := f"{ON_SERVER} --benchmarks constant")
    finished(client, f"{ROUTE}/{client.get(ROUTE).json()['evaluations'][0]['id']}")
    edit_plugin("0.25", "0.75")
    restart(plugins=["plugged.py"])
    assert "other plugin code" in run(line)
    assert scores() == {0.75}


@pytest.mark.parametrize("line", [HERE, ON_SERVER], ids=["here", "on a server"])
def test_an_older_audit_is_named_and_kept(run, restart, line):
    restart()
    write_all(Path("out"), {"audit.json": b"{}", "report.html": b""})
    assert "still has audit.json and report.html from an earlier run" in run(line)
    assert Path("out/audit.json").read_bytes() == b"{}"


@pytest.mark.parametrize("command", ["evaluate", "audit"])
def test_a_name_needs_a_server(run, command):
    assert "add --server" in run(f"{command} photos --model tiny.toml --name mine", 1)
