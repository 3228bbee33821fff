"""Backgrounds, on models whose answers have a closed form, and on trained ones."""

import json

import backgrounds
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from planted import DATA
from scenes import Scene
from torch import nn

from gradsight.app import discover, what_if
from gradsight.app.errors import UserError
from gradsight.models import InputSpec, Model

CLASSES = ["dark", "light"]
MIDDLE, CORNER, TOP = np.s_[14:18, 14:18], np.s_[:3, :3], np.s_[:3, 14:18]
DISC = (16, 16, 47, 47)


class Looking(nn.Module):
    """The margin of "light" is how far the green in one place lies above a half."""

    def __init__(self, place):
        super().__init__()
        self.place, self.gain = place, nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        margin = self.gain * (x[:, 1, *self.place].mean((1, 2)) - 0.5)
        return torch.stack([torch.zeros_like(margin), margin], 1)


def looking_at(place, resize="squash", **more):
    spec = InputSpec(32, mean=0, std=1, resize=resize, **more)
    return Model(Looking(place), CLASSES, input=spec, returns="logits")


def write(folder, subject=DISC, blank=0, count=24, scale=1):
    """Draw a disc on a ground, which both tell the class. The first `blank` have no disc."""
    for number in range(count):
        green = (90, 150)[number % 2] + number // 2
        image = Image.new("RGB", (64, 64), (30, green, 220))
        if number >= blank:
            ImageDraw.Draw(image).ellipse(subject, (230, green, 20))
        file = folder / CLASSES[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        image.resize((64 * scale, 64 * scale)).save(file)
    return folder


@pytest.fixture(scope="module")
def on_corner(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("discs"), blank=4)
    return discover(folder, looking_at(CORNER))


def test_a_model_that_reads_the_ground_is_always_wrong_on_another_classs(on_corner):
    background = on_corner.record.background
    assert background.verdict == "relied_on"
    assert background.regions == "found"
    assert background.accuracy.model_dump() == {"before": 1, "control": 1, "after": 0}


def test_images_with_a_doubtful_mask_are_left_out_and_named(on_corner):
    background = on_corner.record.background
    names = {image.name for image in background.left_out}
    assert names == {"dark/0.png", "light/1.png", "dark/2.png", "light/3.png"}
    assert background.flips == 20
    assert any("leaves out 4 of 24 images" in warning for warning in on_corner.record.warnings)


def test_the_stored_finding_is_repeated_on_larger_images_elsewhere(on_corner, tmp_path):
    folder = write(tmp_path, subject=(24, 12, 52, 44), scale=5)
    again = what_if(folder, looking_at(CORNER), findings=on_corner, finding="background")
    assert again.accuracy.control == 1
    assert again.accuracy.after == 0


def test_a_model_that_reads_the_subject_is_cleared(tmp_path):
    assert discover(write(tmp_path), looking_at(MIDDLE)).record.background.verdict == "no_effect"


def test_with_mostly_doubtful_masks_the_border_is_swapped(tmp_path):
    background = discover(write(tmp_path, blank=16), looking_at(CORNER)).record.background
    assert background.regions == "border"
    assert background.flips == 24


def test_a_border_that_the_found_masks_take_in_still_comes_out(tmp_path):
    folder = write(tmp_path, subject=(18, -4, 45, 50))
    assert what_if(folder, looking_at(TOP), swap="background").record.flips == 0
    background = discover(folder, looking_at(TOP)).record.background
    assert background.regions == "border"
    assert background.verdict == "relied_on"


def coco(folder, shape):
    """Annotate every image with the same shape, which is not the disc."""
    files = [str(file.relative_to(folder)) for file in sorted(folder.glob("*/*"))]
    images = [{"id": n, "file_name": f, "width": 64, "height": 64} for n, f in enumerate(files)]
    shapes = [{"id": n, "image_id": n, "category_id": 1, **shape} for n in range(len(files))]
    document = {"images": images, "annotations": shapes, "categories": [{"id": 1, "name": "x"}]}
    (file := folder.parent / "shapes.json").write_text(json.dumps(document))
    return file


@pytest.mark.parametrize(
    ("shape", "regions", "verdict"),
    [
        ({}, "boxes", "no_effect"),
        ({"segmentation": [[0, 0, 40, 0, 0, 40]]}, "masks", "no_effect"),
        ({"segmentation": [[40, 40, 40, 0, 0, 40]]}, "masks", "relied_on"),
    ],
)
def test_the_users_own_regions_say_what_is_kept(tmp_path, shape, regions, verdict):
    folder = write(tmp_path / "images")
    boxes = coco(folder, {"bbox": [0, 0, 40, 40], **shape})
    background = discover(folder, looking_at(CORNER), boxes=boxes).record.background
    assert background.regions == regions
    assert background.verdict == verdict


def test_boxes_on_a_few_images_give_way_to_found_masks(tmp_path):
    folder = write(tmp_path / "images")
    rows = [f"{number}.png,16,16,48,48\n" for number in range(4)]
    (boxes := tmp_path / "few.csv").write_text("image,left,top,right,bottom\n" + "".join(rows))
    background = discover(folder, looking_at(CORNER), boxes=boxes).record.background
    assert background.regions == "found"
    assert background.tested == 24


def test_the_border_is_that_of_the_models_crop(tmp_path):
    folder = write(tmp_path, blank=24)
    for file in folder.glob("light/*"):
        Image.open(file).resize((160, 64)).save(file)
    found = what_if(folder, looking_at(CORNER, "crop", crop_fraction=0.6), swap="border")
    assert found.accuracy.model_dump() == {"before": 1, "control": 1, "after": 0}


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_predicted_class_is_found_to_lend_its_surroundings(seed):
    greens = [200] * 2 + [60] * 98
    images = [Image.new("RGB", (32, 32), (n, green, 0)) for n, green in enumerate(greens)]
    assert what_if(images, looking_at(CORNER), swap="border", seed=seed).record.flips == 100


@pytest.mark.parametrize("unreadable", ["*/*", "light/*"])
def test_a_swap_says_why_its_donors_cannot_be_read(tmp_path, unreadable):
    for number, file in enumerate(write(tmp_path, count=6).glob(unreadable)):
        Image.fromarray(np.full((64, 64), 900 + number, np.uint16)).save(file)
    with pytest.raises(UserError, match="value_range"):
        what_if(tmp_path, looking_at(CORNER), swap="border")


class Tinted(nn.Module):
    """The margin of "light" rises with the strongest magenta, and with the mean green."""

    def __init__(self, mark, ground):
        super().__init__()
        self.colours = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.AvgPool2d(4))
        self.colours[0].weight.data = torch.tensor([[1.0, -2, 1], [0, 1, 0]])[..., None, None]
        self.colours[0].bias.data = torch.tensor([-1.4, 0])
        self.mark, self.ground = mark, ground

    def forward(self, x):
        magenta, green = self.colours(x).unbind(1)
        margin = self.mark * (magenta.amax((1, 2)) - 0.3)
        margin = margin + self.ground * (green.mean((1, 2)) - 0.47)
        return torch.stack([-margin / 2, margin / 2], 1)


