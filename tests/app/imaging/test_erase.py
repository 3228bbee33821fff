"""Erasing gives what painting over the image beforehand gives."""

import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from gradsight import app
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.erase import Erasure
from gradsight.explain.methods.fill import filled
from gradsight.models import InputSpec
from support.service import encoded, photo, tiny_model

BOXES = [[18, 6, 33, 21], [40, 25, 90, 70]]
HIDDEN = np.zeros((40, 60), bool)
HIDDEN[6:21, 18:33] = HIDDEN[25:, 40:] = True
PIXELS = np.asarray(Image.open(io.BytesIO(photo())))
MASK = encoded(Image.fromarray(HIDDEN))


def painted(pixels, colour, hidden=HIDDEN):
    result = pixels.copy()
    result[hidden] = colour
    return result


def erased(pixels, erase, fill):
    return np.asarray(
        Erasure.of(erase, fill).applied(Picture(Image.fromarray(pixels)), InputSpec()).image
    )


def post(client, route, image, erase=None, **fields):
    files = {"images" if route == "robustness" else "image": ("a", image)}
    if isinstance(erase, bytes):
        files["erase"] = ("mask.png", erase)
    elif erase is not None:
        fields["erase"] = erase if isinstance(erase, str) else json.dumps(erase)
    return client.post(f"/v1/{route}", files=files, data=fields)


def linear_model(channels=3, classes=4, **spec):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, classes))
    return tiny_model(network, [f"class {n}" for n in range(classes)], channels=channels, **spec)


@pytest.mark.parametrize("route", ["predict", "saliency", "robustness", "preview"])
@pytest.mark.parametrize("erase", [BOXES, MASK], ids=["boxes", "mask"])
def test_a_rotated_photo_gives_what_the_upright_one_gives_when_painted(client, route, erase):
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns the stored pixels clockwise.
    sideways = encoded(Image.fromarray(np.rot90(PIXELS)), exif=exif)
    answer = post(client, route, sideways, erase, fill="#0a64c8")
    assert answer.status_code == 200, answer.text
    beforehand = encoded(Image.fromarray(painted(PIXELS, (10, 100, 200))))
    assert answer.content == post(client, route, beforehand).content
    assert answer.content != post(client, route, sideways).content


@pytest.mark.parametrize("fill", [None, "mean", "zero"])
@pytest.mark.parametrize(("order", "colour"), [("rgb", (51, 102, 204)), ("bgr", (204, 102, 51))])
def test_the_default_fill_is_the_models_mean(fill, order, colour):
    model = linear_model(mean=(0.2, 0.4, 0.8), channel_order=order)
    expected = app.predict(painted(PIXELS, colour), model)
    assert app.predict(PIXELS, model, erase=BOXES, fill=fill) == expected


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("fill", "value"), [("black", 0), ("white", 4000), (None, 2000)])
def test_a_deep_image_keeps_its_depth(channels, fill, value):
    model = linear_model(channels, value_range=(0, 4000))
    scan = np.random.default_rng(0).integers(0, 4001, (40, 60)).astype(np.uint16)
    expected = app.predict(painted(scan, value), model)
    assert app.predict(scan, model, erase=HIDDEN, fill=fill) == expected != app.predict(scan, model)


def test_the_mean_is_zero_in_a_preprocessed_tensor_and_the_rest_is_untouched():
    model, inputs = linear_model(), 1.5 * torch.randn(3, 32, 32)
    beforehand = inputs.clone()
    beforehand[:, 4:20, 8:12] = 0
    assert app.predict(inputs, model, erase=[(8, 4, 12, 20)]) == app.predict(beforehand, model)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(-40, 260)] * 2, *[st.integers(1, 200)] * 2), max_size=6))
def test_a_pixel_is_erased_if_its_centre_is_in_a_box(quarters):
    boxes = [[x / 4, y / 4, (x + w) / 4, (y + h) / 4] for x, y, w, h in [(9, 9, 9, 9), *quarters]]
    y, x = np.mgrid[:40, :60] + 0.5
    inside = np.any([(a <= x) & (x < c) & (b <= y) & (y < d) for a, b, c, d in boxes], 0)
    np.testing.assert_array_equal(
        erased(PIXELS, boxes, "red"), painted(PIXELS, (255, 0, 0), inside)
    )


