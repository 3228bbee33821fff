"""Browsing an evaluation, checked against its own downloads and the routes for one image."""

import csv
import io
import json
import random
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from torch import nn

from gradsight.app import create_app
from gradsight.app.gallery.index import opened_index
from gradsight.app.gallery.listing import GalleryListing, Selection
from gradsight.app.runs.folder import RunFolder
from support.jobs import ROUTE, finished, photos, post, rows, submit, until
from support.networks import tiny_cnn
from support.service import LABELS, encoded, photo, tiny_model
from support.tasks import TASKS, scene

SCORED = {"methods": "gradient,smoothgrad", "benchmarks": "sparseness,deletion", "seed": 5}
SCORED["params"] = json.dumps({"smoothgrad": {"samples": 2}, "deletion": {"steps": 2}})
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)])


def by_colour(labels=LABELS, name="tiny"):
    """It predicts the class of an image's strongest channel."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4, bias=False))
    nn.init.eye_(network[2].weight)
    return tiny_model(network, labels, name)


def tinted(seed):
    noise = np.asarray(Image.open(io.BytesIO(photo(seed))))
    return encoded(Image.fromarray((0.6 * noise + 0.4 * COLOURS[seed % 3]).astype(np.uint8)))


def listed(client, url, **query):
    return client.get(f"{url}/images", params=query).raise_for_status().json()


def thumbnail(client, url, position, **query):
    answer = client.get(f"{url}/images/{position}/thumbnail", params=query).raise_for_status()
    return np.asarray(Image.open(io.BytesIO(answer.content), formats=["JPEG"]), float)


def distance(pixels, png):
    """JPEG alone moves a pixel by a few levels."""
    other = Image.open(io.BytesIO(png)).convert("RGB")
    return np.abs(pixels - np.asarray(other.resize(pixels.shape[1::-1], Image.LANCZOS))).mean()


def folder_of(client, url):
    return client.app.state.jobs.store.folder(url.rpartition("/")[2]).path


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    models = by_colour(), by_colour(["3", "Cat", "bird", "dog"], "reordered")
    with TestClient(create_app(*models, precision="exact", data_dir=data)) as started:
        yield started


@pytest.fixture(scope="module")
def scored(client):
    images = {f"{'Éa_%'[n % 4]}{(7 * n) % 30}.png": tinted(n) for n in range(30)}
    table = "".join(f"{name},index:{n % 4}\n" for n, name in enumerate(images) if n % 5)
    images |= {"=broken.png": b"\0", "clear.png": encoded(Image.new("RGBA", (40, 40)))}
    url = submit(client, images, model="tiny", labels=f"file,label\n{table}", name="Val", **SCORED)
    assert finished(client, url)["failed_images"] == 1
    return url


def test_any_selection_is_what_the_rows_give(client, scored):
    everything, draw = rows(client, scored), random.Random(0)
    only = {
        "mistakes": lambda r: None not in (r["truth"], r["predicted"]) and not only["correct"](r),
        "correct": lambda r: r["truth"] is not None and r["truth"] == r["predicted"],
        "unlabelled": lambda r: r["truth"] is None,
        "failed": lambda r: r["error"],
        "warned": lambda r: r["warnings"],
    }
    choices = {"only": [*only], "truth": range(4), "predicted": range(3)}
    choices["search"] = ["é", "%", "_1", "DOG", "=sum", " 2 ", "'"]
    found = Counter()
    for _ in range(150):
        query = {key: draw.choice(each) for key, each in choices.items() if draw.random() < 0.3}
        query |= {key: draw.choice(SCORED[f"{key}s"].split(",")) for key in ("method", "benchmark")}
        same = [key for key in ("method", "benchmark", "truth", "predicted") if key in query]
        wanted = [
            row
            for row in everything
            if all(row[key] == query[key] for key in same)
            if "only" not in query or only[query["only"]](row)
            if query.get("search", "").strip().lower()
            in "\n".join(row[k] or "" for k in ("name", "truth_label", "predicted_label")).lower()
        ]
        sort, down = draw.choice(["position", "name", "probability", "score"]), draw.random() < 0.5
        having = [row for row in wanted if row[sort] is not None]
        having.sort(key=lambda r: r["name"].lower() if sort == "name" else r[sort], reverse=down)
        wanted = having + [row for row in wanted if row[sort] is None]
        offset = draw.choice([0, 0, 3])
        page = listed(client, scored, **query, sort=sort, descending=down, offset=offset, limit=20)
        assert page["total"] == len(wanted), query
        for image, row in zip(page["images"], wanted[offset : offset + 20], strict=True):
            [result] = image["results"]
            shown = {key: value for key, value in (image | result).items() if key in row}
            assert shown == {key: row[key] for key in shown}, query
            found[query.get("only")] += 1
    assert found.keys() == {None, *only}


def test_no_image_costs_a_search_through_all_rows(client, scored):
    selection = Selection(method="gradient", benchmark="deletion", sort="score", only="warned")
    with opened_index(RunFolder(folder_of(client, scored))) as index:
        listing = GalleryListing(index, selection)
        index.set_trace_callback((queries := []).append)
        assert [*listing.images()]
        index.set_trace_callback(None)
        steps = [
            step[3] for each in queries for step in index.execute(f"EXPLAIN QUERY PLAN {each}")
        ]
    assert {step.split()[0] for step in steps if " results" in step} == {"SEARCH"}


def test_the_confusion_table_counts_the_rows(client, scored):
    images = rows(client, scored)[::4]
    pairs = Counter((r["truth"], r["predicted"]) for r in images if r["truth"] is not None)
    table = client.get(f"{scored}/confusion").json()
    assert {(cell["truth"], cell["predicted"]): cell["images"] for cell in table["cells"]} == pairs
    wrong = sum(count for (truth, predicted), count in pairs.items() if truth != predicted)
    assert table["images"] == 32
    assert table["compared"] == 24
    assert table["mistakes"] == wrong
    assert table["classes"][3] == {"index": 3, "label": "=sum(1)", "true": 6, "predicted": 0}


def test_a_selection_downloads_as_text_that_no_spreadsheet_runs(client, scored):
    query = {"method": "gradient", "benchmark": "deletion", "sort": "score"}
    text = client.get(f"{scored}/images.csv", params=query).content.decode("utf-8-sig")
    lines, images = [*csv.DictReader(io.StringIO(text))], listed(client, scored, **query)["images"]
    assert [float(line["score"]) for line in lines[:-1]] == [
        image["results"][0]["score"] for image in images[:-1]
    ]
    assert lines[-1]["name"] == "'=broken.png"
    assert {line["truth"] for line in lines} == {"", "cat", "dog", "3", "'=sum(1)"}


@pytest.mark.parametrize(
    ("path", "status", "complaint"),
    [
        ("images?sort=score", 422, "needs a method and a benchmark"),
        ("images?sort=strength", 422, "needs a cue"),
        ("images?method=rise", 422, "it has gradient, smoothgrad"),
        ("images?cue=c0-1", 404, "no cue 'c0-1'"),
        (f"images?truth={2**63}", 422, "truth"),
        ("images?mistakes=true", 422, "mistakes"),
        ("cues", 404, "analysis=discover"),
        ("images/32/thumbnail", 404, "0 to 31"),
        ("images/30/thumbnail", 415, "not a known kind of image"),
        ("images/30/thumbnail?method=gradient", 404, "could not be measured"),
        ("images/0/thumbnail?method=rise", 422, "it has gradient, smoothgrad"),
        ("images/0/thumbnail?box=70,0,80,10", 422, "no pixel of the 60 x 40 image"),
        ("images/0/thumbnail?box=9,9,1,1", 422, "no pixel"),
        ("images/0/thumbnail?box=1,1,nan,9", 422, "box"),
        ("images/0/thumbnail?crop=true", 422, "crop only with a box"),
    ],
)
def test_what_an_evaluation_lacks_is_named(client, scored, path, status, complaint):
    answer = client.get(f"{scored}/{path}")
    assert answer.status_code == status, answer.text
    assert complaint in answer.json()["detail"], answer.text


def test_a_thumbnail_and_its_box_are_upright(client):
    upright, exif = Image.new("RGB", (900, 600), "navy"), Image.Exif()
    upright.paste("white", (600, 90, 750, 240))
    exif[0x0112] = 6
    turned = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    url = submit(client, {"a.png": turned}, model="tiny", analysis="maps")
    assert (whole := thumbnail(client, url, 0)).shape == (213, 320, 3)
    assert distance(whole, encoded(upright)) < 2
    crop = thumbnail(client, url, 0, box="600,90,750,240", crop=True)
    assert crop[20:-20, 20:-20].min() > 240
    assert crop[:8, :, 0].max() < 20
    red, _, blue = thumbnail(client, url, 0, box="90,300,180,390").transpose(2, 0, 1)
    y, x = np.nonzero(red - blue > 128)
    assert [x.min(), y.min(), x.max(), y.max()] == pytest.approx([32, 107, 64, 139], abs=1)


def test_a_map_has_the_parameters_seed_and_class_that_were_scored(serve):
    client, image = serve(), photo(1, (400, 300))
    asked = {"seed": 5, "sign": "signed"}
    url = submit(client, {"dog/a.png": image}, **SCORED | asked, target="truth")
    finished(client, url)
    shown = thumbnail(client, url, 0, method="smoothgrad")
    asked |= {"method": "smoothgrad", "params": '{"samples": 2}', "target": "dog", "format": "png"}
    right, *others = (
        distance(shown, client.post("/v1/saliency", params=asked | change, content=image).content)
        for change in ({}, {"seed": 6}, {"target": "cat"}, {"params": '{"samples": 3}'})
    )
    assert 2 * right < min(others)


@pytest.mark.parametrize("task", TASKS)
def test_a_map_of_another_task_has_its_question(serve, task):
    model, question = TASKS[task]
    client, image = serve(model()), encoded(scene(0))
    asked = {key: str(value) for key, value in question.items()}
    url = submit(client, {"a.png": image}, methods="auto", benchmarks="sparseness", **asked)
    assert finished(client, url)["task"] == task
    asked |= {"method": "auto", "format": "png", "sign": "absolute" * (task == "regression")}
    answer = client.post("/v1/saliency", params=asked, content=image)
    assert distance(thumbnail(client, url, 0, method="auto"), answer.content) < 6
    value = listed(client, url, sort="value")["images"][0]["value"]
    assert value == pytest.approx(float(answer.headers["Gradsight-Value"]), rel=1e-4)


def test_a_batch_outlives_its_model_and_gets_no_map_from_another(serve):
    client, images = serve(), {"bad.png": b"\0", "a/x.png": photo(1), "b/x.png": photo(2)}
    maps = submit(client, images, analysis="maps", methods="gradient,gradcam")
    scores = submit(client, images, benchmarks="sparseness")
    finished(client, maps), finished(client, scores)
    client = serve(tiny_model(tiny_cnn(seed=1), labels=list("abcd")))
    archive = zipfile.ZipFile(io.BytesIO(client.get(f"{maps}/maps.zip").content))
    shown = thumbnail(client, maps, 2, method="gradcam")
    nearest = {n: distance(shown, archive.read(n)) for n in archive.namelist() if ".png" in n}
    assert min(nearest, key=nearest.get) == "x.gradcam-2.png"

    assert listed(client, scores)["images"][1]["predicted_label"] in LABELS
    assert distance(thumbnail(client, scores, 1), photo(1)) < 5
    refused = client.get(f"{scores}/images/1/thumbnail?method=auto")
    assert refused.status_code == 409
    assert "no longer served" in refused.text


def test_one_key_never_sees_anothers_thumbnails(serve, tmp_path):
    client, urls = serve(api_keys="ana:one,ben:two"), {}
    for seed, secret in enumerate(["one", "two"]):
        client.headers["Authorization"] = f"Bearer {secret}"
        urls[secret] = submit(client, {"a.png": photo(seed)}, analysis="maps")
        finished(client, urls[secret])
        for _ in ("drawn", "stored"):
            assert distance(thumbnail(client, urls[secret], 0), photo(seed)) < 5
            thumbnail(client, urls[secret], 0, method="auto")
    for query in ("", "?method=auto", "?box=0,0,9,9"):
        own, other = (client.get(f"{urls[s]}/images/0/thumbnail{query}") for s in ("two", "one"))
        assert own.headers["Cache-Control"] == "no-store"
        assert other.status_code == 404
    assert post(client, {}, source=urls["one"].rpartition("/")[2]).status_code == 404
    client.delete(urls["two"])
    assert {path.parents[1] for path in tmp_path.rglob("*.jpg")} == {folder_of(client, urls["one"])}


def test_the_gallery_follows_a_run_and_mends_its_index(serve, gate):
    client = serve()
    url = submit(client, photos(40, gate_at=39), benchmarks="sparseness")
    gate.holder()
    until(client, url, lambda status: status["progress"]["done"])
    assert 0 < listed(client, url)["total"] < 40
    assert client.get(f"{url}/images/39/thumbnail?method=auto").status_code == 409
    gate.open()
    finished(client, url)
    assert (whole := listed(client, url))["total"] == 40

    folder = folder_of(client, url)
    next(folder.glob("cache/*.sqlite")).write_bytes(b"garbled" * 1000)
    assert client.get(f"{url}/images").status_code == 503
    assert listed(client, url) == whole


def test_rows_stored_twice_are_listed_once_and_lost_ones_are_missed(client, scored):
    copy = RunFolder(folder_of(client, scored).with_name("f" * 32))
    shutil.copytree(folder_of(client, scored), copy.path, ignore=shutil.ignore_patterns("cache"))
    copy.save_chunk(range(5, 9), [line.decode().strip() for line in [*copy.rows()][20:36]], [])
    assert listed(client, f"{ROUTE}/{copy.id}") == listed(client, scored)
    shutil.rmtree(copy.cache)
    min(copy.path.glob("rows/*")).write_text("")
    assert client.get(f"{ROUTE}/{copy.id}/images").status_code == 409


def test_an_image_that_a_method_skipped_is_listed_with_no_result(client, scored):
    copy = RunFolder(folder_of(client, scored).with_name("e" * 32))
    shutil.copytree(folder_of(client, scored), copy.path, ignore=shutil.ignore_patterns("cache"))
    lines = [*map(json.loads, copy.rows_of(chunk := copy.chunks()[0]))]
    lines[2:4] = [
        line | {"score": None, "error": "Not needed.", "status": "skipped"} for line in lines[2:4]
    ]
    min(copy.path.glob("rows/*")).unlink()
    copy.save_chunk(chunk, [*map(json.dumps, lines)], [])
    first, second, *_ = listed(client, f"{ROUTE}/{copy.id}", method="smoothgrad")["images"]
    assert len(first["results"]) == 0
    assert len(second["results"]) == 2


def test_a_batch_can_be_renamed(client):
    url = submit(client, photos(1), key="once", model="tiny", analysis="maps", name="First")
    assert client.patch(url, json={"name": " <b>\n"}).json()["name"] == "<b>\ufffd"
    assert submit(client, photos(1), key="once", model="tiny", analysis="maps", name="First") == url
    client.patch(url, json={"name": ""})
    assert client.get(url).json()["name"] is None
    assert client.patch(url, json={"name": "x" * 201}).status_code == 422


def test_its_images_run_again_with_their_classes_matched_by_name(client):
    images = {f"{n}.png": tinted(n) for n in range(4)}
    truths = [["dog"], ["cat", "label:3"], ["=sum(1)"], ["cat", "=sum(1)"]]
    labels = json.dumps(dict(zip(images, truths, strict=True)))
    boxes = "file,xmin,ymin,xmax,ymax\n0.png,10,10,40,30\n"
    first = submit(client, images, model="tiny", labels=labels, boxes=boxes, analysis="accuracy")
    source = finished(client, first)["id"]
    again = submit(client, {}, model="reordered", source=source, benchmarks="localization")
    relabelled = submit(
        client, {}, model="tiny", source=source, labels="file,label\n2.png,cat\n", analysis="maps"
    )
    assert post(client, images, model="tiny", source=source).status_code == 422
    client.delete(first)

    status, found = finished(client, again), rows(client, again)
    assert [row["truth_label"] for row in found] == ["dog", "Cat", None, None]
    assert [row["score"] is not None for row in found] == [True, False, False, False]
    assert status["source"] == source
    assert "left out: '=sum(1)'" in status["warnings"][0]
    assert RunFolder(folder_of(client, again)).items(range(1, 2))[0].other_truths == (0,)
    assert client.get(f"{again}/images/2").content == images["2.png"]
    finished(client, relabelled)
    assert [row["truth_label"] for row in rows(client, relabelled)] == [None, None, "cat", None]


def test_a_discovery_needs_a_name_for_each_image(client):
    files = [("images", ("a.png", photo(seed))) for seed in (1, 2)]
    answer = client.post(ROUTE, files=files, data={"model": "tiny", "analysis": "discover"})
    assert answer.status_code == 422
    assert "named 'a.png'" in answer.text
