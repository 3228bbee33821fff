"""A network that was pickled whole loads as it was saved, or is refused."""

import copy
import random
import sys
import types
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.models.resnet import ResNet
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from gradsight.models import ModelError, load_model
from support.loading import load_stated

TINY = "timm:test_resnet"


@pytest.fixture
def tiny(trained):
    return lambda **options: trained(timm.create_model("test_resnet", num_classes=3, **options))


def put(network, path, value):
    parent, _, name = path.rpartition(".")
    setattr(network.get_submodule(parent), name, value)
    return network.eval()


CHANGES = {
    "maxpool": nn.Identity,
    "act1": partial(nn.LeakyReLU, 0.3),
    "layer1.0.act2": partial(nn.GELU, "tanh"),
    "layer2.0.conv1.padding_mode": lambda: "reflect",
    "layer1.0.bn1.eps": lambda: np.float64(0.1),
    "layer1.0.bn2": partial(nn.GroupNorm, 4, 32),
    "layer1.0.conv1": partial(nn.Conv2d, 32, 32, 5, padding=4, dilation=2),
    "conv1.0.stride": lambda: (1, 1),
    "maxpool.ceil_mode": lambda: True,
    "global_pool.pool": partial(nn.AdaptiveMaxPool2d, 1),
    "layer1.0.downsample": nn.Tanh,
    "layer3.blur": partial(nn.AvgPool2d, 3, 1, 1),
    "fc": lambda: nn.Sequential(nn.Linear(96, 8), nn.PReLU(), nn.Dropout(), nn.Linear(8, 5)),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_of_standard_layers_is_rebuilt_and_noted(path, tiny, saved, same_logits):
    network = put(tiny(), path, CHANGES[path]())
    model = load_model(saved(network), arch=TINY)
    same_logits(model, network, (66, 66))
    assert any(note.startswith("Rebuilt") and f" {path}" in note for note in model.notes)


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
def test_a_final_activation_is_rebuilt_and_read(last, tiny, saved):
    network = tiny()
    logits = copy.deepcopy(network)
    put(network, "fc", nn.Sequential(network.fc, last))
    model = load_model(saved(network), arch=TINY)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(last(model.network(images)), last(logits(images)))
    assert model.activation == ("sigmoid" if isinstance(last, nn.Sigmoid) else "softmax")


def test_any_mix_of_changes_is_rebuilt(tiny, saved, same_logits):
    generator = random.Random(0)
    for _ in range(3):
        network = tiny()
        for path in generator.sample(sorted(CHANGES.keys() - {"maxpool"}), 5):
            put(network, path, CHANGES[path]())
        del network.conv1[2]
        same_logits(load_model(saved(network), arch=TINY), network)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"global_pool": "max"}),
        ("test_resnet", {"act_layer": "hard_swish"}),
        ("test_vit", {"global_pool": "max", "fc_norm": False}),
    ],
    ids=str,
)
def test_timms_options_are_taken_from_the_file(name, options, trained, saved, same_logits):
    network = trained(timm.create_model(name, num_classes=3, **options))
    same_logits(load_model(saved(network), arch=f"timm:{name}"), network, (160, 160))


def test_a_switch_for_speed_counts_where_it_changes_the_result(trained, saved, same_logits):
    network = trained(timm.create_model("test_vit"))
    network.blocks[0].attn.scale, network.blocks[0].attn.fused_attn = 9.0, False
    same_logits(load_model(saved(network), arch="timm:test_vit"), network, (160, 160))


def test_a_pickled_googlenet_says_how_it_scales_its_input(trained, saved, same_logits):
    network = torchvision.models.googlenet(num_classes=3, transform_input=True, init_weights=False)
    same_logits(load_model(saved(trained(network)), arch="torchvision:googlenet"), network)


