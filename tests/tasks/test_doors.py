"""Every task through HTTP, jobs, the client and the commands, against the plain Python call."""

import base64
import copy
import csv
import io
import json
from functools import partial
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from gradsight import app
from gradsight.app.calls.remote import service
from gradsight.app.cli import main
from support.jobs import finished, rows, submit
from support.service import encoded, tiny_model
from support.tasks import TASKS, patches, scene

PICTURE, OTHER = encoded(scene(0)), encoded(scene(1))
each_task = pytest.mark.parametrize("task", TASKS)


def asked(task):
    model, question = TASKS[task]
    return model(), question


def form(task):
    model, question = asked(task)
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in question.items()}
    return {"model": model.name, **texts}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [tiny_model(), *(asked(task)[0] for task in TASKS)]
    with TestClient(app.create_app(*models, data_dir=tmp_path_factory.mktemp("data"))) as started:
        yield started


@pytest.fixture
def client(server, monkeypatch):
    def pass_on(request):
        url, headers = request.url.raw_path.decode(), dict(request.headers) | {"host": "localhost"}
        answer = server.request(request.method, url, content=request.read(), headers=headers)
        return httpx2.Response(answer.status_code, headers=answer.headers, content=answer.content)

    real, fake = httpx2.Client, SimpleNamespace(**vars(httpx2))
    fake.Client = lambda **given: real(transport=httpx2.MockTransport(pass_on), **given)
    monkeypatch.setattr(service, "httpx2", fake)
    with app.Client("http://localhost") as made:
        yield made


@each_task
def test_one_image_over_http(server, client, task):
    model, question = asked(task)
    assert server.get(f"/v1/models/{model.name}").json()["task"] == task
    here, there = app.predict(PICTURE, model), client.predict(PICTURE, model.name)
    assert json.dumps(there.to_dict()) == json.dumps(here.to_dict())
    assert here.task == task

    here = app.explain(PICTURE, model, method="auto", **question)
    there = client.explain(PICTURE, model.name, method="auto", **question)
    assert there.to_dict() == here.to_dict()
    assert there.overlay.tobytes() == here.overlay.tobytes()
    fields = form(task) | {"method": "auto"}
    answer = server.post("/v1/saliency", data=fields, files={"image": PICTURE}).json()
    assert answer["target"] == here.to_dict()["target"]
    assert base64.b64decode(answer["overlay_png"]) == here._repr_png_()
    raw = server.post("/v1/saliency", params=fields | {"format": "npy"}, content=PICTURE)
    assert float(raw.headers["Gradsight-Value"]) == here.target.value
    assert json.loads(raw.headers.get("Gradsight-Box", "null")) == answer["target"].get("box")


def test_a_mask_is_a_png_of_the_uploads_size(server):
    answer = server.post("/v1/predict?model=segmenter", content=PICTURE).json()
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["mask_png"]))))
    assert mask.shape == (64, 96)
    assert {p["index"]: p["area"] for p in answer["predictions"]} == {
        int(index): int(count)
        for index, count in zip(*np.unique(mask, return_counts=True), strict=True)
    }


def test_areas_within_a_box_are_those_of_the_mask_there(client):
    model, box = asked("segmentation")[0], [12, 8, 60, 48]
    classes, areas = np.unique(app.predict(PICTURE, model).mask[8:48, 12:60], return_counts=True)
    for found in (
        app.predict(PICTURE, model, box=box),
        client.predict(PICTURE, model.name, box=box),
    ):
        assert {each.index: each.area for each in found} == dict(zip(classes, areas, strict=True))


def test_a_vector_of_another_model_is_refused_at_every_door(server, client, tmp_path):
    other = copy.deepcopy(model := asked("embedding")[0])
    with torch.no_grad():
        next(other.network.parameters()).add_(0.1)
    found = app.predict(OTHER, other)
    (saved := tmp_path / "saved.json").write_text(json.dumps(found.to_dict()))
    for reference in (found, found.vector, found.to_dict(), saved, saved.read_bytes()):
        for call in (
            partial(app.explain, PICTURE, model),
            partial(app.explain_many, [PICTURE], model),
            partial(app.evaluate, [PICTURE], model),
            partial(client.explain, PICTURE, model.name),
        ):
            with pytest.raises(app.UserError, match="another model"):
                call(reference=reference)
    fields = {"model": model.name, "reference": saved.read_text()}
    job = server.post("/v1/evaluations", data=fields, files={"images": ("a.png", PICTURE)})
    assert "another model" in job.json()["detail"]


