"""Label and box files that lie among the images."""

import shutil

import pytest
from PIL import Image

from gradsight.app.datasets import Annotations, BatchLimits, annotate, list_folder, unpack
from gradsight.app.errors import UserError
from support.datasets import ANIMALS, annotated, every_box_format, write_files

NAMES = ["0.png", "1.png"]
TABLE = "file,label\n0.png,dog\n1.png,cat"
BOXES = {"a.jpg": (10, 20, 30, 35), "b.jpg": (0, 7, 33, 40)}
FORMATS = every_box_format(BOXES, (50, 40))


@pytest.mark.parametrize(
    "name", ["labels.csv", "Ground Truth.tsv", "train.csv", "metadata.csv", "meta/annotations.txt"]
)
def test_a_label_file_is_used_and_named(name):
    found = annotated(NAMES, sidecars={name: TABLE, "notes.txt": "Hello, world"})
    assert found.truths == [1, 0]
    assert not found.warnings
    assert f"Labels are from the file '{name}'" in found.notes


def test_a_given_file_comes_first():
    found = annotated(NAMES, labels="0.png,bird\n1.png,bird", sidecars={"labels.csv": TABLE})
    assert found.truths == [2, 2]


@pytest.mark.parametrize(
    ("sidecars", "warning"),
    [
        ({"labels.csv": "file,label\n0.png,zebra"}, "'labels.csv' among the images could not"),
        ({"labels.xlsx": b"PK\x03\x04\0\0"}, "workbook"),
        ({"boxes.csv": "file,a,b\n0.png,1,2"}, "which columns hold the box"),
        ({"0.xml": "<annotation><object>"}, "Pascal VOC files among the images could not"),
        ({"sample_submission.csv": TABLE}, "not used: 'sample_submission.csv'"),
        ({"pseudo_labels.csv": TABLE}, "not used: 'pseudo_labels.csv'"),
        ({"predicted_labels.csv": TABLE}, "not used: 'predicted_labels.csv'"),
        ({"images.csv": TABLE, "index.csv": TABLE}, "not used: 'images.csv', 'index.csv'"),
        ({"resnet.csv": TABLE}, "not used: 'resnet.csv'"),
        ({"metadata.csv": "file,age\n0.png,3"}, "which column holds the class"),
        ({"labels.csv": TABLE, "labels_old.csv": "0.png,cat"}, "disagree about '0.png'"),
        ({"labels.txt": "0 cat\n1 dog\n2 bird\n3 fish\n4 horse"}, "the classes or the images"),
        ({"labels.json": '{"0": "cat", "1": "dog", "2": "bird"}'}, "the classes or the images"),
    ],
)
def test_a_file_that_is_not_used_is_a_warning(sidecars, warning):
    found = annotated(NAMES, sidecars=sidecars)
    assert found.truths == [None, None]
    assert not found.notes
    assert warning in found.warnings


def test_other_files_pass_in_silence():
    sidecars = {
        "0.txt": "A dog on a lawn.",
        "0.xml": "<camera/>",
        "1.json": "{",
        "labels.txt": "cat\ndog\nbird\nfish\nhorse",
        "train.txt": "0.png\n1.png",
        "out/results.csv": TABLE,
        "maps/index.csv": "source,files,prediction\n0.png,[],dog",
        "README.txt": TABLE,
    }
    assert annotated(NAMES, sidecars=sidecars)[1:] == ("", "")


def test_a_file_is_about_its_own_folder_and_its_own_split():
    names = ["a/1.jpg", "b/1.jpg", "b/c/1.jpg"]
    files = {"a/labels.csv": "1.jpg,cat", "b/labels.csv": "1.jpg,dog"}
    assert annotated(names, sidecars=files).truths == [0, 1, None]
    names = ["train_images/1.jpg", "test_images/1.jpg", "test_images/2.jpg"]
    files = {"train.csv": "id,label\n1,dog\n2,cat", "test.csv": "id\n1\n2"}
    assert annotated(names, sidecars=files).truths == [1, None, None]


