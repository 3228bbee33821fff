"""`gradsight compare`: whose the loading flags are, its files and its exit code."""

import json

import pytest
import torch

from gradsight.app.cli import main
from support.jobs import photos, write_all
from support.networks import tiny_cnn
from support.service import LABELS, tiny_manifest

INPUT = "size=32,mean=0.5,std=0.25,resize=crop,crop_fraction=0.8"
DESCRIBED = ["--arch", "net.py:build", "--input", INPUT, "--classes"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """`weights.pt` and `tiny.toml` are one model. `turned.pt` is it with its classes reversed."""
    monkeypatch.chdir(tiny_manifest(tmp_path).parent)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    images = {f"{LABELS[n % 2]}/{name}": data for n, (name, data) in enumerate(photos(4).items())}
    write_all(tmp_path / "photos", images)
    network = tiny_cnn()
    for parameter in network[-1].parameters():
        parameter.data = parameter.data.flip(0)
    torch.save(network.state_dict(), "turned.pt")
    (tmp_path / "turned.txt").write_text("\n".join(LABELS[::-1]))


def compare(new, old, *flags):
    line = ["compare", "photos", "--model", new, "--against", old, "--out", "out", *flags]
    return main([*line, "--benchmarks", "none"])


@pytest.mark.parametrize(
    "line",
    [
        ["weights.pt", "weights.pt", *DESCRIBED, "labels.txt"],
        ["turned.pt", "tiny.toml", *DESCRIBED, "turned.txt"],
        ["tiny.toml", "turned.pt", *DESCRIBED, "turned.txt"],
        ["weights.pt", "turned.pt", *DESCRIBED, "labels.txt", "--against-classes", "turned.txt"],
    ],
)
def test_each_model_gets_the_flags_that_are_meant_for_it(line, tmp_path):
    assert compare(*line) == 0
    record = json.loads((tmp_path / "out/compare.json").read_text())
    assert record["changed"] == []
    assert max(image["map_distance"] for image in record["images"]) < 1e-3


def test_a_pass_leaves_the_reviewers_files(tmp_path, capsys):
    assert compare("tiny.toml", "tiny.toml", "--gate") == 0
    written = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert written == {"compare.json", "report.html", "summary.md", "junit.xml", "results.csv"}
    assert "The report is out/report.html" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--gate"], 3), (["--min=accuracy=0"], 3)])
def test_a_failed_gate_fails_the_command_only_if_it_is_asked_to(tmp_path, flags, code):
    assert compare("turned.pt", "weights.pt", *DESCRIBED, "labels.txt", *flags) == code
    assert not json.loads((tmp_path / "out/compare.json").read_text())["gate"]["passed"]
