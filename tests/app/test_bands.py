"""Models of bands, through every way in and every analysis."""

import csv
import io
import json
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
import tifffile
import torch
from fastapi.testclient import TestClient

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.cli import main
from gradsight.app.datasets import list_folder
from support import DATA, bands
from support.jobs import finished, submit, write_all
from support.service import photo, tiny_model

GAINS = [0.0, 2.0, 0.0, -1.0, 0.5, 0.0]
LEVELS, MARKS = bands.level_reader(GAINS), bands.mark_reader()
SCENE = bands.scene(0, side=48) + np.uint16([100, 500, 900, 700, 300, 200])
LANDSAT = DATA / "bands/L7_ETMs.tif"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    served = app.create_app(LEVELS, precision="exact", data_dir=tmp_path_factory.mktemp("data"))
    with TestClient(served) as client:
        yield client


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    files = {
        f"{label}/{n}.tif": bands.geotiff(bands.scene(2 * n + marked, marked=marked))
        for marked, label in enumerate(MARKS.labels)
        for n in range(24)
    }
    write_all(folder, files)
    return folder


@pytest.fixture(scope="module")
def discovery(scenes):
    return app.discover(scenes, MARKS)


def drops_of(result):
    return [band.drop for band in result.bands]


def assert_lies_on_the_scene(file, aligned):
    with tifffile.TiffFile(file) as written:
        np.testing.assert_array_equal(written.asarray(), aligned)
        for code, _, _, value in bands.PLACE:
            assert written.pages.first.tags[code].value == value


@pytest.mark.parametrize("method", ["gradcam", "gradient", "occlusion"])
def test_each_bands_drop_is_its_term_of_a_linear_network(method):
    result = app.explain(SCENE, LEVELS, method=method, target="high")
    expected = GAINS * (SCENE.mean((0, 1)) / 10_000 - 0.3) / 0.1
    np.testing.assert_allclose(drops_of(result), expected, atol=2e-3)
    shares = [band.share for band in result.bands]
    np.testing.assert_allclose(shares, abs(expected) / abs(expected).sum(), atol=2e-3)
    assert [band.name for band in result.bands] == bands.NAMES


def test_bands_are_left_out_for_photos_and_on_request():
    assert "bands" not in app.explain(photo(), tiny_model(), method="gradient").to_dict()
    assert app.explain(SCENE, LEVELS, method="gradient", skip_bands=True).bands is None


def test_a_server_gives_the_same_bands_and_geotiff(server, monkeypatch):
    file = bands.geotiff(SCENE)
    own = app.explain(file, LEVELS, method="gradcam")
    asked = {"method": "gradcam"}
    answer = server.post("/v1/saliency", params=asked, content=file).json()
    assert answer["bands"] == own.to_dict()["bands"]
    assert answer["georeferenced"]
    placed = server.post("/v1/saliency", params=asked | {"format": "geotiff"}, content=file)
    assert_lies_on_the_scene(io.BytesIO(placed.content), own.aligned)
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(server)))
    client = app.Client("x")
    assert client.explain(file, **asked).to_geotiff() == own.to_geotiff()
    from_array = client.explain(SCENE.transpose(2, 0, 1), **asked)
    assert from_array.bands == own.bands
    with pytest.raises(app.UserError, match="no GeoTIFF"):
        from_array.to_geotiff()


def test_an_aerial_photos_map_keeps_its_place_and_is_nan_outside_the_crop():
    file = io.BytesIO()
    tifffile.imwrite(file, (SCENE[:40, :, :3] % 256).astype("u1"), extratags=bands.PLACE)
    result = app.explain(file.getvalue(), tiny_model(), method="gradient")
    assert np.isnan(result.aligned[:, 0]).all()
    assert_lies_on_the_scene(io.BytesIO(result.to_geotiff()), result.aligned)


def test_a_job_sums_up_the_bands_and_shows_its_images(server):
    images = {"a.tif": bands.geotiff(SCENE), "b.tif": bands.geotiff(bands.scene(1), tags=[])}
    url = submit(server, images | {"c.png": photo()}, analysis="maps", target="high")
    finished(server, url)
    archive = zipfile.ZipFile(io.BytesIO(server.get(f"{url}/maps.zip").content))
    assert [name for name in archive.namelist() if name.endswith(".tif")] == ["a.auto.tif"]
    lines = list(csv.DictReader(io.StringIO(archive.read("bands.csv").decode("utf-8-sig"))))
    singly = [drops_of(app.explain(each, LEVELS, target="high")) for each in images.values()]
    overall = [float(line["drop"]) for line in lines if not line["target"]]
    np.testing.assert_allclose(overall, np.mean(singly, 0), atol=1e-5)
    assert server.get(f"{url}/images/0/thumbnail").headers["content-type"] == "image/jpeg"


