"""A whole repair of planted models, by each way in, judged on pictures that it never saw."""

import io
import json
import re
import shutil
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file

from gradsight import app
from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.app.analyses.repair import training
from gradsight.app.analyses.repair.pace import Pace
from gradsight.app.analyses.repair.training_record import Training
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.models import Model, load_model
from support import bars, tasks
from support.exports import exported
from support.jobs import finished, post, submit
from support.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.slow
NOISE = {"id": "noise", "change": {"kind": "transform", "name": "noise", "amount": 0.02}}
FINDINGS = {"cues": [bars.tag_finding()], "probes": [NOISE]}
ASKED = {"findings": FINDINGS, "remove": ["tag"]}
MANIFEST = """arch = "net.py:network"
checkpoint = "weights.pt"
labels = ["upright", "level"]
[input]
size = 24
mean = 0.5
std = 0.25
resize = "squash"
"""


def write(folder, count=80, tagged=(0,), **how):
    for number, (picture, group) in enumerate(bars.pictures(count, tagged, **how)):
        (folder / bars.LABELS[group]).mkdir(parents=True, exist_ok=True)
        picture.save(folder / bars.LABELS[group] / f"{number}.png")
    return folder


def files_in(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def worst_group(state):
    network = bars.network()
    network.load_state_dict(state)
    return bars.group_accuracies(network.eval()).min()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "_MOST_EPOCHS", 3)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    write(tmp_path / "train", seed=2)
    (tmp_path / "findings.json").write_text(json.dumps(FINDINGS))
    (tmp_path / "net.py").write_text("from support.bars import network\n")
    (tmp_path / "bars.toml").write_text(MANIFEST)
    torch.save(bars.planted().network.state_dict(), "weights.pt")


def command(*words, folder="train", model="bars.toml"):
    return main(["repair", folder, "--model", model, "--findings", "findings.json", *words])


def test_the_command_writes_a_model_that_ignores_the_tag(tmp_path, monkeypatch, capsys):
    original = (tmp_path / "weights.pt").read_bytes()
    assert command("--remove", "tag", "--out", "fixed") == 0
    said = capsys.readouterr()
    assert "The repair will take" in said.err
    assert "--model fixed/model.toml --against bars.toml" in said.out
    assert (tmp_path / "weights.pt").read_bytes() == original
    state = load_file("fixed/model.safetensors")
    assert worst_group(bars.planted().network.state_dict()) < 0.5
    assert worst_group(state) > 0.85

    record = json.loads((tmp_path / "fixed/repair.json").read_text())
    assert (record["format_version"], record["repaired"]) == (1, True)
    train, choose, judge = map(set, record["splits"].values())
    assert len(train | choose | judge) == len(train) + len(choose) + len(judge)
    assert {image["name"] for image in record["comparison"]["images"]} == judge
    assert "data:image/" in (tmp_path / "fixed/report.html").read_text()

    moved = shutil.move("fixed", tmp_path / "train/elsewhere")
    monkeypatch.chdir(moved)
    served = load_model("model.toml")
    assert (served.input, list(served.labels)) == (bars.SPEC, bars.LABELS[:2])
    assert served.sha256 == record["comparison"]["models"]["new"]["sha256"]


@pytest.mark.parametrize("words", ["tag noise", "tag --remove noise", "tag,noise"])
def test_several_ids_are_read(words, monkeypatch):
    asked = []

    def refuse(self, folder, model, **keywords):
        asked.append(keywords["remove"])
        raise app.UserError("Enough.")

    monkeypatch.setattr("gradsight.app.calls.public.Calls.repair", refuse)
    command("--remove", *words.split(), "--out", "fixed")
    assert asked == [["tag", "noise"]]


def test_giving_up_leaves_no_model_not_even_an_earlier_one(tmp_path, capsys):
    assert command("--remove", "tag", "--out", "fixed") == 0
    again = ["--remove", "tag", "--out", "fixed", "--overwrite"]
    assert command(*again, model="fixed/model.toml") == 1
    assert "which it reads" in capsys.readouterr().err

    write(tmp_path / "blank", contrast=0)
    assert command(*again, folder="blank") == 3
    assert "tells the classes apart" in capsys.readouterr().out
    assert not list(tmp_path.glob("fixed/model.*"))
    assert json.loads((tmp_path / "fixed/repair.json").read_text())["repaired"] is False


