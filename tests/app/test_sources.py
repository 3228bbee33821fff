"""The same images give the same rows wherever they lie, under their own names."""

import functools
import io
import threading
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.datasets import packed
from support.jobs import csv_rows, write_all
from support.service import LABELS, photo, tiny_manifest, tiny_model
from support.stored_images import hub_parquet, labelled_shard, parquet_bytes, shard

IMAGES = {f"p{n}.png": photo(n) for n in range(6)}
TRUTHS = [1, 0, 2, 1, 3, 0]
TABLE = "".join(f"{n},index:{t}\n" for n, t in zip(IMAGES, TRUTHS, strict=True))
TABLE = f"file,label\n{TABLE}".encode()
PLAN = {"methods": ["gradient"], "benchmarks": ["sparseness"], "target": "truth"}
MODEL = tiny_model()


@pytest.fixture(autouse=True)
def project(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(client)))
    write_all(Path("photos"), IMAGES | {"labels.csv": TABLE})


def rows_of(images, **keywords):
    return app.evaluate(images, MODEL, **PLAN | keywords).rows


@functools.cache
def folder_rows():
    return rows_of("photos")


def names_and_truths(images, **keywords):
    return [(row.name, row.truth) for row in rows_of(images, target=None, **keywords)]


def halves():
    pairs = list(IMAGES.items())
    return [(dict(pairs[:4]), TRUTHS[:4]), (dict(pairs[4:]), TRUTHS[4:])]


def parquet_files():
    """They number the classes in the reverse of the model's order."""
    return {
        f"test-{n}.parquet": hub_parquet(
            images, [3 - truth for truth in truths], LABELS[::-1], row_group_size=3
        )
        for n, (images, truths) in enumerate(halves())
    }


def shards(suffix="tar", mode="w"):
    return {f"s-0{n}.{suffix}": labelled_shard(*half, mode) for n, half in enumerate(halves())}


def local(files, location):
    write_all(Path("data"), files)
    return location


def stored(s3, files, location):
    for name, data in files.items():
        s3.put(f"data/{name}", data)
    return f"{s3.url}/{location}"


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (IMAGES | {"labels.csv": TABLE}).items():
            archive.writestr(name, data)
    return {"all.zip": file.getvalue()}


def frame(**columns):
    return pandas.DataFrame({"label": [f"label:{LABELS[truth]}" for truth in TRUTHS], **columns})


def pictures():
    return [Image.open(io.BytesIO(data)) for data in IMAGES.values()]


def dicts(images):
    return [
        {"id": name, "image": image, "label": truth}
        for name, image, truth in zip(IMAGES, images, TRUTHS, strict=True)
    ]