@pytest.mark.parametrize(
    "mask",
    [
        HIDDEN.astype(np.uint8),
        torch.from_numpy(HIDDEN).float(),
        Image.fromarray(HIDDEN).convert("P"),
        encoded(Image.fromarray(HIDDEN.astype(np.uint16))),
        encoded(Image.fromarray(HIDDEN[..., None] * np.uint8([0, 0, 1]))),
        encoded(Image.fromarray(painted(np.full((40, 60, 4), [9, 9, 9, 0], np.uint8), 200))),
        np.array(BOXES),
        json.dumps(BOXES).encode(),
    ],
    ids=range(8),
)
def test_every_form_of_a_mask_erases_the_same(mask):
    np.testing.assert_array_equal(erased(PIXELS, mask, "black"), painted(PIXELS, 0))


@pytest.mark.parametrize(("fill", "levels"), [("blur", 12), ("road", 3)])
def test_blur_and_road_are_those_that_methods_use(fill, levels):
    planes = torch.from_numpy(PIXELS / 255).permute(2, 0, 1).float()
    visible = torch.from_numpy(~HIDDEN)[None].float()
    expected = filled(planes * 4.4, visible, fill, torch.Generator())[0] / 4.4
    found = erased(PIXELS, BOXES, fill)
    assert np.abs(found - 255 * expected.permute(1, 2, 0).numpy()).max() < levels + 1
    np.testing.assert_array_equal(found[~HIDDEN], PIXELS[~HIDDEN])


def test_road_leaks_nothing_of_a_large_photos_hidden_part():
    ramp = np.linspace(0, 255, 1301).astype(np.uint8)[None, :, None].repeat(90, 0).repeat(3, 2)
    marked = ramp.copy()
    marked[21:61, 301:500] = 255
    found = erased(marked, [[301, 21, 500, 61]], "road")
    np.testing.assert_array_equal(found, erased(ramp, [[301, 21, 500, 61]], "road"))
    assert np.abs(found.astype(int) - ramp).max() <= 3


@pytest.mark.parametrize(
    ("erase", "words"),
    [
        ([[0, 0, 9, 9], [60, 0, 70, 9]], "1 of the 2 boxes"),
        ([[0.2, 0.2, 0.8, 0.8]], "look like fractions"),
        (encoded(Image.new("L", (60, 40))), "nothing was erased"),
    ],
    ids=["outside", "fractions", "black"],
)
def test_what_erases_less_than_was_meant_gets_a_warning(client, erase, words):
    assert words in post(client, "predict", photo(), erase).json()["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"erase": "[1, 2, 3, 4]"}, 422, "Box 1 of erase is 1"),
        (
            {"erase": "[[0, 0, 9, 9], [20, 20, 5, 5]]"},
            422,
            "Box 2 of erase, [20, 20, 5, 5], is empty",
        ),
        ({"erase": "[[0, 0, NaN, 9]]"}, 422, "four finite numbers"),
        ({"erase": f"[[0, 0, {10**400}, 9]]"}, 422, "four finite numbers"),
        ({"erase": '[[0, 0, true, "9"]]'}, 422, "four finite numbers"),
        ({"erase": '{"left": 1}'}, 422, "give a JSON list"),
        ({"erase": "[" * 100_000}, 422, "cannot be read"),
        ({"erase": __file__}, 422, "cannot be read"),
        ({"erase": [[0, 0, 1, 1]] * 10_001}, 413, "send a PNG mask"),
        ({"erase": bytes(4_000_001)}, 413, "larger than"),
        ({"erase": MASK[:-20]}, 422, "damaged"),
        ({"erase": encoded(Image.new("1", (40, 60)))}, 422, "40 x 60 pixels"),
        ({"erase": encoded(Image.new("L", (60, 40)), "JPEG")}, 422, "as a PNG"),
        ({"fill": "plaid"}, 422, "use mean, blur, road"),
        ({"fill": "#00000080"}, 422, "opaque"),
        ({"fill": "rgb(300, 0, 0)"}, 422, "fill is"),
    ],
    ids=range(16),
)
def test_bad_boxes_masks_and_fills_are_refused(client, fields, status, words):
    for route in ("predict", "saliency", "preview"):
        answer = post(client, route, photo(), **fields)
        assert answer.status_code == status, answer.text
        assert words in answer.json()["detail"], answer.text


def test_a_soft_map_is_not_taken_for_a_mask():
    with pytest.raises(UserError, match="threshold"):
        Erasure.of(np.full((40, 60), 0.3))


def test_include_adds_classes_from_beyond_the_five_likeliest():
    model = linear_model(classes=9)
    with torch.no_grad():
        expected = model.network(model.preprocess(PIXELS)[0][None])[0].softmax(0)
    first, last = int(expected.argmax()), int(expected.argmin())
    found = app.predict(PIXELS, model, include=[first, f"class {last}", last])
    assert [(p.index, p.probability) for p in found[5:]] == [
        (last, pytest.approx(expected[last].item()))
    ]