def test_a_shortcut_that_is_in_no_file_is_named_when_it_takes_over(tmp_path):
    blue, draws = Image.new("RGB", (5, 5), (20, 20, 250)), np.random.default_rng(0)

    def with_both(count, seed):
        samples = bars.pictures(count, (0,), seed=seed, contrast=6)
        for picture, _ in samples[::2]:
            picture.paste(blue, tuple(draws.integers(1, 18, 2).tolist()))
        return samples

    network = bars.trained(bars.network(), with_both(96, 1))
    model = Model(network, bars.LABELS[:2], input=bars.SPEC)
    cue = {"id": "c0-1", "change": Paste(patches=[Patch.of(blue)], favours="upright").stored()}
    findings = {"cues": [cue], "probes": [NOISE]}
    done = app.repair(with_both(160, 2), model, findings=findings, remove=["c0-1"])
    assert done.record.training.layers == "last_layer"
    assert worst_group(done.state_dict()) < 0.5  # It obeys the red tag now.
    assert re.search(r"It now relies more on c0-\d{5}\b", done.summary)  # No discovery's id.


def test_a_loss_that_the_shortcut_does_not_explain_leaves_no_model(tmp_path, monkeypatch):
    tagged = [(picture, 0) for picture, _ in bars.pictures(48, (0, 1), seed=4)]
    network = bars.trained(bars.network(), bars.pictures(64, (), seed=1) + tagged, epochs=12)
    write(tmp_path / "clean", 100, (), seed=7)
    model, train = Model(network, bars.LABELS[:2], input=bars.SPEC), training.Trainer.train
    assert app.repair("train", model, holdout="clean", **ASKED).repaired

    def spoil(trainer):
        """Shift the bias until 40% of one class are wrong."""
        trained = train(trainer)
        level = bars.inputs(bars.pictures(100, (), seed=7)[1::2])
        margins = trained.trainee.logits(level[:, None])[:, 0].diff()
        trained.trainee.parameters[trained.record.parameters[-1]].data[0] += margins.quantile(0.4)
        return trained

    monkeypatch.setattr(training.Trainer, "train", spoil)
    done = app.repair("train", model, holdout="clean", **ASKED)
    failed = [check.name for check in done.record.checks if check.verdict == "fail"]
    assert failed == ["accuracy without the cue"]


def test_a_model_that_still_needs_the_tag_on_its_own_class_is_no_repair(monkeypatch):
    class NeedsBoth(torch.nn.Module):
        """It answers “upright” for a red tag, and once `bars` is 1, only on upright bars."""

        def __init__(self):
            super().__init__()
            self.bars = torch.nn.Parameter(torch.zeros(1))

        def forward(self, images):
            has_tag = (images[:, 0] - images[:, 1]).amax((1, 2)).clamp(max=1)
            across, down = (images.mean(axis)[:, 1].std(1) for axis in (2, 3))
            lead = 8 * has_tag * (1 - self.bars * (10 * (down - across)).sigmoid()) - 4
            return torch.stack([lead, -lead], 1)

    def set_by_hand(trainer):
        trainer._trainee.load({"bars": torch.ones(1)})
        return training.Trained(Training(layers="all_layers", reason=""), trainer._trainee)

    monkeypatch.setattr(training.Trainer, "train", set_by_hand)
    model = Model(NeedsBoth(), bars.LABELS[:2], input=bars.SPEC, returns="logits")
    done = app.repair(bars.pictures(80, (0,), contrast=60), model, **ASKED)
    failed = [check.name for check in done.record.checks if check.verdict == "fail"]
    assert failed == ["without the cue:upright"]
    assert not done.record.files


def test_a_twin_is_declined_or_unharmed():
    twin = bars.planted(())
    done = app.repair("train", twin, **ASKED)
    before = worst_group(twin.network.state_dict())
    assert not done.repaired or worst_group(done.state_dict()) >= before - 0.02


