"""Answers that leave the service: aligned maps, provenance in headers, and tables for Excel."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates

from gradsight.app.imaging.draw import aligned
from gradsight.app.imaging.png import png_bytes
from gradsight.models import Region
from support.service import encoded, photo, tiny_model


def ask(client, image, form, **fields):
    return client.post("/v1/saliency", content=image, params={"format": form, **fields})


@pytest.mark.parametrize("seed", range(20))
def test_an_aligned_map_is_the_raw_one_sampled_at_each_pixels_centre(seed, monkeypatch):
    monkeypatch.setattr("gradsight.app.imaging.draw._BAND_PIXELS", 500)
    chance = np.random.default_rng(seed)
    values = chance.normal(size=chance.integers(2, 12, 2)).astype(np.float32)
    size = tuple(chance.integers(40, 90, 2).tolist())
    region = Region(*chance.uniform(-10, 20, 2), *chance.uniform(15, 90, 2))
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    y, x = (y - region.top) / region.height, (x - region.left) / region.width
    cells = [y * values.shape[0] - 0.5, x * values.shape[1] - 0.5]
    expected = map_coordinates(values, cells, order=1, mode="nearest")
    expected[(x < 0) | (x > 1) | (y < 0) | (y > 1)] = np.nan
    np.testing.assert_allclose(aligned(values, region, size), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7, 3), (9, 1, 3), (33, 20), (300, 401, 3)])
def test_our_png_is_read_back_exactly(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    data = png_bytes(Image.fromarray(pixels))
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), pixels, strict=True)


def test_npy_aligned_is_in_the_upright_uploads_pixels(client):
    upright = Image.open(io.BytesIO(photo(size=(60, 40))))
    exif = Image.Exif()
    exif[0x112] = 6
    stored = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    found, raw = (
        np.load(io.BytesIO(ask(client, stored, f).content)) for f in ("npy_aligned", "npy")
    )
    expected = np.full((40, 60), np.nan, np.float32)
    expected[4:36, 14:46] = raw
    np.testing.assert_allclose(found, expected, strict=True)


@pytest.mark.parametrize("form", ["png", "heatmap", "npy", "npy_aligned", "npy_channels", "npz"])
def test_a_binary_answer_has_in_headers_what_json_has_in_fields(client, form):
    headers = ask(client, photo(), form, method="gradient").headers
    fields = ask(client, photo(), "json", method="gradient").json()
    assert headers["Gradsight-Sha256"] == fields["sha256"] == tiny_model().sha256
    assert json.loads(headers["Gradsight-Region"]) == fields["region"]
    assert int(headers["Gradsight-Prediction"]) == fields["predictions"][0]["index"]
    assert float(headers["Gradsight-Probability"]) == fields["predictions"][0]["probability"]


def test_the_other_answers_name_the_weights(client):
    assert client.post("/v1/predict", content=photo()).json()["sha256"] == tiny_model().sha256
    answer = client.post("/v1/robustness", files={"images": photo()}).json()
    assert answer["sha256"] == tiny_model().sha256
    for route in ("/v1/preview", "/predictions/tiny", "/explanations/tiny"):
        assert client.post(route, content=photo()).headers["Gradsight-Sha256"] == answer["sha256"]
