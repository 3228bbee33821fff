"""The maps of one run are never the images of the next, whichever way they come in."""

import csv

import pytest
from PIL import Image

from gradsight import app
from support.jobs import write_all
from support.service import photo, tiny_model

MODEL = tiny_model()
PLAN = {"methods": ["gradient"], "benchmarks": ["sparseness"]}


@pytest.mark.parametrize("out", [".", "cat/maps"])
def test_a_folder_with_its_own_maps_is_scored_as_before(tmp_path, out):
    write_all(tmp_path, {"a.png": photo(), "cat/b.png": photo(1)})
    before = app.evaluate(tmp_path, MODEL, **PLAN)
    app.explain_many(tmp_path, MODEL, method="gradient", out=tmp_path / out)
    after = app.evaluate(tmp_path, MODEL, **PLAN)
    assert after.rows == before.rows
    assert after.warnings == before.warnings
    assert "own output" in " ".join(after.notes)


def test_an_overlay_that_is_named_is_explained(tmp_path):
    [first] = app.explain_many([photo()], MODEL, method="gradient", out=tmp_path)
    [second] = app.explain_many(first.files[:1], MODEL, method="gradient")
    assert second.error is None


@pytest.mark.parametrize(
    ("name", "fields", "is_kept"),
    [("out/b.png", {}, False), ("b.png", {}, True), ("out/b.png", {"keep_overlays": True}, True)],
)
def test_an_uploaded_overlay_is_left_out_of_a_folder_only(client, name, fields, is_kept):
    overlay = client.post("/v1/saliency", files={"image": photo()}, data={"format": "png"}).content
    files = [("images", ("a.png", photo())), ("images", (name, overlay))]
    answer = client.post("/v1/robustness", files=files, data={"method": "gradient", **fields})
    assert (name in [result["name"] for result in answer.json()["results"]]) == is_kept


def test_maps_keep_their_paths_where_a_class_folder_looks_like_masks(tmp_path):
    for label, picture in (
        ("face", Image.new("RGB", (8, 8), "red")),
        ("mask", Image.new("1", (8, 8))),
    ):
        (tmp_path / label).mkdir()
        picture.save(tmp_path / label / "1.png")
    maps = app.explain_many(tmp_path, tiny_model(labels=["face", "mask", "c", "d"]))
    with maps.index_file.open(newline="") as file:
        paths = {line["source"]: line["path"] for line in csv.DictReader(file)}
    assert paths == {name: str(tmp_path / name) for name in ("face/1.png", "mask/1.png")}