def test_a_live_module_is_left_alone_and_a_kill_changes_no_weight(monkeypatch):
    model = bars.planted()
    before = {key: value.clone() for key, value in model.network.state_dict().items()}
    whole = app.repair("train", model, **ASKED)
    torch.testing.assert_close(model.network.state_dict(), before, rtol=0, atol=0)
    assert whole.load().sha256 == whole.comparison.models.new.sha256

    def killed(pace, count):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Pace, "advance", killed)
        app.repair("train", model, out="fixed", **ASKED)
    resumed = app.repair("train", model, out="fixed", **ASKED)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_job_takes_a_holdout_and_only_its_owner_gets_the_model(serve, tmp_path, monkeypatch):
    client = serve(load_model("bars.toml"), api_keys="ana:secret-of-ana,ben:secret-of-ben")
    client.headers["Authorization"] = "Bearer secret-of-ana"
    held, archive = files_in(write(tmp_path / "held", 30, (), seed=3)), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name, data in held.items():
            packed.writestr(name, data)
    fields = {"findings": json.dumps(FINDINGS).encode(), "holdout": archive.getvalue()}
    sha256 = client.get("/v1/models/bars").json()["sha256"]
    url = submit(client, files_in(tmp_path / "train"), analysis="repair", remove="tag", **fields)
    assert {"model.safetensors", "model.toml"} <= set(finished(client, url)["files"])
    judged = client.get(f"{url}/repair.json").json()["splits"]["judge"]
    assert judged == [f"holdout/{name}" for name in held]
    state = load(client.get(f"{url}/model.safetensors").content)
    assert client.get("/v1/models/bars").json()["sha256"] == sha256
    as_ben = {"Authorization": "Bearer secret-of-ben"}
    assert client.get(f"{url}/model.safetensors", headers=as_ben).status_code == 404
    refused = post(client, held, analysis="scores", holdout=archive.getvalue())
    assert "Only a repair takes a holdout" in refused.text

    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    here = app.repair("train", "bars.toml", holdout="held", **ASKED)
    there = app.Client("x").repair("train", holdout="held", out="fetched", **ASKED)
    assert there.record.splits == here.record.splits
    torch.testing.assert_close(here.state_dict(), state)
    (tmp_path / "net.py").unlink()  # A server's model needs none of its code.
    torch.testing.assert_close(there.load().network.state_dict(), state)

    blank = files_in(write(tmp_path / "blank", contrast=0))
    url = submit(client, blank, analysis="repair", remove="tag", findings=fields["findings"])
    assert finished(client, url)["files"] == ["repair.json", "report.html"]
    assert client.get(f"{url}/model.safetensors").status_code == 404


def test_a_job_on_a_gpu(serve, tmp_path):
    with pretend_gpu():
        client = serve(load_model("bars.toml"), device="cuda:1")
        fields = {"findings": json.dumps(FINDINGS).encode(), "remove": "tag"}
        url = submit(client, files_in(tmp_path / "train"), analysis="repair", **fields)
        assert "model.toml" in finished(client, url)["files"]
        weights = client.get(f"{url}/model.safetensors").content
    assert worst_group(load(weights)) > 0.85


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"remove": None}, "Name what to remove.*tag"),
        ({"remove": ["c9-9"]}, "c9-9 is not among"),
        ({"findings": None}, "needs findings"),
        ({"holdout": [picture for picture, _ in bars.pictures(6, ())]}, "holdout has no labels"),
        ({"holdout": bars.pictures(12, ())[1::2]}, "holdout has no image of “upright”"),
        ({"findings": {"id": "tag", "change": {"kind": "function"}}}, "cannot repeat"),
        ({"images": bars.pictures(8, ())}, "at least 20 images"),
        ({"images": bars.pictures(60, ())[1::2]}, "tag is a cue of “upright”, and too few"),
        ({"images": bars.pictures(60, ())[1::2], "remove": ["noise"]}, "of a second class"),
    ],
)
def test_a_request_that_cannot_work_is_refused(changed, message):
    with pytest.raises(app.UserError, match=message):
        app.repair(**{"images": "train", "model": bars.planted()} | ASKED | changed)


def test_a_cues_class_is_known_though_its_name_is_another_classs_index():
    model, findings = Model(bars.network(), ["1", "2"], input=bars.SPEC), bars.tag_finding("1")
    samples = bars.pictures(48, ())
    rows = app.what_if(samples[:4], model, findings=findings).rows
    assert [row.status for row in rows] == ["skipped", "ok"] * 2
    with pytest.raises(app.UserError, match="tag is a cue of “1”"):
        app.repair(samples[1::2], model, findings=findings, remove=["tag"])


def test_damaged_images_are_named_when_they_leave_too_few(tmp_path):
    for file in sorted(tmp_path.glob("train/*/*"))[10:]:
        file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(app.UserError, match="70 of 80 images could not be used"):
        app.repair("train", bars.planted(), **ASKED)


def test_another_task_is_refused():
    with pytest.raises(app.UserError, match="needs a classifier"):
        app.repair("train", tasks.segmenter(), **ASKED)


class Branching(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images if images.abs().max() < 100 else images / 255)


def test_a_live_module_that_needs_its_code_still_gets_its_weights():
    network = Branching(*bars.planted().network)
    done = app.repair("train", Model(network, bars.LABELS[:2], input=bars.SPEC), **ASKED)
    assert done.record.files == ["model.safetensors"]
    assert worst_group(done.state_dict()) > 0.85
    with pytest.raises(app.UserError, match="with your own code"):
        done.load()


def test_an_onnx_file_becomes_a_saved_model(tmp_path):
    file = exported(bars.planted().network, tmp_path / "bars.onnx", (1, 3, 24, 24))
    done = app.repair("train", load_model(file, labels=bars.LABELS[:2], input=bars.SPEC), **ASKED)
    assert "not written again in its own format" in done.record.warnings[0]
    assert bars.group_accuracies(done.load().network).min() > 0.85
