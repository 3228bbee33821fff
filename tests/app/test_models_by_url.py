"""Models whose files are in S3 or on a web server, both on 127.0.0.1."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from gradsight.app.service import reloading
from gradsight.models import ModelError, load_model
from support.networks import tiny_cnn
from support.service import LABELS, tiny_manifest, tiny_model, wait_for
from support.web import web_server


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSIGHT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return tiny_manifest(tmp_path / "model").parent


def test_a_manifest_brings_its_files_once_and_then_only_those_that_changed(s3, folder):
    (folder / "parts").mkdir()
    (folder / "net.py").rename(folder / "parts/layers.py")
    (folder / "net.py").write_text("from parts.layers import build")
    for unread in ("train.py", "epoch-1.pt"):
        (folder / unread).write_text("unread")
    url = s3.put_folder(folder, "my models/v1") + "/tiny.toml"

    model = load_model(url)
    assert (model.sha256, model.name, model.source) == (tiny_model().sha256, "tiny", url)
    assert list(model.labels) == LABELS
    read = {"tiny.toml", "labels.txt", "net.py", "parts/layers.py", "weights.pt"}
    assert {key.removeprefix("my models/v1/") for key in s3.fetched()} == read

    s3.requests.clear()
    load_model(url)
    assert s3.fetched() == []
    s3.put("my models/v1/weights.pt", (tiny_manifest(folder, 1).parent / "weights.pt").read_bytes())
    assert load_model(url).sha256 == tiny_model(tiny_cnn(seed=1)).sha256
    assert s3.fetched() == ["my models/v1/weights.pt"]

    s3.delete("my models/v1/weights.pt")
    with pytest.raises(ModelError, match=f"no file or folder {s3.url}/my models/v1/weights.pt"):
        load_model(url)


def test_a_local_manifest_and_arguments_name_urls(s3, folder, tmp_path):
    top = s3.put_folder(folder, "m")
    text = (folder / "tiny.toml").read_text()
    for name in ("net.py", "weights.pt", "labels.txt"):
        text = text.replace(name, f"{top}/{name}")
    (tmp_path / "here.toml").write_text(text)
    stated = {"arch": f"{top}/net.py:build", "labels": f"{top}/labels.txt"}
    for model in (
        load_model(tmp_path / "here.toml"),
        load_model(f"{top}/weights.pt", **stated, input=tiny_model().input),
    ):
        assert model.sha256 == tiny_model().sha256
        assert list(model.labels) == LABELS
        assert model.arch == stated["arch"]


def test_shards_are_fetched_by_their_index(s3, folder):
    state = tiny_cnn().state_dict()
    names = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(state)}
    for name in set(names.values()):
        save_file({key: state[key] for key in state if names[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    top = s3.put_folder(folder, "m")
    for source in (top, f"{top}/model.safetensors.index.json"):
        model = load_model(source, arch=f"{top}/net.py:build", input=tiny_model().input)
        assert model.sha256 == tiny_model().sha256
    assert "m/weights.pt" not in s3.fetched()


def test_saved_and_timm_folders_load_as_they_do_here(s3, tmp_path):
    tiny_model().save(tmp_path / "saved")
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", num_classes=3), tmp_path / "timm", None, None, "both"
    )
    torch.save({}, tmp_path / "timm/optimizer.bin")
    for name in ("saved", "timm"):
        here, there = load_model(tmp_path / name), load_model(s3.put_folder(tmp_path / name, name))
        assert (there.sha256, there.name, there.input) == (here.sha256, here.name, here.input)
    assert not [key for key in s3.fetched() if key.endswith(".bin")]


def test_an_adapter_beside_a_checkpoint_is_not_passed_over(s3, folder):
    (folder / "adapter_model.safetensors").write_bytes(b"lora")
    with pytest.raises(ModelError, match="has an adapter beside it"):
        load_model(s3.put_folder(folder, "m") + "/tiny.toml")


def test_a_stopped_or_refusing_store_is_named_and_no_old_copy_is_used(s3, folder):
    url = s3.put_folder(folder, "m") + "/tiny.toml"
    load_model(url)
    s3.refuse = lambda key: True
    with pytest.raises(ModelError, match=f"store of {url} refuses"):
        load_model(url)
    s3.stop()
    with pytest.raises(ModelError, match=f"store of {url} cannot be read"):
        load_model(url)


def test_a_signed_url_leaves_no_secret(folder, tmp_path):
    with web_server(folder) as web:
        model = load_model(f"{web.url}/tiny.toml?signature=made-up-secret")
        assert model.sha256 == tiny_model().sha256
        assert model.source == f"{web.url}/tiny.toml"
        (folder / "weights.pt").unlink()
        with pytest.raises(ModelError, match=f"{web.url}/weights.pt") as refusal:
            load_model(f"{web.url}/tiny.toml?signature=made-up-secret")
    assert "made-up-secret" not in str(refusal.value)
    assert not list((tmp_path / "cache").rglob("*made-up-secret*"))


def test_a_server_reloads_from_a_store_and_outlasts_its_outage(
    s3, folder, serve, monkeypatch, caplog
):
    monkeypatch.setattr(reloading, "_LOOKS_A_STORE", 2)
    client = serve(s3.put_folder(folder, "m") + "/tiny.toml", reload_seconds=0.02)

    def weights():
        return client.get("/v1/models/tiny").json()["sha256"]

    s3.stop()
    wait_for(lambda: "cannot look at its files" in caplog.text)
    assert weights() == tiny_model().sha256
    assert "reloaded" not in caplog.text
    s3.put("m/weights.pt", (tiny_manifest(folder, 1).parent / "weights.pt").read_bytes())
    s3.start()
    wanted = tiny_model(tiny_cnn(seed=1)).sha256
    wait_for(lambda: weights() == wanted)
