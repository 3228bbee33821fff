"""The Dockerfile and compose.yaml, as far as they can be checked with no Docker engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gradsight.app.settings import Settings
from support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
COMPOSE = shutil.which("docker-compose", path=ROOT / ".venv/linters/bin")


@pytest.mark.parametrize("file", ["Dockerfile", "compose.yaml", "docs/running.md"])
def test_every_variable_is_a_setting(file):
    """`GRADSIGHT_API_KEY` is the client's."""
    named = set(re.findall(r"GRADSIGHT_([A-Z_]+)", (ROOT / file).read_text()))
    assert named
    assert named - {"API_KEY"} <= {name.upper() for name in Settings.model_fields}


FROM_PYPI = "pip install torch torchvision"
MIRROR = "https://mirror.example/cpu"
FROM_MIRROR = f"pip install --no-deps --default-index {MIRROR} torch torchvision"


def from_pytorch(build):
    return f"pip install --torch-backend {build} torch torchvision"


@pytest.mark.parametrize(
    ("torch", "mirror", "reachable", "calls", "outcome"),
    [
        ("cpu", "", True, [from_pytorch("cpu"), FROM_PYPI], "built"),
        ("cpu", "", False, [from_pytorch("cpu"), FROM_PYPI], "warned"),
        ("cpu", MIRROR, True, [FROM_MIRROR, FROM_PYPI], "built"),
        ("cpu", MIRROR, False, [FROM_MIRROR], "failed"),
        ("cu126", "", False, [from_pytorch("cu126")], "failed"),
        ("cuda", "", False, [FROM_PYPI], "built"),
    ],
)
def test_only_the_default_torch_falls_back_to_pypi(torch, mirror, reachable, calls, outcome):
    step = re.search(r"^COPY constraints.txt .*\nRUN ((?:.*\\\n)*.*)", DOCKERFILE, re.M)[1]
    fakes = f'''
        uv() {{ echo "$*"; [ "$*" = "{FROM_PYPI}" ] || {str(reachable).lower()}; }}
        rm() {{ :; }}
    '''
    ran = subprocess.run(
        ["/bin/sh", "-c", fakes + step],
        env={"PATH": "/nonexistent", "TORCH": torch, "TORCH_INDEX_URL": mirror},
        capture_output=True,
        text=True,
    )
    assert ran.stdout.splitlines() == calls
    assert (ran.returncode != 0) == (outcome == "failed")
    assert ("WARNING" in ran.stderr) == (outcome == "warned")


def health_check(port):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE, re.M)[1])
    environment = {**os.environ, "GRADSIGHT_PORT": str(port)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)


@pytest.mark.parametrize(("status", "code"), [(200, 0), (503, 1)])
def test_the_health_check_follows_readiness(status, code):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/readyz" else 404)
            self.end_headers()
            self.wfile.write(b"the reason")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        checked = health_check(server.server_port)
    assert checked.returncode == code
    assert checked.stdout.strip() == b"the reason"


def test_the_health_check_fails_with_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert health_check(unused.getsockname()[1]).returncode == 1


@pytest.fixture
def services(tmp_path):
    """The services as Compose resolves them, given the lines of a .env and its own options."""
    if COMPOSE is None:
        pytest.skip("`make lint-container` installs docker-compose")
    shutil.copy(ROOT / "compose.yaml", tmp_path)

    def resolve(*lines, options=()):
        if lines:
            (tmp_path / ".env").write_text("\n".join(lines))
        command = [COMPOSE, *options, "config", "--format=json"]
        resolved = subprocess.check_output(command, cwd=tmp_path, env={"HOME": str(tmp_path)})
        return json.loads(resolved)["services"]

    return resolve


def test_alone_the_server_is_on_sqlite_and_loopback(services):
    (server,) = services().values()
    assert not server["environment"]["GRADSIGHT_DATABASE_URL"]
    assert not server["environment"]["GRADSIGHT_LOCAL_WORKERS"]
    assert [port["host_ip"] for port in server["ports"]] == ["127.0.0.1"]
    assert "GRADSIGHT_MODELS" not in server["environment"], "it would hide a baked model"


def test_the_profile_puts_server_and_workers_on_one_private_database(services):
    found = services("COMPOSE_PROFILES=workers", "GRADSIGHT_MODELS=a/b")
    server, worker = found["server"], found["worker"]
    assert server["environment"]["GRADSIGHT_DATABASE_URL"].startswith("postgresql://")
    assert server["environment"]["GRADSIGHT_MODELS"] == "a/b"
    assert server["environment"]["GRADSIGHT_LOCAL_WORKERS"] == str(worker["scale"])
    for shared in ("environment", "volumes", "build"):
        assert worker[shared] == server[shared]
    assert found["postgres"]["network_mode"] == "none", "it trusts whoever reaches it"


def test_every_build_argument_can_be_set_in_dot_env(services):
    arguments = set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.M))
    server = services(*(f"{name}=x" for name in arguments))["server"]
    assert server["build"]["args"] == dict.fromkeys(arguments, "x")


def test_the_profile_as_a_flag_cannot_split_them(services):
    found = services(options=["--profile=workers"])
    assert found["worker"]["environment"] == found["server"]["environment"]


def test_host_and_port_are_those_published(services):
    server = services("GRADSIGHT_HOST=127.0.0.2", "GRADSIGHT_PORT=9000")["server"]
    (port,) = server["ports"]
    assert port["host_ip"] == "127.0.0.2"
    assert port["published"] == "9000"
    assert server["environment"]["GRADSIGHT_HOST"] == "0.0.0.0"
    assert server["environment"]["GRADSIGHT_PORT"] == str(port["target"])
