"""Folders and models at the edges, and properties that have no place."""

import copy
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch import nn

from gradsight import app
from gradsight.app.analyses.discover.overview import verdict_of
from gradsight.models import Model
from support import assert_alike
from support.jobs import photos, write_all
from support.networks import tiny_cnn
from support.pretend_gpu import pretend_gpu
from support.service import encoded, photo, tiny_model


def with_head(model, weights, labels, activation=None):
    """The walkthrough's network, whose outputs are these mixtures of its two logits."""
    head = nn.Linear(2, len(weights), bias=False)
    head.weight.data = torch.as_tensor(weights).float()
    network = nn.Sequential(*copy.deepcopy(model.network), head).eval()
    return Model(network, labels, input=model.input, activation=activation)


@pytest.mark.parametrize(
    ("weights", "labels", "activation"),
    [
        ([[1, -1]], ["coffee", "cat"], None),
        ([[-1, 1], [1, -1], [0, 0]], ["coffee", "cat", "indoors"], "sigmoid"),
        ([[1, 0], [0, 1], *[[0.01, 0.01]] * 998], ["cat", "coffee", *map(hex, range(998))], None),
    ],
    ids=["one logit", "multi-label", "a thousand classes"],
)
def test_other_heads_give_the_same_cue(weights, labels, activation, found, model, project):
    other = app.discover(
        project / "photos", with_head(model, weights, labels, activation), only="cat"
    )
    cue, usual = other.cues[0], found.cues[0]
    assert cue.label == "cat"
    assert cue.verdict == "relied_on"
    assert len({i.name for i in cue.images} ^ {i.name for i in usual.images}) <= 3
    if len(weights) < 1000:  # The margin is then the same number.
        assert cue.paste.effect == pytest.approx(usual.paste.effect, rel=0.15)


def test_a_gpu_finds_what_the_cpu_does(found, model, project):
    with pretend_gpu():
        network = copy.deepcopy(model.network).to("cuda:1")
        there = app.discover(project / "photos", Model(network, model.labels, input=model.input))
    for part in ("cues", "probes"):
        assert_alike(there.to_dict()[part], found.to_dict()[part])


def test_classes_that_share_a_name_are_told_apart(found, model, project, tmp_path):
    rows = (f"{i.name},index:{1 + (i.truth == 'coffee')}\n" for i in found.record.images)
    (labels := tmp_path / "labels.csv").write_text("".join(["name,label\n", *rows]))
    twins = with_head(model, [[-1, 0], [1, 0], [0, 1]], ["cat", "cat", "coffee"])
    earlier = found.to_dict() | {"cues": [found.to_dict()["cues"][0] | {"class_index": 1}]}
    (file := tmp_path / "earlier.json").write_text(json.dumps(earlier))
    other = app.discover(project / "photos", twins, labels=labels, only=1, recheck=file)
    for cue in (other.cues[0], *other.record.recheck):
        assert cue.class_index == 1
        assert cue.verdict == "relied_on"


def test_an_image_is_of_each_of_its_labels(found, model, project, tmp_path):
    rows = (f"{i.name},indoors|{i.truth}\n" for i in found.record.images)
    (labels := tmp_path / "labels.csv").write_text("".join(["name,label\n", *rows]))
    tagger = with_head(model, [[-1, 1], [1, -1], [0, 0]], ["coffee", "cat", "indoors"], "sigmoid")
    other = app.discover(project / "photos", tagger, labels=labels, only="cat")
    cue, usual = other.cues[0], found.cues[0]
    assert cue.verdict == "relied_on"
    assert cue.in_class == usual.in_class
    assert cue.signs == usual.signs
    assert [each.images for each in other.record.errors.classes] == [60, 60, 120]


def test_one_class_is_tested_on_its_own_images(model, project, tmp_path):
    shutil.copytree(project / "photos/cat", tmp_path / "cat")
    found = app.discover(tmp_path, model)
    assert found.cues[0].verdict == "relied_on"
    assert found.probes == []
    assert "not tested for cat" in found.html
    assert "None differs" not in found.html
    assert "same_pixels" in {sign.name for sign in found.cues[0].signs}


