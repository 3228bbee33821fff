"""A comparison as a job: over two served models, across their reloads, and on workers."""

import threading

import pytest
import torch

from gradsight import app
from gradsight.app.analyses.compare.trials import PairedTrials
from gradsight.app.analyses.discover import Discover
from support.jobs import finished, photos, post, rows, submit, until, write_all
from support.marked import marked_model, write_marked
from support.networks import tiny_cnn
from support.service import tiny_manifest, tiny_model

pytestmark = pytest.mark.slow
ASKED = {"analysis": "compare", "model": "tiny", "against": "old"}
QUICK = {"methods": "gradient", "benchmarks": "sparseness"}


def model(seed, name="tiny"):
    return tiny_model(tiny_cnn(seed=seed), name=name)


def old_manifest(folder):
    return tiny_manifest(folder, seed=1).rename(folder / "old.toml")


def assert_of_the_first_weights(found, images, folder):
    expected = app.compare(write_all(folder, images), model(0), model(1), **QUICK).rows
    for side in ("score", "old_score"):
        scores = [getattr(row, side) for row in expected]
        assert [row[side] for row in found] == pytest.approx(scores, abs=1e-4)


def test_a_reload_of_either_model_during_a_job_mixes_nothing(serve, gate, tmp_path):
    manifests = {"tiny": tiny_manifest(tmp_path / "new"), "old": old_manifest(tmp_path / "old")}
    client, images = serve(*manifests.values(), reload_seconds=0.05), photos(24, gate_at=12)
    url = submit(client, images, **ASKED, **QUICK)
    gate.holder()
    for seed, (name, manifest) in enumerate(manifests.items(), 2):
        torch.save(tiny_cnn(seed=seed).state_dict(), manifest.with_name("weights.pt"))
        sha256 = model(seed).sha256
        until(client, f"/v1/models/{name}", lambda card, sha256=sha256: card["sha256"] == sha256)
    later = submit(client, photos(1), **ASKED, **QUICK)
    assert finished(client, later)["against"]["sha256"] == model(3).sha256
    gate.open()
    assert finished(client, url)["against"]["sha256"] == model(1).sha256
    assert_of_the_first_weights(rows(client, url), images, tmp_path / "photos")
    models = client.get(f"{url}/compare.json").json()["models"]
    assert (models["new"]["sha256"], models["old"]["sha256"]) == (model(0).sha256, model(1).sha256)


def test_only_a_worker_with_both_models_takes_a_comparison(workers, serve, tmp_path):
    client, images = serve(model(0), model(1, "old"), embedded_worker=False), photos(12)
    url = submit(client, images, **ASKED, **QUICK)
    workers(1)
    finished(client, submit(client, photos(1), model="tiny", **QUICK))
    status = client.get(url).json()
    assert status["status"] == "queued"
    assert f"old with the weights {model(1).sha256[:12]}" in status["waiting"]
    workers(1, old_manifest(tmp_path / "old"))
    finished(client, url)
    assert_of_the_first_weights(rows(client, url), images, tmp_path / "photos")


def test_the_second_model_has_to_be_named_and_served(client):
    assert "against" in post(client, photos(1), analysis="compare").json()["detail"]
    assert post(client, photos(1), **ASKED).status_code == 404


def test_the_gallery_sorts_by_how_far_the_maps_agree(serve):
    client = serve(model(0), model(1, "old"))
    finished(client, url := submit(client, photos(6), **ASKED, **QUICK))
    asked = {"sort": "score", "method": "gradient", "benchmark": "map_agreement"}
    listed = client.get(f"{url}/images", params=asked).raise_for_status().json()["images"]
    images = client.get(f"{url}/compare.json").json()["images"]
    ranked = sorted(images, key=lambda image: -image["map_distance"])
    assert [image["name"] for image in listed] == [image["name"] for image in ranked]


@pytest.mark.parametrize(
    ("owner", "step", "asked", "about"),
    [
        (Discover, "load", {"discover": "true"}, "discovery"),
        (PairedTrials, "_observe", {}, "corner"),
    ],
)
def test_a_long_stage_shows_its_progress_and_can_be_cancelled(
    serve, tmp_path, monkeypatch, owner, step, asked, about
):
    steps, go_on, take_step = [], threading.Event(), getattr(owner, step)

    def held(*arguments):
        steps.append(step)
        go_on.wait(60)
        return take_step(*arguments)

    monkeypatch.setattr(owner, step, held)
    client = serve(marked_model(name="tiny"), marked_model(name="old"))
    images = {
        p.name + p.parent.name: p.read_bytes() for p in write_marked(tmp_path).glob("*/*.png")
    }
    hiding = b'{"id": "corner", "change": {"kind": "hide", "box": [0, 0, 0.5, 0.5]}}'
    url = submit(client, images, findings=hiding, **ASKED, **QUICK, **asked)
    status = until(client, url, lambda status: steps)
    assert status["progress"]["stages"]["step"]["about"] == about
    assert status["progress"]["stages"]["step"]["total"] == 72
    client.post(f"{url}/cancel")
    go_on.set()
    finished(client, submit(client, photos(1), model="tiny", **QUICK))
    assert len(steps) <= (16 if owner is Discover else 2)
    assert client.get(f"{url}/compare.json").status_code == 409
