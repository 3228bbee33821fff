"""Volumes and clips, (N, C, D, H, W), against autograd, Captum, closed forms and planted cues."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from captum import attr
from scipy import ndimage
from torch import nn
from torch.testing import assert_close
from torchvision.models import video
from torchvision.models.video.mvit import MSBlockConfig

from gradsight import explain as gs
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.plans import CHANNELS_LAST
from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks.base import BENCHMARKS
from gradsight.explain.layers.layer import Grid
from gradsight.explain.layers.survey import survey
from gradsight.explain.methods.base import METHODS
from gradsight.explain.methods.controls import CONTROLS
from gradsight.explain.methods.imputation import imputed
from support.networks import seeded

SIZE = (8, 16, 24)
SPOT = (slice(4, 6), slice(4, 8), slice(16, 20))
SOFTMAX = nn.Softmax(-1)
QUICK = {
    "gradient_shap": {"samples": 2},
    "integrated_gradients": {"steps": 4},
    "kernel_shap": {"segments": 12, "samples": 60},
    "lime": {"segments": 12, "samples": 60},
    "occlusion": {"window": [2, 4, 4]},
    "rise": {"masks": 200, "cells": 4},
    "smoothgrad": {"samples": 2, "noise": 0.01},
    "vargrad": {"samples": 2, "noise": 0.01},
}


def clips(count=2, size=SIZE):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(1))


def cnn():
    return nn.Sequential(
        nn.Conv3d(3, 4, 3, padding=1),
        nn.BatchNorm3d(4),
        nn.ReLU(),
        nn.MaxPool3d((1, 2, 2)),
        nn.Conv3d(4, 6, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(6, 3),
    )


def mvit():
    def block(heads, given, made, stride):
        pooled = [3, 3, 3]
        return MSBlockConfig(heads, given, made, pooled, pooled, [1, stride, stride], [1, 2, 2])

    blocks = [block(1, 8, 8, 1), block(2, 8, 16, 2), block(2, 16, 16, 1)]
    return video.MViT(SIZE[1:], SIZE[0], blocks, True, False, True, True, num_classes=3)


def swin():
    return video.SwinTransformer3d([2, 4, 4], 8, [1, 1], [1, 2], [2, 2, 2], num_classes=3)


class FramesFirst(nn.Module):
    """One of transformers' video models, which take (N, T, C, H, W)."""

    def __init__(self, model, config):
        super().__init__()
        small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        shape = {"image_size": 16, "patch_size": 4, "num_frames": SIZE[0]}
        self.model = model(config(**small, **shape, intermediate_size=16))

    def forward(self, x):
        return self.model(x.transpose(1, 2)).logits


class EachFrame(nn.Module):
    """A 2D network on each frame, whose features are then averaged."""

    def __init__(self, clip_by_clip=True):
        super().__init__()
        self.clip_by_clip = clip_by_clip
        self.features = nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.Tanh())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        frames = x.transpose(1, 2) if self.clip_by_clip else x.permute(2, 0, 1, 3, 4)
        pooled = self.features(frames.flatten(0, 1)).mean((2, 3)).unflatten(0, frames.shape[:2])
        return self.head(pooled.mean(1 if self.clip_by_clip else 0))


class SpotFinder(nn.Module):
    """Class 1 rises with the brightness above 1, wherever that is."""

    def __init__(self):
        super().__init__()
        self.cells, self.relu = nn.Conv3d(3, 2, 2, stride=2), nn.ReLU()
        self.cells.weight.data[:] = torch.tensor([0, 1 / 24]).view(2, 1, 1, 1, 1)
        self.cells.bias.data[:] = torch.tensor([0.0, -1.0])

    def forward(self, x):
        return self.relu(self.cells(x)).sum((2, 3, 4)) / 4


def built(make):
    with seeded():
        return make().eval()


@pytest.fixture(scope="module")
def planted():
    volume = 0.05 * clips(1)
    volume[:, :, *SPOT] = 2
    mask = torch.zeros(1, 1, *SIZE)
    mask[:, :, *SPOT] = 1
    return SpotFinder(), volume, mask