WRAPPERS = {
    "alone": lambda net: net,
    "DataParallel": nn.DataParallel,
    "compiled": partial(torch.compile, backend="eager"),
    "averaged": torch.optim.swa_utils.AveragedModel,
    "in a dict": lambda net: {"model": net, "criterion": nn.CrossEntropyLoss(), "epoch": 1},
    "in a list": lambda net: [net, 3],
    "beside its head": lambda net: {"head": net.fc, "model": net},
    "beside its state": lambda net: {"state_dict": net.state_dict(), "whole": net},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_neither_hides_a_change_nor_is_one(wrapper, tiny, saved, same_logits):
    network = tiny(drop_rate=0.3, drop_path_rate=0.2)
    network.class_to_idx = {"cat": 0, "dog": 1, "fox": 2}
    model = load_model(saved(WRAPPERS[wrapper](network)), arch=TINY)
    same_logits(model, network)
    assert not any("Rebuilt" in note for note in model.notes)
    put(network, "maxpool", nn.AvgPool2d(2))
    same_logits(load_model(saved(WRAPPERS[wrapper](network)), arch=TINY), network)


def test_each_of_two_networks_is_read_by_its_own_record(tiny, saved, manifest, same_logits):
    raw, average = tiny(), put(tiny(), "act1", nn.Tanh())
    same_logits(load_model(saved({"model": raw, "ema": average}), arch=TINY), average)
    text = f'checkpoint = "best.pt"\narch = "{TINY}"\nweights = "model"'
    same_logits(load_model(manifest(text)), raw)


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext", "test_nfnet"])
def test_an_unchanged_network_is_left_as_it_is(name, trained, saved, same_logits):
    network = trained(timm.create_model(name, num_classes=3, drop_path_rate=0.1)).half()
    model = load_model(saved(network, pickle_protocol=4), arch=f"timm:{name}")
    same_logits(model, network.float(), (160, 160))
    assert not any("Rebuilt" in note for note in model.notes)


def test_an_older_torch_saved_fewer_attributes(tiny, saved, same_logits):
    network = put(tiny(), "act1", nn.GELU())
    expected = network(images := torch.randn(2, 3, 32, 32))
    newer = ("padding_mode", "_reversed_padding_repeated_twice", "approximate", "divisor_override")
    for layer in network.modules():
        for name in (*newer, "_non_persistent_buffers_set", "_backward_pre_hooks"):
            vars(layer).pop(name, None)
    model = load_model(saved(network, _use_new_zipfile_serialization=False), arch=TINY)
    assert torch.equal(model.network(images), expected)


def test_a_network_may_be_regrouped_in_a_sequential(tiny, saved, same_logits):
    around = nn.Sequential(nn.Upsample(scale_factor=2), tiny(), nn.ReLU(), nn.Linear(3, 2)).eval()
    same_logits(load_model(saved(around), arch=TINY), around)
    apart = nn.Sequential(*[*tiny().children()][:-1], nn.Dropout(), nn.Linear(96, 2)).eval()
    same_logits(load_model(saved(apart), arch=TINY), apart)


def test_a_state_dict_of_such_a_sequential_is_not_taken_for_its_part(tiny, saved):
    path = saved(nn.Sequential(tiny(), nn.Tanh()).state_dict())
    with pytest.raises(ModelError, match=r'other layers \(1\).*weights = "0"'):
        load_model(path, arch=TINY)


def test_a_head_pickled_beside_the_state_dict_is_used(tiny, saved, same_logits):
    network = put(tiny(), "fc", CHANGES["fc"]())
    path = saved({"classifier": network.fc, "state_dict": network.state_dict()})
    same_logits(load_model(path, arch=TINY), network)


def test_standard_layers_alone_need_no_architecture(trained, saved, same_logits):
    layers = nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ELU(0.5), nn.AdaptiveAvgPool2d(2)
    network = trained(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)))
    model = load_stated(saved(network))
    same_logits(model, network)
    assert model.input.channels == 1


def test_the_other_librarys_namesake_loads_as_itself(resnet, saved, same_logits):
    network = put(resnet(), "conv1", nn.Conv2d(1, 64, 3, bias=False))
    same_logits(load_model(saved(network), arch="timm:resnet18"), network)


class Doubled(ResNet):
    def forward(self, x):
        return 2 * super().forward(x)


