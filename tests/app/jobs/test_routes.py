import csv
import io
import json
import zipfile

import numpy as np
import pytest

from gradsight.explain import BENCHMARKS, METHODS
from support.jobs import (
    ENDLESS,
    ROUTE,
    assert_undisturbed,
    finished,
    photos,
    post,
    rows,
    submit,
    until,
)
from support.service import photo, tiny_model, wait_for


def test_an_evaluation_gives_the_library_s_rows_and_their_summary(client):
    images = photos(30) | {"bad.png": b"\0\1" * 200}
    url = submit(
        client, images, methods="gradient,gradcam", benchmarks="robustness,deletion", seed=3
    )
    status = finished(client, url)
    found = rows(client, url)
    plan = {"methods": ["gradient", "gradcam"], "benchmarks": ["robustness", "deletion"], "seed": 3}
    assert_undisturbed(found, images, **plan)
    assert all("not a known kind of image" in row["error"] for row in found[-4:])

    assert url == f"{ROUTE}/{status['id']}"
    assert status["progress"] == {"done": 31, "total": 31, "seconds_left": None}
    assert status["sha256"] == tiny_model().sha256
    assert status["precision"] == client.get("/v1/models/tiny").json()["precision"]
    assert status["params"]["robustness"]["radius"] == 0.2
    summary, scores = status["summary"][0], [row["score"] for row in found[:-4:4]]
    assert summary["count"] == 30
    assert summary["failed"] == 1
    assert summary["ci95"][0] < summary["mean"] == pytest.approx(np.mean(scores))
    assert summary["worst"][0]["score"] == min(scores)
    assert sum(mean["count"] for mean in summary["by_class"].values()) == 30

    table = client.get(f"{url}/results.csv")
    assert table.headers["content-type"].startswith("text/csv")
    assert_undisturbed(list(csv.DictReader(io.StringIO(table.text))), images, **plan)


def test_every_method_and_benchmark_runs_from_an_archive_with_boxes(client):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("dog/a.png", photo())
    cheap = {"samples": 2, "steps": 2, "num_masks": 8, "num_perturbations": 2}
    entries = [METHODS[name] for name in METHODS] + [BENCHMARKS[name] for name in BENCHMARKS]
    params = {
        entry.name: {k: v for k, v in cheap.items() if k in entry.schema()["properties"]}
        for entry in entries
    }
    answer = client.post(
        ROUTE,
        files={
            "archive": archive.getvalue(),
            "boxes": b"file,xmin,ymin,xmax,ymax\na.png,9,5,40,30",
        },
        data={
            "methods": ",".join(METHODS),
            "benchmarks": ",".join(BENCHMARKS),
            "params": json.dumps(params),
            "target": "truth",
        },
    )
    assert answer.status_code == 202, answer.text
    status = finished(client, answer.headers["Location"])
    found = rows(client, answer.headers["Location"])
    assert len(found) == len(METHODS) * len(BENCHMARKS)
    assert {(row["target_label"], row["truth"]) for row in found} == {("dog", 1)}
    assert {row["benchmark"] for row in found if row["score"] is not None} == set(BENCHMARKS)
    assert status["params"]["robustness"]["num_perturbations"] == 2


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"methods": "lemon"}, 422, "unknown method"),
        ({"benchmarks": "localization"}, 422, "needs boxes"),
        ({"params": '{"auto": {"steps": 1}}'}, 422, "no parameter"),
        ({"target": "truth"}, 422, "needs labels"),
        ({"analysis": "guess"}, 422, "use one of accuracy, audit"),
        ({"analysis": "scores", "audit": "true"}, 422, "contradicts"),
        ({"analysis": "accuracy"}, 422, "has a label"),
        ({"name": "n" * 201}, 422, "at most 200"),
        ({"colour": "red"}, 422, "Unknown field"),
        ({"model": "other"}, 404, "Unknown model"),
        ({"key": "k" * 256}, 422, "idempotency-key"),
    ],
)
def test_a_refused_request_leaves_nothing(serve, tmp_path, fields, code, words):
    client = serve()
    answer = post(client, photos(2), **fields)
    assert answer.status_code == code, answer.text
    assert words in answer.json()["detail"], answer.text
    assert not list(tmp_path.glob("data/*/*"))


