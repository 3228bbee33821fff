"""Bad input to a what-if gets a clear error, or fails only its image."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from gradsight.app import Client, UserError, create_app, what_if
from gradsight.app.calls import remote
from support import tasks
from support.jobs import finished, photos, post, submit
from support.service import encoded, tiny_model
from support.whatif import CORNER, RED, grays, tagged_model


def stored(**change):
    return {"id": "change", "change": change}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name a change"),
        ({"paste": RED, "hide": CORNER}, "only one of paste and hide"),
        ({"hide": CORNER, "at": CORNER}, "at goes with paste"),
        ({"paste": b""}, "is empty"),
        ({"paste": b"a line of text"}, "cannot be read"),
        ({"paste": []}, "0 pictures"),
        ({"paste": Path("missing.png")}, "Cannot read 'missing.png'"),
        ({"paste": Image.new("RGBA", (4, 4))}, "wholly transparent"),
        ({"paste": Image.new("1", (5000, 4000))}, "too large"),
        ({"paste": Image.new("RGB", (300, 300))}, "would cover most of this image"),
        ({"paste": RED, "at": (0, 0, 8, 8)}, "at=0,0,8,8 is no box"),
        ({"hide": (-0.1, 0, 1, 1)}, "is no box"),
        ({"hide": (0.5, 0, 0.5, 1)}, "is no box"),
        ({"hide": (0, 0, 1)}, "is no box"),
        ({"hide": CORNER, "fill": "plaid"}, "fill is 'plaid'"),
        ({"transform": "twirl"}, "no transform 'twirl'; choose from"),
        ({"transform": "noise:lots"}, "from 0 to 1"),
        ({"transform": "sharpness:nan"}, "from 0 to 50"),
        ({"transform": "missing.py:f"}, "no file missing.py"),
        ({"transform": lambda image: None}, "returned NoneType"),
        ({"transform": lambda image: np.moveaxis(np.asarray(image), 2, 0)}, r"shape \(3, 32, 32"),
        ({"transform": lambda image: np.zeros((32, 32), np.uint16)}, "an array of uint16"),
        ({"transform": lambda image: np.zeros((0, 32), np.uint8)}, r"shape \(0, 32"),
        ({"transform": lambda image: Image.new("I;16", image.size, 300)}, "in mode I;16"),
        ({"transform": lambda image: image.convert("F")}, "in mode F"),
        ({"transform": lambda image: 1 / 0}, "raised ZeroDivisionError"),
        ({"findings": b"[1]"}, "must be a discovery.json or a whatif.json"),
        ({"findings": {"format_version": 2}}, "upgrade"),
        ({"findings": {"cues": [{"id": "a"}, {"id": "b"}]}}, "finding to one of a, b"),
        ({"findings": {"cues": [{"id": "a"}]}, "finding": "b"}, "no finding 'b'"),
        ({"findings": {"cues": [{"id": "a"}]}}, "did not store how to repeat a"),
        ({"findings": stored(kind="function", name="mine.py:f")}, "holds no code"),
        ({"findings": stored(kind="transform", name="mine.py:f", amount=1)}, "is damaged"),
        ({"findings": stored(kind="paste", patches=[{"picture": "AAAA"}])}, "not a PNG"),
    ],
)
def test_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        what_if(grays(2), tagged_model(), **options)


def test_a_swap_is_refused_for_one_class_but_a_paste_is_not():
    images = grays()[::2]
    with pytest.raises(UserError, match="one class only"):
        what_if(images, tagged_model(), swap="border")
    assert what_if(images, tagged_model(), paste=RED, at=CORNER).verdict == "relied_on"


def test_a_swap_needs_a_classifier():
    with pytest.raises(UserError, match="needs a classifier"):
        what_if([tasks.scene(0)], tasks.regressor(), swap="border", target="age")


def test_a_transform_that_raises_fails_only_that_image():
    def picky(image):
        if image.getpixel((0, 0))[0] == 100:
            raise ValueError("too dark")
        return image

    found = what_if(grays(), tagged_model(), transform=picky)
    assert [row.status for row in found.rows] == ["failed"] + ["ok"] * 19
    assert "1 of 20 images failed. picky raised ValueError: too dark" in found.record.warnings


def test_an_image_whose_crop_leaves_out_the_box_is_skipped():
    images = [*grays(6), *grays(1, size=(200, 32))]
    found = what_if(images, tagged_model(resize="crop", crop_fraction=1), hide=CORNER)
    assert [row.status for row in found.rows] == ["ok"] * 6 + ["skipped"]


def test_copies_of_one_image_confirm_nothing():
    assert what_if(grays(1) * 20, tagged_model(), paste=RED, at=CORNER).verdict == "unconfirmed"


def test_a_server_runs_no_file_and_reads_none(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nsame = lambda i: i")
    (tmp_path / "red.png").write_bytes(encoded(RED))
    fields = {"transform": f"{tmp_path}/mine.py:same", "paste": str(tmp_path / "red.png")}
    with TestClient(create_app(tiny_model(), data_dir=tmp_path / "data")) as client:
        for name, value in fields.items():
            assert post(client, photos(1), analysis="whatif", **{name: value}).is_client_error
        monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
        with pytest.raises(UserError, match="cannot go to a server"):
            Client("x").what_if(grays(), transform=fields["transform"])
    assert not (tmp_path / "ran").exists()


def test_a_change_on_which_the_model_gives_nan_fails_only_that_image():
    model = tagged_model()
    model.network.register_forward_hook(
        lambda _, inputs, logits: logits.masked_fill(inputs[0][:, :1, 0, 0] == 0, float("nan"))
    )
    found = what_if(grays(), model, transform=lambda image: image.point(lambda v: v * (v != 100)))
    assert [row.status for row in found.rows] == ["failed"] + ["ok"] * 19


def test_a_server_says_that_nothing_was_tested_and_what_an_empty_file_means(tmp_path):
    with TestClient(create_app(tiny_model(), data_dir=tmp_path)) as client:
        url = submit(client, {"a.png": b"text"}, analysis="whatif", transform="noise")
        warnings = finished(client, url)["warnings"]
        sentence = client.get(f"{url}/whatif.json").json()["sentence"]
        refusal = post(client, photos(1), analysis="whatif", paste=b"").json()["detail"]
    assert sentence.startswith("No image could be tested")
    assert sentence in warnings
    assert "An empty file" in refusal
