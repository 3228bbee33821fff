"""Arrays, tensors, lists, datasets and loaders as images, and results as JSON."""

import io
import json
import weakref
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from gradsight import app
from gradsight.app.datasets.in_memory import spooled
from gradsight.models import Labels
from support.jobs import write_all
from support.service import LABELS, photo, tiny_model

MODEL = tiny_model()
FILES = [photo(seed) for seed in range(5)]
ARRAYS = [np.array(Image.open(io.BytesIO(data))) for data in FILES]
TENSORS = torch.stack([MODEL.preprocess(Image.fromarray(array))[0] for array in ARRAYS])
TRUTHS = [1, 0, 3, 2, 1]
PAIRS = TensorDataset(TENSORS, torch.tensor(TRUTHS))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(ARRAYS, TRUTHS, strict=True)


@pytest.fixture(scope="module")
def expected():
    return np.stack([app.explain(data, MODEL).map for data in FILES])


@pytest.mark.parametrize(
    "image",
    [
        ARRAYS[0],
        ARRAYS[0][::-1].copy()[::-1],
        torch.tensor(ARRAYS[0]).permute(2, 0, 1),
        TENSORS[0].clone().requires_grad_(),
        TENSORS[:1].double(),
    ],
    ids=["array", "view", "uint8 tensor", "preprocessed", "batch of one"],
)
def test_one_image(image, expected):
    np.testing.assert_allclose(app.explain(image, MODEL).map, expected[0], atol=1e-7)


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (ARRAYS[0] / 255, "may run from 0 to 1"),
        (ARRAYS[0].astype(int), "which value is white"),
        (ARRAYS[0].transpose(2, 0, 1), "channels first"),
        (torch.zeros(32, 32, 3), "channels first"),
        (torch.zeros(3, 40, 40), r"the model takes \(3, 32, 32\)"),
        (TENSORS, "use explain_many"),
        (TENSORS[0] * torch.nan, "NaN"),
    ],
)
def test_an_array_that_could_be_misread_is_refused(image, words):
    with pytest.raises(app.UserError, match=words):
        app.predict(image, MODEL)


def test_a_tensor_that_was_not_normalised_is_doubted():
    assert "mean and std" in app.predict(TENSORS[0].sigmoid(), MODEL).warnings[0]
    assert app.predict(TENSORS[0], MODEL).warnings == []


@pytest.mark.parametrize(
    ("images", "labelled"),
    [
        ([FILES[0], ARRAYS[1], TENSORS[2], Image.fromarray(ARRAYS[3]), FILES[4]], False),
        (np.stack(ARRAYS), False),
        (TENSORS, False),
        ([(array, LABELS[n] if n != 2 else n) for array, n in Stream()], True),
        (PAIRS, True),
        (Stream(), True),
        (DataLoader(PAIRS, batch_size=2), True),
        (DataLoader(PAIRS, batch_size=None), True),
        (DataLoader(PAIRS, batch_size=2, collate_fn=list), True),
        (
            DataLoader(Stream(), batch_size=2, collate_fn=lambda b: tuple(zip(*b, strict=True))),
            True,
        ),
        (DataLoader([{"image": a, "label": n, "id": 0} for a, n in Stream()], batch_size=2), True),
        ([{"pixel_values": tensor} for tensor in TENSORS], False),
        (DataLoader(ARRAYS, batch_size=2), False),
        (DataLoader(TensorDataset(TENSORS), batch_size=3), False),
    ],
)
def test_many_images(images, labelled, expected):
    maps = app.explain_many(images, MODEL)
    np.testing.assert_allclose([each.map for each in maps], expected, atol=1e-7)
    assert [each.truth for each in maps] == (TRUTHS if labelled else [None] * 5)


def test_three_gray_images_in_a_batch_are_not_one_in_colour():
    gray = torch.tensor(np.stack(ARRAYS[:3])[..., 0])
    assert len(app.explain_many(DataLoader(TensorDataset(gray), batch_size=3), MODEL)) == 3


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F", "RGB"])
def test_a_picture_in_a_list_is_read_as_it_is_alone(mode):
    image = Image.fromarray(ARRAYS[0])
    image = (image.convert("L") if mode in ("I;16", "F") else image).convert(mode)
    image.getexif()[0x112] = 6
    if mode == "RGB":
        image.info["icc_profile"] = ImageCms.ImageCmsProfile(
            ImageCms.createProfile("sRGB")
        ).tobytes()
    model = tiny_model(value_range=(0, 255)) if mode in ("I;16", "F") else MODEL
    (found,), alone = app.explain_many([image], model), app.explain(image, model)
    np.testing.assert_allclose(found.aligned, alone.aligned, atol=1e-7)
    assert found.warnings == alone.warnings