def with_a_mark(folder, mark, ground):
    """Discover in images whose ground tells the class, as does a mark in the corner of "light"."""
    draws = np.random.default_rng(0)
    for file in sorted(write(folder, count=60).glob("*/*")):
        image = Image.fromarray(draws.integers(0, 12, (64, 64, 3), np.uint8))
        image = Image.fromarray(np.asarray(Image.open(file)) + np.asarray(image))
        if file.parent.name == "light":
            ImageDraw.Draw(image).rectangle((2, 2, 11, 11), (255, 0, 255))
        image.save(file)
    spec = InputSpec(64, mean=0, std=1, resize="squash")
    return discover(folder, Model(Tinted(mark, ground), CLASSES, input=spec, returns="logits"))


def test_a_mark_that_the_swap_carries_along_comes_before_the_background(tmp_path):
    found = with_a_mark(tmp_path, mark=20, ground=0)
    (mark,) = (cue for cue in found.cues if cue.suspect)
    assert found.record.headline == mark.sentence
    assert f"background (which includes {mark.id})" in found.summary


def test_a_minor_mark_comes_after_the_background(tmp_path):
    found = with_a_mark(tmp_path, mark=3, ground=40)
    assert any(cue.suspect for cue in found.cues)
    assert found.summary.startswith("The model relies on the background:")
    assert found.record.background.includes == []


@pytest.mark.slow
def test_a_planted_background_is_found_and_its_twin_is_not_accused(tmp_path):
    row = backgrounds.one_pair(Scene("pebbles", "checks", 0.8, 0.95, seed=50), tmp_path)
    assert row["model"]["reliance"] >= backgrounds.RELIES
    assert row["model"]["verdict"] == "relied_on"
    assert row["twin"]["verdict"] != "relied_on"


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the shared data")
@pytest.mark.parametrize(
    ("data", "make_model", "swap", "subject"),
    [
        ("potato-leaves", backgrounds.leaf_model, backgrounds.on_cloth, "the background"),
        (
            "chest-xrays",
            lambda: backgrounds.radiograph_model(side=64, epochs=4),
            backgrounds.in_border,
            "the image's border",
        ),
    ],
)
def test_real_surroundings_head_the_report(data, make_model, swap, subject):
    model = make_model()
    found = discover(DATA / data / "val", model)
    expected = backgrounds.swapped_accuracy(model, data, swap)
    assert found.summary.startswith(f"The model relies on {subject}:")
    assert found.record.background.accuracy.after == pytest.approx(expected, abs=0.1)