def test_a_reference_is_a_file_a_vector_or_a_saved_prediction(server):
    saved = server.post("/v1/predict?model=embedder", content=OTHER)
    wanted = app.explain(PICTURE, asked("embedding")[0], reference=OTHER).target.value
    for reference in (OTHER, saved.content, json.dumps(saved.json()["vector"]).encode()):
        files = {"image": PICTURE, "reference": reference}
        answer = server.post("/v1/saliency?model=embedder", files=files).json()
        assert answer["target"]["value"] == pytest.approx(wanted)
    url = submit(server, {"a.png": PICTURE}, model="embedder", reference=saved.text)
    assert rows(server, finished(server, url) and url)[0]["value"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("saliency", {"model": "tiny", "box": "1,1,9,9"}, "box does not apply"),
        ("saliency", {"model": "tiny", "reference": "[1]"}, "reference does not apply"),
        ("saliency", {"model": "embedder", "reference": "[1, "}, "reference"),
        ("saliency", {"model": "embedder", "reference": "[" * 9000}, "reference"),
        ("saliency", {"model": "embedder", "reference": "[1e999,1,1,1,1,1]"}, "finite"),
        ("saliency", {"model": "embedder", "reference": "/etc/hostname"}, "send the file itself"),
        ("saliency", {"model": "segmenter", "box": "0,0,nan,4"}, "finite number"),
        ("saliency", {"model": "segmenter", "box": "4,0,4,4"}, "no area"),
        ("saliency", {"model": "regressor", "target": "height"}, "no output 'height'"),
        ("predict", {"model": "detector", "include": "red"}, "include does not apply"),
        ("robustness", {"model": "regressor", "target": "truth"}, "needs a classifier"),
        ("evaluations", {"model": "regressor", "benchmarks": "focus"}, "focus compares classes"),
        ("evaluations", {"model": "detector", "analysis": "discover"}, "needs a classifier"),
        ("evaluations", {"model": "detector", "analysis": "accuracy"}, "needs a classifier"),
        ("evaluations", {"model": "embedder", "analysis": "audit"}, "as reference"),
        ("models/regressor:predict", None, "use /v1/predict"),
    ],
)
def test_what_cannot_apply_is_refused_with_its_reason(server, route, fields, message):
    files = {"image" if route in ("predict", "saliency") else "images": ("a.png", PICTURE)}
    instances = {"instances": [{"b64": base64.b64encode(PICTURE).decode()}]}
    body = {"data": fields, "files": files} if fields else {"json": instances}
    answer = server.post(f"/v1/{route}", **body)
    assert answer.status_code in (400, 415, 422)
    assert message in answer.text


@each_task
def test_bulk_maps_equal_single_ones(client, task, caplog):
    model, question = asked(task)
    pictures = [scene(0), scene(1).resize((70, 90)), patches()]
    for maps in (
        app.explain_many(pictures, model, method="auto", **question),
        client.explain_many(pictures, model.name, method="auto", **question),
    ):
        for picture, saved in zip(pictures[:2], maps, strict=False):
            single = app.explain(picture, model, method="auto", **question)
            np.testing.assert_array_equal(saved.map, single.map)
            assert saved.value == single.target.value
            assert saved.box == single.target.box
            assert saved.overlay.tobytes() == single.overlay.tobytes()
        assert ("detects nothing" in (maps[2].error or "")) == (task == "detection")
    assert not [record for record in caplog.records if record.exc_info]


@each_task
def test_robustness_over_http(server, task):
    model, question = asked(task)
    answer = server.post("/v1/robustness", data=form(task), files={"images": ("a.png", PICTURE)})
    (row,) = app.evaluate([PICTURE], model, **question).rows
    assert answer.json()["results"][0]["score"] == row.score
    assert 0 < row.score <= 1


def test_a_regressions_own_labels_are_passed_over(tmp_path):
    model = asked("regression")[0]
    assert app.evaluate([(scene(0), 41.5)], model).rows[0].truth is None
    (tmp_path / "a.png").write_bytes(PICTURE)
    (tmp_path / "labels.csv").write_text("image,age\na.png,41.5\n")
    assert app.evaluate(tmp_path, model).rows[0].score
    with pytest.raises(ValueError, match="only a classifier has"):
        app.evaluate(tmp_path, model, labels=tmp_path / "labels.csv")


_NET = """
from support import tasks

def build(task):
    return tasks.TASKS[task][0].__wrapped__().network.wrapped
"""
_LABELS = {"regression": "age\ndepth", "segmentation": "background\ncell\nwall"}


@each_task
def test_the_commands(task, tmp_path, monkeypatch, capsys):
    model, question = asked(task)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(_NET)
    torch.save(model.network.state_dict(), "weights.pt")
    spec = model.input
    (tmp_path / "model.toml").write_text(
        f'arch = "net.py:build"\ncheckpoint = "weights.pt"\n[arch_args]\ntask = "{task}"\n[input]\n'
        f"size = {list(spec.size)}\nmean = {spec.mean[0]}\nstd = {spec.std[0]}\n"
        f'resize = "{spec.resize}"'
    )
    loading = ["--task", task]
    if task in _LABELS:
        (tmp_path / "classes.txt").write_text(_LABELS[task])
        loading += ["--classes", "classes.txt"]
    (tmp_path / "photos").mkdir()
    for seed in range(2):
        scene(seed).save(f"photos/{seed}.png")
    flags = [part for name, value in question.items() for part in (f"--{name}", str(value))]
    flags += [*loading, "--model", "model.toml"]

    assert main(["explain", "photos", "--npy", *flags]) == 0
    single = app.explain("photos/0.png", model, **question)
    np.testing.assert_array_equal(np.load("gradsight-out/0.auto.npy"), single.map)
    with (tmp_path / "gradsight-out/index.csv").open(encoding="utf-8-sig") as index:
        assert float(next(csv.DictReader(index))["value"]) == single.target.value

    assert main(["check", "model.toml", *loading]) == 0
    assert "agrees with finite differences" in capsys.readouterr().out
    assert main(["audit", "photos", "--methods", "auto", "--out", "audit", *flags]) == 0
    record = json.loads((tmp_path / "audit/audit.json").read_text())
    assert record["model"]["task"] == task
    assert record["plan"]["benchmarks"] == ["randomisation", "relevance_gain", "robustness"]
    replay = ["--replay", "audit/audit.json", "--model", "model.toml", *loading]
    assert main(["audit", "photos", *replay]) == 0
