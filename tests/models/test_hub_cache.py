"""A Hub id means the model that is there now. The real client talks to a Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from gradsight.models import ModelError
from gradsight.models.files.hub import HubId, fetch

MODEL = {"config.json": json.dumps({"architecture": "resnet18"}), "model.safetensors": "first"}
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "lora"}


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        name, revision = self.path.split("/")[-1], self.path.split("/")[-2]
        hub.asked.append(name)
        commit = revision if revision in hub.commits else list(hub.commits)[-1]
        text = hub.commits[commit].get(name)
        self.send_response(503 if hub.is_down else 404 if text is None else 200)
        if text is None and not hub.is_down:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(str(text).encode()).hexdigest())
        self.send_header("Content-Length", str(len(text or "")))
        self.end_headers()
        return text or ""

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Files)
        self.commits, self.asked, self.is_down = {}, [], False

    def push(self, files):
        self.commits[commit := str(len(self.commits)) * 40] = files
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def weights(name):
    return (fetch(HubId.parse(name)) / "model.safetensors").read_text()


@pytest.mark.parametrize("name", ["me/pets", "me/pets@main"])
def test_a_push_is_followed_and_then_serves_offline(hub, name, monkeypatch):
    hub.push(MODEL)
    assert weights(name) == "first"
    hub.push(MODEL | {"model.safetensors": "second"})
    assert weights(name) == "second"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert weights(name) == "second"
    assert hub.asked == []


def test_a_commit_stays_as_it_was(hub):
    first = hub.push(MODEL)
    hub.push(MODEL | {"model.safetensors": "second"})
    assert weights("me/pets") == "second"
    assert weights(f"me/pets@{first}") == "first"


def test_a_cache_that_is_up_to_date_costs_one_request(hub):
    hub.push(MODEL)
    weights("me/pets")
    hub.asked.clear()
    weights("me/pets")
    assert hub.asked == ["config.json"]


def test_a_file_that_was_absent_is_found_after_a_push(hub):
    hub.push(MODEL)
    weights("me/pets")
    hub.push(MODEL | ADAPTER)
    assert (fetch(HubId.parse("me/pets")) / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("cached", "others"),
    [(MODEL, ADAPTER), (ADAPTER, {"preprocessor_config.json": "{}", "config.json": "{}"})],
)
def test_what_another_library_left_out_is_fetched(hub, cached, others):
    hub.push(cached | others)
    for name in cached:
        huggingface_hub.hf_hub_download("me/pets", name)
    assert {path.name for path in fetch(HubId.parse("me/pets")).iterdir()} == {*cached, *others}


def test_the_cache_serves_after_one_request_when_the_hub_is_down(hub):
    hub.push(MODEL)
    weights("me/pets")
    hub.is_down, hub.asked = True, []
    assert weights("me/pets") == "first"
    assert hub.asked == ["config.json"]
    with pytest.raises(ModelError, match="not in the cache"):
        weights("me/others")