def test_class_folders_fill_in_for_a_file_unless_it_contradicts_them():
    names = ["cat/a.jpg", "dog/b.jpg"]
    assert annotated(names, sidecars={"labels.csv": "a.jpg,cat"}).truths == [0, 1]
    found = annotated(names, sidecars={"labels.csv": "a.jpg,bird"})
    assert found.truths == [2, None]
    assert "the folders' names give other classes for 'cat/a.jpg'" in found.warnings


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("packed", [False, True])
def test_a_data_set_is_read_as_it_lies(tmp_path, kind, packed):
    folder = write_files(tmp_path / "set", FORMATS[kind] | {"labels.csv": "a,cat\nb,cat"})
    (folder / "images").mkdir()
    for name in BOXES:
        Image.new("RGB", (50, 40)).save(folder / "images" / name)
    listing = list_folder(folder)
    if packed:
        archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
        listing = unpack(tmp_path / archive, tmp_path, limits=BatchLimits(9, 10**6, 10**6, ""))
    items, _ = annotate(listing, Annotations(), ANIMALS)
    found = {i.name[-5:]: (i.truth, *i.boxes_on((50, 40))) for i in items}
    assert found == {name: (0, box) for name, box in BOXES.items()}


def test_photos_of_masks_stay_in_the_batch(tmp_path):
    for name in "with_mask/1.png", "bare/1.png":
        (tmp_path / name).parent.mkdir()
        Image.linear_gradient("L").save(tmp_path / name)
    assert len(annotate(list_folder(tmp_path), Annotations(), ANIMALS)[0]) == 2


@pytest.mark.parametrize(
    "listed", [{"classes.txt": "dog\ncat"}, {"label_map.json": '{"dog": 0, "cat": 1, "bird": 2}'}]
)
def test_numbers_are_refused_beside_a_list_of_classes_in_another_order(listed):
    files = listed | {"train.csv": "file,label\na,0"}
    with pytest.raises(UserError, match="numbers=list or numbers=model"):
        annotated(["a.jpg"], sidecars=files)
    assert annotated(["a.jpg"], sidecars=files, columns="numbers=list").truths == [1]
    assert annotated(["a.jpg"], sidecars=files, columns="numbers=model").truths == [0]
    assert not annotated(["a.jpg"], labels="file,label\na,cat", sidecars=listed).warnings


@pytest.mark.parametrize(
    ("table", "folders", "truths"),
    [
        ("trainLabels.csv", ["train", "test"], [1, None]),
        ("train.csv", ["TrainImages", "TestImages"], [1, None]),
        ("train.csv", ["testset"], [None]),
        ("train_val_labels.csv", ["val", "test"], [1, None]),
        ("trainval.csv", ["val", "test"], [1, None]),
        ("train.csv", ["latest"], [1]),
    ],
)
def test_a_split_is_known_however_it_is_spelled(table, folders, truths):
    names = [f"{folder}/1.jpg" for folder in folders]
    found = annotated(names, sidecars={table: "id,label\n1,dog"})
    assert found.truths == truths
    assert (table in found.warnings) == (truths == [None])


@pytest.mark.parametrize(
    ("names", "file", "boxed"),
    [
        (["train_images/1.jpg", "test_images/1.jpg"], "train_labels/1.txt", [True, False]),
        (["train_v2/1.jpg"], "train_labels/1.txt", [True]),
        (["test/1.jpg"], "train_labels/1.txt", [False]),
        (["test/1.jpg"], "train_masks/1.txt", [False]),
        (["A.JPG"], "labels/a.txt", [True]),
        (["007.jpg"], "labels/7.txt", [True]),
        (["a.jpg"], "labels/a.jpg.txt", [True]),
    ],
)
def test_a_file_for_each_image_finds_its_own(names, file, boxed):
    found = annotated(names, sidecars={file: "0 0.5 0.5 0.2 0.2"})
    assert [bool(item.boxes) for item in found.items] == boxed


@pytest.mark.parametrize(
    "name", ["audit_labels.json", "cues_labels.csv", "labels.lst", "labels.list"]
)
def test_a_label_file_is_not_passed_over_for_its_name(tmp_path, name):
    text = '{"a.png": 1}' if name.endswith(".json") else "a.png 1"
    listing = list_folder(write_files(tmp_path, {"a.png": "", name: text}))
    assert annotate(listing, Annotations(), ANIMALS)[0][0].truth == 1
