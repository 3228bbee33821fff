"""DataFrames, Parquet and shards as pandas, Spark, the Hub and WebDataset write them."""

import io
import tarfile
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from gradsight import app
from gradsight.app.datasets import Annotations, annotate
from gradsight.app.datasets.archive import batch_limits
from gradsight.app.datasets.in_memory import spooled_listing
from gradsight.app.datasets.locations import list_location
from gradsight.app.datasets.roles import parse_columns
from gradsight.app.datasets.samples import ListingOptions
from gradsight.app.errors import UserError
from gradsight.app.settings import read_settings
from gradsight.models import Labels, Model
from support.jobs import write_all
from support.service import photo
from support.stored_images import parquet_bytes, shard
from support.two_inputs import INPUT, TwoViews, seeded

CLASSES = Labels(["cat", "dog", "fox"])
PHOTOS = [photo(0), photo(1)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options(columns=None, classes=CLASSES):
    return ListingOptions(batch_limits(read_settings()), classes, parse_columns(columns))


def items_of(files, columns=None, classes=CLASSES):
    write_all(Path("data"), files)
    listing, warnings = list_location("data", options(columns, classes))
    items, remarks = annotate(listing, Annotations(columns=parse_columns(columns)), classes)
    return items, " ".join([*warnings, *remarks])


def frame_items(frame, columns=None, classes=CLASSES):
    with spooled_listing(frame, options(columns, classes)) as (listing, _):
        return listing.images


@pytest.fixture(params=["DataFrame", "Parquet"])
def truths_of(request):
    def read(labels, columns=None, classes=CLASSES):
        table = {"image": PHOTOS, **labels}
        if request.param == "DataFrame":
            items = frame_items(pandas.DataFrame(table), columns, classes)
        else:
            items = items_of({"t.parquet": parquet_bytes(table)}, columns, classes)[0]
        return [item.truths for item in items]

    return read


@pytest.mark.parametrize(
    ("labels", "truths"),
    [
        ({"label": ["dog", ""]}, [(1,), ()]),
        ({"label": [2.0, float("nan")]}, [(2,), ()]),
        ({"label": [True, False]}, [(1,), (0,)]),
        ({"label": pandas.Categorical(["cat", None], ["fox", "cat"])}, [(0,), ()]),
        ({"labels": [["fox", "cat"], []]}, [(2, 0), ()]),
        ({"label": [[0, 0, 1], [0, 1, 0]]}, [(2,), (1,)]),
        ({"label": [1, 0], "label_name": ["dog", "cat"]}, [(1,), (0,)]),
        ({"label": ["dog", "cat"], "features": [0.5, 0.7]}, [(1,), (0,)]),
        ({"fox": [1.0, None], "Cat": [1, 0], "dog": [-1, 1], "age": [1, 0]}, [(0, 2), (1,)]),
        ({"kind_dog": [True, False], "kind_fox": [False, True]}, [(1,), (2,)]),
        ({"label": ["dog", "cat"], "fox": [1, 1]}, [(1,), (0,)]),
        ({"cat": [0.9, 0.2], "dog": [0.1, 0.8]}, [(), ()]),
        ({"cat": [[1], [0]], "dog": [0, 1]}, [(), (1,)]),
        ({"pred_cat": [1, 0], "pred_dog": [0, 1]}, [(), ()]),
    ],
)
def test_label_columns_are_read_as_a_label_files_are(truths_of, labels, truths):
    assert truths_of(labels) == truths


def test_a_named_column_that_a_class_heads_holds_flags_and_not_indices(truths_of):
    assert truths_of({"cat": [1, 0]}, "label=cat", Labels(["cat", "dog"])) == [(0,), (1,)]
    assert truths_of({"cat": [1, 0], "fox": [0, 1]}, "label=fox,numbers=model") == [(0,), (2,)]


def test_numbers_that_may_mean_other_classes_are_refused(truths_of):
    with pytest.raises(UserError, match="'0' is class 0 but 'dog' is class 1"):
        truths_of({"label": [0, 1], "label_name": ["dog", "cat"]})
    numbered = Labels(["1", "10", "2"])
    with pytest.raises(UserError, match="both the index of '10' and the name of class 0"):
        truths_of({"label": [1, 2]}, classes=numbered)
    assert truths_of({"label": [1, 2]}, "numbers=model", numbered) == [(1,), (2,)]


def test_numbers_are_checked_against_a_list_of_classes_beside_the_files():
    files = {"t.parquet": parquet_bytes({"image": PHOTOS, "label": [0, 1]})}
    files["classes.txt"] = b"fox\ncat\ndog"
    with pytest.raises(UserError, match="'cat' to the model, but 'fox' in the file"):
        items_of(files)
    assert [item.truth for item in items_of(files, "numbers=list")[0]] == [2, 0]


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (pandas.MultiIndex.from_tuples([("cat", 1), ("cat", 2)]), ["cat-1", "cat-2"]),
        (pandas.Index([7.0, float("nan")]), ["7", "000001"]),
        (pandas.Index(["a  ", " "]), ["a", "000001"]),
        (pandas.Index([4, 4]), ["000004", "000004 (2)"]),
        (pandas.Index([4, 5], name="Image ID"), ["4", "5"]),
    ],
)
def test_any_index_names_a_frames_rows(index, names):
    items = frame_items(pandas.DataFrame({"image": PHOTOS}, index=index))
    assert [item.name for item in items] == names