def test_an_idempotency_key_makes_a_retry_the_same_evaluation(serve):
    client = serve()
    url = submit(client, photos(3), key="one")
    finished(client, url)
    assert submit(client, photos(3), key="one") == url
    assert submit(client, photos(3), key="two") != url
    for other in (
        post(client, photos(3), key="one", seed=1),
        post(client, photos(3) | {"0001.png": photo(9)}, key="one"),
    ):
        assert other.status_code == 422
        assert "use a new key" in other.text
    client.delete(url)
    assert submit(client, photos(3), key="one") != url


def test_the_list_comes_in_pages_newest_first(serve):
    client = serve()
    assert client.get(ROUTE).json() == {"evaluations": [], "next": None}
    ids = [post(client, photos(1)).json()["id"] for _ in range(5)]
    first = client.get(ROUTE, params={"limit": 3}).json()
    client.delete(f"{ROUTE}/{first['next']}")
    second = client.get(ROUTE, params={"limit": 3, "after": first["next"]}).json()
    assert [e["id"] for e in first["evaluations"] + second["evaluations"]] == ids[::-1]
    assert second["next"] is None
    assert client.get(ROUTE, params={"page": 2}).status_code == 422


def test_progress_and_partial_results_then_cancel(serve, gate):
    client = serve()
    url = submit(client, photos(40, gate_at=39))
    gate.holder()
    status = until(client, url, lambda status: status["summary"])
    assert status["status"] == "running"
    assert status["waiting"] is None
    assert 0 < status["summary"][0]["count"] <= len(rows(client, url)) < 40
    assert status["progress"]["seconds_left"] >= 0

    assert client.post(f"{url}/cancel").json()["status"] == "cancelled"
    gate.open()
    later = submit(client, photos(1))
    finished(client, later)
    assert 0 < finished(client, url, "cancelled")["progress"]["done"] < 40
    assert client.post(f"{url}/cancel").status_code == 200
    assert client.post(f"{later}/cancel").status_code == 409


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_ending_an_evaluation_frees_the_device_in_mid_image(serve, tmp_path, how):
    client = serve()
    url = submit(client, photos(4), **ENDLESS)
    wait_for(lambda: list(tmp_path.glob("data/evaluations/*/attempts/*")))
    assert client.post("/v1/saliency", files={"image": photo()}).status_code == 200
    assert (client.post(f"{url}/cancel") if how == "cancel" else client.delete(url)).is_success
    finished(client, submit(client, photos(1)))
    assert len(list(tmp_path.glob("data/*/*/evaluation.json"))) == (2 if how == "cancel" else 1)


def test_delete_removes_the_files(serve, tmp_path):
    client = serve()
    url = submit(client, photos(2))
    finished(client, url)
    assert client.delete(url).status_code == 204
    assert not list(tmp_path.glob("data/*/*"))
    for gone in (client.get(url), client.get(f"{url}/results.csv"), client.delete(url)):
        assert gone.status_code == 404
        assert "no evaluation" in gone.text
    assert client.get(f"{ROUTE}/%2E%2E").status_code == 404


def test_a_small_evaluation_overtakes_a_large_one(serve):
    client = serve()
    slow = json.dumps({"robustness": {"num_perturbations": 1000}})
    large = submit(client, photos(500), params=slow)
    until(client, large, lambda status: status["progress"]["done"])
    finished(client, submit(client, photos(2)))
    assert client.get(large).json()["progress"]["done"] < 100


def test_openapi_describes_the_routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    form = paths[ROUTE]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert {"archive", "boxes", "methods", "params", "model"} <= form["properties"].keys()
    assert "idempotency-key" in [
        parameter["name"] for parameter in paths[ROUTE]["post"]["parameters"]
    ]
    assert (
        "text/csv"
        in paths[ROUTE + "/{evaluation_id}/results.csv"]["get"]["responses"]["200"]["content"]
    )


def test_identity_tells_which_served_model_an_evaluation_had(serve):
    client = serve(tiny_model(), tiny_model(name="renamed"), tiny_model(name="other", mean=0.4))
    status = client.get(submit(client, photos(1), model="tiny")).json()
    cards = [client.get(f"/v1/models/{name}").json() for name in ("tiny", "renamed", "other")]
    assert [card["identity"] == status["identity"] for card in cards] == [True, True, False]
    assert {card["sha256"] for card in cards} == {status["sha256"]}
