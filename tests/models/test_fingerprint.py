"""Networks with equal weights, which compute the same thing or do not."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from gradsight.models import InputSpec, Model, load_model
from gradsight.models.code_digest import contents
from gradsight.models.fingerprint import architecture_digest
from support.loading import load_sized
from support.networks import fingerprint, seeded, tiny_cnn
from support.service import tiny_manifest, tiny_model

NET = """
import torch
import torch.nn.functional as F
from torch import nn

import helpers

SCALE = 2.0
FLOOR = -9.0
DEVICE = "cpu"
SEEN = []

class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, most):
        ctx.most = most
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(FLOOR, ctx.most), None

class Net(nn.Module):
    least = -9

    def __init__(self, stride=1, limit=9, unused=0):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, stride), nn.Linear(4, 4)
        self.register_buffer("shift", torch.tensor([0.5]), persistent=False)
        self.limit, self.calls = limit, 0
        self.most, self.bounds, self.sizes = 5.0, [-7, 7], {}
        self.register_buffer("spare", torch.arange(20.0), persistent=False)

    def forward(self, x):
        self.calls += 1  # State, which says nothing about the network.
        self.sizes[len(x)] = DEVICE
        SEEN.append(len(x))
        if x.max().item() > self.limit or x.min().item() < self.least:
            x = helpers.tame(x).clamp(*self.bounds) * self.spare[0]
        x = Pass.apply(F.relu(SCALE * self.conv(x - self.shift)), self.most)
        return self.head(x.mean((2, 3)))
"""
HELPERS = "POWER = 1\n\ndef tame(x):\n    return x / 2**POWER\n"


def digest(model):
    return architecture_digest(model.network, model.input, model.arch_args)


def saved(folder, old="", new="", arguments=""):
    assert old in NET + HELPERS
    folder.mkdir()
    (folder / "net.py").write_text(NET.replace(old, new))
    (folder / "helpers.py").write_text(HELPERS.replace(old, new))
    with seeded():
        layers = nn.ModuleDict({"conv": nn.Conv2d(3, 4, 3), "head": nn.Linear(4, 4)})
    torch.save(layers.state_dict(), folder / "w.pt")
    (folder / "m.toml").write_text(
        f'arch = "net.py:Net"\ncheckpoint = "w.pt"\n[arch_args]\n{arguments}\n[input]\nsize = 8\n'
    )
    return load_sized(folder / "m.toml")


CHANGES = {
    "activation": {"old": "F.relu", "new": "F.gelu"},
    "global": {"old": "SCALE = 2.0", "new": "SCALE = 3.0"},
    "buffer": {"old": "[0.5]", "new": "[0.4]"},
    "backward": {"old": "return gradient", "new": "return 2 * gradient"},
    "a backward's global": {"old": "FLOOR = -9.0", "new": "FLOOR = 0.0"},
    "a backward's attribute": {"old": "5.0", "new": "0.0"},
    "branch not taken": {"old": "x / 2", "new": "x / 3"},
    "its global in another file": {"old": "POWER = 1", "new": "POWER = 2"},
    "its class field": {"old": "least = -9", "new": "least = -8"},
    "its list": {"old": "[-7, 7]", "new": "[-7, 6]"},
    "its buffer": {"old": "arange(20.0)", "new": "arange(20.0).flip(0)"},
    "stride": {"arguments": "stride = 2"},
    "argument": {"arguments": "limit = 1"},
    "argument that is not kept": {"arguments": "unused = 1"},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_whatever_changes_the_answers_changes_the_digest(tmp_path, change):
    first, second = saved(tmp_path / "a"), saved(tmp_path / "b", **change)
    assert first.sha256 == second.sha256
    assert digest(first) != digest(second)


def test_a_files_place_a_comment_and_past_calls_do_not_count(tmp_path):
    first, second = saved(tmp_path / "a"), saved(tmp_path / "b", "# State", "# A count")
    second.network(torch.ones(5, 3, 8, 8))
    third = saved(tmp_path / "c", '"cpu"', '"cuda:1"')
    assert digest(first) == digest(second) == digest(third)


def with_hook(change):
    """The hook gets its constant from an object, so that only the forward pass can show it."""
    network, box = tiny_cnn(), type("Box", (), {})()
    box.change = change
    network.register_forward_pre_hook(lambda _, inputs: box.change(inputs[0].clone()))
    return digest(tiny_model(network))


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_a_large_constant_counts_by_order_and_position(kind):
    def reordered(columns):
        order = kind(columns)
        return with_hook(lambda x: x[..., order])

    assert reordered([*range(32)]) != reordered([1, 0, *range(2, 32)])


def test_so_does_the_place_of_an_assignment():
    def blanked(columns):
        return with_hook(lambda x: (x.__setitem__((..., columns), 0), x)[1])

    assert blanked(slice(0, 16)) != blanked(slice(16, 32))


@pytest.mark.parametrize("off", [0, -torch.inf, torch.finfo().min])
def test_moving_one_value_of_a_mask_counts_and_last_digits_do_not(off):
    on_an_edge = 0
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed)
        mask = (1 + torch.rand(4096, generator=generator)).index_fill(0, torch.arange(9), off)
        moved = mask.index_copy(0, torch.tensor([seed % 9, 99]), mask[[99, 0]])
        nudged = torch.where((mask > 0) & (mask < 1.5), mask.nextafter(mask + 1), mask)
        assert contents(moved) != contents(mask)
        on_an_edge += contents(nudged) != contents(mask)
    assert on_an_edge <= 1  # About one sum in 5,000 lies on a rounding's edge.


def test_a_manifest_and_a_module_in_memory_agree(tmp_path):
    assert digest(load_model(tiny_manifest(tmp_path))) == digest(tiny_model())


def test_hooks_count_and_the_network_is_left_alone():
    network = tiny_cnn().train()
    before = fingerprint(network)
    plain = digest(tiny_model(network))
    assert fingerprint(network) == before
    network[3].register_full_backward_hook(lambda layer, inputs, outputs: (2 * inputs[0],))
    assert digest(tiny_model(network)) != plain


def small_vit(**changed):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "image_size": 32}
    config = transformers.ViTConfig(**sizes, **{"num_attention_heads": 2} | changed)
    return transformers.ViTForImageClassification(config)


def scripted(activation):
    return torch.jit.script(tiny_cnn(activation=activation))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "usual", "other"),
    [
        (lambda **k: timm.create_model("test_resnet", **k), {}, {"output_stride": 16}),
        (lambda **k: timm.create_model("test_vit", img_size=32, **k), {}, {"num_heads": 4}),
        (torchvision.models.resnet18, {}, {"norm_layer": lambda n: nn.BatchNorm2d(n, eps=1e-3)}),
        (small_vit, {}, {"hidden_act": "relu"}),
        (small_vit, {}, {"num_attention_heads": 4}),
        (scripted, {"activation": nn.ReLU}, {"activation": nn.Tanh}),
    ],
)
def test_a_librarys_options_count(build, usual, other):
    def made(options):
        with seeded():
            return Model(build(**options).eval(), input=InputSpec((32, 32)))

    first, again, changed = made(usual), made(usual), made(other)
    assert first.sha256 == changed.sha256
    assert digest(first) == digest(again) != digest(changed)
