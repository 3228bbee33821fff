"""Metrics, request ids and readiness."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from gradsight.app.service import device_thread
from support.jobs import ENDLESS, finished, photos, submit, until
from support.networks import tiny_cnn
from support.service import photo, tiny_model, wait_for


class Switch(nn.Module):
    """Calls `action` before each pass."""

    def __init__(self):
        super().__init__()
        self.action = lambda: None

    def forward(self, x):
        self.action()
        return x

    def __deepcopy__(self, memo):
        return self  # The service runs a copy of the network.


@pytest.fixture
def switch():
    return Switch()


@pytest.fixture
def rigged(serve, switch):
    return serve(tiny_model(nn.Sequential(switch, tiny_cnn())), max_queue=4)


def lose_the_device():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        " ".join([s.name.removeprefix("gradsight_"), *s.labels.values()]): s.value
        for family in families
        for s in family.samples
    }


def health(client):
    routes = ["/healthz", "/readyz", "/ping", "/v1/models/tiny"]
    return [client.get(route).status_code for route in routes], metrics(client)["ready"]


def test_requests_are_counted_by_route(serve):
    client = serve()
    for image in (photo(0), photo(1), b"\0"):
        client.post("/v1/saliency", content=image)
    for name in ("a", "b"):
        client.get(f"/v1/evaluations/{name}")
        client.request(name * 3, f"/{name}")
    found = metrics(client)
    assert {name: n for name, n in found.items() if name.startswith("requests_total")} == {
        "requests_total POST /v1/saliency 200": 2,
        "requests_total POST /v1/saliency 415": 1,
        "requests_total GET /v1/evaluations/{evaluation_id} 404": 2,
        "requests_total other other 404": 2,
    }
    assert found["request_duration_seconds_count POST /v1/saliency"] == 2


def test_a_full_queue_shows_and_sheds_load(rigged, switch):
    reached, go = threading.Event(), threading.Event()
    switch.action = lambda: (reached.set(), go.wait(60))
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(rigged.post, "/v1/predict", content=photo())]
        reached.wait(60)
        calls += [pool.submit(rigged.post, "/v1/predict", content=photo()) for _ in range(3)]
        wait_for(lambda: metrics(rigged)["queue_depth"] == 3)
        assert metrics(rigged)["requests_in_progress"] == 4
        for route in ("/v1/saliency", "/v1/models/tiny:predict", "/explanations/tiny"):
            refused = rigged.post(route, content=photo())
            assert refused.status_code == 503
            assert refused.headers["Retry-After"] == "2"
        assert rigged.get("/readyz").is_success
        go.set()
    assert [call.result().status_code for call in calls] == [200] * 4
    found = metrics(rigged)
    assert found["batch_size_count"] == 2
    assert found["batch_size_sum"] == 4
    assert found["queue_depth"] == found["requests_in_progress"] == 0


def test_evaluations_are_counted_by_status(serve):
    client = serve()
    done = submit(client, photos(1))
    finished(client, done)
    endless = submit(client, photos(3), **ENDLESS)
    until(client, endless, lambda status: status["status"] == "running")

    def counts():
        return {name: n for name, n in metrics(client).items() if n and name[:4] == "eval"}

    assert counts() == {
        "evaluations succeeded": 1,
        "evaluations running": 1,
        "evaluation_images_pending": 3,
    }
    client.post(f"{endless}/cancel")
    client.delete(done)
    assert counts() == {"evaluations cancelled": 1}


def test_readiness_follows_the_device(rigged, switch, monkeypatch, caplog):
    monkeypatch.setattr(device_thread, "_RECHECK_SECONDS", 0.05)
    switch.action = lose_the_device
    failed = rigged.post("/v1/saliency", content=photo())
    assert failed.status_code == 500
    assert failed.headers["X-Request-ID"] in failed.json()["detail"]
    assert "illegal memory access" in caplog.text
    assert health(rigged) == ([200, 503, 500, 503], 0)
    switch.action = lambda: None
    wait_for(lambda: health(rigged) == ([200] * 4, 1))


def test_one_failed_request_leaves_it_ready(rigged, switch):
    actions = [lose_the_device]
    switch.action = lambda: actions and actions.pop()()
    assert rigged.post("/v1/predict", content=photo()).status_code == 500
    assert health(rigged) == ([200] * 4, 1)


def test_a_pass_that_never_ends_makes_it_unready(rigged, switch, monkeypatch):
    monkeypatch.setattr(device_thread, "_STUCK_SECONDS", 0.05)
    go = threading.Event()
    switch.action = lambda: go.wait(60)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rigged.post, "/v1/predict", content=photo())
        wait_for(lambda: "stuck" in rigged.get("/readyz").text)
        go.set()
    wait_for(lambda: rigged.get("/readyz").is_success)


def test_a_stopped_thread_makes_it_unready(rigged):
    rigged.app.state.catalog.thread.close()
    assert health(rigged) == ([200, 503, 500, 503], 0)
    assert rigged.post("/v1/predict", content=photo()).status_code == 503


def test_a_request_that_outlasts_a_shutdown_gets_503(rigged, switch):
    reached, go, sent = threading.Event(), threading.Event(), []
    switch.action = lambda: (reached.set(), go.wait(60))
    scope = {"type": "http", "http_version": "1.1", "method": "POST", "path": "/v1/predict"}

    async def send(message):
        sent.append(message)

    async def cancel_as_uvicorn_does():
        body = asyncio.Queue()
        body.put_nowait({"type": "http.request", "body": photo()})
        call = rigged.app(scope | {"headers": [], "query_string": b""}, body.get, send)
        task = asyncio.create_task(call)
        await asyncio.to_thread(reached.wait, 60)
        task.cancel()
        await asyncio.wait([task])

    rigged.portal.call(cancel_as_uvicorn_does)
    go.set()
    assert sent[0]["status"] == 503
    assert dict(sent[0]["headers"]).keys() >= {b"retry-after", b"x-request-id"}


@pytest.mark.parametrize(("given", "kept"), [("trace-7", True), ("a b", False), ("a" * 129, False)])
def test_a_usable_request_id_is_kept(client, given, kept):
    answer = client.get("/nowhere", headers={"X-Request-ID": given})
    assert (answer.headers["X-Request-ID"] == given) == kept
    assert kept or len(answer.headers["X-Request-ID"]) == 32


@pytest.mark.parametrize(
    ("path", "methods"),
    [
        ("/v1/evaluations", "GET, POST"),
        ("/v1/evaluations/some", "DELETE, GET, PATCH"),
        ("/v1/models/tiny", "GET"),
        ("/v1/models/tiny:predict", "POST"),
        ("/predictions/tiny", "POST, PUT"),
    ],
)
def test_a_405_names_every_method_that_would_do(client, path, methods):
    answer = client.options(path)
    assert answer.status_code == 405
    assert answer.headers["Allow"] == methods
