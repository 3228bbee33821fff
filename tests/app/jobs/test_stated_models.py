"""However a model is stated, each task answers alike after a reload, in a job and when resumed.

The expected answers come from a network in memory, which no file or setting describes.
"""

import contextlib
import csv
import json
import runpy
from pathlib import Path

import pytest
import torch

from gradsight import app
from gradsight.app.cli import main
from gradsight.app.runs.loop import Run
from gradsight.models import InputSpec, Model, load_model
from support.jobs import finished, rows, submit, until, write_all
from support.service import encoded
from support.tasks import scene

NET = """
from support import tasks

classification = regression = embedding = lambda: tasks.seeded(lambda: tasks.pooled_cnn(3))
segmentation = lambda: tasks.seeded(tasks.UNet)
detection = tasks.Blobs
"""
QUESTIONS = {
    "classification": {"target": "b"},
    "regression": {"target": "b"},
    "embedding": {"reference": "[1.0, -2.0, 0.5]"},
    "segmentation": {"target": "b", "box": "12,8,60,48"},
    "detection": {},
}
INPUT = {"size": [32, 48], "mean": [0.02, 0.0, 0.01], "std": 0.9, "resize": "squash"}
INPUT_FLAG = "size=32,48,mean=0.02,0,0.01,std=0.9,resize=squash"
IMAGES = {f"{seed}.png": encoded(scene(seed)) for seed in range(2)}
PLAN = {"methods": "gradient", "benchmarks": "sparseness"}

each_task = pytest.mark.parametrize("task", QUESTIONS)
each_way = pytest.mark.parametrize("way", ["flags", "manifest", "python"])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSIGHT_RELOAD_SECONDS", "0.02")
    monkeypatch.setattr("gradsight.app.jobs.service._ROUND_SECONDS", 0.1)
    Path("net.py").write_text(NET)
    Path("labels.txt").write_text("a\nb\nc\n")
    write_all(Path("photos"), IMAGES)


def train(task, factor):
    """Save new weights, and give their model."""
    network = runpy.run_path("net.py")[task]()
    for weight in network.parameters():
        weight.data *= factor
    torch.save(network.state_dict(), "draft")
    Path("draft").replace("m.pt")
    labels = None if task == "embedding" else ["a", "b", "c"]
    return Model(network.eval(), labels, input=InputSpec(**INPUT), task=task)


def stated(way, task):
    """Give the source, and the settings that go with it."""
    labels = {} if task == "embedding" else {"classes": "labels.txt"}
    settings = {"arch": f"net.py:{task}", "task": task, **labels}
    if way != "manifest":
        return "m.pt", settings | {"input": INPUT_FLAG if way == "flags" else INPUT}
    keys = {"checkpoint": "m.pt", **settings} | {f"input.{k}": v for k, v in INPUT.items()}
    text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    Path("m.toml").write_text(text.replace("classes =", "labels ="))
    return "m.toml", {}


def scores(model, task, **options):
    plan = {key: [value] for key, value in PLAN.items()}
    question = dict(QUESTIONS[task])
    if "box" in question:
        question["box"] = [float(edge) for edge in question["box"].split(",")]
    found = app.evaluate("photos", model, **plan, **question, **options)
    return pytest.approx([row.score for row in found.rows], abs=1e-5)


@each_task
@each_way
def test_after_a_reload_and_in_a_job(way, task, serve, monkeypatch):
    train(task, 1)
    source, settings = stated(way, task)
    with monkeypatch.context() as patch:
        if way == "flags":  # The flags of `serve` become these settings, as text.
            for name, value in settings.items():
                patch.setenv(f"GRADSIGHT_{name.upper()}", value)
            settings = {}
        client = serve(source, **settings)
    expected = train(task, 1.1)
    card = until(client, "/v1/models/m", lambda card: card["sha256"] == expected.sha256)
    assert card["task"] == task
    assert InputSpec(**card["input"]) == expected.input

    answer = client.post("/v1/predict", files={"image": IMAGES["0.png"]}).json()
    fresh = app.predict(IMAGES["0.png"], expected)
    assert [each["label"] for each in answer["predictions"]] == [each.label for each in fresh]
    values = [each["value"] for each in answer["predictions"]]
    assert values == pytest.approx([each.value for each in fresh], abs=1e-4)

    finished(client, url := submit(client, IMAGES, **PLAN, **QUESTIONS[task]))
    assert [row["score"] for row in rows(client, url)] == scores(expected, task)


@each_task
@each_way
def test_in_a_resumed_run(way, task, monkeypatch):
    expected = train(task, 1)
    source, settings = stated(way, task)

    def run():
        if way == "python":
            keywords = {k.replace("classes", "labels"): value for k, value in settings.items()}
            scores(load_model(source, **keywords), task, out="out")
        else:
            flags = {"model": source, "out": "out", **settings, **PLAN, **QUESTIONS[task]}
            main(["evaluate", "photos", *(f"--{name}={value}" for name, value in flags.items())])

    measure, spans = Run.measure, []

    def measure_or_stop(self, span):
        spans.append(span)
        if len(spans) == 2:
            raise KeyboardInterrupt
        return measure(self, span)

    monkeypatch.setattr(Run, "chunk_size", lambda *arguments, **keywords: 1)
    monkeypatch.setattr(Run, "measure", measure_or_stop)
    with contextlib.suppress(KeyboardInterrupt):
        run()
    run()
    assert spans[2:] == [spans[1]]
    with Path("out/results.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["score"]) for row in csv.DictReader(file)] == scores(expected, task)


def test_a_replacement_with_another_task_is_refused(serve):
    train("regression", 1)
    client = serve(stated("manifest", "regression")[0])
    stated("manifest", "classification")
    card = until(client, "/v1/models/m", lambda card: card["reload_error"])
    assert "restart" in card["reload_error"]
    assert card["task"] == "regression"