@pytest.mark.parametrize(
    ("folders", "truths", "words"),
    [
        (["dog"], [1], "by name"),
        (["ant", "bee"], [None, None], "not used"),
        (["a", "b", "c", "d"], [0, 1, 2, 3], "in the order of its outputs"),
    ],
)
def test_an_image_folders_classes_count_by_name(tmp_path, folders, truths, words):
    dataset = ImageFolder(write_all(tmp_path, {f"{name}/a.png": photo() for name in folders}))
    maps = app.explain_many(Subset(dataset, range(len(dataset))), MODEL)
    assert [each.truth for each in maps] == truths
    assert words in maps.warnings[-1]


def test_joined_and_hugging_face_datasets_count_their_classes_by_name(tmp_path):
    class Records(list):
        features = MappingProxyType({"label": SimpleNamespace(names=["dog"])})

    def truths(dataset):
        with spooled(dataset, Labels(LABELS), max_images=2) as (items, _):
            return [item.truth for item in items]

    dogs, cats = (
        ImageFolder(write_all(tmp_path / name, {f"{name}/a.png": FILES[0]}))
        for name in ("dog", "cat")
    )
    assert truths(dogs + dogs) == [1, 1]
    assert truths(dogs + cats) == [None, None]
    assert truths(Records([{"image": ARRAYS[0], "label": 0}])) == [1]


def test_a_given_label_beats_the_folders_name(tmp_path):
    path = write_all(tmp_path, {"cat/a.png": photo()}) / "cat/a.png"
    maps = app.explain_many([(path, "dog"), (path, 3)], MODEL, target="truth")
    assert [each.target for each in maps] == [1, 3]


def test_images_are_let_go_as_they_are_read():
    earlier = []

    def images():
        for _ in range(6):
            assert sum(each() is not None for each in earlier) <= 1
            earlier.append(weakref.ref(array := ARRAYS[0].copy()))
            yield array

    with spooled(images(), Labels(LABELS), max_images=6) as (items, _):
        assert len(items) == 6


@pytest.mark.parametrize(
    ("images", "words"),
    [
        ([], "no images"),
        (ARRAYS[0], "one image or several gray ones"),
        ([ARRAYS[0], (ARRAYS[1], 9)], "Image 1: There is no class with index 9"),
        ([(ARRAYS[0], torch.tensor([0, 1, 0, 0]))], "not one class"),
        ([{"image": ARRAYS[0], "kind": 0}], "does not say which part is the image"),
        (iter(lambda: FILES[0], None), "more than 5 images"),
    ],
)
def test_a_batch_that_cannot_be_read_is_refused(images, words, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_MAX_EVALUATION_IMAGES", "5")
    with pytest.raises(app.UserError, match=words):
        app.evaluate(images, MODEL)


def test_a_loader_is_scored_as_its_files_are(tmp_path):
    folder = write_all(tmp_path, {f"{n}.png": data for n, data in enumerate(FILES)})
    loader = DataLoader(PAIRS, batch_size=2)
    found, same = (app.evaluate(each, MODEL, benchmarks=["deletion"]) for each in (loader, folder))
    assert [row.score for row in found.rows] == pytest.approx([row.score for row in same.rows])
    assert [row.truth for row in found.rows] == TRUTHS


def test_every_result_is_strict_json():
    broken = [*ARRAYS[:2], b"?"]
    results = {
        "predictions": app.predict(ARRAYS[0], MODEL),
        "map": app.explain(TENSORS[0], MODEL, method="auto"),
        "maps": app.explain_many(broken, MODEL),
        "rows": app.evaluate(broken, MODEL, benchmarks=["deletion"]),
        "verdicts": app.audit(Subset(PAIRS, [0, 1]), MODEL, methods=["gradient"], benchmarks=[]),
        "cues": app.discover(DataLoader(PAIRS, batch_size=2), MODEL),
    }
    for key, result in results.items():
        text = json.dumps(result.to_dict(), allow_nan=False)
        assert key in json.loads(text)
        assert MODEL.sha256 in text
