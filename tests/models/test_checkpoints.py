import argparse
import collections
import copy
import enum
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file, save_model
from torch import nn

from gradsight.models import Model, ModelError, load_checkpoint, load_model
from support.loading import load_stated


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def optimizer_state(net):
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    net(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


FORMS = {
    "plain": lambda net: net.state_dict(),
    "parameters": lambda net: net.state_dict(keep_vars=True),
    "state_dict": lambda net: {"state_dict": net.state_dict(), "epoch": 3, "best": torch.ones(())},
    "training": lambda net: {
        "model": net.state_dict(),
        "optimizer": optimizer_state(net),
        "rng": torch.get_rng_state(),
        "history": torch.rand(9),
    },
    "unusual key": lambda net: {"mine": {"best": net.state_dict()}},
    "tuple": lambda net: (net.state_dict(), 3),
    "DataParallel": lambda net: nn.DataParallel(net).state_dict(),
    "compiled": lambda net: prefixed("_orig_mod.module.", net.state_dict()),
    "one layer wrapped": lambda net: {
        name.replace("conv.", "conv.module."): value for name, value in net.state_dict().items()
    },
    "AveragedModel": lambda net: torch.optim.swa_utils.AveragedModel(net).state_dict(),
    "Lightning": lambda net: {
        "state_dict": prefixed("model.", net.state_dict()) | {"criterion.weight": torch.ones(4)},
        "optimizer_states": [optimizer_state(net)],
        "pytorch-lightning_version": "2.5.0",
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_logits_of_the_network_that_wrote_it(
    form, net, arch, saved, same_logits
):
    model = load_stated(saved(FORMS[form](net), "best.ckpt"), arch=arch)
    same_logits(model, net)
    assert model.name == "best"
    assert model.sha256 == Model(net).sha256


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.ckpt", "a.pt2", "a.pth.tar", "a"])
def test_the_format_is_told_by_content(name, net, arch, saved, tmp_path, same_logits):
    same_logits(load_stated(saved(net.state_dict(), name), arch=arch), net)
    save_file(net.state_dict(), tmp_path / name)
    same_logits(load_stated(tmp_path / name, arch=arch), net)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_become_float32(dtype, net, arch, saved, same_logits):
    model = load_stated(saved(net.to(dtype).state_dict()), arch=arch)
    same_logits(model, net.float())
    assert any("converted to float32" in note for note in model.notes)


def test_loading_leaves_the_generator_alone_and_the_network_ready(net, arch, saved):
    path, before = saved(net.state_dict()), torch.get_rng_state()
    network = load_stated(path, arch=arch).network
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(layer.training for layer in network.modules())


def test_the_average_is_preferred_and_a_manifest_can_choose(
    make_net, arch, saved, manifest, same_logits
):
    raw, average = make_net(), make_net()
    path = saved(
        {"model": raw.state_dict(), "model_ema": prefixed("module.", average.state_dict())}
    )
    model = load_stated(path, arch=arch)
    same_logits(model, average)
    assert any("EMA" in note for note in model.notes)
    text = 'checkpoint = "best.pt"\narch = "net.py:build"\nweights = "{}"'
    same_logits(load_stated(manifest(text.format("model"))), raw)
    with pytest.raises(ModelError, match=r"No weights are under 'net'.*'model'"):
        load_stated(manifest(text.format("net")))


def test_two_different_networks_need_a_choice(make_net, arch, saved):
    path = saved({"student": make_net().state_dict(), "teacher": make_net().state_dict()})
    with pytest.raises(ModelError, match=r"'student', 'teacher'.*`weights`"):
        load_stated(path, arch=arch)


def test_load_checkpoint_unwraps_the_state(net, make_net, saved):
    fresh = make_net()
    loaded = load_checkpoint(saved({"state_dict": net.state_dict(), "epoch": 1}), fresh, True)
    assert loaded.keys() == net.state_dict().keys()
    torch.testing.assert_close(fresh.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn.running_var": None}, r"missing: bn\.running_var"),
        ({"fc.bias": torch.zeros(5)}, r"mis-shaped: fc\.bias is \(5,\), not \(4,\)"),
        ({"fc.bias": torch.zeros(4, dtype=torch.int8)}, r"fc\.bias is torch\.int8"),
        ({"fc.bias": torch.zeros(4, device="meta")}, r"fc\.bias is not a dense tensor"),
        ({"pool.p": torch.ones(1)}, r"extra: pool\.p"),
        ({"conv.ema.weight": torch.ones(6)}, r"extra: conv\.ema\.weight"),
        ({"reg_token": torch.ones(1, 4, 8)}, "extra: reg_token"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message, net, arch, saved):
    with pytest.raises(ModelError, match=message):
        load_stated(saved(net.state_dict() | change), arch=arch)


@pytest.mark.parametrize("place", ["state_dict", "ema"])
def test_a_head_beside_the_backbone_is_not_dropped_unasked(
    place, net, arch, saved, manifest, same_logits
):
    state = prefixed("backbone.", net.state_dict()) | {"head.weight": torch.ones(2, 4)}
    with pytest.raises(ModelError, match=rf"extra: {place}\.head\.weight.*`ignore`"):
        load_stated(saved({place: state}), arch=arch)
    text = f'checkpoint = "best.pt"\narch = "net.py:build"\nignore = ["{place}.head"]'
    same_logits(load_stated(manifest(text)), net)


def test_a_deeper_networks_weights_are_refused(saved):
    path = saved(torchvision.models.resnet34().state_dict())
    with pytest.raises(ModelError, match=r"\(extra: layer1\.2\.conv1\.weight"):
        load_model(path, arch="torchvision:resnet18")


def test_tied_weights_saved_once_are_not_missing(tmp_path):
    def tied():
        layer = nn.Linear(2, 2)
        return nn.Sequential(layer, layer)

    source, target = tied(), tied()
    save_model(source, tmp_path / "tied.safetensors")
    load_checkpoint(tmp_path / "tied.safetensors", target)
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("name", "classes", "channels"),
    [("test_resnet", 7, 3), ("test_efficientnet", 1, 1), ("test_convnext", 1000, 3)],
)
def test_timm_heads_and_stems_follow_the_checkpoint(
    name, classes, channels, trained, saved, same_logits
):
    network = trained(timm.create_model(name, num_classes=classes, in_chans=channels))
    model = load_model(saved(network.state_dict()), arch=f"timm:{name}", task="classification")
    same_logits(model, network)
    assert len(model.labels) == max(classes, 2)
    assert model.input.guessed


def test_a_transformer_trained_at_another_size_needs_that_size(saved, manifest, same_logits):
    network = timm.create_model("test_vit", img_size=(32, 48), num_classes=3).eval()
    with pytest.raises(ModelError, match=r"pos_embed.*size"):
        load_model(saved(network.state_dict()), arch="timm:test_vit")
    path = manifest('checkpoint = "best.pt"\narch = "timm:test_vit"\n[input]\nsize = [32, 48]')
    same_logits(load_model(path), network, (32, 48))


@pytest.mark.parametrize("name", ["squeezenet1_1", "shufflenet_v2_x0_5"])
def test_torchvision_heads_and_stems_follow_the_checkpoint(name, trained, saved, same_logits):
    network = torchvision.models.get_model(name, num_classes=5)
    stem = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    stem.weight = nn.Parameter(stem.weight[:, :1].clone())
    model = load_model(saved(trained(network).state_dict()), arch=f"torchvision:{name}")
    same_logits(model, network, (64, 64))
    assert model.input.channels == 1
    assert model.input.crop_fraction == 0.875


def test_googlenet_needs_to_be_told_how_it_scales_its_input(trained, saved, manifest, same_logits):
    network = torchvision.models.googlenet(num_classes=3, transform_input=True, init_weights=False)
    with pytest.raises(ModelError, match="transform_input"):
        load_model(saved(trained(network).state_dict()), arch="torchvision:googlenet")
    text = (
        'checkpoint = "best.pt"\narch = "torchvision:googlenet"\narch_args.transform_input = true'
    )
    same_logits(load_model(manifest(text)), network, (64, 64))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, r"--arch.*timm:resnet18"),
        ("resnet18", "timm:NAME"),
        ("timm:resnet18x", "Did you mean"),
        ("timm:resnet18.nothing", "cannot build"),
        ("torchvision:ResNet18", "Did you mean 'resnet18'"),
        ("mindspore:resnet18", "resnet50-zoo"),
        ("absent.py:build", "no file"),
    ],
)
def test_a_wrong_architecture_says_what_to_write(given, message, net, saved):
    with pytest.raises(ModelError, match=message):
        load_model(saved({"arch": "resnet18", "state_dict": net.state_dict()}), arch=given)


