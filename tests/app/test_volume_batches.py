"""Many scans or clips: folders, label volumes, a server's routes and jobs, and the commands."""

import gzip
import io
from types import SimpleNamespace

import httpx2
import nibabel
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from gradsight import app
from gradsight.app.calls.remote import service
from gradsight.app.cli import main
from gradsight.app.errors import UserError
from support.jobs import finished, rows, submit
from support.service import photo, tiny_model
from support.volumes import (
    as_nifti,
    clip_model,
    dicom_bytes,
    dicom_slices,
    scan_model,
    spotted,
    spotted_clip,
    write_series,
    zip_of,
)

ASKED = {"method": "input_x_gradient", "target": "spot", "sign": "positive"}
LOCATED = {
    "methods": ["gradient"],
    "benchmarks": ["localization"],
    "target": "spot",
    "params": {"localization": {"tolerance": 1}},
}
MODEL, SEGMENTER = scan_model(), scan_model("segmentation")


def label_volume(orientation="RAS"):
    return as_nifti((spotted() == 1000).astype(np.uint8), orientation)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One scan in three forms. Each has a label volume whose axes are in another order."""
    root = tmp_path_factory.mktemp("scans")
    write_series(root / "imagesTr/c", dicom_slices(spotted()))
    (root / "labelsTr").mkdir()
    nibabel.save(as_nifti(spotted(), "LPS"), root / "imagesTr/a.nii.gz")
    nibabel.save(as_nifti(spotted(), "ASR"), root / "imagesTr/b.nii")
    for name in "abc":
        nibabel.save(label_volume("IRP"), root / f"labelsTr/{name}.nii.gz")
    return root


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"precision": "exact", "data_dir": tmp_path_factory.mktemp("data")}
    made = app.create_app(MODEL, SEGMENTER, tiny_model(), max_image_bytes=5000, **settings)
    with TestClient(made) as started:
        yield started


@pytest.fixture
def remote(server, monkeypatch):
    def passed_on(request):
        url, content = str(request.url), request.read()
        answer = server.request(request.method, url, content=content, headers=request.headers)
        return httpx2.Response(answer.status_code, headers=answer.headers, content=answer.content)

    fake = SimpleNamespace(**vars(httpx2))
    fake.Client = lambda **given: httpx2.Client(transport=httpx2.MockTransport(passed_on), **given)
    monkeypatch.setattr(service, "httpx2", fake)
    with app.Client("http://testserver") as made:
        yield made


def test_each_volume_of_a_folder_gets_a_nifti_map_here_and_on_a_server(folder, remote, tmp_path):
    expected = app.explain(as_nifti(spotted()), MODEL, **ASKED).aligned
    for calls, model in ((app, MODEL), (remote, MODEL.name)):
        maps = calls.explain_many(folder, model, **ASKED)
        assert [each.error for each in maps] == [None] * 3
        names = [each.files[-1].name.replace(".input_x_gradient", "") for each in maps]
        assert names == ["a.nii.gz", "b.nii.gz", "c.nii.gz"]
        for each in maps:
            saved = nibabel.load(each.files[-1])
            np.testing.assert_array_equal(saved.get_fdata(), each.aligned)
            canonical = nibabel.as_closest_canonical(saved).get_fdata()
            np.testing.assert_allclose(canonical, expected, atol=1e-6)


def test_a_client_gets_what_a_call_here_gets(folder, remote):
    tensor = SEGMENTER.preprocess(as_nifti(spotted()))[0]
    for source in (folder / "imagesTr/c", as_nifti(spotted(), "PIR"), tensor):
        here, there = app.explain(source, SEGMENTER), remote.explain(source, SEGMENTER.name)
        np.testing.assert_allclose(there.aligned, here.aligned, atol=1e-6)
        assert (there.volume, there.region) == (here.volume, here.region)
        assert there.overlay.tobytes() == here.overlay.tobytes()
        assert there.has_nifti == (source is not tensor)
        mask = remote.predict(source, SEGMENTER.name).mask
        np.testing.assert_array_equal(mask, app.predict(source, SEGMENTER).mask)


def test_the_formats_of_one_volume(server):
    scan = as_nifti(spotted(), "SLA")

    def ask(form, data=scan.to_bytes(), **fields):  # noqa: B008
        fields = {"model": MODEL.name, "format": form, **ASKED, **fields}
        return server.post("/v1/saliency", files={"image": data}, data=fields)

    aligned = np.load(io.BytesIO(ask("npy_aligned").content))
    assert aligned.shape == scan.shape
    nifti = nibabel.Nifti1Image.from_bytes(gzip.decompress(ask("nifti").content))
    np.testing.assert_array_equal(nifti.get_fdata(), aligned)
    answer = ask("slices", axis=1).json()
    assert (answer["slices"]["plane"], answer["volume"]["orientation"]) == ("sagittal", "SLA")
    assert answer["slices"]["indices"] == list(range(24))
    assert answer["region"]["depth"] == 8
    assert "volume does not have" in ask("brightest").text
    # A model of pictures keeps its own limit, beside one that takes larger files.
    assert ask("json", model="tiny", target="dog").status_code == 413
    assert "Only a volume" in ask("slices", photo(size=(9, 9)), model="tiny", target="dog").text


def test_label_volumes_are_masks_whatever_their_axis_order(folder, remote):
    beside = app.evaluate(folder, MODEL, **LOCATED)
    given = remote.evaluate(folder / "imagesTr", MODEL.name, boxes=folder / "labelsTr", **LOCATED)
    assert [row.score for row in beside.rows] == [row.score for row in given.rows] == [1, 1, 1]


def test_a_label_volume_counts_only_where_it_lies(tmp_path):
    labels = label_volume()
    others = {
        "mirrored": as_nifti(labels.get_fdata()[::-1]),
        "moved": nibabel.Nifti1Image(labels.dataobj, labels.affine + 5 * np.eye(4, k=3)),
        "smaller": labels.slicer[1:],
    }
    for name, volume in others.items():
        nibabel.save(as_nifti(spotted()), tmp_path / f"{name}.nii.gz")
        nibabel.save(volume, tmp_path / f"{name}_seg.nii.gz")
    mirrored, moved, smaller = app.evaluate(tmp_path, MODEL, **LOCATED).rows
    assert mirrored.score == 0
    assert "lies 5 mm from its scan" in moved.error
    assert "shape is (23, 14, 9)" in smaller.error


def test_a_job_stacks_uploaded_slices_and_its_gallery_shows_them(server):
    slices = [*dicom_slices(spotted()), *dicom_slices(spotted(1), "1.2.4")]
    files = {f"spot/{n}.dcm": dicom_bytes(each) for n, each in enumerate(slices)}
    benchmarks = {"methods": "gradient", "benchmarks": "robustness,deletion"}
    url = submit(server, files, model=MODEL.name, **benchmarks)
    finished(server, url)
    found = rows(server, url)
    assert [row["name"] for row in found[::2]] == ["spot/series-1", "spot/series-2"]
    assert {(row["status"], row["truth_label"]) for row in found} == {("ok", "spot")}
    for query in ("", "?method=gradient"):
        answer = server.get(f"{url}/images/1/thumbnail{query}")
        assert max(Image.open(io.BytesIO(answer.content)).size) == 320


def test_each_folder_of_frames_is_a_clip_with_its_label(tmp_path):
    for label, frames in (("spot", spotted_clip()), ("background", spotted_clip()[:6])):
        (clip := tmp_path / label / "clip").mkdir(parents=True)
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(clip / f"{number}.png")
    maps = app.explain_many(tmp_path, clip_model(), method="gradient")
    assert [(each.name, each.aligned.shape) for each in maps] == [
        ("background/clip", (6, 24, 32)),
        ("spot/clip", (12, 24, 32)),
    ]
    assert [each.predicted for each in maps] == [each.truth for each in maps] == [0, 1]
    [named] = app.explain_many([tmp_path / "spot/clip"], clip_model(), method="gradient")
    np.testing.assert_array_equal(named.map, maps[1].map)


def test_a_stacked_tensor_is_a_batch_of_preprocessed_volumes():
    scans = torch.stack(
        [MODEL.preprocess(as_nifti(each))[0] for each in (spotted(), spotted() // 4)]
    )
    assert [each.predicted for each in app.explain_many(scans, MODEL, method="gradient")] == [1, 0]


def test_an_audit_has_its_pictures_and_is_replayed(folder, remote, tmp_path, caplog):
    found = app.audit(folder, SEGMENTER, methods=["gradient"], out=tmp_path)
    assert "Leaving" not in caplog.text
    assert {row.benchmark for row in found.rows if row.score is not None} >= {"localization"}
    again = app.audit(folder, SEGMENTER, replay=tmp_path / "audit.json")
    assert [row.score for row in again.rows] == [row.score for row in found.rows]
    there = remote.audit(folder, SEGMENTER.name, replay=tmp_path / "audit.json")
    assert [row.score for row in there.rows] == pytest.approx([row.score for row in found.rows])


def test_compare_sets_maps_side_by_side_on_the_files_voxels(folder):
    asked = LOCATED | {"methods": ["input_x_gradient"]}
    turned = scan_model(orientation="LAI", size=(10, 12, 14))
    found = app.compare(folder, turned, MODEL, **asked)
    assert [image.map_distance for image in found.record.images] == pytest.approx([0] * 3, abs=0.1)
    assert [(score.old, score.new) for score in found.scores] == [(1, 1)]
    # This one takes the file's axes as they are, and sees only their middle.
    values = spotted()
    values[1:4, 9:12, 1:3] = 1000
    narrow = scan_model(orientation="stored", size=(6, 16, 16))
    found = app.compare([as_nifti(values)], narrow, MODEL, methods=["input_x_gradient"])
    assert found.record.images[0].map_distance < 0.1
    assert found.html.count("<img") >= 3
    tensor = MODEL.preprocess(as_nifti(spotted()))[0]
    found = app.compare([tensor], scan_model(orientation="RAS"), MODEL, methods=["gradient"])
    assert "preprocessed differently" in found.record.images[0].new.error


def test_what_is_about_pictures_is_refused(folder):
    calls = [
        lambda: app.discover(folder, MODEL),
        lambda: app.what_if(folder, MODEL, transform="blur"),
        lambda: app.repair(folder, MODEL, findings={"cues": []}, remove=["c0-1"]),
        lambda: app.compare(folder, MODEL, MODEL, findings={"cues": []}),
        lambda: app.compare(folder, MODEL, tiny_model()),
    ]
    for call in calls:
        with pytest.raises(UserError, match="takes volumes or clips"):
            call()


def test_the_commands(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_PRECISION", "exact")
    model, out = str(MODEL.save(tmp_path / "model")), tmp_path / "maps"

    def run(*arguments):
        assert main(list(arguments)) == 0
        return " ".join(capsys.readouterr().out.split())

    report = run("check", model)
    for fact in ("1 x 16 x 16 x 16", "SPR", "1.5 x 1.5 x 1.5 mm", "value_range [0.0, 1000.0]"):
        assert fact in report
    run("explain", str(folder / "imagesTr/c"), "--model", model, "--out", str(out))
    assert nibabel.load(out / "c.auto.nii.gz").shape == (14, 9, 24)
    files = {path.name: path.read_bytes() for path in (folder / "imagesTr/c").iterdir()}
    (tmp_path / "series.zip").write_bytes(zip_of(files))
    [unpacked] = app.explain_many(tmp_path / "series.zip", MODEL)
    assert unpacked.name == "volume"
    assert unpacked.files[-1].read_bytes() == (out / "c.auto.nii.gz").read_bytes()