def test_too_few_images_confirm_nothing(model, project, tmp_path):
    for label, count in (("cat", 8), ("coffee", 2)):
        files = sorted((project / "photos" / label).iterdir())[:count]
        write_all(tmp_path / label, {file.name: file.read_bytes() for file in files})
    found = app.discover(tmp_path, model)
    assert all(cue.verdict == "unconfirmed" for cue in found.cues)
    assert found.summary.startswith("Nothing was found")
    assert verdict_of(found.record, [], [])[1] == "inconclusive"
    assert "Not searched, with under 4 different images: coffee." in found.record.warnings
    assert "easily missed in classes with under 30 different images: cat." in found.html


def test_copies_are_no_fresh_evidence(model, project, tmp_path):
    for file in sorted((project / "photos").glob("*/*"), key=lambda file: file.name)[:14]:
        copies = {f"{n}-{file.name}": file.read_bytes() for n in range(6)}
        write_all(tmp_path / file.parent.name, copies)
    cues = app.discover(tmp_path, model).cues
    assert all(cue.verdict == "unconfirmed" for cue in cues)
    alike = {cue.label for cue in cues for sign in cue.signs if sign.name == "same_pixels"}
    assert "coffee" not in alike


def test_one_image_is_an_answer(tmp_path):
    found = app.discover(write_all(tmp_path, photos(1)), tiny_model())
    assert found.summary == "No class has enough images to search."
    assert found.cues == []


def test_bad_images_fail_alone_and_names_stay_text(found, model, project, tmp_path):
    folder = shutil.copytree(project / "photos", tmp_path / "photos")
    (folder / "cat/<b>cut.png").write_bytes(photo()[:80])
    for file in list(folder.glob("coffee/*")):
        file.rename(file.with_name(f"<i>{file.name}"))
    again = app.discover(folder, model)
    assert [image.name for image in again.record.images if image.error] == ["cat/<b>cut.png"]
    assert [(cue.id, cue.verdict, cue.paste) for cue in again.cues] == [
        (cue.id, cue.verdict, cue.paste) for cue in found.cues
    ]
    assert all(text in again.html for text in ("&lt;b&gt;cut", "&lt;i&gt;"))
    assert not any(text in again.html for text in ("<b>cut", "<i>0", "<i>1"))


def test_a_network_that_ignores_its_input_relies_on_nothing(project):
    network = tiny_cnn()
    nn.init.zeros_(network[-1].weight)
    found = app.discover(project / "photos", tiny_model(network, ["cat", "coffee", "a", "b"]))
    assert found.summary.startswith("Nothing was found")


class Gauge(nn.Module):
    """Its first logit is one number of the whole image, and it has no grid of features."""

    def __init__(self, measure):
        super().__init__()
        self.measure = measure

    def forward(self, images):
        value = self.measure(images).flatten(1).mean(1)
        return torch.stack([value, torch.zeros_like(value)], 1)


CHANGES = {
    "colour_blue_yellow": lambda image: Image.blend(image, Image.new("RGB", (48, 48), "blue"), 0.2),
    "sharpness": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
}
GAUGES = {
    "colour_blue_yellow": lambda x: 2 * x[:, 2] - x[:, 0] - x[:, 1],
    "sharpness": lambda x: -x.mean(1).diff(2).abs(),
}


@pytest.mark.parametrize("planted", CHANGES)
@pytest.mark.parametrize("used", GAUGES)
def test_a_property_must_both_differ_and_move_the_model(planted, used, tmp_path):
    for n in range(40):
        grain = np.random.default_rng(n).integers(0, 256, (48, 48, 3), np.uint8)
        image = Image.blend(Image.open(io.BytesIO(photo(n, (48, 48)))), Image.fromarray(grain), 0.3)
        name, image = ("a", CHANGES[planted](image)) if n % 2 else ("b", image)
        write_all(tmp_path, {f"{name}/{n}.png": encoded(image)})
    model = tiny_model(Gauge(GAUGES[used]), ["a", "b"], size=(48, 48), crop_fraction=1)
    found = app.discover(tmp_path, model)
    verdicts = {probe.name: probe.verdict for probe in found.probes if probe.label == "a"}
    assert verdicts[planted] == ("relied_on" if planted == used else "no_effect")
    said = sum(found.html.count(f"<small>{label} is ") for label in "ab")
    assert said == len(verdicts) == len(found.probes) / 2
    assert "Only whole-image properties are tested" in found.record.warnings[0]
