"""KServe's and TorchServe's routes, against torch and Captum."""

import base64
import io
import json

import captum.attr
import pytest
import torch
from PIL import Image

from support import relative_error
from support.networks import tiny_cnn
from support.service import LABELS, photo, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
PREDICT, EXPLAIN = "/v1/models/tiny:predict", "/v1/models/tiny:explain"


def b64(data):
    return base64.b64encode(data).decode()


def tensor(seed=0):
    return tiny_model().preprocess(Image.open(io.BytesIO(photo(seed))))[0]


def probabilities(seed=0):
    found = tiny_cnn()(tensor(seed)[None])[0].softmax(0).tolist()
    return pytest.approx(dict(zip(LABELS, found, strict=True)), abs=1e-5)


def assert_is_captums(actual, seed=0, target=None):
    """The call is the one in TorchServe's image handler."""
    network, x = tiny_cnn(), tensor(seed)[None]
    target = int(network(x).argmax()) if target is None else target
    expected = captum.attr.IntegratedGradients(network).attribute(x, target=target, n_steps=15)
    assert torch.tensor(actual).shape == (3, 32, 32)
    assert relative_error(torch.tensor(actual), expected[0].detach()) < 1e-4


FORMS = {
    "data": {"data": b64(photo())},
    "body": {"body": b64(photo())},
    "bare": b64(photo()),
    "b64": {"b64": b64(photo())},
    "image_bytes": {"image_bytes": {"b64": b64(photo())}, "key": "1"},
    "lines": {"data": base64.encodebytes(photo()).decode()},
    "url-safe": {"data": base64.urlsafe_b64encode(photo()).decode().rstrip("=")},
    "data URL": {"data": f"data:image/png;base64,{b64(photo())}"},
    "array": {"data": tensor().tolist()},
    "bare array": tensor().tolist(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ["instances", "inputs"])
def test_kserve_predicts_from_every_form_of_instance(client, key, form):
    answer = client.post(PREDICT, content=json.dumps({key: [FORMS[form]]}))
    assert answer.json() == {"predictions": [probabilities()]}


def test_kserve_explains_each_instance_for_its_own_target(client):
    instances = [
        {"data": b64(photo(0))},
        {"data": b64(photo(1)), "target": 0},
        {"data": tensor(2).tolist(), "target": "dog"},
        {"data": b64(photo(3)), "target": 3},
    ]
    response = client.post(EXPLAIN, json={"instances": instances, "id": "7", "parameters": {}})
    assert response.headers["Gradsight-Target"].split(",")[1:] == ["0", "1", "3"]
    answer = response.json()
    assert answer["predictions"] == [probabilities(seed) for seed in range(4)]
    for seed, target in enumerate([None, 0, 1, 3]):
        assert_is_captums(answer["explanations"][seed], seed, target)


def test_no_instances_give_no_answers(client):
    answer = client.post(EXPLAIN, json={"instances": []})
    assert answer.json() == {"predictions": [], "explanations": []}


@pytest.mark.parametrize(
    ("instance", "words"),
    [
        (None, "neither base64 nor an array"),
        ({}, "this has 0"),
        ({"data": "AA", "body": "AA"}, "this has 2"),
        ({"data": b64(photo()), "taget": 1}, "Unknown key 'taget'"),
        ({"data": b64(photo()), "target": True}, "index or its label"),
        ({"data": b64(photo()), "target": 4}, "no class with index 4"),
        ({"data": b64(photo()), "target": "\ud800"}, "no class"),
        ({"data": "cat.jpg"}, "not base64"),
        ({"data": "é"}, "not base64"),
        ({"data": b64(photo()[:60])}, "Instance 1: "),
        (tensor().permute(1, 2, 0).tolist(), "[32, 32, 3], and the model takes [3, 32, 32]"),
        ([], "shape is [0]"),
        ([[1, 2], [3]], "only numbers"),
        ([["1"]], "only numbers"),
        ([10**400], "only numbers"),
        (json.loads("[" * 80 + "]" * 80), "only numbers"),
        ((tensor() * 64 + 128).tolist(), "normalise it"),
        ((tensor() * torch.nan).tolist(), "reaches nan"),
    ],
)
def test_a_bad_instance_is_named(client, instance, words):
    answer = client.post(EXPLAIN, content=json.dumps({"instances": [FORMS["data"], instance]}))
    assert answer.status_code == 400
    assert answer.headers["Content-Type"] == "application/json"
    assert answer.json()["error"].startswith("Instance 1: ")
    assert words in answer.json()["error"]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        (PREDICT, photo(), 400, "not JSON"),
        (PREDICT, b"[" * 5000, 400, "not JSON"),
        (PREDICT, b'{"instances": 1}', 400, "no list of instances"),
        (EXPLAIN, b'{"instances": [], "target": 0}', 400, "goes in each instance"),
        (EXPLAIN, b'{"instances": [], "parameters": {"target": 1}}', 400, "goes in each instance"),
        (f"{EXPLAIN}?target=1", b'{"instances": []}', 400, "goes in each instance"),
        (PREDICT, b"[]", 400, "no list of instances"),
        (PREDICT, json.dumps({"instances": ["AA"] * 65}), 413, "more than 64 instances"),
        (PREDICT, b"[]," * 10_000, 413, "more values than"),
        (PREDICT, b"0," * 300_000, 413, "more values than"),
        ("/v1/models/two%0Alines:predict", b"{}", 404, "use one of tiny"),
        ("/v1/models/other:explain", b"{}", 404, "use one of tiny"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_kserve_errors(client, route, body, status, words):
    answer = client.post(route, content=body)
    assert answer.status_code == status
    assert list(answer.json()) == ["error"]
    assert words in answer.json()["error"]


def test_the_usual_limits_hold(serve):
    client = serve(max_image_bytes=20_000, max_passes=40)
    assert client.post(PREDICT, content=iter([b" " * 15_000] * 2)).status_code == 413
    assert client.put("/predictions/tiny", content=bytes(20_001)).json()["code"] == 413
    twice = client.post(EXPLAIN, json={"instances": [FORMS["data"]] * 2})
    assert "GRADSIGHT_MAX_PASSES" in twice.json()["error"]


def test_what_kserve_asks_about_a_model(client):
    assert client.get("/v1/models").json() == {"models": ["tiny"]}
    assert client.get("/v1/models/tiny").json().items() >= {"name": "tiny", "ready": True}.items()


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize(
    "body",
    [
        {"content": photo()},
        {"files": {"data": photo()}},
        {"files": {"body": photo()}},
        {"json": FORMS["array"]},
        {"json": FORMS["bare"]},
        {"content": FORMS["lines"]["data"]},
        {"files": {"data": json.dumps(FORMS["data"])}},
    ],
)
def test_torchserve_predicts_and_explains(client, method, body):
    top = client.request(method, "/predictions/tiny", **body).json()
    assert top == probabilities()
    assert list(top.values()) == sorted(top.values(), reverse=True)
    assert_is_captums(client.request(method, "/explanations/tiny", **body).json())


@pytest.mark.parametrize("target", [0, 1])
def test_torchserve_takes_a_target_wherever_it_comes(client, target):
    for body in [
        {"files": {"data": photo()}, "data": {"target": target}},
        {"content": photo(), "params": {"target": LABELS[target]}},
        {"json": FORMS["data"] | {"target": target}},
        {"json": FORMS["data"], "params": {"target": target}},
    ]:
        answer = client.post("/explanations/tiny", **body)
        assert answer.headers["Gradsight-Target"] == str(target)
        assert_is_captums(answer.json(), target=target)


def test_torchserve_errors(client):
    assert client.get("/ping").json() == {"status": "Healthy"}
    assert client.post("/predictions/other", content=photo()).json() == {
        "code": 404,
        "type": "ModelNotFoundException",
        "message": "Unknown model 'other'; use one of tiny.",
    }
    assert "no versions" in client.put("/predictions/tiny/1.0").json()["message"]
    assert client.put("/predictions/tiny/", content=photo(), follow_redirects=False).is_error
    for body in [
        {"content": b"\0not an image"},
        {"files": {"image": photo()}},
        {"files": {"data": photo(), "body": photo()}},
        {"json": FORMS["data"] | {"target": 0}, "params": {"target": 1}},
    ]:
        answer = client.post("/explanations/tiny", **body)
        assert answer.status_code == 400
        assert answer.json()["type"] == "BadRequestException"


def test_classes_that_share_a_label_both_show(serve):
    top = serve(tiny_model(labels=["crane"] * 4)).put("/predictions/tiny", content=photo()).json()
    assert len(top) == 4
    assert sum(top.values()) == pytest.approx(1)


def test_an_attribution_that_is_not_finite_is_an_error(serve):
    class Root(torch.nn.Module):
        def forward(self, x):
            return x.abs().sqrt()

    client = serve(tiny_model(torch.nn.Sequential(Root(), tiny_cnn())))
    answer = client.put("/explanations/tiny", json=torch.zeros(3, 32, 32).tolist())
    assert "not finite" in answer.json()["message"]


def test_warnings_travel_in_a_header_that_proxies_accept(serve):
    client = serve(tiny_model(guessed=True))
    answer = client.post(PREDICT, json={"instances": [FORMS["data"]] * 64})
    header = answer.headers["Gradsight-Warnings"]
    *shown, rest = json.loads(header)
    assert len(header) <= 3000
    assert shown[1].startswith("Instance 1: The model's preprocessing is a guess")
    assert rest == f"and {64 - len(shown)} more"


@pytest.mark.parametrize("verb", ["predict", "explain"])
def test_an_array_gets_the_models_warnings_as_a_file_does(serve, verb):
    client = serve(tiny_model(guessed=True))
    file, array = (
        client.post(f"/v1/models/tiny:{verb}", json={"instances": [instance]})
        for instance in (FORMS["data"], torch.zeros((3, 32, 32)).tolist())
    )
    assert json.loads(array.headers["Gradsight-Warnings"])[0] in file.headers["Gradsight-Warnings"]