@pytest.mark.parametrize("make", [cnn, video.r3d_18, mvit])
def test_maps_equal_autograd_and_captum(make):
    network = built(make)
    x, targets = (clips(1, (4, 32, 32)), [1]) if make is video.r3d_18 else (clips(), [1, 2])
    source = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(network(source)[range(len(x)), targets].sum(), source)
    assert_close(gs.Gradient(network).explain(x, targets).attributions, gradient)

    ours = gs.IntegratedGradients(network, steps=3).explain(x, targets).attributions
    theirs = attr.IntegratedGradients(network).attribute(x, target=targets, n_steps=3)
    assert_close(ours, theirs.float(), rtol=1e-3, atol=1e-3 * float(theirs.abs().max()))

    window = [side // 2 for side in x.shape[2:]]
    stride = [window[0] // 2 if make is cnn else window[0], *window[1:]]
    ours = gs.Occlusion(network, nn.Identity(), window=window, stride=stride)(x, targets)
    theirs = attr.Occlusion(network).attribute(x, (3, *window), (3, *stride), target=targets)
    assert_close(ours, theirs[:, :1])


@pytest.mark.parametrize(("make", "name"), [(cnn, "5"), (video.r3d_18, "layer4")])
def test_gradcam_equals_captum(make, name):
    network, x = built(make), clips(1, (16, 32, 32))
    found = gs.GradCAM(network, sign="signed").explain(x, 1)
    cells = attr.LayerGradCam(network, network.get_submodule(name)).attribute(x, 1)
    assert found.remarks[0].details == {"layer": name}
    expected = F.interpolate(cells.detach(), x.shape[2:], mode="trilinear")
    assert_close(found.maps, expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))


def test_gradcam_on_tokens_equals_captums_parts():
    network, x = built(mvit), clips()
    layer = network.blocks[-1].norm1
    tokens = attr.LayerActivation(network, layer).attribute(x)[:, 1:]
    slopes = attr.LayerGradientXActivation(network, layer, multiply_by_inputs=False)
    cells = (
        (tokens * slopes.attribute(x, 1)[:, 1:].mean(1, keepdim=True)).sum(2).view(2, 1, 4, 2, 3)
    )
    expected = F.interpolate(cells, SIZE, mode="trilinear")
    found = gs.GradCAM(network, sign="signed")(x, 1)
    assert_close(found, expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("make", "grid", "method"),
    [
        (cnn, Grid("channels_first", (4, 4, 6)), "gradcam"),
        (EachFrame, Grid("frames", (8, 4, 6)), "gradcam"),
        (mvit, Grid("tokens", (4, 2, 3), 1), "libragrad"),
        (swin, Grid("channels_last", (4, 2, 3)), "libragrad"),
        (
            lambda: FramesFirst(
                transformers.VideoMAEForVideoClassification, transformers.VideoMAEConfig
            ),
            Grid("tokens", (4, 4, 4)),
            "libragrad",
        ),
        (
            lambda: FramesFirst(
                transformers.TimesformerForVideoClassification, transformers.TimesformerConfig
            ),
            Grid("tokens", (8, 4, 4), 1, frames_last=True),
            "libragrad",
        ),
    ],
)
def test_auto_finds_the_grid_of_each_kind_of_network(make, grid, method):
    network = built(make)
    x = clips(size=(8, 16, 16) if isinstance(network, FramesFirst) else SIZE)
    auto = gs.Auto(network, sign="signed")
    found = auto.explain(x, 1)
    assert survey(auto.runner, x).find(None).grid == grid
    assert auto.method == method
    assert [entry.warnings for entry in found.remarks] == [[], []]
    alone = auto(x[1:], 1)
    assert_close(found.maps[1:], alone, rtol=1e-3, atol=1e-3 * float(alone.abs().max()))


def test_frames_that_are_not_clip_by_clip_are_not_read_as_if_they_were():
    network = built(lambda: EachFrame(clip_by_clip=False))
    with pytest.raises(gs.NotApplicableError, match="scrambled"):
        gs.GradCAM(network)(clips())
    assert gs.Auto(network).explain(clips()).remarks[0].details["method"] == "gradient"


@pytest.mark.parametrize("axes", [(2, 3), (2, 4), (3, 4)])
def test_auto_takes_no_layer_from_a_network_that_turns_its_volume(axes):
    network = built(cnn)
    network.register_forward_pre_hook(lambda _, args: args[0].transpose(*axes))
    found = gs.Auto(network).explain(clips(1, (16, 16, 16)))
    assert found.remarks[0].details["method"] == "gradient"


@pytest.mark.parametrize("name", [n for n in METHODS if n not in ("xrai", "vargrad")])
def test_every_method_finds_a_planted_spot(name, planted):
    network, volume, mask = planted
    method = METHODS[name].create(QUICK.get(name), network=network, activation_fn=SOFTMAX)
    maps = method.explain(volume, 1).maps
    assert maps.shape == mask.shape
    if name != "deconvolution":  # It ignores which ReLUs are active, and so is flat here.
        assert maps[mask == 1].mean() > maps[mask == 0].quantile(0.9)


@pytest.mark.parametrize("name", [n for n in BENCHMARKS if n != "focus"])
def test_every_benchmark_scores_a_volume_whatever_its_batch(name):
    network, x = built(cnn), clips()
    settings = {"search": "adversarial", "search_steps": 1} if name == "robustness" else {}
    benchmark = BENCHMARKS[name].create(settings, num_labels=3, activation_fn=SOFTMAX)
    masks = x[:, 0] > 2

    def scores(rows):
        given = {"masks": list(masks[rows])} if benchmark.needs_masks else {}
        found = benchmark.measure(gs.Gradient(network), x[rows], **given)
        return [score.value for score in found]

    assert scores(slice(2))[1:] == pytest.approx(scores(slice(1, 2)), abs=2e-3)


@pytest.mark.parametrize("fill", ["zero", "blur", "road"])
def test_a_true_map_beats_the_controls(fill, planted):
    network, volume, _ = planted
    gain = gs.Faithfulness(2, SOFTMAX, "SymmetricRelevanceGain", steps=8, fill=fill)
    (own,) = gain.evaluate(gs.Auto(network), volume, 1)
    for name in ("control_random", "control_centre"):
        assert own > gain.evaluate(CONTROLS[name].cls(network), volume, 1)[0] + 0.02


def test_infidelity_is_perfect_for_a_linear_network():
    network = built(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * np.prod(SIZE), 3)))
    scores = gs.Infidelity(3).evaluate(gs.InputXGradient(network), clips())
    assert scores == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize(("tolerance", "score"), [(3, 0), (4, 1)])
