"""A model with a `value_range` gets a deep image's own values, by every way in."""

import io
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import decode
from gradsight.app.service.identity import ModelIdentity
from gradsight.models import InputSpec, ModelError, load_model
from gradsight.models.inputs.preprocessing import preprocess
from support.jobs import finished, rows, submit
from support.service import encoded, photo, tiny_manifest, tiny_model

RANGE = (1000, 5000)
# These span less than two 8-bit levels of a 16-bit file.
GRAY = np.random.default_rng(0).integers(2000, 2400, (32, 32)).astype(np.uint16)
COLOR = np.random.default_rng(1).integers(2000, 2400, (32, 32, 3)).astype(np.uint16)


def tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def png(samples, **options):
    return encoded(Image.fromarray(samples), **options)


def model_and_inputs(**spec):
    model, seen = tiny_model(**{"crop_fraction": 1, "value_range": RANGE} | spec), []
    model.network.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone()))
    return model, seen


def expected(samples):
    levels = (np.atleast_3d(samples).transpose(2, 0, 1).astype(float) - 1000) / 4000
    return torch.tensor((levels - 0.5) / 0.25).float().expand(3, -1, -1)


FILES = {
    "PNG": (png(GRAY), GRAY),
    "big-endian TIFF": (tiff(GRAY, byteorder=">"), GRAY),
    "signed TIFF": (tiff(GRAY.astype("i2")), GRAY),
    "32-bit TIFF": (tiff(GRAY.astype("u4")), GRAY),
    "float TIFF": (tiff(GRAY.astype("f4") + 0.25), GRAY + 0.25),
    "colour TIFF": (tiff(COLOR, photometric="rgb"), COLOR),
    "white-is-zero TIFF": (tiff(GRAY, photometric="miniswhite"), 6000 - GRAY),
}


@pytest.mark.parametrize("kind", FILES)
def test_bytes_paths_and_pillow_images_keep_every_bit(kind, tmp_path):
    (data, samples), (model, seen) = FILES[kind], model_and_inputs()
    (tmp_path / "scan").write_bytes(data)
    for source in data, tmp_path / "scan", Image.open(io.BytesIO(data)):
        assert app.explain(source, model).warnings == []
        torch.testing.assert_close(seen[-1][0], expected(samples))


def test_images_and_arrays_in_memory():
    model, seen = model_and_inputs()
    for image in Image.fromarray(GRAY), Image.fromarray(GRAY.astype("f4")):
        app.predict(image, model)
        torch.testing.assert_close(seen[-1][0], expected(GRAY))
        torch.testing.assert_close(model.preprocess(image)[0], expected(GRAY))
    torch.testing.assert_close(model.preprocess(COLOR)[0], expected(COLOR))
    with pytest.raises(ModelError, match="cut this file's 16-bit colours"):
        model.preprocess(Image.open(io.BytesIO(FILES["colour TIFF"][0])))
    with pytest.raises(ModelError, match=r"\(H, W\) or \(H, W, 3\)"):
        model.preprocess(COLOR.transpose(2, 0, 1))


def test_requests_and_jobs(serve):
    model, seen = model_and_inputs()
    client, data = serve(model), png(GRAY)
    assert client.get("/v1/models/tiny").json()["input"]["value_range"] == [1000, 5000]
    direct = app.explain(data, model).map
    answer = client.post("/v1/saliency", files={"image": data}, data={"format": "npy"})
    np.testing.assert_allclose(np.load(io.BytesIO(answer.content)), direct, atol=1e-8)
    url = submit(client, {"a.png": data}, benchmarks="sparseness")
    finished(client, url)
    (row,) = rows(client, url)
    assert row["warnings"] == []
    torch.testing.assert_close(seen[-1][0], expected(GRAY))