def test_labels_saved_in_the_checkpoint_are_used_unless_others_are_given(net, arch, saved):
    path = saved({"model": net.state_dict(), "class_to_idx": {"d": 3, "a": 0, "b": 1, "c": 2}})
    assert list(load_stated(path, arch=arch).labels) == list("abcd")
    assert list(load_stated(path, arch=arch, labels=list("wxyz")).labels) == list("wxyz")


@pytest.mark.parametrize(("said", "noted"), [("other_net", True), ("test_resnet.r160", False)])
def test_an_architecture_that_the_checkpoint_contradicts_is_noted(said, noted, saved):
    path = saved({"arch": said, "state_dict": timm.create_model("test_resnet").state_dict()})
    notes = load_model(path, arch="timm:test_resnet").notes
    assert any("says that its architecture" in note for note in notes) == noted


def test_a_trainers_state_does_not_crowd_out_the_tensors_that_were_left(net, arch, saved):
    content = {
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": torch.ones(())}},
        "optimizer_states": [optimizer_state(net)],
        "state_dict": prefixed("model.", net.state_dict()) | {"threshold": torch.ones(())},
    }
    notes = load_stated(saved(content, "last.ckpt"), arch=arch).notes
    assert any(note.endswith("were left: state_dict.threshold.") for note in notes)


