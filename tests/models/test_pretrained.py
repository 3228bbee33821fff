import json
import runpy
import socket

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

from gradsight.models import ModelError, load_model
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.transforms import observe
from support import RESNET18, ROOT
from support.loading import load_stated

CAT = ROOT / "app" / "samples" / "cat.jpg"


@pytest.fixture(scope="module")
def resnet18():
    return load_model(RESNET18)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    state = {name: value.clone() for name, value in load_file(path).items()} | change
    save_file({name: value for name, value in state.items() if value is not None}, path)


def test_a_hub_model_equals_timms_own_pipeline(resnet18, offline):
    network = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with Image.open(CAT) as image:
        logits = resnet18.network(resnet18.preprocess(image)[0][None])
        assert torch.equal(logits, network(transform(image)[None]))
    assert resnet18.labels[logits.argmax()] in ("tabby", "tiger cat", "Egyptian cat")
    assert resnet18.name == "resnet18.a1_in1k"
    assert resnet18.arch == "timm:resnet18"
    assert not resnet18.input.guessed


def test_offline_a_cached_model_serves(resnet18, offline, monkeypatch, manifest):
    download = huggingface_hub.hf_hub_download

    def cache_only(*args, local_files_only=False, **options):
        assert local_files_only
        return download(*args, local_files_only=True, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cache_only)
    model = load_model(manifest(f'checkpoint = "{RESNET18}"\ninput.color_management = false'))
    assert model.sha256 == resnet18.sha256
    assert not model.input.color_management
    assert not model.input.guessed


def test_no_network_and_no_cache_is_a_clear_error_without_retries(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("the request was retried"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        template = f"http://127.0.0.1:{deaf.getsockname()[1]}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        with pytest.raises(ModelError, match=r"not in the cache.*refused.*copy the model's folder"):
            load_model(RESNET18)


@pytest.mark.parametrize("safetensors", [True, False])
def test_a_timm_folder_brings_its_labels(safetensors, tmp_path, trained, same_logits):
    network = trained(timm.create_model("test_resnet", num_classes=2))
    names = {"label_names": ["c", "d"], "label_descriptions": {"c": "cat", "d": "dog"}}
    save_for_hf(network, tmp_path / "my pets", names, safe_serialization=safetensors)
    model = load_model(tmp_path / "my pets")
    same_logits(model, network)
    assert model.name == "my-pets"
    assert list(model.labels) == ["cat", "dog"]
    assert model.labels.resolve("d") == 1


def test_a_timm_folder_is_never_completed_at_random(tmp_path):
    save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    edit_weights(tmp_path, {"head.weight": None})
    with pytest.raises(ModelError, match=r"missing: head\.weight"):
        load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="no weights"):
        load_model(tmp_path)


def test_folders_that_hold_no_classifier_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        load_model(tmp_path)
    save_for_hf(timm.create_model("test_resnet", num_classes=0), tmp_path)
    with pytest.raises(ModelError, match="backbone"):
        load_model(tmp_path, task="classification")


def tiny_vit(folder, **options):
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        **options,
    )
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return network


def test_a_transformers_folder(tmp_path, same_logits, capfd):
    network = tiny_vit(
        tmp_path, id2label={0: "sea", 1: "sky, clear"}, problem_type="multi_label_classification"
    )
    capfd.readouterr()
    model = load_model(tmp_path)
    assert capfd.readouterr() == ("", "")
    same_logits(model, lambda images: network(images).logits)
    assert list(model.labels) == ["sea", "sky, clear"]
    assert model.activation == "sigmoid"
    assert model.input.size == (32, 32)
    assert model.input.mean == (0.5,) * 3
    assert not model.input.guessed
    assert model.network.state_dict().keys() == network.state_dict().keys()


def test_a_sharded_half_precision_folder_without_a_processor(tmp_path, trained, same_logits):
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=1
    )
    network = trained(transformers.ResNetForImageClassification(config)).half()
    network.save_pretrained(tmp_path, max_shard_size=1000)
    model = load_stated(tmp_path, task="classification")
    same_logits(model, lambda images: network.float()(images).logits)
    assert list(model.labels) == ["negative", "positive"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classifier.weight": None}, r"missing: classifier\.weight"),
        ({"classifier.bias": torch.zeros(3)}, r"mis-shaped: classifier\.bias"),
        ({"head.weight": torch.zeros(3)}, r"extra: head\.weight"),
    ],
)
def test_a_transformers_folder_is_never_completed_at_random(change, message, tmp_path):
    tiny_vit(tmp_path)
    edit_weights(tmp_path, change)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)


def test_a_pickled_network_is_held_to_its_configuration(tmp_path, saved, same_logits):
    sizes = "embedding_size=8, hidden_sizes=[8], depths=[1]"
    (tmp_path / "net.py").write_text(
        "from transformers import ResNetConfig, ResNetForImageClassification as Net\n"
        f"build = lambda: Net(ResNetConfig({sizes}))"
    )
    runpy.run_path(str(tmp_path / "net.py"))["build"]().save_pretrained(tmp_path / "model")
    network = transformers.ResNetForImageClassification.from_pretrained(tmp_path / "model")
    model = load_stated(saved(network), arch=f"{tmp_path / 'net.py'}:build")
    same_logits(model, lambda images: network(images).logits)
    network.config.hidden_act = "tanh"
    with pytest.raises(ModelError, match="has another config"):
        load_model(saved(network), arch=f"{tmp_path / 'net.py'}:build")


def test_a_segmenter_of_instances_is_refused_in_a_few_words(tmp_path):
    config = {"model_type": "detr", "architectures": ["DetrForSegmentation"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match="DetrForSegmentation, which is not an image") as caught:
        load_model(tmp_path)
    assert len(str(caught.value).replace(str(tmp_path), "")) < 240


def test_code_in_a_folder_is_not_run(tmp_path):
    tiny_vit(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "mine.Config", "AutoModelForImageClassification": "mine.Net"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": classes}))
    with pytest.raises(ModelError, match="cannot load"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 96, "width": 128}, "do_rescale": False, "do_normalize": False}),
        ("DeiT", {}),
        ("Bit", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileViT", {}),
        ("MobileNetV2", {}),
        ("EfficientNet", {}),
    ],
    ids=str,
)
def test_image_processors_are_reproduced(family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    spec = observe(processor, {}).plain()
    with Image.open(CAT) as image:
        difference = preprocess(image, spec)[0] - processor(image)["pixel_values"][0]
    levels = difference.abs().numpy() * np.array(spec.std)[:, None, None] * 255
    assert levels.max() < 0.02