def test_a_manifest_the_commands_and_a_replay(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    Path("deep.toml").write_text(tiny_manifest(tmp_path).read_text() + "value_range = [1000, 5000]")
    Path("scans").mkdir()
    Path("scans/a.png").write_bytes(png(GRAY))
    assert main(["explain", "scans", "--model", "deep.toml", "--out", "o", "--npy"]) == 0
    direct = app.explain(png(GRAY), tiny_model(value_range=RANGE)).map
    np.testing.assert_allclose(np.load("o/a.auto.npy"), direct, atol=1e-8)

    Path("scans/a.png").write_bytes(png((GRAY - 2000) * 150))
    app.audit("scans", load_model("tiny.toml"), methods=["gradient"], benchmarks=[], out="a")
    assert (
        "value_range" not in json.loads(Path("a/audit.json").read_text())["model"]["preprocessing"]
    )
    replay = ["audit", "scans", "--replay", "a/audit.json", "--model", "deep.toml", "--out", "b"]
    assert main(replay) == 4
    assert "value_range was None" in capsys.readouterr().out
    assert "value range [1000.0, 5000.0]" in Path("b/report.html").read_text(encoding="utf-8")


def test_only_a_range_that_is_set_changes_the_identity(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "promises/d3217ac/stored.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads(next(tmp_path.glob("data/*/*/evaluation.json")).read_text())["model"]
    assert ModelIdentity.of(load_model(tmp_path / "tiny.toml"), "").input == stored["input"]
    ranges = [None, (0, 4095), [0.0, 4095.0], (0, 65535)]
    digests = [ModelIdentity.of(tiny_model(value_range=each), "").digest for each in ranges]
    assert [digests.index(digest) for digest in digests] == [0, 1, 1, 3]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([(), (3,)]),
    st.sampled_from([1, 3]),
    st.sampled_from(["crop", "squash", "pad"]),
    st.sampled_from(["rgb", "bgr"]),
)
def test_deep_and_8_bit_copies_differ_by_rounding_alone(size, colours, channels, resize, order):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, *colours), dtype=np.uint8)
    spec = InputSpec((12, 16), channels, std=1, resize=resize, channel_order=order)
    deep, region = preprocess(pixels.astype("u2") * 257, replace(spec, value_range=(0, 65535)))
    shallow, its_region = preprocess(Image.fromarray(pixels), spec)
    assert region == its_region
    torch.testing.assert_close(deep, shallow.expand_as(deep), atol=1.6 / 255, rtol=0)


def test_resizing_is_in_floating_point():
    spec = InputSpec((12, 20), mean=0.5, std=0.25, resize="squash", value_range=RANGE)
    resized = F.interpolate(expected(COLOR)[None], (12, 20), mode="bilinear", antialias=True)
    torch.testing.assert_close(preprocess(COLOR, spec)[0], resized[0])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_levels_are_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = png(GRAY[:20], exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_allclose(decode(data, value_range=(0, 4096)).levels * 4096, upright)


def test_transparency_is_white_and_a_profile_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    data = png(np.array([[2000, 3000]], "u2"), transparency=3000, icc_profile=profile)
    picture = decode(data, value_range=RANGE)
    assert picture.levels.tolist() == [[0.25, 1]]
    assert picture.warnings == ("Transparent pixels were laid over white.",)


def test_values_outside_the_range_are_clipped_with_a_warning():
    samples = np.array([[0, 1000, 5000, 9000, np.nan]], "f4")
    picture = decode(tiff(samples), value_range=RANGE)
    assert picture.levels.tolist() == [[0, 0, 1, 1, 0]]
    assert "from 0 to 9000" in picture.warnings[0]
    assert "40% outside" in picture.warnings[0]
    assert "NaN" in picture.warnings[1]
    with pytest.warns(UserWarning, match="clipped"):
        tiny_model(value_range=RANGE).preprocess(samples[:, :4])


def test_an_8_bit_file_is_read_as_ever_with_a_warning():
    ranged, plain = (app.explain(photo(), tiny_model(value_range=r)) for r in (RANGE, None))
    assert np.array_equal(ranged.map, plain.map)
    assert "8 bits a sample" in ranged.warnings[0]
    assert app.explain(photo(), tiny_model(value_range=(0, 255))).warnings == []


@pytest.mark.parametrize(
    "image",
    [png(GRAY), GRAY, torch.tensor(GRAY), Image.fromarray(GRAY.astype("f4"))],
    ids=["file", "array", "tensor", "PIL"],
)
def test_without_a_range_the_refusal_names_the_key(image):
    with pytest.raises(UserError, match=r"value_range = \[.*\] under \[input\]"):
        app.explain(image, tiny_model())


def test_the_picture_under_an_overlay_can_be_seen_however_faint_the_levels():
    faint = np.asarray(decode(png(GRAY), value_range=(0, 65535)).image)
    assert faint.min() == 0
    assert faint.max() == 255
    plain = decode(png(np.array([[1800, 5000]], "u2")), value_range=RANGE)
    assert np.asarray(plain.image)[0, :, 0].tolist() == [51, 255]


@pytest.mark.parametrize(
    "wrong", [4095, (5, 5), (9, 0), (0, 1, 2), "0, 9", (0, np.inf), ()], ids=str
)
def test_a_wrong_range_is_refused(wrong):
    with pytest.raises(ModelError, match=r"value_range .* a low and a higher number"):
        InputSpec(value_range=wrong)