FORMS = {
    "prefix": lambda s3: s3.put_folder(Path("photos"), "photos"),
    "prefix with a slash": lambda s3: s3.put_folder(Path("photos"), "photos") + "/",
    "file URL": lambda s3: Path("photos").absolute().as_uri(),
    "zip in S3": lambda s3: stored(s3, zipped(), "data/all.zip"),
    "chained URL": lambda s3: "zip://::" + local(zipped(), "data/all.zip"),
    "one Parquet file": lambda s3: local(
        {"a.parquet": hub_parquet(IMAGES, TRUTHS, LABELS)}, Path("data/a.parquet")
    ),
    "Parquet folder": lambda s3: local(parquet_files(), "data"),
    "Parquet glob in S3": lambda s3: stored(s3, parquet_files(), "data/test-*.parquet"),
    "Parquet of paths": lambda s3: stored(
        s3, IMAGES | {"t.parquet": parquet_bytes(frame(path=list(IMAGES)))}, "data/t.parquet"
    ),
    "list of shards": lambda s3: local(shards(), ["data/s-00.tar", Path("data/s-01.tar")]),
    "glob of shards": lambda s3: local(shards(), "data/*.tar"),
    "braces in S3": lambda s3: stored(s3, shards(), "data/s-{00..01}.tar"),
    "prefix of gzipped shards": lambda s3: stored(s3, shards("tar.gz", "w:gz"), "data"),
    "open shard": lambda s3: io.BytesIO(labelled_shard(IMAGES, TRUTHS)),
    "open Parquet file": lambda s3: io.BytesIO(hub_parquet(IMAGES, TRUTHS, LABELS)),
    "frame of paths": lambda s3: frame(id=list(IMAGES), path=[f"photos/{n}" for n in IMAGES]),
    "frame of URLs": lambda s3: frame(
        id=list(IMAGES), url=[s3.put(*each) for each in IMAGES.items()]
    ),
    "frame of images": lambda s3: frame(image=pictures(), filename=list(IMAGES)),
    "frame of the Hub's": lambda s3: pandas.read_parquet(
        io.BytesIO(hub_parquet(IMAGES, TRUTHS, LABELS))
    ).rename(columns={"label": "class_index"}),
    "dicts": lambda s3: iter(dicts(pictures())),
    "dicts of file objects": lambda s3: dicts(map(io.BytesIO, IMAGES.values())),
    "loader of dicts": lambda s3: DataLoader(dicts(map(np.array, pictures())), batch_size=4),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_folders_rows(s3, form):
    expected = folder_rows()
    assert [(row.name, row.truth) for row in expected] == list(zip(IMAGES, TRUTHS, strict=True))
    assert rows_of(FORMS[form](s3)) == expected


@pytest.mark.parametrize("form", ["prefix", "Parquet glob in S3", "braces in S3", "frame of URLs"])
def test_a_client_gives_them_too(s3, form):
    with app.Client("http://testserver") as client:
        found = client.evaluate(FORMS[form](s3), **PLAN).rows
    assert found == folder_rows()


def test_the_commands_take_urls_for_images_and_labels(s3):
    model, labels = str(tiny_manifest(Path("model"))), s3.put("truth.csv", TABLE)
    images = stored(s3, IMAGES, "data")
    flags = ["--model", model, "--labels", labels]
    assert main(["evaluate", images, *flags, "--analysis", "accuracy", "--out", "o"]) == 0
    rows = csv_rows(Path("o"))
    assert [(row["name"], int(row["truth"])) for row in rows] == list(
        zip(IMAGES, TRUTHS, strict=True)
    )


def test_explain_takes_urls_and_shards(s3):
    flags = ["--model", str(tiny_manifest(Path("model"))), "--method", "gradient"]
    url = s3.put("dog/a.png", photo())
    assert main(["explain", url, "photos/p0.png", *flags, "--out", "two"]) == 0
    index = pandas.read_csv("two/index.csv")
    assert list(index.source) == [url, "photos/p0.png"]
    assert index.truth.isna().all()
    arguments = local(shards(), ["data/s-00.tar", "data/s-01.tar"])
    assert main(["explain", *arguments, *flags, "--target", "truth", "--out", "all"]) == 0
    index = pandas.read_csv("all/index.csv")
    assert list(index.overlay) == [f"p{n}.gradient.png" for n in range(6)]
    assert list(index.target_index) == TRUTHS


def test_one_image_may_be_a_url_or_a_file_object(s3):
    expected = app.explain("photos/p1.png", MODEL).map
    written = io.BytesIO()
    written.write(IMAGES["p1.png"])
    for image in (s3.put("p1.png", IMAGES["p1.png"]), written):
        np.testing.assert_array_equal(app.explain(image, MODEL).map, expected)
    with Path("photos/p1.png").open("rb") as file:
        assert names_and_truths([file]) == [("photos/p1.png", None)]
    with Path("photos/p1.png").open() as file, pytest.raises(TypeError, match='"rb"'):
        app.predict(file, MODEL)
    with pytest.raises(app.UserError, match=r"gone\.png: No such object"):
        app.predict(f"{s3.url}/gone.png", MODEL)


IDS = [
    "a",
    "a",
    "a (2)",
    "A",
    "a.png",
    "../../up",
    "/etc/x",
    "=1+1",
    "<b>",
    "x\0\ny",
    " ",
    7,
    "é" * 999,
]


@pytest.mark.parametrize("on_server", [False, True])
def test_any_ids_keep_their_own_labels_and_files(on_server, tmp_path):
    samples = [{"id": each, "image": photo(n), "label": n % 4} for n, each in enumerate(IDS)]
    with app.Client("http://testserver") as client:
        calls, model = (client, None) if on_server else (app, MODEL)
        maps = list(calls.explain_many(samples, model, target="truth", out="deep/maps"))
    assert [each.name for each in maps] == [
        *("a", "a (3)", "a (2)", "A", "a.png", "../../up", "/etc/x", "=1+1", "<b>"),
        *("x\ufffd\ufffdy", "000010", "7", "é" * 999),
    ]
    index = pandas.read_csv("deep/maps/index.csv")
    assert list(index.target_index) == [n % 4 for n in range(len(IDS))]
    written = {path for path in tmp_path.rglob("*.png") if path.parent.name != "photos"}
    assert {path.parent for path in written} == {tmp_path / "deep/maps"}
    assert len(written) == len(IDS)


def test_shards_that_repeat_their_keys_keep_their_own_labels():
    files = {f"{n}.tar": shard({"0.png": photo(n), "0.cls": b"%d" % n}) for n in (1, 2)}
    assert names_and_truths(local(files, "data")) == [("1.tar/0.png", 1), ("2.tar/0.png", 2)]


def test_a_shard_that_is_missing_or_cut_short_fails_alone(s3):
    files = shards() | {"s-03.tar": shards()["s-00.tar"][:1500]}
    found = app.evaluate(stored(s3, files, "data/s-0{0..3}.tar"), MODEL, **PLAN)
    assert found.rows[:6] == folder_rows()
    assert [row.name.rpartition("/")[2] for row in found.rows[6:]] == ["s-02.tar", "s-03.tar"]
    assert "No such object" in found.rows[6].error
    assert "cut short" in found.rows[7].error
    assert any("cannot be read" in warning for warning in found.warnings)


def test_parquet_rows_with_no_label_name_or_image():
    cells = [{"bytes": data, "path": None} for data in (photo(0), None, photo(2))]
    features = {"picture": {"_type": "Image"}, "kind": {"names": ["dog", "cat"]}}
    data = parquet_bytes({"picture": cells, "kind": [0, 1, -1]}, features)
    rows = rows_of(local({"t.parquet": data}, "data/t.parquet"), target=None)
    assert [(row.name, row.truth, row.status) for row in rows] == [
        ("t.parquet/000000", 1, "ok"),
        ("t.parquet/000001", 0, "failed"),
        ("t.parquet/000002", None, "ok"),
    ]


def test_a_run_leaves_no_parquet_file_partly_read(monkeypatch):
    closed, cells_of = threading.Event(), packed.cells_of

    def watched(*arguments):
        try:
            yield from cells_of(*arguments)
        finally:
            closed.set()

    monkeypatch.setattr(packed, "cells_of", watched)
    rows_of(local({"t.parquet": hub_parquet(IMAGES, TRUTHS, LABELS)}, "data/t.parquet"))
    assert closed.wait(60)


def test_a_damaged_parquet_file_says_so():
    data = hub_parquet(IMAGES, TRUTHS, LABELS)
    with pytest.raises(app.UserError, match="damaged or cut short"):
        rows_of(local({"t.parquet": data[:-100]}, "data/t.parquet"))


def test_a_tables_columns_are_asked_for_where_their_names_do_not_tell():
    paths = [f"photos/{name}" for name in IMAGES]
    table = pandas.DataFrame({"scan": paths, "dx": [*TRUTHS[:5], None]})
    with pytest.raises(app.UserError, match="among 'scan', 'dx'; set columns to image=NAME"):
        rows_of(table)
    found = app.evaluate(table, MODEL, **PLAN | {"target": None}, columns="image=scan")
    assert any("'dx'; set columns to label=NAME" in warning for warning in found.warnings)
    expected = list(zip(paths, [*TRUTHS[:5], None], strict=True))
    assert names_and_truths(table, columns="image=scan,label=dx,numbers=model") == expected
    with app.Client("http://testserver") as client:
        columns = "image=1,label=2,numbers=model"
        rows = client.evaluate(table, **PLAN | {"target": None}, columns=columns).rows
    assert [(row.name, row.truth) for row in rows] == expected


def test_a_filtered_frame_keeps_its_rows_numbers():
    table = frame(image=[*pictures()[:5], None])
    rows = rows_of(table[table.label == "label:cat"])
    assert [(row.name, row.error) for row in rows] == [
        ("000001", None),
        ("000005", "The row has no image."),
    ]


@pytest.mark.parametrize(
    ("about", "truth"),
    [(b'{"label": 1, "w": 60}', 1), (b'{"cls": "dog"}', 1), (b'{"label": 1, "score": 1}', None)],
)
def test_a_samples_json_gives_its_label_unless_that_may_be_a_prediction(about, truth):
    files = {"a.tar": shard({"k.png": photo(), "k.json": about})}
    for location in ("data/a.tar", ["data/a.tar"]):
        assert names_and_truths(local(files, location)) == [("k.png", truth)]


def test_a_dotted_id_is_whole_in_its_maps_name():
    samples = [{"id": f"1.2.840.{n}", "image": photo(n)} for n in (7, 8)]
    maps = app.explain_many(samples, MODEL, method="gradient")
    assert [each.files[0].name for each in maps] == [f"1.2.840.{n}.gradient.png" for n in (7, 8)]
