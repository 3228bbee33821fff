"""LoRA is merged as PEFT saves it. The oracle runs each adapter as a branch beside its layer."""

import json
import math
import shutil

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from torch import nn

from gradsight.models import ModelError, load_model
from gradsight.models.inputs.stated import Guess

ARCH = "timm:test_resnet"
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "megatron_core": "megatron.core"}


def adapt(layer, rank, scale, dora=False):
    """Hooks a LoRA branch onto `layer`, and returns its tensors as PEFT names them."""
    outputs, *inputs = layer.weight.shape
    down = 0.1 * torch.randn(rank, *inputs)
    up = 0.1 * torch.randn(outputs, rank, *[1] * (len(inputs) - 1))
    length = torch.rand(outputs) + 0.5

    def branch(_, given, output):
        if isinstance(layer, nn.Linear):
            output = output + scale * F.linear(F.linear(given[0], down), up)
        else:
            narrow = F.conv2d(given[0], down, None, layer.stride, layer.padding)
            output = output + scale * F.conv2d(narrow, up)
        if dora:  # Only on convolutions here, which have no bias.
            merged = layer.weight.flatten(1) + scale * up.flatten(1) @ down.flatten(1)
            output = output * (length / merged.norm(dim=1))[:, None, None]
        return output

    layer.register_forward_hook(branch)
    magnitude = {"lora_magnitude_vector": length[None, :, None, None]} if dora else {}
    return {"lora_A.weight": down, "lora_B.weight": up, **magnitude}


def save_adapter(folder, layers, **config):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"base_model.model.{layer}.{name}": value
        for layer, parts in layers.items()
        for name, value in parts.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | config))
    return folder


@pytest.fixture
def base(trained, saved):
    network = trained(timm.create_model("test_resnet", num_classes=3))
    saved(network.state_dict())
    return network


@pytest.fixture
def load(manifest):
    return lambda adapter="lora", checkpoint="best.pt", arch=ARCH: load_model(
        manifest(f'checkpoint = "{checkpoint}"\narch = "{arch}"\nadapter = "{adapter}"')
    )


@pytest.mark.parametrize(
    ("config", "ranks", "scales"),
    [
        ({}, (2, 2), (3, 3)),
        ({"fan_in_fan_out": True}, (2, 2), (3, 3)),
        ({"use_rslora": True}, (2, 2), (6 / math.sqrt(2),) * 2),
        ({"use_dora": True}, (2, 2), (3, 3)),
        ({"rank_pattern": {"conv1": 4}, "alpha_pattern": {r"^conv1\..": 1}}, (2, 4), (0.5, 1.5)),
    ],
    ids=str,
)
def test_each_scale_is_the_configured_one(config, ranks, scales, base, load, tmp_path, same_logits):
    layers = {
        name: adapt(base.get_submodule(name), rank, scale, "use_dora" in config)
        for name, rank, scale in zip(("conv1.0", "layer2.0.conv1"), ranks, scales, strict=True)
    }
    save_adapter(tmp_path / "lora", layers, **config)
    model = load()
    same_logits(model, base, atol=1e-5)
    assert any("adapter into 2 layers" in note for note in model.notes)


def test_a_head_that_was_trained_whole_replaces_the_bases(base, load, tmp_path, same_logits):
    base.fc = nn.Sequential(nn.Dropout(), nn.Linear(96, 5)).eval()
    layers = {"conv1.0": adapt(base.conv1[0], 2, 3), "fc": base.fc.state_dict()}
    save_adapter(tmp_path / "lora", layers, modules_to_save=["fc"])
    same_logits(load(), base, atol=1e-5)


def test_lora_inside_a_checkpoint_needs_its_scale(base, saved, load, tmp_path, same_logits):
    state = {key.replace("fc.", "fc.base_layer."): t for key, t in base.state_dict().items()}
    for name, value in adapt(base.fc, 2, 3).items():
        state[f"fc.{name.replace('.', '.default.')}"] = value
    path = saved({"state_dict": {f"base_model.model.{key}": t for key, t in state.items()}})
    with pytest.raises(ModelError, match=r"LoRA weights \(fc .*adapter_config\.json"):
        load_model(path, arch=ARCH)
    (tmp_path / "adapter_config.json").write_text(json.dumps(CONFIG))
    same_logits(load_model(path, arch=ARCH), base, atol=1e-5)
    same_logits(load("adapter_config.json"), base, atol=1e-5)


@pytest.mark.parametrize(
    "extra",
    [
        lambda state: state | {"fc.lora_A": torch.ones(2, 96), "fc.lora_B": torch.ones(3, 2)},
        lambda state: {"model": state, "lora": {"fc.A": torch.ones(2, 96)}},
        lambda state: {"model": state, "adapter_state_dict": {"fc.ia3_l": torch.ones(3)}},
        lambda state: {"model": state, "delta": {"fc.lora_A.weight": torch.ones(2, 96)}},
    ],
)
def test_other_adapters_in_a_checkpoint_are_refused(extra, base, saved):
    with pytest.raises(ModelError, match=r"adapter weights|LoRA weights"):
        load_model(saved(extra(base.state_dict())), arch=ARCH)


def test_an_adapter_beside_a_checkpoint_needs_a_choice(base, load, tmp_path, same_logits):
    plain = load_model(tmp_path / "best.pt", arch=ARCH).network
    save_adapter(tmp_path, {"fc": adapt(base.fc, 2, 3)})
    with pytest.raises(ModelError, match=r'adapter beside it.*adapter = ""'):
        load_model(tmp_path / "best.pt", arch=ARCH)
    same_logits(load("."), base, atol=1e-5)
    same_logits(load(""), plain)


