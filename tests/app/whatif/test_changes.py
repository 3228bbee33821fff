"""Each kind of change, on a model whose answer to it has a closed form."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.special import logit

from gradsight.app import predict, what_if
from gradsight.app.cli import main
from gradsight.models import Model
from support import tasks
from support.jobs import csv_rows, photos, write_all
from support.service import encoded, tiny_manifest, tiny_model
from support.whatif import CORNER, RED, grays, tagged_model, with_tags


def test_a_pasted_tag_flips_the_other_class():
    found = what_if(grays(), tagged_model(), paste=RED, at=CORNER).to_dict()
    assert found["id"] == "change"
    assert found["verdict"] == "relied_on"
    assert found["accuracy"] == {"before": 1, "control": 1, "after": 0.5}
    assert {each["class"]: each["flips"] for each in found["classes"]} == {"dark": 10, "light": 0}
    assert [(each["class"], each["effect"]) for each in found["pulled_toward"]] == [("light", 10)]
    assert [each["name"] for each in found["flipped"]] == [f"{n:06}" for n in range(0, 20, 2)]


def test_a_model_that_ignores_the_tag_is_cleared():
    assert what_if(grays(), tagged_model(0), paste=RED, at=CORNER).verdict == "no_effect"


def test_a_paste_that_only_covers_the_subject_with_its_like_is_not_relied_on():
    images = [(image, 0) for image, label in grays() if not label]
    patch = Image.new("RGB", (8, 8), (95, 95, 95))
    assert (
        what_if(images, tagged_model(), paste=patch, at=(0.3, 0.3, 0.7, 0.7)).verdict != "relied_on"
    )


@pytest.mark.parametrize(
    ("images", "spec"),
    [
        pytest.param(grays(), {}, id="8 bits"),
        pytest.param(grays(size=(160, 96)), {"interpolation": "nearest"}, id="another size"),
        pytest.param([torch.full((3, 32, 32), n / 50) for n in range(6)], {}, id="preprocessed"),
        pytest.param(
            [np.full((32, 32), 900 + n, np.uint16) for n in range(6)],
            {"value_range": (0, 4095)},
            id="deep",
        ),
    ],
)
def test_alpha_is_respected_in_any_kind_of_image(images, spec):
    patch = Image.new("RGBA", (3, 5), (255, 0, 0, 102))
    found = what_if(images, tagged_model(**spec), paste=patch, at=CORNER)
    assert found.pulled_toward[0].effect == pytest.approx(10 * 0.4, abs=0.03)


def test_a_place_is_on_the_upright_image():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = [encoded(image, exif=sideways) for image, _ in grays()]
    assert what_if(files, tagged_model(), paste=RED, at=CORNER).pulled_toward[0].effect == 10


def test_each_image_gets_one_of_a_folders_crops(tmp_path):
    write_all(tmp_path, {"a.png": encoded(RED), "b.png": encoded(Image.new("RGB", (4, 4), "lime"))})
    rows = what_if(grays(), tagged_model(), paste=tmp_path, at=CORNER, target="light").rows
    moves = logit([row.after for row in rows]) - logit([row.control for row in rows])
    assert set(moves.round()) == {-10, 10}


def test_a_random_place_follows_the_content_and_the_seed_and_not_the_order():
    images, model = list(photos(6).values()), tiny_model()

    def scores(images, seed):
        return [row.after for row in what_if(images, model, paste=RED, seed=seed).rows]

    assert scores(images[::-1], 0)[::-1] == pytest.approx(scores(images, 0), abs=1e-6)
    assert scores(images, 1) != pytest.approx(scores(images, 0), abs=1e-6)


def test_with_no_labels_there_are_flips_and_no_accuracy():
    found = what_if([image for image, _ in grays()], tagged_model(), paste=RED, at=CORNER)
    assert found.accuracy is None
    assert found.summary.endswith("with it pasted on, 10 of 20 images flip, all to “light”.")


def test_hiding_a_planted_tag_costs_its_class():
    found = what_if(with_tags(grays()), tagged_model(), hide=CORNER, fill="#606060")
    assert found.verdict == "relied_on"
    assert [each.after for each in found.classes] == [1, 0]


def test_hiding_an_unused_region_is_no_effect_whatever_its_control_hides():
    found = what_if(with_tags(grays()), tagged_model(), hide=(0.7, 0.7, 1, 1), fill="white")
    assert found.verdict == "no_effect"


def test_a_swapped_border_brings_the_other_classs_tag():
    found = what_if(with_tags(grays()), tagged_model(), swap="border")
    assert found.verdict == "relied_on"
    assert found.accuracy.control == 1


def test_a_swap_needs_no_labels():
    images = [image for image, _ in with_tags(grays())]
    assert what_if(images, tagged_model(), swap="border").verdict == "relied_on"


@pytest.mark.parametrize("size", [(32, 32), (100, 70)])
def test_a_named_transform_moves_the_margin_by_its_amount(size):
    found = what_if(grays(size=size), tagged_model(), transform="brightness:-0.2")
    assert [(pull.label, pull.effect) for pull in found.pulled_toward] == [("dark", 4)]


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (ImageOps.invert, "relied_on"),
        (ImageOps.mirror, "no_effect"),
        (np.asarray, "no_effect"),
        (lambda image: np.asarray(image)[..., :1], "no_effect"),
    ],
)
def test_ones_own_function(function, verdict):
    assert what_if(grays(), tagged_model(), transform=function).verdict == verdict


def test_a_random_function_is_seeded_and_leaves_the_generators_alone():
    def shaded(image):
        shift = random.randrange(50)
        return image.point(lambda level: level + shift)

    state = random.getstate()
    first, second = (what_if(grays(), tagged_model(), transform=shaded).rows for _ in range(2))
    assert first == second
    assert len({round(logit(row.after) - logit(row.before), 1) for row in first}) > 2
    assert random.getstate() == state


def test_the_command_takes_a_function_from_a_file(tmp_path, capsys, own_registries):
    write_all(tmp_path / "photos", photos(5))
    (tmp_path / "mine.py").write_text("def same(image):\n    return image\n")
    line = [
        "whatif",
        tmp_path / "photos",
        "--model",
        tiny_manifest(tmp_path),
        "--out",
        tmp_path / "o",
    ]
    assert main([*map(str, line), "--transform", f"{tmp_path}/mine.py:same"]) == 0
    assert capsys.readouterr().out.startswith("The model does not rely on what same changes")
    assert [row["flipped"] for row in csv_rows(tmp_path / "o")] == ["false"] * 5


def test_a_stored_finding_is_repeated_on_other_images_and_another_model(tmp_path):
    what_if(grays(), tagged_model(), paste=RED, at=CORNER, out=tmp_path)
    again = what_if(grays(30), tagged_model(3), findings=tmp_path / "whatif.json", finding="change")
    assert again.pulled_toward[0].effect == 3


def test_a_finding_of_a_discovery_keeps_its_id():
    change = what_if(grays(), tagged_model(), paste=RED, at=CORNER).record.change
    discovery = {"cues": [{"id": "c0-1"}, {"id": "c1-1", "change": change | {"favours": "light"}}]}
    found = what_if(grays(), tagged_model(), findings=discovery, finding="c1-1").record
    assert found.id == "c1-1"
    assert found.effect == 10


def tag_as_a_cue():
    change = what_if(grays(), tagged_model(), paste=RED, at=CORNER).record.change
    return {"id": "c1-1", "change": change | {"favours": "light"}}


def test_a_cues_control_does_not_cover_the_real_cue():
    found = what_if(with_tags(grays()), tagged_model(), findings=tag_as_a_cue())
    assert found.accuracy.model_dump() == {"before": 1, "control": 1, "after": 0}
    assert [row.status for row in found.rows] == ["ok", "skipped"] * 10


def test_with_no_labels_a_cue_skips_what_is_predicted_as_its_class():
    images = [image for image, _ in with_tags(grays())]
    assert what_if(images, tagged_model(), findings=tag_as_a_cue()).record.tested == 10


def test_a_cue_that_was_learnt_in_reverse_is_relied_on():
    found = what_if(grays(), tagged_model(-10), findings=tag_as_a_cue())
    assert found.verdict == "relied_on"
    assert found.summary.endswith("it favours “dark” most.")


def test_a_sigmoid_label_flips_below_the_top_one():
    tagged = tagged_model()
    tagged.network.register_forward_hook(lambda _, __, logits: logits + torch.tensor([30, -5]))
    model = Model(tagged.network, ["dark", "light"], input=tagged.input, activation="sigmoid")
    found = what_if(grays(), model, paste=RED, at=CORNER)
    assert [row.flipped for row in found.rows] == [True] * 20
    assert {row.followed for row in found.rows} == {"light"}
    assert {(flip.before, flip.after) for flip in found.flipped} == {("not light", "light")}


def test_a_detection_is_followed():
    images = [tasks.scene(n) for n in range(6)]
    found = what_if(images, tasks.detector(), transform=lambda image: image.point(lambda _: 0))
    assert found.verdict == "relied_on"
    assert [row.after for row in found.rows] == [0] * 6


def test_a_regressions_output_is_followed():
    images, model = [tasks.scene(n) for n in range(3)], tasks.regressor()
    found = what_if(images, model, transform=ImageOps.invert, target="depth")
    expected = [{p.label: p.value for p in predict(ImageOps.invert(i), model)} for i in images]
    assert [row.after for row in found.rows] == pytest.approx([e["depth"] for e in expected], 1e-4)


def test_the_report_shows_examples_and_keeps_names_as_text(tmp_path):
    write_all(tmp_path, {f"<b>{n}.png": encoded(image) for n, (image, _) in enumerate(grays())})
    found = what_if(tmp_path, tagged_model(), paste=RED, at=CORNER)
    assert f"<h1>{found.summary}</h1>" in found.html
    assert found.html.count("<img") == 12
    assert "<b>0.png" not in found.html
    assert json.loads(json.dumps(found.to_dict()))["model"]["name"] == "tagged"