class Mode(enum.Enum):
    FAST = 1


class Settings(dict):
    pass


class Steps(list):
    pass


class Toucher:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_pickled_objects_are_skipped_and_never_run(
    options, net, arch, saved, tmp_path, same_logits
):
    content = {
        "state_dict": prefixed("model.", net.state_dict()),
        "hyper_parameters": Settings(root=Path("data"), mode=Mode.FAST, backbone=nn.Linear(2, 2)),
        "args": argparse.Namespace(lr=np.float64(0.1), mean=np.ones(3), steps=Steps([1, 2])),
        "callbacks": {Mode: collections.defaultdict(list, a=[1]), Mode.FAST: {Mode.FAST}},
        "extra": Toucher(tmp_path / "touched"),
    }
    content["loop"] = content
    model = load_stated(saved(content, "last.ckpt", **options), arch=arch)
    same_logits(model, net)
    assert not (tmp_path / "touched").exists()
    assert any("argparse.Namespace" in note for note in model.notes)


def test_a_whole_pickled_network_gives_up_its_weights(trained, saved, same_logits):
    network = trained(timm.create_model("test_resnet", num_classes=3))
    same_logits(load_model(saved(network), arch="timm:test_resnet"), network)


def test_weights_inside_unknown_objects_say_how_to_convert_them(saved):
    with pytest.raises(ModelError, match=r"not safe to unpickle.*numpy.*state_dict"):
        load_checkpoint(saved({"weight": np.ones(3)}))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_says_how_to_convert_it(tmp_path):
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "traced.pt")
    with pytest.raises(ModelError, match=r"TorchScript.*state_dict"):
        load_model(tmp_path / "traced.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (pickle.dumps({"weight": 1}), "plain pickle"),
        (b"hello", "not a safetensors, torch"),
    ],
)
def test_other_files_are_told_apart(content, message, tmp_path):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path / "model.bin")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_truncated_file_is_refused(kind, net, saved):
    path = saved(net.state_dict(), _use_new_zipfile_serialization=kind == "zip")
    if kind == "safetensors":
        save_file(net.state_dict(), path)
    content = path.read_bytes()
    for length in [*range(20, len(content), 61), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match="truncated or corrupt"):
            load_checkpoint(path)


