"""What a command does, and leaves undone, before its work begins."""

import logging
import subprocess
import sys

import pytest

from gradsight import app
from gradsight.app.analyses import ANALYSES
from gradsight.app.analyses.audit.options import DEFAULT_BENCHMARKS, DEFAULT_METHODS
from gradsight.app.cli import main
from gradsight.app.logs import log_after_loading, terminal_log
from gradsight.app.service import catalog, factory
from gradsight.app.settings import DEFAULT_MODEL, read_settings
from gradsight.explain import BENCHMARKS, METHODS, accelerate
from gradsight.explain.screen import findings
from support.service import photo, tiny_manifest, tiny_model


def test_help_and_mistakes_in_the_command_line_import_no_torch():
    script = """
import sys
from gradsight.app.cli import COMMANDS, main
assert [main(line) for line in ([], ["--version"], ["explain", "missing.jpg"])] == [0, 0, 2]
assert [main([name, "--help"]) for name in COMMANDS] == [0] * len(COMMANDS)
assert not {"torch", "numpy", "fastapi"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--precision" in done.stdout


def built_in(registry):
    return ", ".join(name for name in registry if registry[name].module.startswith("gradsight."))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("explain", f"The methods are {built_in(METHODS)}."),
        ("evaluate", f"The benchmarks are {built_in(BENCHMARKS)}."),
        ("evaluate", f"One of {built_in(ANALYSES)}."),
        ("audit", f"left out: {', '.join(DEFAULT_METHODS)}, and"),
        ("audit", f"left out: {', '.join(DEFAULT_BENCHMARKS)}, and"),
        ("audit", f"default: {DEFAULT_MODEL}]"),
    ],
)
def test_the_help_agrees_with_what_it_repeats(command, words, capsys):
    main([command, "--help"])
    assert words in " ".join(capsys.readouterr().out.split())


def test_the_package_lists_its_names_and_has_no_others():
    assert set(app.__all__) <= set(dir(app))
    with pytest.raises(AttributeError, match="explian"):
        app.explian  # noqa: B018


@pytest.mark.parametrize(
    ("photos", "method", "calibrated"),
    [(1, "gradient", False), (60, "gradient", True), (1, "integrated_gradients", True)],
)
def test_only_many_passes_are_worth_calibrating_for(
    tmp_path, monkeypatch, photos, method, calibrated
):
    calls = []
    monkeypatch.setattr(
        factory, "accelerate", lambda *a, **k: calls.append(a) or accelerate(*a, **k)
    )
    (folder := tmp_path / "photos").mkdir()
    for seed in range(photos):
        (folder / f"{seed}.png").write_bytes(photo(seed))
    line = ["explain", folder, "--model", tiny_manifest(tmp_path), "--method", method]
    assert main([*map(str, line), "--out", str(tmp_path / "out")]) == 0
    assert len(calls) == calibrated
    assert len(list((tmp_path / "out").glob("*.png"))) == photos


def test_the_copy_on_the_device_is_not_screened_again(monkeypatch):
    monkeypatch.setattr(findings, "screen", lambda *_: pytest.fail("screened twice"))
    with catalog.Catalog(read_settings(), [tiny_model()]) as loaded:
        assert loaded.get().findings == ()


def test_a_failed_start_shows_its_warnings_and_no_log(capsys):
    def fail():
        with terminal_log(tracebacks=False), log_after_loading("json"):
            logging.getLogger("gradsight").info("a plan")
            logging.getLogger("gradsight").warning("a doubt")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert capsys.readouterr().err == "warning: a doubt\n"


@pytest.mark.process
def test_the_public_names_are_the_same_after_an_inner_module_was_imported_first():
    """Unpickling a plan or an explainer in a new process imports them in this order."""
    script = """
import gradsight.explain.accelerate.plans
from gradsight.explain.methods.base import METHODS
registered = list(METHODS)
from gradsight.explain import *
assert callable(accelerate)
assert registered == list(METHODS)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
