"""A run's mosaics are made from the whole run, however it is cut into chunks."""

import pytest
import torch
from torch import nn

from gradsight import app
from gradsight import explain as gs
from gradsight.app.analyses import scorer
from gradsight.app.analyses.scores import Scores
from gradsight.app.datasets import Annotations, list_folder
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.options.checking import checked
from gradsight.app.runs.local import run_locally
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from support.jobs import finished, photos, rows, submit, write_all
from support.networks import SOFTMAX
from support.service import photo, tiny_model

IMAGES = photos(10) | {"broken.png": bytes(300)}
PLAN = {"methods": ["input_x_gradient"], "benchmarks": ["focus"]}


@pytest.fixture
def model():
    """Its class is the brightest channel."""
    return tiny_model(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), ["r", "g", "b"])


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path / "photos", IMAGES)


def test_python_a_job_and_an_audit_agree_with_the_tensor_call(model, folder, serve):
    served = ServedModel(model, Settings())
    inputs = torch.stack([served.reader.prepare(data).tensor for data in photos(10).values()])
    direct = gs.Focus(3, SOFTMAX).evaluate(gs.InputXGradient(model.network), inputs)
    expected = pytest.approx([*direct, None], abs=1e-5)
    assert [row.score for row in app.evaluate(folder, model, **PLAN).rows] == expected

    client = serve(model, chunk_seconds=1e-6)
    url = submit(client, IMAGES, **PLAN)
    finished(client, url)
    assert [row["score"] for row in rows(client, url)] == expected

    verdicts = app.audit(folder, model, **PLAN).verdicts
    assert verdicts["input_x_gradient"].scores["focus"].mean == pytest.approx(direct.mean())
    assert verdicts["control_centre"].scores["focus"].mean == pytest.approx(0.25)


def test_a_resumed_run_draws_the_same_tiles_from_a_part_of_its_images(
    model, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(scorer, "_MOST_TILES", 6)
    whole = app.evaluate(folder, model, **PLAN).rows
    assert 3 <= len({name for row in whole for name in row.details.get("tiles", ())}) <= 6

    def stop_part_way(progress):
        if progress.done:
            raise InterruptedError

    served = ServedModel(model, Settings())
    items, warnings = served.annotated(list_folder(folder), Annotations())
    analysis = Scores.plan(served, checked(ScoresOptions, PLAN), items)
    run = run_locally(analysis, items, warnings, keep_in=tmp_path, on_progress=stop_part_way)
    with pytest.raises(InterruptedError), run:
        pass
    assert list(tmp_path.glob(".unfinished-*/rows/*"))
    resumed = app.evaluate(folder, model, out=tmp_path, **PLAN).rows
    assert not list(tmp_path.glob(".unfinished-*"))
    assert [row.details for row in resumed] == [row.details for row in whole]
    assert [row.score for row in resumed] == pytest.approx([row.score for row in whole])


def test_an_image_labelled_with_the_target_is_no_tile(model, folder, tmp_path):
    first = app.evaluate(folder, model, **PLAN).rows[0]
    tile = first.details["tiles"][0]
    (tmp_path / "labels.csv").write_text(f"file,label\n{tile},{first.target_label}\n")
    again = app.evaluate(folder, model, labels=tmp_path / "labels.csv", **PLAN).rows[0]
    assert tile not in again.details["tiles"]


def test_one_image_is_set_among_the_samples_and_says_so(model, tmp_path):
    (row,) = app.evaluate(write_all(tmp_path, photos(1)), model, target="g", **PLAN).rows
    served = ServedModel(model, Settings())
    image, among_samples = (
        served.reader.prepare(photo(0)).tensor,
        gs.Focus(3, SOFTMAX, tiles=served.samples()),
    )
    (direct,) = among_samples.measure(gs.InputXGradient(model.network), image[None], 1)
    assert row.score == pytest.approx(direct.value)
    assert "sample photos" in row.warnings[0]