def test_the_command_writes_geotiffs_and_names_the_band(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    MARKS.save("model")
    write_all(tmp_path / "in", {"a.tif": bands.geotiff(bands.scene(0, marked=True))})
    for _ in range(2):  # The second run neither reads the first one's maps nor repeats them.
        assert main(["explain", "in", "--model", "model", "--out", "in"]) == 0
    assert sorted(path.name for path in tmp_path.glob("in/*.tif")) == ["a.auto.tif", "a.tif"]
    assert_lies_on_the_scene("in/a.auto.tif", app.explain("in/a.tif", MARKS).aligned)
    assert ["swir1", "100%"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]


def test_arrays_are_a_folders_images_unless_they_lie_beside_others(tmp_path):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", bands.scene(seed, marked=True))
    np.save(tmp_path / "labels.npy", [1, 1])
    maps = app.explain_many(tmp_path, MARKS, method="xrai", params={"steps": 2})
    assert [(each.name, each.error) for each in maps] == [("0.npy", None), ("1.npy", None)]
    assert maps.bands[4].share == pytest.approx(1, abs=1e-4)
    (tmp_path / "cat.png").write_bytes(photo())
    assert [each.name for each in list_folder(tmp_path).images] == ["cat.png"]


def test_arrays_that_are_left_out_are_named(tmp_path, server, monkeypatch):
    monkeypatch.setattr(remote, "connect", lambda *_: nullcontext(remote.Service(server)))
    np.save(write_all(tmp_path, {"a.tif": bands.geotiff(SCENE)}) / "b.npy", SCENE)
    for maps in (app.explain_many(tmp_path, LEVELS), app.Client("x").explain_many(tmp_path)):
        assert [each.name for each in maps] == ["a.tif"]
        assert "beside other images are left out: 'b.npy'" in maps.warnings[0]


def test_a_file_of_bands_has_the_limit_of_a_volume(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_MAX_IMAGE_BYTES", "1000")
    monkeypatch.setenv("GRADSIGHT_MAX_VOLUME_BYTES", "20000")
    small, large = bands.geotiff(bands.scene(0)), bands.geotiff(SCENE)
    folder = write_all(tmp_path / "scenes", {"a.tif": small, "b.tif": large})
    first, second = app.explain_many(folder, bands.level_reader(GAINS))
    assert first.error is None
    assert "larger than 20,000 bytes" in second.error
    with TestClient(app.create_app(LEVELS, data_dir=tmp_path / "data")) as client:
        assert client.post("/v1/predict", files={"image": small}).status_code == 200
        assert client.post("/v1/predict", files={"image": large}).status_code == 413


@pytest.mark.skipif(not LANDSAT.exists(), reason="needs the Landsat scene")
@pytest.mark.parametrize("band", range(6))
def test_a_network_that_reads_one_band_of_landsat_is_shown_to_read_it(band):
    torch.manual_seed(band)
    model = bands.mark_reader()
    torch.nn.init.normal_(model.network[0].weight)
    model.network[0].weight.data *= torch.eye(6)[band, :, None, None]
    model = type(model)(model.network, model.labels, input=bands.INPUT | {"value_range": [0, 255]})
    result = app.explain(LANDSAT, model, method="gradcam")
    assert result.bands[band].share > 0.999


def test_discovery_finds_a_mark_in_a_band_that_is_not_drawn(scenes, discovery):
    findings = discovery.to_dict()
    cue = next(cue for cue in findings["cues"] if cue["verdict"] == "relied_on")
    assert cue["class"] == "marked"
    assert not {"saturation", "compression"} & {probe["id"] for probe in findings["probes"]}
    stored = json.loads(json.dumps(findings))
    again = app.what_if(scenes, MARKS, findings=stored, finding=cue["id"])
    assert again.to_dict()["verdict"] == "relied_on"
    with pytest.raises(app.UserError, match="cut from 6 bands, and the model takes photos"):
        app.what_if([photo()], tiny_model(), findings=stored, finding=cue["id"])


def test_discovery_names_the_band_whose_level_decides():
    offset = np.uint16([0, 0, 0, 400, 0, 400])
    images = [(bands.scene(n) + n % 2 * offset, n % 2) for n in range(24)]
    model = bands.level_reader([0, 0, 0, 10.0, 0, 0], mean=0.32)
    found = app.discover(images, model)
    verdicts = {probe["id"]: probe["verdict"] for probe in found.to_dict()["probes"]}
    assert verdicts["band_nir"] == "relied_on"
    assert verdicts["band_swir2"] == "no_effect"
    # The same files, in another range, for a model that reads the other band.
    keys = {"value_range": [0, 20_000], "mean": 0.16, "std": 0.05}
    new = bands.level_reader([0, 0, 0, 0, 0, 10.0], name="new", **keys)
    compared = app.compare(images, new, against=model, findings=found, benchmarks=["sparseness"])
    changes = {each["id"]: each["change"] for each in compared.to_dict()["findings"]}
    assert changes["band_nir"] == "gone"
    assert changes["band_swir2"] == "grown"


def raised(samples):
    return samples + np.float32([0, 0, 0, 0, 3000, 0])


def mark():
    patch = np.full((10, 12, 6), np.nan, np.float32)
    patch[2:8, 2:8] = raised(np.full(6, 4000))
    return patch


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"transform": "band_swir1:0.3"}, "relied_on"),
        ({"transform": "band_red:0.3"}, "no_effect"),
        ({"transform": raised}, "relied_on"),
        ({"paste": mark()}, "relied_on"),
    ],
    ids=["its band", "another band", "a function", "a paste"],
)
def test_what_if_changes_the_bands_themselves(scenes, change, verdict):
    assert app.what_if(scenes, MARKS, **change).to_dict()["verdict"] == verdict


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"transform": "saturation"}, "a property of colour photos"),
        ({"transform": "band_heat"}, "has no band for 'band_heat'"),
        ({"paste": photo()}, "has 3 bands, and the model takes 6"),
    ],
    ids=["saturation", "no such band", "a photo"],
)
def test_what_cannot_apply_to_bands_is_refused(scenes, change, words):
    with pytest.raises(app.UserError, match=words):
        app.what_if(scenes, MARKS, **change)
