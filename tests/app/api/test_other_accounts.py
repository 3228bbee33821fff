"""With no keys, uploads and results are still only their owner's: on disk, and over loopback."""

import http.client
import os
import re
import socket
import stat
import sys
from contextlib import closing

import pytest

from gradsight.app.api.accounts import is_own_connection
from gradsight.app.api.own_key import own_key
from gradsight.app.commands.serve import _page_link
from gradsight.app.settings import Settings
from support.jobs import ROUTE, finished, photos, submit
from support.service import photo, running_server, tiny_manifest

pytestmark = pytest.mark.process
NOBODY = 65534
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a socket's account")
as_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can act as another account"
)


def strangers_socket():
    os.seteuid(NOBODY)
    try:
        return socket.socket()
    finally:
        os.seteuid(0)


def as_stranger(server, method, path, body=None, **headers):
    address = server.base_url.host, server.base_url.port
    with closing(http.client.HTTPConnection(*address)) as connection:
        connection.sock = strangers_socket()
        connection.sock.connect(address)
        connection.request(method, path, body, headers)
        return connection.getresponse().status


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tiny_manifest(tmp_path_factory.mktemp("model"))) as client:
        client.secret = own_key(Settings(data_dir=client.log.parent / "data")).first_secret
        yield client


@as_root
def test_another_account_gets_maps_but_no_evaluations(server):
    url = submit(server, photos(1))
    finished(server, url)
    for path in (ROUTE, url, f"{url}/images/0", f"{url}/results.csv", f"{url}/images"):
        assert server.get(path).status_code == 200
        assert as_stranger(server, "GET", path) == 401
        assert as_stranger(server, "GET", path, Authorization="Bearer guess") == 401
        assert as_stranger(server, "GET", path, Authorization=f"Bearer {server.secret}") == 200
    assert as_stranger(server, "DELETE", url) == 401
    assert as_stranger(server, "GET", ROUTE.replace("e", "%65")) == 401
    assert as_stranger(server, "POST", "/v1/saliency", photo()) == 200


@as_root
def test_a_forwarded_address_proves_nothing(server):
    with socket.create_connection((server.base_url.host, server.base_url.port)) as own:
        for claimed in ("{}:{}".format(*own.getsockname()), "testclient"):
            assert as_stranger(server, "GET", ROUTE, **{"X-Forwarded-For": claimed}) == 401


@as_root
def test_a_closed_socket_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with strangers_socket() as stranger:
            stranger.connect(listener.getsockname())
            ends = stranger.getsockname(), listener.getsockname()
        with listener.accept()[0]:
            assert not is_own_connection(*ends)


@on_linux
@pytest.mark.parametrize(
    ("bound", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_the_own_account_is_known_over_either_protocol(bound, dialled):
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    with (
        socket.create_server((bound, 0), family=family) as listener,
        socket.create_connection((dialled, listener.getsockname()[1])),
        listener.accept()[0] as accepted,
    ):
        assert is_own_connection(accepted.getpeername()[:2], accepted.getsockname()[:2])


def test_a_log_gets_the_link_without_the_key(server):
    log = server.log.read_text()
    assert server.get(re.search(r"Serving on (\S+)", log)[1]).is_success
    assert server.secret not in log


def test_the_link_holds_only_the_servers_own_key(tmp_path):
    (tmp_path / "api-key").write_text("default:abc")
    assert _page_link(Settings(data_dir=tmp_path), 81) == "http://127.0.0.1:81/#/?key=abc"
    assert _page_link(Settings(host="0.0.0.0", api_keys="ana:xyz"), 81) == "http://127.0.0.1:81/"


def open_to_others(folder):
    """The files that another account can reach from `folder` and read."""
    if not stat.S_IMODE(folder.stat().st_mode) & 0o077:
        return set()
    if folder.is_file():
        return {folder.name} if folder.stat().st_size else set()
    return {name for path in folder.iterdir() for name in open_to_others(path)}


def test_a_new_data_folder_is_private(serve, tmp_path):
    submit(serve(), photos(1))
    assert open_to_others(tmp_path / "data") == set()


def test_in_an_open_folder_of_an_earlier_release_the_uploads_become_private(serve, tmp_path):
    for name in ("", "evaluations", "incoming", "trash"):
        (folder := tmp_path / "data" / name).mkdir()
        folder.chmod(0o755)
    client = serve()
    finished(client, submit(client, photos(1)))
    assert open_to_others(tmp_path / "data") <= {"format.json"}
    assert stat.S_IMODE((tmp_path / "data").stat().st_mode) == 0o755