def test_a_loose_adapter_beside_a_checkpoint_gets_a_warning(base, load, saved, tmp_path):
    def caveats(model):
        return [
            note for note in model.notes if note.level == "warning" and not isinstance(note, Guess)
        ]

    saved({"fc.lora_A": torch.ones(2, 8)}, "pets-lora.pt")
    assert "(pets-lora.pt)" in caveats(load_model(tmp_path / "best.pt", arch=ARCH))[0]
    assert not caveats(load(""))
    merged = shutil.copy(tmp_path / "best.pt", tmp_path / "lora_merged.pt")
    assert not caveats(load_model(merged, arch=ARCH))


def test_a_timm_folders_adapter_is_merged_or_named(base, tmp_path, same_logits):
    save_for_hf(base, folder := tmp_path / "model", safe_serialization=True)
    save_adapter(folder / "pets", {"fc": adapt(base.fc, 2, 3)}, base_model_name_or_path="..")
    assert any(note.level == "warning" and "(pets)" in note for note in load_model(folder).notes)
    same_logits(load_model(folder / "pets"), base, atol=1e-5)
    shutil.copytree(folder / "pets", folder, dirs_exist_ok=True)
    same_logits(load_model(folder), base, atol=1e-5)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(ModelError, match=r"no adapter_config\.json"):
        load_model(folder)


def test_an_adapter_in_the_hubs_cache_finds_its_base(base, tmp_path, monkeypatch, same_logits):
    def snapshot(name):
        (repository := tmp_path / f"models--me--{name}" / "refs").mkdir(parents=True)
        (repository / "main").write_text("0" * 40)
        (folder := repository.parent / "snapshots" / ("0" * 40)).mkdir(parents=True)
        return folder

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    save_for_hf(base, snapshot("base"), safe_serialization=True)
    save_adapter(snapshot("pets"), {"fc": adapt(base.fc, 2, 3)}, base_model_name_or_path="me/base")
    same_logits(load_model("me/pets"), base, atol=1e-5)


@pytest.mark.parametrize("names", ["the network's", "the file's"])
@pytest.mark.parametrize("saved_as", ["ViTForImageClassification", "ViTModel"])
def test_an_adapter_alone_loads_on_the_base_that_it_names(names, saved_as, tmp_path, same_logits):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=1, id2label=dict(enumerate("abc")), **sizes)
    getattr(transformers, saved_as)(config).save_pretrained(folder := tmp_path / "base")
    network = transformers.ViTForImageClassification.from_pretrained(folder).eval()
    network.classifier = nn.Linear(16, 3)
    name, layer = next(
        each for each in network.named_modules() if each[0].endswith(("v_proj", "value"))
    )
    if names == "the file's":
        key = next(
            k for k, t in load_file(folder / "model.safetensors").items() if t.equal(layer.weight)
        )
        name = "vit." + key.removeprefix("vit.").removesuffix(".weight")
    layers = {name: adapt(layer, 2, 3), "classifier": network.classifier.state_dict()}
    options = {"base_model_name_or_path": str(folder), "modules_to_save": ["classifier"]}
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    model = load_model(save_adapter(tmp_path / "lora", layers, **options))
    same_logits(model, lambda images: network(images).logits, atol=1e-5)
    assert list(model.labels) == ["class 0", "class 1", "class 2"]


@pytest.mark.parametrize(
    ("layer", "config", "message"),
    [
        ("fc", {"peft_type": "LOHA"}, "only PEFT's LORA"),
        ("fc", {"init_lora_weights": "pissa"}, "pissa"),
        ("fc", {"use_later_variant": True}, "use_later_variant"),
        ("fc", {"r": 4}, "has rank 2, but"),
        ("fc", {"r": None}, "Cannot read"),
        ("fc", {"use_dora": True}, "calls for.*magnitude"),
        ("head", {}, r"network lacks \(head\)"),
        ("conv1.0", {}, "does not fit"),
        ("bn1", {}, "BatchNorm2d may not be linear"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_exactly_is_refused(layer, config, message, base, load, tmp_path):
    save_adapter(tmp_path / "lora", {layer: adapt(base.fc, 2, 3)}, **config)
    with pytest.raises(ModelError, match=message):
        load()


def test_a_layer_that_standardises_its_weight_is_not_merged(saved, load, tmp_path):
    network = timm.create_model("test_nfnet")
    saved(network.state_dict())
    save_adapter(tmp_path / "lora", {"stem.conv1": adapt(network.stem.conv1, 2, 3)})
    with pytest.raises(ModelError, match="StdConv2d may not be linear"):
        load(arch="timm:test_nfnet")


@pytest.mark.parametrize(
    ("named", "message"), [(None, "without its base"), ("../net.pt2", "Merge its adapter")]
)
def test_an_adapter_needs_a_base_and_cannot_name_code(named, message, tmp_path):
    torch.export.save(torch.export.export(nn.Flatten(), (torch.ones(1, 2),)), tmp_path / "net.pt2")
    layers = {"fc": adapt(nn.Linear(2, 2), 2, 3)}
    with pytest.raises(ModelError, match=message):
        load_model(save_adapter(tmp_path / "lora", layers, base_model_name_or_path=named))
