"""`Client` gives what the same call gives here, and waits for a busy server."""

import json
from email.utils import formatdate
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from torchvision.datasets import ImageFolder

from gradsight import app
from gradsight.app.calls import remote
from gradsight.app.calls.remote import service
from gradsight.models import Labels
from support.jobs import ROUTE, photos, write_all
from support.service import photo, tiny_model

URL = "http://testserver"
MODEL = tiny_model(labels=Labels(["cat, tabby", "dog", "3", "2"], [["n01"], ["n02"], [], []]))
TENSOR = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    with TestClient(app.create_app(MODEL, precision="exact", data_dir=data)) as started:
        yield started


@pytest.fixture
def connected(monkeypatch):
    """Makes a `Client` whose requests go to a function."""

    def make(answer, *arguments, **options):
        real, transport = httpx2.Client, httpx2.MockTransport(answer)
        fake = SimpleNamespace(**vars(httpx2))
        fake.Client = lambda **given: real(transport=transport, **given)
        monkeypatch.setattr(service, "httpx2", fake)
        return app.Client(URL, *arguments, **options)

    return make


def passed_on(server, request):
    answer = server.request(
        request.method, str(request.url), content=request.read(), headers=request.headers
    )
    return httpx2.Response(answer.status_code, headers=answer.headers, content=answer.content)


@pytest.fixture
def client(connected, server):
    with connected(lambda request: passed_on(server, request)) as made:
        yield made