def test_the_pointing_game_measures_distance_across_slices(tolerance, score, planted):
    network, volume, mask = planted
    saliency = torch.zeros_like(mask)
    saliency[0, 0, 1, 5, 17] = 1
    game = gs.Localization(2, tolerance=tolerance)
    assert game.evaluate(gs.Gradient(network), volume, 1, saliency, mask) == [score]


def test_the_edge_control_is_scipys_sobel():
    x = clips(1)
    lengths = [
        ndimage.generic_gradient_magnitude(channel, ndimage.sobel, mode="nearest")
        for channel in x[0].numpy()
    ]
    found = CONTROLS["control_edge"].cls(built(cnn))(x)
    assert_close(found[0, 0], torch.tensor(np.max(lengths, 0)))


def test_imputation_restores_a_ramp_inside_a_volume():
    z, y, x = np.indices((9, 14, 11), np.float32)
    ramp, hidden = (z - 2 * y + 3 * x)[None], np.zeros((9, 14, 11), bool)
    hidden[1:-1, 2:-1, 1:-2] = True
    np.testing.assert_allclose(imputed(ramp, hidden), ramp, atol=2e-3)


def test_a_baseline_may_be_a_volume_or_a_number_for_each_channel():
    network, x = built(cnn), clips()
    levels = [0.1, 0.2, 0.3]
    whole = torch.tensor(levels).view(3, 1, 1, 1).expand(3, *SIZE)
    by_channel, by_voxel = (gs.DeepLift(network, baseline=each)(x) for each in (levels, whole))
    assert_close(by_channel, by_voxel)
    with pytest.raises(gs.SettingError, match="one image"):
        gs.DeepLift(network, baseline=x)(x)


def test_what_needs_a_flat_picture_is_refused():
    network = built(cnn)
    with pytest.raises(gs.NotApplicableError, match="flat picture"):
        gs.XRAI(network)(clips())
    with pytest.raises(gs.NotApplicableError, match="flat pictures"):
        gs.Focus(3, SOFTMAX).evaluate(gs.Gradient(network), clips())


def test_occlusion_says_how_to_give_a_window_for_a_clip():
    network = built(cnn)
    assert gs.Occlusion(network, SOFTMAX).passes((155, 240, 240)) == 8**3 + 1
    with pytest.raises(gs.SettingError, match="a number for each axis"):
        gs.Occlusion(network, SOFTMAX, window=16)(clips())
    with pytest.raises(gs.SettingError, match="has 2 numbers"):
        gs.Occlusion(network, SOFTMAX, window=[4, 4])(clips())
    with pytest.raises(gs.SettingError, match="whole number from 1"):
        gs.Occlusion(network, SOFTMAX, window=[4, 0, 4])


def test_a_batch_is_bounded_in_voxels():
    runner = Runner(built(cnn))
    assert runner.batch_size(torch.empty(0, 3, 16, 112, 112)) == 2
    assert runner.batch_size(torch.empty(0, 1, 128, 128, 128)) == 1


def test_a_plan_for_volumes_gives_the_plain_networks_maps():
    def layers():
        uneven = nn.Conv3d(4, 4, (1, 3, 2), padding=(0, 2, 1))
        return nn.Sequential(*cnn()[:4], uneven, *cnn()[4:])

    network, x = built(layers), clips()
    network[1].running_mean.fill_(0.3)
    fast = gs.accelerate(network, x, device="cpu")
    planned = build(CHANNELS_LAST, fast.original, x, 2)
    assert planned.changed_layers == {"0"}
    fast = gs.Accelerated(fast.original, planned, fast.plan, x)
    for name in ("gradient", "gradcam", "deeplift", "occlusion"):
        found, expected = (
            METHODS[name].create(QUICK.get(name), network=each, activation_fn=SOFTMAX)(x[:1])
            for each in (fast, network)
        )
        assert_close(found, expected, rtol=1e-3, atol=1e-6)
    scores = [gs.Randomisation().evaluate(gs.Gradient(each), x) for each in (fast, network)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
