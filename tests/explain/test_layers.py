"""Finding a CAM's layer, and its grid, on networks of every shape."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

from gradsight import explain as gs
from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.layer import Grid
from gradsight.explain.layers.survey import survey
from support.networks import images, linear, seeded, tiny_cnn

VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": (48, 80), "num_classes": 3}
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 2}
HF = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def vit(name="vit_tiny_patch16_224", **changes):
    return timm.create_model(name, **VIT | changes)


def chosen(network, *size):
    return survey(Runner(network), torch.zeros(1, 3, *size)).find(None)


@pytest.mark.parametrize(
    ("make", "name", "grid"),
    [
        (lambda: timm.create_model("resnet10t"), "layer4", Grid("channels_first", (2, 3))),
        (torchvision.models.mobilenet_v3_small, "features", Grid("channels_first", (2, 3))),
        (lambda: timm.create_model("convnext_atto"), "norm_pre", Grid("channels_first", (1, 2))),
        (vit, "blocks.1.norm1", Grid("tokens", (3, 5), 1)),
        (lambda: vit(patch_size=8, reg_tokens=4), "blocks.1.norm1", Grid("tokens", (6, 10), 5)),
        (
            lambda: vit("deit_tiny_distilled_patch16_224"),
            "blocks.1.norm1",
            Grid("tokens", (3, 5), 2),
        ),
        (lambda: vit(global_pool="avg", class_token=False), "norm", Grid("tokens", (3, 5))),
        (
            lambda: timm.models.SwinTransformer((48, 80), **SWIN),
            "norm",
            Grid("channels_last", (6, 10)),
        ),
        (
            lambda: transformers.ViTForImageClassification(
                transformers.ViTConfig(**HF, image_size=(48, 80))
            ),
            "1.layernorm_before",
            Grid("tokens", (3, 5), 1),
        ),
        (
            lambda: transformers.SwinForImageClassification(transformers.SwinConfig(**SWIN)),
            "swin.layernorm",
            Grid("tokens", (6, 10)),
        ),
    ],
)
def test_the_layer_and_its_grid(make, name, grid):
    with seeded():
        layer = chosen(make(), 48, 80)
    assert layer.name.endswith(name)
    assert layer.grid == grid


class Patches(nn.Module):
    """Tokens with no convolution, whose score depends on each patch alone."""

    def __init__(self, extra_first, batch_first):
        super().__init__()
        self.extra_first, self.batch_first = extra_first, batch_first
        self.embed, self.tokens = nn.Linear(3 * 8 * 8, 6, bias=False), nn.Tanh()

    def forward(self, x):
        patches = self.embed(nn.functional.unfold(x, 8, stride=8).transpose(1, 2))
        parts = [patches, torch.ones(len(x), 2, 6)]
        tokens = torch.cat(parts[::-1] if self.extra_first else parts, dim=1)
        if self.batch_first:
            return self.tokens(tokens).square().sum(1)
        return self.tokens(tokens.transpose(0, 1)).square().sum(0)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("extra_first", [True, False])
def test_a_lit_patch_is_where_the_map_peaks(extra_first, batch_first):
    x = torch.zeros(2, 3, 32, 48)
    x[:, :, 8:16, 32:40] = 1
    result = gs.HiResCAM(Patches(extra_first, batch_first)).explain(x, 0)
    row, column = divmod(int(result.maps[1].argmax()), 48)
    assert row // 8 == 1
    assert column // 8 == 4
    assert result.remarks[0].details["layer"] == "tokens"


def test_channels_last_with_equal_sides():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.act = nn.Linear(3, 6), nn.Tanh()

        def forward(self, x):
            return self.act(self.mix(x.permute(0, 2, 3, 1))).mean((1, 2))

    assert chosen(Mixer(), 6, 6).grid.layout == "channels_last"


def test_a_dead_layer_is_reported_with_candidates():
    with pytest.raises(gs.NotApplicableError, match=r"'norm' has no gradient.*blocks\.1\.norm1"):
        gs.GradCAM(vit(), "norm")(images(1, 3, 48, 80), 0)


def test_unknown_and_flat_layers_are_reported_with_candidates():
    with pytest.raises(
        gs.SettingError, match=r"unknown layer 'blocks\.1\.nrom1'.*blocks\.1\.norm1"
    ):
        gs.GradCAM(vit(), "blocks.1.nrom1")
    with pytest.raises(gs.NotApplicableError, match=r"no spatial grid.*one of 0, 1, 2, 3, 4, 5"):
        gs.GradCAM(tiny_cnn(), "8")(images(1, 3, 8, 8), 0)


def test_a_network_with_no_grid_is_refused():
    with pytest.raises(gs.NotApplicableError, match="use gradient"):
        gs.GradCAM(linear(3, 8, 8)[0])(images(1, 3, 8, 8), 0)


def test_one_branch_of_an_ensemble_is_not_passed_off_as_the_whole():
    class Ensemble(nn.ModuleList):
        def forward(self, x):
            return sum(member(x) for member in self)

    with pytest.raises(gs.NotApplicableError, match="set layer to one of"):
        gs.GradCAM(Ensemble([tiny_cnn(), tiny_cnn(seed=1)]))(images(1, 3, 8, 8), 0)


def test_a_layer_followed_by_an_in_place_relu_is_read_before_it():
    x, in_place = images(2, 3, 8, 8), tiny_cnn(activation=lambda: nn.ReLU(inplace=True))
    assert_close(
        gs.GradCAM(in_place, "4", sign="signed")(x, 1),
        gs.GradCAM(tiny_cnn(), "4", sign="signed")(x, 1),
    )


def test_class_and_distillation_tokens_are_not_a_grid():
    network = timm.create_model("pit_ti_distilled_224", img_size=(64, 96), num_classes=3)
    assert chosen(network, 64, 96).grid == Grid("tokens", (2, 3), 2)


@pytest.mark.parametrize("queries", [4, 16, 20])
def test_learned_queries_are_not_a_grid(queries):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.patches, self.latents = nn.Conv2d(3, 6, 2, 2), nn.Tanh(), nn.Tanh()

        def forward(self, x):
            tokens = self.patches(self.embed(x).flatten(2).transpose(1, 2))
            return self.latents(images(queries, 256) @ tokens).mean(1)

    assert chosen(Pooled(), 32, 32).name == "patches"


class Branching(nn.Module):
    """A shortcut that is a module, around a strided branch."""

    def __init__(self):
        super().__init__()
        self.stem, self.shortcut = nn.Conv2d(3, 4, 1), nn.Identity()
        self.branch = nn.Conv2d(4, 4, 2, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.shortcut(x).mean((2, 3)) + self.branch(x).mean((2, 3))


def test_a_shortcut_does_not_carry_all_the_gradient_and_an_early_layer_is_flagged():
    with seeded():
        (remarks,) = gs.GradCAM(Branching(), sign="signed").explain(images(1, 3, 8, 8)).remarks
    assert remarks.details["layer"] == "stem"
    assert "early layer" in remarks.warnings[0]


def test_a_layer_may_be_given_as_a_module():
    network = tiny_cnn()
    assert gs.GradCAM(network, network[4]).layer == "4"


def test_a_network_that_was_compiled_and_run():
    x, compiled = images(2, 3, 8, 8), torch.compile(Branching(), backend="eager")
    compiled(x)
    assert_close(
        gs.HiResCAM(compiled, "_orig_mod.branch", sign="signed")(x, 1),
        gs.HiResCAM(compiled._orig_mod, "branch", sign="signed")(x, 1),
    )


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("method", [gs.GradCAM, gs.GuidedBackprop])
def test_torchscript_is_named_as_the_obstacle(method):
    network = nn.Sequential(torch.jit.script(tiny_cnn()), nn.ReLU())
    with pytest.raises(gs.NotApplicableError, match="TorchScript"):
        method(network)(images(1, 3, 8, 8), 0)


def test_a_layer_whose_tokens_are_shuffled_is_refused():
    """Hiera regroups its tokens by window. A ViT's stay in rows, at every depth."""
    with seeded():
        hiera = timm.models.Hiera((64, 64), embed_dim=8, stages=(1, 1, 1, 1))
        nn.init.normal_(hiera.head.fc.weight)
        for layer in ("blocks.0", "blocks.0.mlp", "blocks.1.norm1"):
            assert gs.GradCAM(vit(), layer, sign="signed")(images(1, 3, 48, 80), 0).any()
    with pytest.raises(gs.NotApplicableError, match="scrambled"):
        gs.GradCAM(hiera, "blocks.0")(images(1, 3, 64, 64), 0)