class Around(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.flip(-1)


def doubled(*arguments):
    return 2 * arguments[-1]


@pytest.fixture(autouse=True)
def picklable(monkeypatch):
    """pickle finds a class by its module's name, which pytest does not register."""
    module = types.ModuleType("training")
    monkeypatch.setitem(sys.modules, "training", module)
    for code in (Doubled, Around, doubled):
        monkeypatch.setattr(code, "__module__", "training")
        setattr(module, code.__name__, code)


REFUSED = {
    r"network is a training\.Doubled": lambda net: setattr(net, "__class__", Doubled),
    r"layer act1 is a training\.Around": lambda net: put(net, "act1", Around(nn.ReLU())),
    r"layer2 has other hooks.*doubled": lambda net: net.layer2.register_forward_hook(doubled),
    r"act1 has other hooks": lambda net: net.act1.register_full_backward_hook(doubled),
    r"act1 has its own `forward`": lambda net: put(net, "act1.forward", doubled),
    r"has its own `forward_head`": lambda net: put(net, "forward_head", doubled),
    r"squash \(Tanh\) is not in": lambda net: put(net, "squash", nn.Tanh()),
    r"lacks the architecture's maxpool": lambda net: delattr(net, "maxpool"),
    r"layer1\.1 is a timm.*BasicBlock": lambda net: net.layer1.append(net.layer1[0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_needs_code_is_refused_by_name(message, tiny, saved):
    REFUSED[message](network := tiny())
    with pytest.raises(ModelError, match=message) as caught:
        load_model(saved(network), arch=TINY)
    assert "todo(" in caught.value.starter


def test_a_network_inside_the_users_class_must_be_chosen(tiny, saved, manifest, same_logits):
    network = put(tiny(), "maxpool", nn.Identity())
    with pytest.raises(ModelError, match=r'inside a training\.Around.*weights = "model"'):
        load_model(saved(Around(network)), arch=TINY)
    text = f'checkpoint = "best.pt"\narch = "{TINY}"\nweights = "model"'
    same_logits(load_model(manifest(text)), network)


def test_a_net_py_is_held_to_the_record_too(net, arch, saved, same_logits, monkeypatch):
    monkeypatch.setattr(type(net), "__module__", "training")
    monkeypatch.setattr(sys.modules["training"], "Net", type(net), raising=False)
    model = load_stated(saved(put(net, "relu", nn.Tanh())), arch=arch)
    same_logits(model, net)
    assert not any(note.level == "warning" for note in model.notes)
    type(net).__qualname__ = "Other"
    monkeypatch.setattr(sys.modules["training"], "Other", type(net), raising=False)
    notes = load_stated(saved(net), arch=arch).notes
    assert any(note.level == "warning" and "was a Other" in note for note in notes)


def test_a_network_that_contains_itself_is_refused(tiny, saved):
    network = tiny()
    network.layer1.append(network)
    with pytest.raises(ModelError):
        load_model(saved(network), arch=TINY)


REPARAMETRISED = {
    "pruning": partial(prune.l1_unstructured, name="weight", amount=0.5),
    "weight norm": nn.utils.weight_norm,
    "weight norm over all": partial(parametrizations.weight_norm, dim=None),
    "weight norm by input": partial(parametrizations.weight_norm, dim=1),
    "spectral norm": nn.utils.spectral_norm,
    "spectral norm, parametrized": parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm")
@pytest.mark.parametrize("form", REPARAMETRISED)
def test_computed_weights_are_computed(form, tiny, saved, same_logits):
    network = tiny()
    for layer in (network.conv1[0], network.layer1[0].conv1, network.fc):
        REPARAMETRISED[form](layer)
        for parameter in layer.parameters():
            parameter.data *= 1 + torch.rand_like(parameter)
    network.train()(torch.randn(2, 3, 32, 32))
    network.eval()
    whole = [] if parametrize.is_parametrized(network.fc) else [network]  # torch refuses those.
    for content in (network.state_dict(), *whole):
        model = load_model(saved(content), arch=TINY)
        same_logits(model, network, atol=1e-5)
        assert any(note.startswith(f"Applied the {form[:7]}") for note in model.notes)


def test_other_leftovers_are_refused(tiny, saved):
    network = tiny()
    mask = {"fc.mask": torch.zeros(3, 96, dtype=torch.bool)}
    with pytest.raises(ModelError, match=r"extra: fc\.mask"):
        load_model(saved(network.state_dict() | mask), arch=TINY)
    parametrize.register_parametrization(network.fc, "weight", Symmetric())
    with pytest.raises(ModelError, match=r"parametrization.*fc\.parametrizations"):
        load_model(saved(network.state_dict()), arch=TINY)
