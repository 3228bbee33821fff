"""Images far larger than a model's input, against whole-image maps and planted spots."""

import base64
import io
import json
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import fsspec
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.imaging.tiling import Tiling
from gradsight.models import Model
from support import bands
from support.jobs import finished, rows, submit, until, write_all
from support.networks import seeded
from support.service import encoded, tiny_manifest, tiny_model, wait_for
from support.tasks import regressor

INPUT = {"size": 32, "mean": 0.5, "std": 0.25, "resize": "squash"}
PIXELS = np.random.default_rng(0).integers(0, 256, (75, 118, 3), np.uint8)
SPOT = slice(60, 68), slice(92, 100)  # It lies across a corner of four tiles that do not overlap.


def convolutions():
    with seeded():
        first, second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)
    second.bias.data.zero_()
    return nn.Sequential(first, nn.Tanh(), second).eval()


def classifier(**spec):
    network = nn.Sequential(*convolutions(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    return Model(network, ["a", "b", "c"], input=INPUT | spec)


def segmenter(**spec):
    return Model(convolutions(), ["a", "b", "c"], input=INPUT | spec, task="segmentation")


def spot_finder():
    """Says `spot` for bright pixels, and `plain` where there are none."""
    cells, head = nn.Conv2d(3, 1, 4, stride=4), nn.Linear(1, 2)
    cells.weight.data[:], cells.bias.data[:] = 1 / 48, 0
    head.weight.data, head.bias.data = torch.tensor([[-50.0], [50]]), torch.tensor([1.0, -1])
    layers = cells, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
    return Model(nn.Sequential(*layers).eval(), ["plain", "spot"], name="spots", input=INPUT)


def slide(size=(160, 128)):
    pixels = np.full((*size[::-1], 3), 60, np.uint8)
    pixels[SPOT] = 255
    return pixels


def whole_image(pixels=PIXELS):
    image = ((torch.tensor(pixels).permute(2, 0, 1) / 255 - 0.5) / 0.25).requires_grad_()
    return image, convolutions()(image[None])[0]


def assert_is_gradient(found, number, image):
    expected = torch.autograd.grad(number, image)[0].abs().amax(0).numpy()
    np.testing.assert_allclose(found.map, expected, atol=1e-4 * expected.max())


def test_weights_sum_to_one_and_cores_cover_each_pixel_once():
    draws = np.random.default_rng(0)
    for _ in range(60):
        size, tile = draws.integers(1, 70, 2).tolist(), draws.integers(1, 40, 2).tolist()
        tiling = Tiling(tuple(size), tuple(tile), overlapping=draws.random() < 0.7)
        blended, covered = np.zeros(size[::-1], np.float32), np.zeros(size[::-1])
        for each in (tiles := tiling.tiles()):
            each.blend_into(blended, np.ones(tile[::-1], np.float32))
            covered[each.core.top : each.core.bottom, each.core.left : each.core.right] += 1
        assert len(tiling) == len(tiles)
        np.testing.assert_allclose(blended, 1, atol=1e-6)
        assert (covered == 1).all()


def test_a_convolutional_classifier_gives_its_whole_image_map():
    found = app.explain(PIXELS, classifier(), method="gradient", target="b", tiles=True)
    image, logits = whole_image()
    assert_is_gradient(found, logits[1].sum() / 32**2, image)
    assert found.details["tiles"]["count"] == 4 * 7
    assert np.array_equal(found.aligned, found.map)
    assert "classified alone" in found.legend


@pytest.mark.parametrize("spec", [{}, {"size": 40, "resize": "limit", "stride": 16}])
def test_a_convolutional_segmenter_gives_its_whole_image_answer(spec):
    found = app.explain(PIXELS, segmenter(**spec), method="gradient", tiles=True)
    image, logits = whole_image()
    areas = logits.argmax(0).flatten().bincount()
    own = logits.argmax(0) == areas.argmax()
    assert {each.index: each.area for each in found.predictions} == dict(enumerate(areas.tolist()))
    assert (found.target.index, found.target.area) == (areas.argmax(), own.sum())
    number = logits[areas.argmax()][own].mean()
    assert found.target.value == pytest.approx(number.item(), abs=1e-5)
    assert_is_gradient(found, number, image)


def test_a_segmenters_box_may_lie_across_tiles():
    asked = {"target": "c", "box": [20, 9, 70.2, 41], "tiles": True}
    found = app.explain(PIXELS, segmenter(), method="gradient", **asked)
    image, logits = whole_image()
    number = logits[2, 9:41, 20:70].mean()
    assert found.target.value == pytest.approx(number.item(), abs=1e-5)
    assert_is_gradient(found, number, image)


def test_a_model_that_mirrors_its_input_has_its_map_mirrored_back():
    asked = {"method": "gradient", "target": "b", "tiles": True}
    found = app.explain(PIXELS, classifier(flip="horizontal"), **asked)
    plain = app.explain(PIXELS[:, ::-1].copy(), classifier(), **asked)
    np.testing.assert_allclose(found.map, plain.map[:, ::-1], atol=1e-4 * plain.map.max())


@pytest.mark.parametrize("method", ["auto", "integrated_gradients", "occlusion"])
def test_a_spot_across_tiles_is_found_for_one_target(method):
    params = {"integrated_gradients": {"steps": 4}, "occlusion": {"window": 4}}.get(method)
    asked = {"method": method, "params": params, "target": "spot", "tiles": True}
    found = app.explain(slide(), spot_finder(), **asked)
    assert found.predictions[0].label == "plain"
    assert found.map[SPOT].sum() > 0.7 * found.map.sum()
    # The spot is symmetric about the corner, so a seam or a tile's own scale would show.
    np.testing.assert_allclose(found.map[SPOT], found.map[SPOT][::-1, ::-1], rtol=1e-3)
    left, top, right, bottom = found.details["tiles"]["strongest"]["box"]
    assert slide()[top:bottom, left:right].sum() == 3 * (60 * 32**2 + 195 * 64)
    assert not any("zero" in warning for warning in found.warnings)


def test_the_default_target_is_the_whole_images_and_not_each_tiles():
    found = app.explain(slide(), spot_finder(), method="input_x_gradient", tiles=True)
    assert found.target.label == "plain"
    assert found.map[SPOT].max() < 0


def test_a_small_finding_is_drawn_brighter_than_the_faint_ground():
    pixels = slide((640, 512))
    pixels[200:400, 200:400] = 135
    found = app.explain(pixels, spot_finder(), target="spot", tiles=True)
    heat = np.asarray(found.heatmap)
    assert heat[SPOT].max() == 255
    assert 128 < heat[300, 300] < 145  # The map is signed, so 128 is zero.


def test_an_image_smaller_than_a_tile_is_padded_with_a_warning():
    found = app.explain(PIXELS[:20], classifier(), method="gradient", tiles=True)
    assert found.map.shape == (20, 118)
    assert any("padded" in warning for warning in found.warnings)


def test_a_scene_of_bands_keeps_its_place_and_names_its_band():
    scene = bands.scene(0, side=80)
    scene[29:35, 61:67, 4] += 4000
    found = app.explain(bands.geotiff(scene), bands.mark_reader(), target="marked", tiles=True)
    with tifffile.TiffFile(io.BytesIO(found.to_geotiff())) as file:
        assert file.pages.first.tags.valueof(33922) == bands.PLACE[1][3]
        values = file.asarray()
    assert np.array_equal(values, found.map)
    assert values[28:36, 60:68].sum() > 0.99 * values.sum()
    assert found.bands[4].share == pytest.approx(1)


def test_what_cannot_be_tiled_is_refused_with_its_reason(monkeypatch):
    with pytest.raises(app.UserError, match="no rule adds it up from tiles"):
        app.explain(PIXELS, regressor(), tiles=True)
    with pytest.raises(ValueError, match="holds no pixel"):
        app.explain(PIXELS, segmenter(), box=[200, 0, 300, 50], tiles=True)
    with pytest.raises(ValueError, match="default target too"):
        app.explain(slide(), spot_finder(), versus="plain", tiles=True)
    monkeypatch.setenv("GRADSIGHT_MAX_MAP_PASSES", "100")
    with pytest.raises(app.UserError, match=r"28 tiles .* \(GRADSIGHT_MAX_MAP_PASSES\)"):
        app.explain(PIXELS, classifier(), method="smoothgrad", tiles=True)


def test_a_server_gives_the_same_map_and_takes_a_larger_file(serve, monkeypatch):
    file = encoded(Image.fromarray(slide()), "TIFF")
    server = serve(spot_finder(), max_image_bytes=len(file) // 2)
    own, asked = app.explain(file, spot_finder(), target="spot", tiles=True), {"target": "spot"}
    refused = server.post("/v1/saliency", params=asked, content=file)
    assert refused.status_code == 413
    answer = server.post("/v1/saliency", params=asked | {"tiles": "true"}, content=file).json()
    assert answer["details"] == own.details
    assert server.get("/v1/models/spots").json()["tiles"]["size"] == [32, 32]
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(server)))
    client = app.Client("x")
    found = client.explain(file, tiles=True, **asked)
    assert np.array_equal(found.map, own.map)
    assert found.overlay == own.overlay
    [saved] = client.explain_many([file], tiles=True, **asked)
    np.testing.assert_allclose(saved.map, own.map, atol=1e-6)


def test_a_slide_at_a_url_may_be_as_large_as_a_file(monkeypatch):
    file, url = encoded(Image.fromarray(slide()), "TIFF"), "memory://slides/large.tif"
    with fsspec.open(url, "wb") as stored:
        stored.write(file)
    monkeypatch.setenv("GRADSIGHT_MAX_IMAGE_BYTES", str(len(file) // 2))
    with pytest.raises(ValueError, match="GRADSIGHT_MAX_IMAGE_BYTES"):
        app.explain(url, spot_finder())
    found = app.explain(url, spot_finder(), target="spot", tiles=True)
    [saved] = app.explain_many([url], spot_finder(), target="spot", tiles=True)
    assert found.map.shape == saved.map.shape == slide().shape[:2]


def zipped_slide(folder):
    """The archive, and a limit on files that the slide in it is over."""
    file = encoded(Image.fromarray(slide()), "TIFF")
    with zipfile.ZipFile(folder / "slides.zip", "w") as archive:
        archive.writestr("large.tif", file)
    return folder / "slides.zip", len(file) // 2


def test_a_slide_in_an_archive_may_be_as_large_as_a_file(tmp_path, monkeypatch):
    archive, limit = zipped_slide(tmp_path)
    monkeypatch.setenv("GRADSIGHT_MAX_IMAGE_BYTES", str(limit))
    [saved] = app.explain_many(archive, spot_finder(), target="spot", tiles=True)
    assert saved.map.shape == slide().shape[:2]


def test_a_job_takes_a_larger_file_by_url_or_in_an_archive(serve, tmp_path):
    (shelf := tmp_path / "shelf").mkdir()
    archive, limit = zipped_slide(shelf)
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(shelf / "loose")
    server = serve(spot_finder(), max_image_bytes=limit, allowed_urls=[shelf.as_uri()])

    def error(part, tiles):
        # The field `tiles` comes after the images, as a browser may send it.
        parts = [part, ("analysis", (None, "maps")), ("tiles", (None, tiles))]
        url = server.post("/v1/evaluations", files=parts).headers["Location"]
        finished(server, url)
        [row] = rows(server, url)
        return row["error"]

    by_url = [("url", (None, each.as_uri())) for each in (archive, shelf / "loose")]
    for part in (*by_url, ("archive", ("slides.zip", archive.read_bytes()))):
        assert "GRADSIGHT_MAX_IMAGE_BYTES" in error(part, "false")
        assert not error(part, "true")


def test_a_pyramid_has_the_photo_and_the_map_at_every_scale(serve):
    pixels = np.full((72, 2100, 3), 60, np.uint8)
    pixels[SPOT[0], 1500:1508] = 255
    server, file = serve(spot_finder()), encoded(Image.fromarray(pixels))
    asked = {"tiles": "true", "format": "pyramid", "target": "spot"}
    answer = server.post("/v1/saliency", params=asked, content=file)
    lines = [json.loads(line) for line in answer.iter_lines() if "progress" not in line[:12]]
    assert lines[0]["answer"]["image"] == {"width": 2100, "height": 72}
    assert lines[-1] == {"end": True}
    pieces = [line["piece"] for line in lines[1:-1]]
    assert [piece["factor"] for piece in pieces] == [4, 2, 2, 1, 1, 1]
    for piece in (each for each in pieces if each["box"][0] <= 1500 < each["box"][2]):
        for name in ("image_jpeg", "heatmap_png"):
            values = np.asarray(Image.open(io.BytesIO(base64.b64decode(piece[name]))).convert("L"))
            row, column = np.unravel_index(values.argmax(), values.shape)
            assert 60 <= row * piece["factor"] < 68
            assert 1500 <= piece["box"][0] + column * piece["factor"] < 1508
    for wrong, cause in (({"tiles": "false"}, "tiles=true"), ({"target": "dog"}, "dog")):
        refused = server.post("/v1/saliency", params=asked | wrong, content=file)
        assert refused.status_code == 422
        assert cause in refused.json()["detail"]


class Held(nn.Module):
    """Once it is `holding`, each batch of several images waits for leave to go on."""

    holding, leave, waited = False, threading.Semaphore(0), 0

    def forward(self, x):
        if Held.holding and len(x) > 8:
            Held.waited += 1
            Held.leave.acquire(timeout=60)
        return x


def test_other_requests_are_answered_between_tiles_and_a_job_shows_them(serve):
    server = serve(tiny_model(nn.Sequential(Held(), spot_finder().network), ["plain", "spot"]))
    large, small = (encoded(Image.fromarray(slide(size))) for size in ((320, 256), (160, 128)))
    Held.holding = True
    try:
        url = submit(server, {"a.png": large}, analysis="maps", tiles="true")
        status = until(server, url, lambda status: "step" in status["progress"])
        assert status["progress"]["step"]["about"] == "predicting tiles"
        assert status["progress"]["step"]["total"] == 80
        with ThreadPoolExecutor() as pool:
            wait_for(lambda: Held.waited)
            other = pool.submit(server.post, "/v1/predict", content=small)
            wait_for(lambda: server.app.state.catalog.thread.depth)
            Held.leave.release()  # The tiles have six more batches.
            assert other.result(60).is_success
    finally:
        Held.holding = False
        Held.leave.release(100)
    finished(server, url)
    assert rows(server, url)[0]["details"]["tiles"]["count"] == 19 * 15


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_manifest(tmp_path)
    write_all(tmp_path / "in", {"dog/a.png": encoded(Image.fromarray(PIXELS)), "cat/b.png": b"x"})
    line = "explain in --model tiny.toml --tiles --target truth --npy --out o"
    assert main(line.split()) == 1
    assert "classified alone" in " ".join(capsys.readouterr().out.split())
    expected = app.explain(PIXELS, tiny_model(), target="dog", tiles=True)
    np.testing.assert_allclose(np.load("o/a.auto.npy"), expected.map, atol=1e-7)
    assert main(["check", "tiny.toml"]) == 0
    assert "in tiles of 32 x 32" in capsys.readouterr().out