def test_a_flipped_bit_in_a_torch_file_never_loads_wrong_weights(net, saved):
    path = saved(net.state_dict())
    content, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        mutant = bytearray(content)
        mutant[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        path.write_bytes(mutant)
        try:
            loaded = load_checkpoint(path)
        except ModelError:
            refused += 1
        else:
            torch.testing.assert_close(loaded, dict(net.state_dict()), rtol=0, atol=0)
    assert refused > 100


def test_each_net_py_gets_the_modules_beside_it(tmp_path, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "blocks", hosts := argparse.Namespace())
    path, search_path = saved({"2.weight": torch.ones(2, 3), "2.bias": torch.ones(2)}), sys.path[:]
    for activation in ("Tanh", "ELU"):
        (tmp_path / activation / "blocks").mkdir(parents=True)
        (tmp_path / activation / "blocks" / "last.py").write_text(
            f"from torch.nn import {activation} as Last"
        )
        (tmp_path / activation / "net.py").write_text(
            "from torch.nn import *\nfrom blocks.last import Last\n"
            "def build(): return Sequential(AdaptiveAvgPool2d(1), Flatten(), Linear(3, 2), Last())"
        )
        model = load_stated(path, arch=f"{tmp_path / activation / 'net.py'}:build")
        assert type(model.network[-1]).__name__ == activation
    assert sys.modules["blocks"] == hosts
    assert sys.path == search_path
    assert not {"net", "blocks.last"} & sys.modules.keys()


LATE_NET = """
from torch import nn
from parts import shared

class Net(nn.Linear):
    def forward(self, x):
        from parts import first, shared as again
        assert again is shared
        return first.finish(super().forward(x.mean((2, 3))))

build = lambda: Net(3, 2, bias=False)
"""


def test_forward_imports_its_own_siblings(tmp_path, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "parts", hosts := argparse.Namespace())
    path, before = saved({"weight": torch.ones(2, 3)}), (sys.path[:], sys.meta_path[:])
    networks = {}
    for factor in (2, 5):
        (parts := tmp_path / str(factor) / "parts").mkdir(parents=True)
        (parts.parent / "net.py").write_text(LATE_NET)
        (parts / "shared.py").touch()
        (parts / "second.py").write_text(f"FACTOR = {factor}")
        (parts / "first.py").write_text(
            "def finish(z):\n from .second import FACTOR\n return z * FACTOR"
        )
        networks[factor] = load_stated(path, arch=f"{parts.parent / 'net.py'}:build").network
    for factor, network in networks.items():
        assert copy.deepcopy(network)(torch.ones(1, 3, 2, 2)).tolist() == [[3 * factor] * 2]
    assert (sys.modules["parts"], sys.path, sys.meta_path) == (hosts, *before)
    assert not {"net", "parts.first", "parts.second"} & sys.modules.keys()


def test_modules_from_a_projects_root_are_not_shared_either(tmp_path, saved):
    path = saved({"2.weight": torch.ones(2, 3)})
    for activation in ("Tanh", "ELU"):
        root = tmp_path / activation
        for folder in ("src/layers", "nets"):
            (root / folder).mkdir(parents=True)
        (root / "src/layers/last.py").write_text(f"from torch.nn import {activation} as Last")
        (root / "nets/net.py").write_text(
            f"import sys; sys.path.append({str(root)!r})\n"
            "from torch.nn import *\nfrom src.layers.last import Last\n"
            "build = lambda: Sequential(AdaptiveAvgPool2d(1), Flatten(), Linear(3, 2, 0), Last())"
        )
        model = load_stated(path, arch=f"{root / 'nets/net.py'}:build")
        assert type(model.network[-1]).__name__ == activation


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent_module", "failed on import.*absent_module"),
        ("raise SystemExit(2)", "failed on import"),
        ("def make(): pass", "no function or class 'build'"),
        ("def build(classes): pass", r"classes.*\[arch_args\]"),
        ("def build(): pass", "returned a NoneType"),
    ],
)
def test_a_broken_net_py_is_a_model_error(code, message, net, saved, tmp_path):
    (tmp_path / "broken.py").write_text(code)
    with pytest.raises(ModelError, match=message):
        load_model(saved(net.state_dict()), arch=f"{tmp_path / 'broken.py'}:build")
