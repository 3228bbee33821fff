import os

import pytest

from gradsight.app.datasets import Item, list_folder
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.sources import FileSource

JPEG = b"\xff\xd8\xff\xe0"
DICOM = bytes(128) + b"DICM"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def names(folder, **options):
    return [item.name for item in list_folder(folder, **options).images]


def test_images_are_found_by_suffix_or_content_and_sorted(tmp_path):
    images = {
        "A.JPG": JPEG,
        "broken.jpg": b"",
        "cats/1.jpg": JPEG,
        "dogs/1.jpg": JPEG,
        "dogs/deep/photo.dat": JPEG,
        "series/1.2.840.113619": DICOM,
        "series/IM0001": DICOM,
        "unread format.ppm": b"P6",
    }
    others = {"README": b"About", "labels.csv": b"BMW,1", "paper.pdf": b"%PDF", "cats/1.xml": b"<"}
    items = list_folder(fill(tmp_path, dict(reversed(images.items())) | others)).images
    assert [(item.name, item.file.read_bytes()) for item in items] == list(images.items())


@pytest.mark.parametrize(
    "junk",
    [
        "._a.jpg",
        "__MACOSX/a.jpg",
        "x/Thumbs.db",
        ".ipynb_checkpoints/a.jpg",
        "$RECYCLE.BIN/a.jpg",
        "@eaDir/a.jpg/thumb.jpg",
        "DICOMDIR",
        "scene.tif.ovr",
        "scene.TIF.msk",
    ],
)
def test_junk_is_skipped(tmp_path, junk):
    assert names(fill(tmp_path, {"a.jpg": JPEG, junk: DICOM})) == ["a.jpg"]


def test_the_folder_itself_may_be_hidden(tmp_path):
    assert names(fill(tmp_path / ".cache", {"a.jpg": JPEG})) == ["a.jpg"]


def test_a_decomposed_name_is_shown_composed_and_still_opens(tmp_path):
    (item,) = list_folder(fill(tmp_path, {"cafe\u0301.jpg": JPEG})).images
    assert item.name == "caf\xe9.jpg"
    assert item.file.read_bytes() == JPEG


def test_any_name_becomes_printable_unicode(tmp_path):
    assert Item("caf\udce9\n\ud800.jpg", FileSource(tmp_path)).name == "caf\ufffd\ufffd\ufffd.jpg"


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, {"store/a.jpg": JPEG, "val/b.jpg": JPEG})
    (tmp_path / "val/cats").symlink_to(tmp_path / "store")
    (tmp_path / "val/loop").symlink_to(tmp_path / "val")
    (tmp_path / "val/gone.jpg").symlink_to(tmp_path / "missing")
    os.mkfifo(tmp_path / "val/pipe")
    items = list_folder(tmp_path / "val").images
    assert [item.name for item in items] == ["b.jpg", "cats/a.jpg", "gone.jpg"]
    assert "broken link" in items[2].error


def test_the_count_limit_is_exact(tmp_path):
    fill(tmp_path, {"a.jpg": JPEG, "b.jpg": JPEG})
    assert names(tmp_path, max_images=2) == ["a.jpg", "b.jpg"]
    with pytest.raises(TooLargeError, match="more than 1 images"):
        list_folder(tmp_path, max_images=1)


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "no images"), ("missing", "No such file"), ("README", "Not a dir")]
)
def test_what_is_not_a_folder_of_images_is_refused(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        list_folder(fill(tmp_path, {"README": b"About"}) / name)
