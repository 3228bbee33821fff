"""The walkthrough's model, which has learnt a sticker whose places are known."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import scipy
import torch
from PIL import Image, ImageOps

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from gradsight.models import InputSpec, Model
from support.pets import held_back


def is_on(box, sticker):
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return bool(sticker) and sticker[0] <= x <= sticker[2] + 1 and sticker[1] <= y <= sticker[3] + 1


def sticker_cues(found, stickers):
    """Each cue that is mostly on the sticker, with its precision and recall."""
    for cue in found.cues:
        hits = sum(is_on(image.box, stickers[image.name]) for image in cue.images)
        if hits > len(cue.images) / 2:
            yield cue, hits / len(cue.images), hits / sum(map(bool, stickers.values()))


@pytest.fixture(scope="module")
def stickers():
    return {name: box for name, (_, box) in held_back().items()}


@pytest.fixture
def sticker_alone(found, tmp_path):
    """A discovery.json with none of the other cues, which take long to test again."""
    record = found.to_dict()
    (file := tmp_path / "one.json").write_text(json.dumps(record | {"cues": record["cues"][:1]}))
    return file


def test_the_sticker_is_one_cue_and_its_list_spans_the_classes(found, stickers):
    ((cue, precision, recall),) = sticker_cues(found, stickers)
    assert cue.id == "c0-1"
    assert cue.label == "cat"
    assert cue.rank == 1
    assert cue.verdict == "relied_on"
    assert min(precision, recall) >= 0.9
    assert any(image.name.startswith("coffee") for image in cue.images)
    assert min(cue.paste.ci95[0], cue.removal.ci95[0], cue.paste.flips) > 0
    signs = {sign.name for sign in cue.signs}
    assert "same_pixels" in signs
    assert "fixed_place" not in signs


def test_a_pasted_trial_is_what_the_plain_network_gives(found, model, project):
    def pixels(name):
        return model.preprocess(Image.open(project / "photos" / name))[0]

    for trial in [each for each in found.cues[0].trials if each.host][:8]:
        (left, top), (x, y) = (map(round, box[:2]) for box in (trial.box, trial.control))
        width, height = (round(trial.box[n + 2] - trial.box[n]) for n in (0, 1))
        source, arms = pixels(trial.source), pixels(trial.host).repeat(2, 1, 1, 1)
        # A paste fades over 3.5% of the side, except at the image's border.
        inside = np.zeros((64, 64))
        inside[top : top + height, left : left + width] = 1
        down, across = (
            scipy.ndimage.distance_transform_edt(inside.any(axis)) / (0.035 * 64 + 1)
            for axis in (1, 0)
        )
        opacity = torch.tensor(np.outer(down.clip(max=1), across.clip(max=1))).float()
        for arm, (a, b) in zip(arms, ((left, top), (x, y)), strict=True):
            arm += opacity * (source.roll((top - b, left - a), (1, 2)) - arm)
        with torch.no_grad():
            margins = -model.network(arms).diff()[:, 0]
        assert trial.effect == pytest.approx(float(margins[0] - margins[1]), abs=0.002)


def test_the_errors_are_the_plain_networks(found, model, project, stickers):
    names = sorted(stickers)
    inputs = [model.preprocess(Image.open(project / "photos" / name))[0] for name in names]
    guesses = [model.labels[int(n)] for n in model.network(torch.stack(inputs)).argmax(1)]
    wrong = {name for name, guess in zip(names, guesses, strict=True) if guess not in name}
    errors = found.record.errors
    assert {mistake.name for mistake in errors.misclassified} == wrong
    assert sum(each.images for each in errors.confusions) == len(wrong)
    assert errors.accuracy == pytest.approx(1 - len(wrong) / len(names), abs=0.001)
    fooled = [mistake for mistake in errors.misclassified if stickers[mistake.name]]
    assert fooled
    assert all("c0-1" in mistake.cues for mistake in fooled)


def test_the_files_hold_the_result(found, project):
    document = json.loads((project / "found/discovery.json").read_text())
    assert document == json.loads(json.dumps(found.to_dict()))
    assert document["format_version"] == 1
    assert document["cues"][0]["class"] == "cat"
    with (project / "found/cues.csv").open() as file:
        listed = [row["name"] for row in csv.DictReader(file) if row["cue"] == "c0-1"]
    assert listed == [image.name for image in found.cues[0].images]
    page = (project / "found/report.html").read_text(encoding="utf-8")
    assert found.summary in page
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.*?)"', page))


def test_the_gate_of_a_recheck_opens_and_closes(sticker_alone, project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    line = ["discover", "photos", "--only", "cat", "--recheck", str(sticker_alone)]
    line += ["--forbid", "c0-1"]
    assert main([*line, "--model", "second.toml", "--out", "second"]) == 0
    said = capsys.readouterr()
    assert "Discovery will take" in said.err
    assert "The gate passed." in said.out
    cured = json.loads((project / "second/discovery.json").read_text())["recheck"][0]
    assert cured["id"] == "c0-1"
    assert cured["verdict_before"] == "relied_on"
    assert cured["verdict"] == "no_effect"
    assert cured["difference"]["paste"]["ci95"][1] < 0

    assert main([*line, "--model", "first.toml", "--out", "same"]) == 3
    assert "c0-1 is forbidden, but is still relied on" in capsys.readouterr().err
    same = json.loads((project / "same/discovery.json").read_text())["recheck"][0]
    assert [each["effect"] for each in same["difference"].values()] == pytest.approx(
        [0, 0], abs=0.01
    )


def test_the_retrained_model_is_not_accused(project, stickers):
    twin = app.discover(project / "photos", project / "second.toml", only="cat")
    assert all(cue.verdict != "relied_on" for cue, _, _ in sticker_cues(twin, stickers))


def test_with_no_labels_boxes_are_in_the_upright_photos_pixels(model, tmp_path):
    """The photos are stored on their side, and are wider than the model's square."""
    exif, stickers = Image.Exif(), {}
    exif[0x0112] = 6
    for name, (photo, box) in held_back().items():
        turned = photo.resize((192, 128)).transpose(Image.Transpose.ROTATE_90)
        turned.save(file := tmp_path / name.replace("/", "-"), exif=exif)
        stickers[file.name] = box and np.multiply(box, (3, 2, 3, 2)).tolist()
    assert ImageOps.exif_transpose(Image.open(file)).size == (192, 128)
    found = app.discover(tmp_path, model, only="cat")
    ((cue, precision, recall),) = sticker_cues(found, stickers)
    assert cue.verdict == "relied_on"
    assert found.record.errors is None
    assert cue.accuracy is None
    assert f"{cue.flips} of {cue.tested} images flip" in cue.sentence
    assert min(precision, recall) >= 0.9
    assert "grouped by prediction" in found.record.warnings[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--forbid c0-1", "give its discovery.json as recheck"),
        ("--recheck found/discovery.json --forbid c9-9", "not among that file's cues: c0-1"),
        ("--recheck found/discovery.json --out found", "would overwrite"),
        ("--recheck first.toml", "is not a discovery.json"),
        ("--only dog", "dog"),
    ],
)
def test_a_mistaken_command_is_refused(flags, message, found, project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    assert main(["discover", "photos", "--model", "first.toml", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_recheck_without_its_images_is_refused_and_not_passed(found, model, project, tmp_path):
    shutil.copytree(project / "photos/coffee", tmp_path / "coffee")
    with pytest.raises(UserError, match="recheck on the folder in which it was found"):
        app.discover(tmp_path, model, recheck=found)


def test_a_recheck_that_loses_one_of_five_images_is_refused(found, model, project, tmp_path):
    cue = found.to_dict()["cues"][0]
    cue["trials"], cue["paste"]["images"] = cue["trials"][:10], 5
    (file := tmp_path / "five.json").write_text(json.dumps(found.to_dict() | {"cues": [cue]}))
    folder = shutil.copytree(project / "photos", tmp_path / "photos")
    (folder / cue["trials"][0]["source"]).unlink()
    with pytest.raises(UserError, match="missing or changed"):
        app.discover(folder, model, recheck=file)


def test_a_recheck_leads_the_summary_and_warns_of_a_tighter_crop(sticker_alone, model, project):
    """The class that is searched has no images, so only the recheck finds anything."""
    network = torch.nn.Sequential(model.network, torch.nn.ConstantPad1d((0, 1), -99)).eval()
    spec = InputSpec(size=(64, 64), mean=0.5, std=0.25, crop_fraction=0.55)
    tight = Model(network, [*model.labels, "dog"], input=spec)
    again = app.discover(project / "photos", tight, only="dog", recheck=sticker_alone)
    assert again.summary.startswith("The model still relies on a repeated mark (c0-1)")
    assert "outside this model's crop of the photos: c0-1." in " ".join(again.record.warnings)


def test_a_newer_format_is_refused(found, model, project, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(found.to_dict() | {"format_version": 2}))
    with pytest.raises(UserError, match="has format 2"):
        app.discover(project / "photos", model, recheck=tmp_path / "new.json")
