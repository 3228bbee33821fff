"""`--forbid` on models whose use of a planted mark is known, and files that change in a run."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gradsight import app
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.discover import Discover
from gradsight.app.cli import main
from gradsight.models import load_model

NETWORK = '''
import torch
from torch import nn

class Net(nn.Module):
    """Sick for a red mark or for a bluish picture, as far as its buffers say."""

    def __init__(self):
        super().__init__()
        self.cells = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
        self.more = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
        self.register_buffer("uses", torch.zeros(5))

    def forward(self, x):
        cells, (of_mark, of_blue, scale, bias, fragile) = self.more(self.cells(x)), self.uses
        mark, blue = cells[:, 0].amax((1, 2)), cells[:, 1].mean((1, 2))
        score = scale * (8 * torch.maximum(of_mark * mark, of_blue * blue) - 4) + bias
        score = torch.where(fragile * mark > 10 * blue + 0.1, torch.nan, score)
        return torch.stack([score, torch.zeros_like(score)], 1)
'''
MANIFEST = """checkpoint = "{}.pt"
arch = "marked.py:Net"
labels = ["sick", "well"]
[input]
size = [32, 32]
mean = 0.5
std = 0.5
resize = "crop"
crop_fraction = {}
"""
USES = {
    "old": (1, 0, 1, 0, 0),
    "cured": (0, 4, 1, 0, 0),
    "either": (1, 4, 1, 0, 0),
    "timid": (1, 4, 0.001, 0, 0),
    "backwards": (0, 4, -1, 0, 0),
    "constant": (0, 0, 0, 1, 0),
    "fragile": (0, 4, 1, 0, 1),
}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    folder, scope = tmp_path_factory.mktemp("marked"), {}
    (folder / "marked.py").write_text(NETWORK)
    exec(NETWORK, scope)
    state = {key: torch.zeros_like(value) for key, value in scope["Net"]().state_dict().items()}
    first = state["cells.0.weight"]
    first[0, 0], first[1, 2], first[:2, 1], state["cells.0.bias"][0] = 1 / 16, 1 / 16, -1 / 16, -1
    state["more.0.weight"] = torch.eye(8)[:, :, None, None]
    for name, uses in USES.items():
        torch.save(state | {"uses": torch.tensor(uses).float()}, folder / f"{name}.pt")
        (folder / f"{name}.toml").write_text(MANIFEST.format(name, 1))
    (folder / "tight.toml").write_text(MANIFEST.format("cured", 0.4))
    draws = np.random.default_rng(0)
    for label in ("sick", "well"):
        (folder / "val" / label).mkdir(parents=True)
        for n in range(16):
            pixels = draws.integers(110, 130, (32, 32, 3)).astype(np.uint8)
            if label == "sick":
                pixels[..., 2] += 40
                top, left = 4 * draws.integers(0, 7, 2)
                pixels[top : top + 8, left : left + 8] = 255, 0, 40
            Image.fromarray(pixels).save(folder / "val" / label / f"{n}.png")
    found = app.discover(folder / "val", folder / "old.toml", only="sick", out=folder / "found")
    assert found.cues[0].verdict == "relied_on"
    return folder


@pytest.fixture
def photos(marked, tmp_path):
    return shutil.copytree(marked / "val", tmp_path / "val")


@pytest.fixture
def gate(marked, photos, tmp_path, capsys):
    def run(model):
        line = ["discover", photos, "--model", marked / f"{model}.toml", "--only", "sick"]
        line += ["--recheck", marked / "found/discovery.json", "--forbid", "c0-1"]
        code = main([*map(str, line), "--out", str(tmp_path / model)])
        said = "".join(capsys.readouterr())
        decided = json.loads((tmp_path / model / "discovery.json").read_text())["gate"]
        assert code == (0 if decided["passed"] else 3)
        assert all(reason in said for reason in decided["reasons"])
        return decided["passed"], " ".join(decided["reasons"])

    return run


def test_a_cured_model_passes(gate):
    passed, reasons = gate("cured")
    assert passed
    assert "it was 100.0% and is 100.0%" in reasons


def test_the_accuracy_says_that_new_images_are_left_out(gate, photos):
    for n in range(3):
        Image.new("RGB", (32, 32), (120, 120, 120 + n)).save(photos / f"sick/new-{n}.png")
    _, reasons = gate("cured")
    assert "only the earlier run's 32 images, and not the 3 here" in reasons


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("either", "c0-1 is forbidden"),
        ("timid", "c0-1 is forbidden"),
        ("backwards", "it was 100.0% and is 0.0%"),
        ("constant", "answers 'sick' for every image"),
        ("fragile", "gives no finite answer"),
        ("tight", "outside this model's crop"),
    ],
)
def test_any_other_model_fails_and_says_why(gate, model, reason):
    passed, reasons = gate(model)
    assert not passed
    assert reason in reasons


def test_a_probe_can_be_forbidden(marked):
    def gate(model):
        keywords = {"only": "sick", "recheck": earlier, "forbid": ["colour_blue_yellow"]}
        return app.discover(marked / "val", marked / f"{model}.toml", **keywords).gate

    earlier = app.discover(marked / "val", marked / "cured.toml", only="sick")
    assert "colour_blue_yellow is forbidden, but is still relied on" in gate("cured").reasons[0]
    assert gate("old").passed


def unused(marked):
    """The images that no trial of the earlier run needs."""
    record = json.loads((marked / "found/discovery.json").read_text())
    used = {t[key] for cue in record["cues"] for t in cue["trials"] for key in ("source", "host")}
    return [image["name"] for image in record["images"] if image["name"] not in used]


def test_a_failed_image_fails_the_gate(gate, marked, photos):
    name = unused(marked)[0]
    (photos / name).write_bytes(b"cut")
    passed, reasons = gate("cured")
    assert not passed
    assert name in reasons


def test_leaving_images_out_does_not_hide_a_fall(gate, marked, photos):
    for name in unused(marked)[:4]:
        (photos / name).unlink()
    passed, reasons = gate("cured")
    assert not passed
    assert "Missing or changed images count as wrong" in reasons


def test_with_no_labels_the_answers_must_stay(marked, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("flat").mkdir()
    for number, file in enumerate(sorted(marked.glob("val/*/*"))):
        shutil.copy(file, f"flat/{number}.png")
    app.discover("flat", marked / "old.toml", only="sick", out="found")
    line = ["discover", "flat", "--only", "sick", "--recheck", "found/discovery.json"]
    line += ["--forbid", "c0-1", "--model"]
    assert main([*line, str(marked / "cured.toml"), "--out", "a"]) == 0
    assert main([*line, str(marked / "backwards.toml"), "--out", "b"]) == 3
    assert "With no label for 32 of them" in capsys.readouterr().err


HARMS = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:99]),
    "removed": Path.unlink,
    "replaced": lambda file: Image.new("RGB", (20, 50)).save(file),
}


def harm_before(monkeypatch, analysis, stage, harm):
    run_stage, pending = analysis.run_stage, [harm]

    def harmed(self, name, run):
        if name == stage and pending:
            pending.pop()()
        return run_stage(self, name, run)

    monkeypatch.setattr(analysis, "run_stage", harmed)


@pytest.mark.parametrize(
    ("stage", "harm"), [("find", "cut"), ("probe", "removed"), ("report", "replaced")]
)
def test_a_file_that_changes_after_the_sweep_fails_alone(
    marked, photos, stage, harm, tmp_path, monkeypatch
):
    earlier = json.loads((marked / "found/discovery.json").read_text())
    name = earlier["cues"][0]["images"][0]["name"]
    harm_before(monkeypatch, Discover, stage, lambda: HARMS[harm](photos / name))
    model = load_model(marked / "old.toml")
    found = app.discover(photos, model, only="sick", out=tmp_path / "out")
    assert [image.name for image in found.record.images if image.error] == [name]
    assert name in " ".join(found.record.warnings)
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file) if row["error"]] == [name]
    (photos / name).unlink(missing_ok=True)
    assert found.cues == app.discover(photos, model, only="sick").cues


def test_an_audit_does_not_picture_a_file_that_has_changed(marked, photos, monkeypatch):
    def replace_all():
        for file in photos.glob("sick/*"):
            HARMS["replaced"](file)

    harm_before(monkeypatch, AuditAnalysis, "report", replace_all)
    for file in photos.glob("*/?.png"):
        file.unlink()
    audit = app.audit(photos, marked / "old.toml", methods=["gradient"], benchmarks=[])
    gallery = audit.exhibits.galleries["gradient"]
    assert not [each.name for each in gallery.best + gallery.worst if "sick" in each.name]
    assert "does not picture them: sick/" in " ".join(audit.record.warnings)
