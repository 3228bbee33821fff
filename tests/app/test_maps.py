"""Many images' maps, by command, Python call and job."""

import codecs
import csv
import hashlib
import io
import json
import random
import shutil
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from PIL import Image

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.runs.loop import Run
from support.jobs import ROUTE, finished, photos, post, submit, write_all
from support.service import LABELS, photo, tiny_manifest, tiny_model

CLASS_FOLDERS = {"cat/000.png": photo(0), "dog/000.png": photo(1), "dog/001.png": photo(2)}


def gradient_of(data, target=None):
    """By plain autograd."""
    model = tiny_model()
    inputs = model.preprocess(Image.open(io.BytesIO(data)))[0][None].requires_grad_()
    logits = model.network.eval()(inputs)[0]
    logits[logits.argmax() if target is None else target].backward()
    return inputs.grad[0].abs().amax(0).numpy()


def assert_map_of(data, file, target=None):
    np.testing.assert_allclose(np.load(file), gradient_of(data, target), atol=1e-7)


def index_of(folder):
    with Path(folder, "index.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(params=["here", "on a server"])
def explain(request, client, tmp_path, monkeypatch):
    """Runs the command, and gives its standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    here = request.param == "here"
    where = ["--model", str(tiny_manifest(tmp_path))] if here else ["--server", "http://testserver"]

    def command(line, code=0):
        with redirect_stderr(io.StringIO()) as err:
            ended = main(["explain", *line.split(), *where, "--method", "gradient", "--out", "o"])
        assert ended == code, err.getvalue()
        return err.getvalue()

    return command


def test_the_index_says_whose_map_each_file_is(explain, client):
    write_all(Path("photos"), CLASS_FOLDERS | {"dog/002.png": b"broken"})
    assert "gradsight: dog/002.png: " in explain("photos --npy --target truth", 1)
    *drawn, broken = index_of("o")
    assert [(line["source"], line["overlay"], line["target"]) for line in drawn] == [
        ("cat/000.png", "000.gradient.png", "cat"),
        ("dog/000.png", "000.gradient-2.png", "dog"),
        ("dog/001.png", "001.gradient.png", "dog"),
    ]
    for line in drawn:
        data = CLASS_FOLDERS[line["source"]]
        assert_map_of(data, Path("o", line["values"]), LABELS.index(line["target"]))
        assert json.loads(line["region"]) == {"left": 14, "top": 4, "width": 32, "height": 32}
        assert line["sha256"] == tiny_model().sha256
    assert broken["files"] == "[]"
    assert bool(broken["error"])
    listed = {name for line in drawn for name in json.loads(line["files"])}
    assert {path.name for path in Path("o").iterdir()} == {".gradsight", "index.csv", *listed}
    assert client.get(ROUTE).json()["evaluations"] == []


def test_overwrite_replaces_only_the_same_images_map(explain):
    write_all(Path("photos"), CLASS_FOLDERS)
    explain("photos/dog --npy")
    explain("photos/cat/000.png --npy")
    explain("photos/dog/000.png --npy --target index:2 --overwrite")
    assert_map_of(photo(1), "o/000.gradient.npy", 2)
    assert_map_of(photo(0), "o/000.gradient-2.npy")
    assert len(index_of("o")) == 3


def test_files_that_the_index_does_not_list_are_kept(explain):
    write_all(Path("photos"), {"a.png": photo()})
    write_all(Path("o"), own := {"a.gradient.png": b"mine", "index.csv": b"id,notes\n"})
    err = explain("photos")
    assert {name: Path("o", name).read_bytes() for name in own} == own
    assert "index-2.csv" in err
    assert Path("o/a.gradient-2.png").exists()


def test_an_archive(explain):
    shutil.make_archive("set", "zip", write_all(Path("photos"), CLASS_FOLDERS))
    for _ in range(2):
        explain("set.zip --npy")
    assert len(index_of("o")) == 3
    for line in index_of("o"):
        assert_map_of(CLASS_FOLDERS[line["source"]], Path("o", line["values"]))


def test_any_series_of_runs_leaves_each_image_its_own_map(tmp_path):
    chance, model = random.Random(0), tiny_model()
    names = [f"{d}/{s}" for d in "xy" for s in ("a.png", "A.png", "a.jpg", "=a;=1.png", 'é ".png')]
    images = {name: photo(seed) for seed, name in enumerate(names)}
    folder, seen = write_all(tmp_path / "photos", images), set()
    for _ in range(5):
        seen.update(some := chance.sample(names, 4))
        paths = [folder / name for name in some]
        app.explain_many(paths, model, method="gradient", out=tmp_path / "o", overwrite=True)
        lines = index_of(tmp_path / "o")
        assert len(lines) == len(seen)
        assert len({line["files"].casefold() for line in lines}) == len(seen)
        for line in lines:
            name = line["path"].removeprefix(f"{folder}/").replace("'", "")
            assert_map_of(images[name], tmp_path / "o" / json.loads(line["files"])[1])


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_call_draws_only_the_rest(tmp_path, monkeypatch, damaged):
    folder, out = write_all(tmp_path / "photos", images := photos(20)), tmp_path / "o"

    def ctrl_c(*arguments, **keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "finish", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            app.explain_many(folder, tiny_model(), method="gradient", out=out)
    if damaged:
        next(out.glob(".unfinished-*/attachments/*")).write_bytes(b"PK")
    read, original = [], ImageReader._read
    monkeypatch.setattr(ImageReader, "_read", lambda *a: read.append(a) or original(*a))
    maps = app.explain_many(folder, tiny_model(), method="gradient", out=out)
    assert len(read) == (20 if damaged else 12)
    for found, data in zip(maps, images.values(), strict=True):
        assert_map_of(data, found.files[1])
    assert not list(out.glob(".unfinished-*"))


def test_chunks_that_are_cut_short_for_memory_lose_no_image(monkeypatch):
    monkeypatch.setattr("gradsight.app.runs.loop._MOST_ATTACHED_BYTES", 1)
    monkeypatch.setattr(Run, "_full_batch", lambda run: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    images = list(photos(8).values())
    for found, data in zip(
        app.explain_many(images, tiny_model(), method="gradient"), images, strict=True
    ):
        assert_map_of(data, found.files[1])


@pytest.mark.parametrize(
    "question",
    [
        {"method": "smoothgrad", "params": {"samples": 3}, "seed": 5},
        {"method": "auto", "target": 2, "versus": "dog"},
        {"weights": {3: 1.0, "cat": -2.0}},
    ],
    ids=str,
)
def test_each_map_is_that_of_one_call(question):
    images = list(photos(2).values())
    for found, data in zip(app.explain_many(images, tiny_model(), **question), images, strict=True):
        alone = app.explain(data, tiny_model(), **question)
        np.testing.assert_allclose(found.aligned, alone.aligned, atol=1e-6)
        assert np.abs(np.asarray(found.overlay, int) - np.asarray(alone.overlay)).max() <= 3
        assert found.target == alone.target.index
        assert found.warnings == alone.warnings


def test_with_no_folder_given_the_files_last_as_long_as_a_map_does():
    (found,) = app.explain_many([photo()], tiny_model(), method="gradient")
    assert_map_of(photo(), file := found.files[1])
    del found
    assert not file.parent.exists()


def test_a_job_ends_in_one_archive(client):
    images = {"../x/a.png": photo(0), "a.png": photo(1), "bad.png": b"?"}
    url = submit(client, images, analysis="maps", methods="gradient,gradcam", target="dog")
    assert finished(client, url)["files"] == ["maps.zip"]
    with ZipFile(io.BytesIO(client.get(f"{url}/maps.zip").content)) as archive:
        lines = list(csv.DictReader(io.StringIO(archive.read("index.csv").decode())))
        assert [line["overlay"] for line in lines] == [
            *("a.gradient.png", "a.gradcam.png", "a.gradient-2.png", "a.gradcam-2.png", "", "")
        ]
        assert len(archive.namelist()) == 9
        for line in lines[0:4:2]:
            assert_map_of(images[line["source"]], io.BytesIO(archive.read(line["values"])), 1)
    assert client.delete(url).is_success


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"target": "truth"}, "needs labels"),
        ({"benchmarks": "deletion"}, "Unknown option benchmarks"),
        ({"params": '{"rise": {}}'}, "not among the methods"),
        ({"target": "cat", "versus": "cat"}, "the same class"),
    ],
)
def test_a_hopeless_job_is_refused(client, fields, words):
    answer = post(client, photos(1), analysis="maps", **fields)
    assert answer.status_code == 422, answer.text
    assert words in answer.text, answer.text


def test_erasing_is_never_answered_from_a_run_without_it(explain, tmp_path):
    (tmp_path / "a.png").write_bytes(photo())
    mask = np.tri(40, 60, dtype=bool)
    Image.fromarray(mask).save(tmp_path / "m.png")
    for flag, erase in [("[]", None), ("[[9,9,30,30]]", [[9, 9, 30, 30]]), ("m.png", mask)]:
        explain(f"a.png --npy --out o --fill red --erase {flag}")
        expected = app.explain(photo(), tiny_model(), method="gradient", erase=erase, fill="red")
        values = np.load(Path("o", index_of("o")[0]["values"]))
        np.testing.assert_allclose(values, expected.map, atol=1e-8)
    masked, boxed, whole = index_of("o")
    assert masked["erase"] == f"mask {hashlib.sha256(Path('m.png').read_bytes()).hexdigest()}"
    assert json.loads(boxed["erase"]) == [[9, 9, 30, 30]]
    assert [line["fill"] for line in (masked, boxed, whole)] == ["red", "red", ""]


def test_a_later_question_leaves_an_earlier_results_map_as_it_was(tmp_path):
    def call(**question):
        (found,) = app.explain_many(
            [photo()], tiny_model(), method="gradient", out=tmp_path, **question
        )
        return found

    cat, dog = call(target="cat"), call(target="dog")
    once, twice = call(weights={"cat": 1, "dog": -1}), call(weights={"cat": 2, "dog": -2})
    assert_map_of(photo(), cat.files[1], 0)
    assert_map_of(photo(), dog.files[1], 1)
    np.testing.assert_allclose(2 * once.map, twice.map, atol=1e-7)
    assert call(target="dog").files == dog.files
    assert len(index_of(tmp_path)) == 4


def test_an_edited_index_or_overlay_is_kept_even_with_overwrite(explain):
    write_all(Path("photos"), {"a.png": photo()})
    explain("photos")
    Path("o/a.gradient.png").write_bytes(b"annotated")
    explain("photos --overwrite")
    Path("o/index.csv").write_bytes(notes := Path("o/index.csv").read_bytes() + b"my notes")
    explain("photos --overwrite")
    assert Path("o/a.gradient.png").read_bytes() == b"annotated"
    assert Path("o/index.csv").read_bytes() == notes
    assert "a.gradient-2.png" in Path("o/index-2.csv").read_text()


def test_the_index_has_names_as_they_are_and_excel_reads_them(explain):
    write_all(Path("photos"), dict.fromkeys(names := ["100%22.png", "кошка.png"], photo()))
    explain("photos")
    assert [line["source"] for line in index_of("o")] == names
    assert Path("o/index.csv").read_bytes().startswith(codecs.BOM_UTF8)