def hub(columns, **class_names):
    features = {name: {"_type": "ClassLabel", "names": each} for name, each in class_names.items()}
    features["masks"] = [[{"_type": "Value"}]]
    return {
        "t.parquet": parquet_bytes({"image": PHOTOS, "masks": [[[1]]] * 2, **columns}, features)
    }


def test_a_column_of_sites_is_not_taken_for_the_labels():
    items, _ = items_of(hub({"label": ["fox", "fox"], "site": [0, 1]}, site=["A", "B", "C"]))
    assert [item.truth for item in items] == [2, 2]


def test_class_names_that_confirm_no_order_count_only_when_asked_to():
    files = hub({"label": [0, 1]}, label=["Foxes", "Cats", "Dogs"])
    items, said = items_of(files)
    assert [item.truth for item in items] == [None, None]
    assert "numbers=model" in said
    assert [item.truth for item in items_of(files, "numbers=model")[0]] == [0, 1]


def test_a_numbered_file_is_no_class_folder():
    classes = Labels(["0", "1"])
    items, _ = items_of({"0001.parquet": parquet_bytes({"image": PHOTOS})}, classes=classes)
    assert [item.truth for item in items] == [None, None]


def test_sparks_partitions_give_their_column_and_its_drafts_are_left_out():
    table = pyarrow.table({"path": ["dbfs:/a", "dbfs:/b"], "content": PHOTOS})
    table = table.append_column("label", [["dog", None]])
    pyarrow.parquet.write_to_dataset(table, "data", partition_cols=["label"])
    items, _ = items_of({"_SUCCESS": b"", "_temporary/0/part-0.parquet": parquet_bytes(table)})
    found = {item.name: (item.truth, item.source.open().read()) for item in items}
    assert found == {"dbfs:/a": (1, PHOTOS[0]), "dbfs:/b": (None, PHOTOS[1])}


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_a_table_that_keeps_its_deleted_rows_is_refused(log):
    with pytest.raises(UserError, match="Delta or Iceberg"):
        items_of({"part-0.parquet": parquet_bytes({"image": PHOTOS}), log: b"{}"})


@pytest.mark.parametrize("form", ["DataFrame", "Parquet", "Parquet of paths"])
def test_each_row_has_its_own_second_view_whatever_that_is_called(form):
    network = seeded(TwoViews)
    model = Model(network, ["a", "b", "c"], input=INPUT, inputs={"side": "image"})
    sides = {"data/2.png": photo(2), "data/3.png": photo(3)}
    write_all(Path(), sides)
    table = {"image": PHOTOS, "side": [{"bytes": each, "path": "s.png"} for each in sides.values()]}
    if form == "Parquet of paths":
        table["side"] = list(sides)
    Path("t.parquet").write_bytes(parquet_bytes(table))
    images = pandas.DataFrame(table) if form == "DataFrame" else "t.parquet"
    plan = {"methods": ["gradient"], "benchmarks": ["sparseness"], "target": "b"}
    views = [model.preprocess(Image.open(io.BytesIO(photo(n))))[0] for n in range(4)]
    expected = network(torch.stack(views[:2]), torch.stack(views[2:]))[:, 1].tolist()
    rows = app.evaluate(images, model, **plan).rows
    assert [row.value for row in rows] == pytest.approx(expected, rel=1e-3)


def test_a_row_may_have_a_path_up_from_its_file_in_place_of_bytes(s3):
    s3.put("images/b.png", PHOTOS[1])
    cells = [{"bytes": PHOTOS[0], "path": "a.png"}, {"bytes": None, "path": "../images/b.png"}]
    listing, _ = list_location(s3.put("meta/t.parquet", parquet_bytes({"image": cells})), options())
    assert [item.source.open().read() for item in listing.images] == PHOTOS


@pytest.mark.parametrize(
    ("suffix", "none", "dog"),
    [
        ("cls", b"-1", b"1\n"),
        ("json", b'{"label": -1}', b'{"label": 1}'),
        ("json", b'{"label": null}', b'{"label": "dog"}'),
    ],
)
def test_an_unlabelled_sample_leaves_the_others_their_labels(suffix, none, dog):
    files = {"a.png": PHOTOS[0], f"a.{suffix}": none, "b.png": PHOTOS[1], f"b.{suffix}": dog}
    assert [item.truth for item in items_of({"0.tar": shard(files)})[0]] == [None, 1]


def test_each_shard_may_have_its_own_label_file():
    files = {
        "0.tar": shard({"a.png": PHOTOS[0], "labels.csv": b"file,label\na.png,fox"}),
        "1.tar": shard({"b.png": PHOTOS[1], "labels.csv": b"file,label\nb.png,dog"}),
    }
    assert [item.truth for item in items_of(files)[0]] == [2, 1]


def test_a_key_that_is_repeated_within_a_shard_gives_no_image_anothers_label():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in [
            ("a.png", photo()),
            ("a.cls", b"0"),
            ("a.png", photo()),
            ("a.cls", b"1"),
        ]:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    items, said = items_of({"0.tar": packed.getvalue()})
    assert [item.truth for item in items] == [None, None]
    assert "two files that give different classes" in said
