"""A real server process, its log, and clients that misbehave on a socket."""

import base64
import contextlib
import json
import re
import socket
import time

import pytest

from gradsight.app.api.admission import MOST_UPLOADS
from support.service import photo, running_server, tiny_manifest, wait_for

SECRET = "s3cret-value"
CHUNK = b"2000\r\n" + bytes(0x2000) + b"\r\n"
ROUTES = ["/v1/saliency", "/v1/evaluations", "/v1/models/tiny:explain", "/predictions/tiny"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(
        tiny_manifest(tmp_path_factory.mktemp("model")),
        GRADSIGHT_PRECISION="exact",
        GRADSIGHT_API_KEYS=f"ana:{SECRET}",
        GRADSIGHT_CLIENT_TIMEOUT_SECONDS="1",
        GRADSIGHT_MAX_IMAGE_BYTES="1000000",
        GRADSIGHT_MAX_UNPACKED_BYTES="1000000",
    ) as client:
        client.headers["Authorization"] = f"Bearer {SECRET}"
        yield client


def connected(server):
    return socket.create_connection((server.base_url.host, server.base_url.port), timeout=60)


def head(route, framing, secret=SECRET):
    lines = [
        f"POST {route} HTTP/1.1",
        "Host: localhost",
        f"Authorization: Bearer {secret}",
        framing,
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(2**16):
            received += data
    return received


def is_cut_off(connection, piece):
    """Sends the piece again and again, for a minute at most."""
    try:
        for _ in range(600):
            connection.sendall(piece)
            time.sleep(0.1)
    except ConnectionError:
        return True
    return False


def logged(server, **fields):
    def find():
        written = server.log.read_text().split("\n")[:-1]
        # The file also has the standard output, whose one line is the page's link.
        lines = (json.loads(line) for line in written if not line.startswith("Open http"))
        return next((line for line in lines if line.items() >= fields.items()), None)

    return wait_for(find, 30)


def in_progress(server):
    return float(
        re.search(r"\ngradsight_requests_in_progress (.*)", server.get("/metrics").text)[1]
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_chunked_body_is_refused_before_it_ends(server, route):
    with connected(server) as connection:
        connection.sendall(head(route, "Transfer-Encoding: chunked") + CHUNK * 130)
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("route", ROUTES)
def test_a_stated_length_is_refused_before_the_body_starts(server, route):
    with connected(server) as connection:
        connection.sendall(head(route, "Content-Length: 15000000\r\nExpect: 100-continue"))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_stalled_body_gets_408_and_gives_up_its_place(server):
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connected(server)) for _ in ROUTES]
        for route, connection in zip(ROUTES, connections, strict=True):
            connection.sendall(head(route, "Content-Length: 1000") + b"some")
        for connection in connections:
            assert until_closed(connection).startswith(b"HTTP/1.1 408")
    assert in_progress(server) == 0


def test_a_silent_client_is_dropped(server):
    with connected(server) as connection:
        assert until_closed(connection) == b""


@pytest.mark.parametrize(
    "start",
    [
        b"GET /healthz HTTP/1.1\r\nX-Slow: ",
        head("/v1/saliency", "Content-Length: 9000"),
        head("/v1/saliency", "Content-Length: 9000", secret="wrong"),
    ],
    ids=["headers", "body", "refused body"],
)
def test_a_trickle_is_cut_off(server, start):
    with connected(server) as connection:
        connection.sendall(start)
        assert is_cut_off(connection, b"x")


def test_a_slow_but_steady_upload_is_served(server):
    image = photo(size=(400, 300))

    def pieces():
        for start in range(0, len(image), step := len(image) // 20):
            time.sleep(0.1)
            yield image[start : start + step]

    answer = server.post("/v1/predict", content=pieces())
    assert answer.json() == server.post("/v1/predict", content=image).json()


@pytest.mark.parametrize(("secret", "status"), [(SECRET, b"413"), ("wrong", b"401")])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(server, secret, status):
    framing = "Connection: close\r\nContent-Length: 20000000"
    with connected(server) as connection:
        connection.sendall(head("/v1/saliency", framing, secret) + bytes(20_000_000))
        assert until_closed(connection)[9:12] == status


@pytest.mark.parametrize(("pause", "whole"), [(0, True), (4, False)])
def test_a_slow_reader_is_served_unless_it_stops(server, pause, whole):
    body = json.dumps({"instances": [base64.b64encode(photo()).decode()] * 32}).encode()
    framing = f"Connection: close\r\nContent-Length: {len(body)}"
    with connected(server) as connection, contextlib.suppress(ConnectionError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sendall(head("/v1/models/tiny:explain", framing) + body)
        received = connection.recv(1)
        time.sleep(pause)
        while data := connection.recv(2**15):
            received += data
            time.sleep(0.04)
    assert received.endswith(b"]}\r\n0\r\n\r\n") == whole


def test_uploads_of_evaluations_have_a_limit_of_their_own(server):
    start = head("/v1/evaluations", "Content-Length: 900000\r\nExpect: 100-continue")
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(MOST_UPLOADS):
            connections.append(stack.enter_context(connected(server)))
            connections[-1].sendall(start)
            assert connections[-1].recv(12) == b"HTTP/1.1 100"
            for connection in connections:
                connection.sendall(bytes(2000))
        assert server.post("/v1/evaluations").status_code == 429
        assert in_progress(server) == 0
    wait_for(lambda: server.post("/v1/evaluations").status_code == 422)


def test_a_request_is_one_line_of_json(server):
    answer = server.post("/v1/predict", content=photo())
    line = logged(server, request_id=answer.headers["X-Request-ID"])
    expected = {"method": "POST", "path": "/v1/predict", "status": 200, "key": "ana"}
    assert line.items() >= expected.items()


def test_a_client_that_leaves_is_logged_as_499(server):
    with connected(server) as connection:
        connection.sendall(head("/v1/predict", "Content-Length: 99\r\nX-Request-ID: leaver"))
    assert logged(server, request_id="leaver")["status"] == 499


def test_no_secret_reaches_the_log(server):
    server.get(f"/v1/models/{SECRET}?key={SECRET}", headers={"X-Request-ID": SECRET})
    server.get("/v1/models?key=mistyped", headers={"Authorization": "Bearer mistyped"})
    server.get("/%0Aforged", headers={"X-Forwarded-For": "mistyped"})
    assert logged(server, path="/v1/models/[secret]")["request_id"] == "[secret]"
    assert logged(server, path="/%0Aforged")["status"] == 404
    assert not re.search(f"{SECRET}|mistyped", server.log.read_text())
