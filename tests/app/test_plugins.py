"""docs/example_plugin.py, by every way in."""

import json
import shutil
import sys

import numpy as np
import pytest

from gradsight import app
from gradsight.app.cli import main
from support import ROOT
from support.jobs import csv_rows, finished, photos, rows, submit, write_all
from support.service import photo, tiny_manifest, tiny_model

EXAMPLE = ROOT / "docs/example_plugin.py"
pytestmark = pytest.mark.usefixtures("own_registries")


def expected(seed, power):
    saliency = app.explain(photo(seed), tiny_model(), method="gradient").map.astype(float) ** power
    return saliency[4:-4, 4:-4].sum() / saliency.sum()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setenv("GRADSIGHT_MODELS", str(tiny_manifest(tmp_path)))
    write_all(tmp_path / "photos", photos(2))
    shutil.copy(EXAMPLE, tmp_path)
    return tmp_path


def test_the_commands_take_a_plugin(project):
    plugin = ["--plugin", EXAMPLE.name]
    assert main(["explain", "photos", *plugin, "--method", "powered_gradient"]) == 0
    scoring = ["--methods", "gradient,powered_gradient", "--benchmarks", "off_border"]
    params = json.dumps({"powered_gradient": {"power": 3}})
    assert main(["evaluate", "photos", *plugin, *scoring, "--params", params]) == 0
    scores = [float(row["score"]) for row in csv_rows(project / "gradsight-out")]
    assert scores == pytest.approx([expected(seed, p) for seed in (0, 1) for p in (1, 3)], rel=1e-4)
    assert (project / "gradsight-out/0000.powered_gradient.png").exists()


def test_the_server_lists_and_runs_them(serve):
    client = serve(plugins=[str(EXAMPLE)])
    (listed,) = (m for m in client.get("/v1/methods").json()["methods"] if "powered" in m["name"])
    assert listed["params"]["properties"]["power"]["maximum"] == 8
    params = json.dumps({"powered_gradient": {"power": 3}})
    url = submit(
        client, photos(1), methods="powered_gradient", benchmarks="off_border", params=params
    )
    finished(client, url)
    assert rows(client, url)[0]["score"] == pytest.approx(expected(0, 3), rel=1e-4)


def test_the_variable_takes_a_module_and_loading_twice_is_harmless(project, monkeypatch):
    sys.path.append(str(project))
    monkeypatch.setenv("GRADSIGHT_PLUGINS", "example_plugin, example_plugin.py")
    squared = app.explain(photo(), tiny_model(), method="powered_gradient").map
    plain = app.explain(photo(), tiny_model(), method="gradient").map
    np.testing.assert_allclose(squared, plain**2, rtol=1e-4)


def test_a_file_named_like_a_library_does_not_hide_it(project):
    shutil.copy(EXAMPLE, project / "json.py")
    assert main(["explain", "photos", "--method", "powered_gradient", "--plugin", "json.py"]) == 0
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("def broken(", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        (EXAMPLE.read_text().replace("powered_gradient", "gradcam"), "gradcam is taken"),
    ],
    ids=["missing", "broken", "exits", "name taken"],
)
def test_a_plugin_that_cannot_load_is_one_line(project, capsys, text, words):
    if text:
        (project / "mine.py").write_text(text)
    code, error = main(["evaluate", "photos", "--plugin", "mine.py"]), capsys.readouterr().err
    assert code == 1, error
    assert error.count("\n") == 1, error
    assert "mine.py" in error, error
    assert words in error, error
