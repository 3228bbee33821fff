"""Gradsight's own output and masks never count among a batch's images."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from gradsight.app.datasets import Annotations, BatchLimits, annotate, list_folder, unpack
from gradsight.app.errors import UserError
from gradsight.app.imaging.png import png_bytes
from support.datasets import ANIMALS, as_png, write_files

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
PHOTO, OVERLAY = as_png(NOISE), png_bytes(NOISE)
INDEX = 'source,files,prediction,method\r\na.png,"[""a.gradient.png"", ""a.gradient.npy""]",cat,x'
BOX = (16, 8, 40, 32)


@pytest.fixture(params=["folder", "zip", "gztar"])
def batch(request, tmp_path):
    def read(files, **given):
        folder = write_files(tmp_path / "set", files)
        if request.param == "folder":
            listing = list_folder(folder)
        else:
            archive = tmp_path / shutil.make_archive(tmp_path / "packed", request.param, folder)
            listing = unpack(archive, tmp_path, limits=BatchLimits(100, 10**6, 10**8, ""))
        items, remarks = annotate(listing, Annotations(**given), ANIMALS)
        return sorted(items, key=lambda item: item.name), " ".join(remarks)

    return read


def saved(picture, suffix):
    picture.save(file := io.BytesIO(), Image.registered_extensions()[f".{suffix}"])
    return file.getvalue()


def mask(mode="L", value=255):
    picture = Image.new(mode, NOISE.size)
    picture.paste(value, BOX)
    return picture


@pytest.mark.parametrize(
    "output",
    [
        {"a.my_plugin.png": OVERLAY},
        {"cat/renamed.PNG": OVERLAY},
        {"out/a.gradient.png": PHOTO, "out/index.csv": INDEX},
        {"a.gradient.png": PHOTO, "index-2.csv": "\ufeff" + INDEX},
        {f"data/evaluations/{'0a' * 16}/images/000000": PHOTO},
    ],
    ids=["marked", "moved", "listed", "listed in place", "a server's copy"],
)
def test_own_output_is_left_out_and_named(batch, output):
    items, said = batch({"a.png": PHOTO, "out/.unfinished-1/b.png": PHOTO} | output)
    assert [item.name for item in items] == ["a.png"]
    assert f"left out: '{next(iter(output))}'." in said
    assert "index" not in said


def test_a_photo_that_is_only_named_like_an_overlay_stays(batch):
    files = {"a.gradient.png": PHOTO, "out/index.csv": INDEX, "out/b.auto.png": PHOTO}
    items, _ = batch(files | {"preview.png": png_bytes(NOISE, is_map=False)})
    assert [item.name for item in items] == ["a.gradient.png", "out/b.auto.png", "preview.png"]


def test_overlays_alone_are_refused(batch):
    with pytest.raises(UserError, match="own output; give the photos' folder"):
        batch({"a.auto.png": OVERLAY})


def test_a_marked_map_is_a_valid_png():
    picture = Image.open(io.BytesIO(OVERLAY))
    assert picture.text == {"Software": "Gradsight"}
    assert picture.tobytes() == NOISE.tobytes()


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("a_mask.tif", mask()),
        ("a_mask.tiff", mask("F", 1.0)),
        ("masks/a.jpg", mask()),
        ("masks/a.jpeg", mask("RGB", (128, 0, 0))),
        ("a_mask.gif", mask()),
        ("ground_truth/a.bmp", mask("1", 1)),
        ("labels/a.png", mask(value=3)),
        ("mask_a.webp", mask()),
    ],
)
def test_a_mask_in_any_format_outlines_its_image(batch, name, picture):
    [item], said = batch({"gt/a.png": PHOTO, f"gt/{name}": saved(picture, name.split(".")[1])})
    assert np.array_equal(item.mask.pixels(), np.asarray(mask()) > 0)
    assert f"Masks are not among the images: 'gt/{name}'" in said


def test_masks_leave_the_batch_even_where_they_cannot_be_used(batch):
    outline = as_png(mask())
    files = {"a.png": PHOTO, "a_mask.png": outline, "a_mask_1.png": outline}
    [item], said = batch(files | {f"{stem}_mask.png": outline for stem in "bcd"})
    assert item.mask is None
    assert "keep one file for each image" in said


def test_photos_in_a_folder_called_mask_stay(batch):
    items, said = batch({"mask/1.jpg": saved(NOISE, "jpg"), "bare/1.jpg": saved(NOISE, "jpg")})
    assert len(items) == 2
    assert "Masks" not in said


def test_masks_of_no_image_are_reported(batch):
    _, said = batch({"a.png": PHOTO, "masks/z.png": as_png(mask())})
    assert "look like masks, but are named after no image" in said


def test_a_folder_of_tiff_masks_is_given_as_boxes(batch, tmp_path):
    folder = write_files(tmp_path / "outlines", {"a.tif": saved(mask(), "tif"), "README.txt": "."})
    [item], _ = batch({"a.png": PHOTO}, boxes=Annotations.at(None, folder).boxes)
    assert item.mask.bounds() == BOX