@pytest.fixture
def pauses(monkeypatch):
    """The client's sleeps, which take no time. Its clock starts at 0."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept), time=lambda: 0)
    monkeypatch.setattr(service, "time", clock)
    return slept


@pytest.mark.parametrize("image", [photo(size=(1500, 90)), TENSOR], ids=["file", "tensor"])
@pytest.mark.parametrize(
    "question", [{"target": 2, "versus": 3}, {"weights": {2: 1, "dog": -1}, "method": "auto"}]
)
def test_one_image(client, image, question):
    there, here = client.explain(image, **question), app.explain(image, MODEL, **question)
    assert there.target.index == 2
    assert there.region == here.region
    assert there.params == here.params
    assert there.sha256 == MODEL.sha256
    assert there.warnings == here.warnings
    np.testing.assert_allclose(there.aligned, here.aligned, atol=1e-6)
    assert np.abs(np.asarray(there.overlay, int) - np.asarray(here.overlay)).max() <= 3
    assert [p.label for p in client.predict(image)] == [p.label for p in here.predictions]


def test_many_maps_keep_their_names_and_places(client, server, tmp_path):
    files = {".hidden/a.png": photo(0), 'a "b";c\\é.png': photo(1), "notes.txt": b"words"}
    folder = write_all(tmp_path, files)
    images = [*((folder / name, 3) for name in files), (tmp_path / "gone.png", 0), (TENSOR, 1)]
    before = server.get(ROUTE).json()
    there = client.explain_many(images, target="truth")
    here = app.explain_many(images, MODEL, target="truth")
    assert [(m.name, m.target, bool(m.error)) for m in there] == [
        (m.name, m.target, bool(m.error)) for m in here
    ]
    for n in (0, 1, 4):
        np.testing.assert_allclose(there[n].map, here[n].map, atol=1e-7)
    assert server.get(ROUTE).json() == before


def test_evaluate_a_dataset_whose_classes_are_aliases(client, tmp_path):
    dataset = ImageFolder(write_all(tmp_path / "set", {"n02/a.png": photo()}))
    asked = {"benchmarks": ["deletion"], "target": 2}
    there = client.evaluate(dataset, out=tmp_path / "o", **asked)
    here = app.evaluate(dataset, MODEL, **asked)
    assert [(row.truth_label, row.target) for row in there.rows] == [("dog", 2)]
    assert there.summary[0].mean == pytest.approx(here.summary[0].mean, abs=1e-5)
    assert [path.name for path in (tmp_path / "o").glob("[!.]*")] == ["results.csv"]


def test_audit_and_discover(client, tmp_path):
    folder = write_all(tmp_path, photos(2))
    audit = client.audit(folder, methods=["gradient"], benchmarks=[])
    assert audit.verdicts["gradient"].verdict == "inconclusive"
    assert "<html" in audit.html
    found = client.discover(folder, only="cat, tabby")
    assert json.loads(json.dumps(found.to_dict()))["plan"]["only"] == ["cat, tabby"]
    assert client.discover(folder, recheck=found).record.recheck == []


@pytest.mark.parametrize("keeps", [True, False], ids=["with out", "without"])
def test_an_interrupted_call(client, server, tmp_path, monkeypatch, keeps):
    """With `out` the next call finds its evaluation; without, none is left running."""

    def ctrl_c(run, on_status):
        raise KeyboardInterrupt

    def call():
        return client.evaluate([TENSOR], name=tmp_path.name, out=tmp_path if keeps else None)

    with monkeypatch.context() as patch:
        patch.setattr(remote.run.RemoteRun, "wait", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            call()
    assert len(call().rows) == 1
    assert [e["name"] for e in server.get(ROUTE).json()["evaluations"]].count(tmp_path.name) == 1


def test_a_lost_answer_makes_no_second_evaluation(connected, server, pauses):
    def answer(request):
        found = passed_on(server, request)
        if request.method == "POST" and not pauses:
            raise httpx2.ReadError("reset")
        return found

    assert len(connected(answer).evaluate([TENSOR], name="lost").rows) == 1
    assert [e["name"] for e in server.get(ROUTE).json()["evaluations"]].count("lost") == 1


@pytest.mark.parametrize(("names_it", "evaluations"), [(True, 1), (False, 2)])
def test_a_retry_across_a_reload_finishes(connected, server, pauses, names_it, evaluations):
    """The server refuses the key, and a proxy may drop the header that names its evaluation."""
    taken, name = {}, f"reloaded {names_it}"

    def answer(request):
        key = request.headers.get("Idempotency-Key")
        if key in taken:
            headers = {"Location": taken[key]} if names_it else {}
            return httpx2.Response(422, headers=headers, json={"detail": "Use a new key."})
        found = passed_on(server, request)
        if key and not taken:
            taken[key] = found.headers["Location"]
            raise httpx2.ReadError("reset")
        return found

    assert len(connected(answer).evaluate([TENSOR], name=name).rows) == 1
    assert [e["name"] for e in server.get(ROUTE).json()["evaluations"]].count(name) == evaluations


def test_it_waits_as_long_as_it_is_told(connected, pauses):
    told = [(503, "7"), (429, formatdate(30, usegmt=True)), (502, "soon"), (503, "0"), (200, "")]
    keys = []

    def answer(request):
        status, wait = told.pop(0)
        keys.append(request.headers["Authorization"])
        return httpx2.Response(status, headers={"Retry-After": wait}, json={"models": ["m"]})

    assert connected(answer, "secret").models() == ["m"]
    assert pauses == [7, 30, 2, 0.1]
    assert set(keys) == {"Bearer secret"}


@pytest.mark.parametrize(("status", "expected"), [(503, [4, 4]), (422, []), (401, [])])
def test_it_gives_up_with_the_servers_words(connected, pauses, status, expected):
    refusal = {"headers": {"Retry-After": "4"}, "json": {"detail": "No key fits."}}
    client = connected(lambda request: httpx2.Response(status, **refusal), patience=10)
    with pytest.raises(app.UserError, match="key"):
        client.predict(photo())
    assert pauses == expected


def test_an_address_that_never_answered_is_not_waited_for(connected, pauses):
    def answer(request):
        raise httpx2.ConnectError("refused")

    with pytest.raises(app.UserError, match="Cannot reach testserver"):
        connected(answer).models()
    assert pauses == []


@pytest.mark.parametrize("erase", [[[5, 5, 30.5, 25]], np.tri(40, 60, dtype=bool)])
def test_erasing_is_the_same_as_here(client, erase):
    asked = {"erase": erase, "fill": "road"}
    here = app.predict(photo(), MODEL, **asked)
    assert (
        client.predict(photo(), **asked, include=[2, "dog"]) == here != app.predict(photo(), MODEL)
    )
    np.testing.assert_allclose(
        client.explain(photo(), **asked).map, app.explain(photo(), MODEL, **asked).map, atol=1e-8
    )
