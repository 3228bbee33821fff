import io
import math
import zipfile

import pytest
from PIL import Image

from gradsight.explain import BENCHMARKS, Gradient, Robustness
from support.networks import SOFTMAX
from support.service import photo, tiny_model


def score(client, files, extra=(), **fields):
    parts = [("images", item) for item in files.items()]
    return client.post("/v1/robustness", files=[*parts, *extra], data=fields)


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, data in files.items():
            writer.writestr(name, data)
    return archive.getvalue()


PHOTOS = {f"{i}.png": photo(i) for i in range(12)}


def test_scores_are_the_library_s_in_any_batch_and_order(client):
    model = tiny_model()
    x = model.preprocess(Image.open(io.BytesIO(photo(3))))[0][None]
    (expected,) = Robustness(4, SOFTMAX, radius=0.1, seed=5).evaluate(Gradient(model.network), x)
    for files in (PHOTOS, dict(reversed(PHOTOS.items())), {"3.png": photo(3)}):
        results = score(client, files, method="gradient", radius="0.1", seed="5").json()["results"]
        assert [result["name"] for result in results] == list(files)
        (result,) = [result for result in results if result["name"] == "3.png"]
        assert result["score"] == pytest.approx(expected, abs=1e-5)
        assert result["score"] == pytest.approx(math.exp(-result["max_sensitivity"]))


def test_a_bad_file_fails_its_own_row(serve):
    files = {"a.png": photo(), "empty.png": b"", "big.png": bytes(20_001), "é <b>.png": photo(1)}
    answer = score(serve(max_image_bytes=20_000), files).json()
    assert [r["score"] is None for r in answer["results"]] == [False, True, True, False]
    assert "GRADSIGHT_MAX_IMAGE_BYTES" in answer["results"][2]["error"]
    assert answer["results"][3]["name"] == "é <b>.png"
    summary, scores = answer["summary"], [r["score"] for r in answer["results"][::3]]
    assert summary["count"] == 4
    assert summary["failed"] == 2
    assert summary["none_accepted"] == 0
    assert 0 <= summary["ci95"][0] < summary["mean"] < summary["ci95"][1] <= 1
    assert summary["mean"] == pytest.approx(sum(scores) / 2)


def test_the_threshold(client):
    strict = score(client, {"a": photo()}, threshold="0").json()
    assert strict["results"][0]["accepted"] == 0
    assert strict["summary"]["none_accepted"] == 1
    assert "10 of 10" in strict["results"][0]["warnings"][0]
    loose = score(client, {"a": photo()}, threshold="null", num_perturbations="4").json()
    assert loose["settings"]["threshold"] is None
    assert loose["results"][0]["accepted"] == 4


def test_labels_give_the_truth_and_only_explain_it_when_asked(client):
    files, labels = (
        {"a.png": photo(), "b.png": photo()},
        [("labels", ("l.csv", b"file;label\r\na.png;cat\r\nb.png;dog\r\n"))],
    )
    results = score(client, files, labels).json()["results"]
    assert [r["truth"]["label"] for r in results] == ["cat", "dog"]
    assert results[0]["target"] == results[1]["target"]
    results = score(client, files, labels, target="truth").json()["results"]
    assert [r["target"]["label"] for r in results] == ["cat", "dog"]


def test_an_archive_with_class_folders(client):
    archive = zipped({"dog/a.PNG": photo(), "cat/a.PNG": photo(1), "__MACOSX/._a.PNG": b"x"})
    as_field = score(client, {}, [("archive", ("a.zip", archive))], target="truth").json()
    assert [(r["name"], r["target"]["index"]) for r in as_field["results"]] == [
        ("dog/a.PNG", 1),
        ("cat/a.PNG", 0),
    ]
    assert client.post("/v1/robustness?target=truth", content=archive).json() == as_field


def test_refusals(serve):
    client, one = serve(max_robustness_images=3, max_passes=130), {"a": photo()}
    cases = [
        (score(client, PHOTOS), 413, "/v1/evaluations"),
        (
            client.post("/v1/robustness", content=zipped(PHOTOS)),
            413,
            "GRADSIGHT_MAX_ROBUSTNESS_IMAGES",
        ),
        (score(client, one, method="smoothgrad"), 422, "GRADSIGHT_MAX_PASSES"),
        (score(client, one, [("archive", ("a.zip", zipped(one)))]), 422, "either"),
        (client.post("/v1/robustness"), 422, "either"),
        (score(client, one, target="truth"), 422, "needs labels"),
        (score(client, one, radius="-1"), 422, "radius must be a number above 0"),
        (score(client, one, radius="nan"), 422, "radius"),
        (score(client, one, method="robustness"), 422, "unknown method"),
        (score(client, one, [("image", ("a", photo()))]), 422, "takes images, archive"),
        (client.post("/v1/robustness", content=zipped({"../a.png": photo()})), 422, "../a.png"),
    ]
    for response, status, words in cases:
        assert response.status_code == status, response.text
        assert words in response.json()["detail"], response.text


def test_benchmarks_are_listed_with_their_parameters(client):
    listed = {entry["name"]: entry for entry in client.get("/v1/benchmarks").json()["benchmarks"]}
    assert list(listed) == list(BENCHMARKS)
    assert listed["robustness"]["params"]["properties"]["max_attempts"]["default"] == 3
    assert listed["iosr"]["needs_boxes"]
