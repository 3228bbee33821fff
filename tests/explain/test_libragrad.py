"""LibraGrad on whole networks."""

import threading
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsight import explain as gs
from gradsight.explain.layers.blocks import find_blocks
from gradsight.explain.rules.libra import LibraRules
from gradsight.models.networks.exported import graphs
from gradsight.models.networks.exported.network import ExportedNetwork
from support import relative_error
from support.families import FAMILIES, SIDE, awake
from support.networks import SOFTMAX, Counted, Function, images, linear, tiny_cnn
from support.plans import FUSED, planned

X = images(2, 3, SIDE, SIDE)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_methods_are_complete_and_leave_the_logits_alone(family):
    network = awake(FAMILIES[family])
    logits = gs.Runner(network).logits(X)
    for method in (gs.LibraGrad, gs.DeepLift):
        explainer = method(network, sign="signed")
        explainer.caveats = lambda inputs: []  # The screen would take most of this test's time.
        result = explainer.explain(X)
        torch.testing.assert_close(result.logits, logits, rtol=1e-5, atol=1e-5)
        assert [remarks.warnings for remarks in result.remarks] == [[], []]
        assert max(remarks.details["completeness_gap"] for remarks in result.remarks) < 1e-3


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("timm vit", "blocks.0 blocks.1 blocks.2"),  # Only the class token leaves the last block.
        ("timm eva02", "blocks.0 blocks.1 blocks.2 blocks.3"),
        ("timm resnet", "layer1.0 layer2.0 layer3.0 layer4.0"),
        ("torchvision convnext", "features.1.0 features.1.1 features.3.0 features.3.1"),
    ],
)
def test_the_blocks_are_found(family, blocks):
    found = find_blocks(gs.Runner(awake(FAMILIES[family])), X)
    assert [block.name for block in found] == blocks.split()


def explicit_map(vit, x, target, first):
    """A timm ViT's pass with the rules written into it, and the map taken from that."""

    def norm(layer, t):
        deviation = (t.var(-1, correction=0, keepdim=True) + layer.eps).sqrt().detach()
        return (t - t.mean(-1, keepdim=True)) / deviation * layer.weight + layer.bias

    extra = torch.cat([vit.cls_token, vit.reg_token], 1).expand(len(x), -1, -1)
    t, outputs = torch.cat([extra, vit.patch_embed(x) + vit.pos_embed], 1), []
    for block in vit.blocks:
        heads = block.attn.qkv(norm(block.norm1, t)).unflatten(-1, (3, 2, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT * block.attn.scale).softmax(-1).detach() @ v
        t = t + block.ls1(block.attn.proj(mixed.transpose(1, 2).flatten(2)))
        hidden = block.mlp.fc1(norm(block.norm2, t))
        gate = torch.special.ndtr(hidden).detach()
        outputs.append(t := t + block.ls2(block.mlp.fc2(hidden * gate)))
    score = vit.head(norm(vit.norm, t)[:, 0])[:, target].sum()
    outputs = outputs[first:-1]
    gradients = torch.autograd.grad(score, outputs)
    cells = torch.stack([(a * g).sum(-1)[:, 5:] for a, g in zip(outputs, gradients, strict=True)])
    return F.interpolate(cells.mean(0).view(-1, 1, 4, 4).detach(), SIDE, mode="bilinear") / 16**2


@pytest.mark.parametrize(("layer", "first"), [(None, 0), ("blocks.1", 1)])
def test_the_map_of_a_vit_with_registers_equals_an_explicit_twin(layer, first):
    vit = awake(FAMILIES["timm dinov2 with registers"])
    result = gs.LibraGrad(vit, layer=layer, sign="signed").explain(X, 3)
    assert relative_error(result.maps, explicit_map(vit, X, 3, first)) < 1e-4
    assert result.remarks[0].details["layer"] == f"blocks.{first}"


def test_on_a_relu_network_it_is_the_released_methods_at_either_end():
    network = tiny_cnn()
    at_input = gs.LibraGrad(network, layer="", sign="signed")(X, 1)
    torch.testing.assert_close(at_input, gs.InputXGradient(network)(X, 1))
    at_the_end = gs.LibraGrad(network, layer=network[5], sign="signed")(X, 1)
    assert relative_error(4 * at_the_end, gs.HiResCAM(network, sign="signed")(X, 1)) < 1e-5


def test_a_layer_within_a_block_is_summed_with_the_later_blocks_only():
    vit = awake(FAMILIES["timm vit"])
    found = gs.LibraGrad(vit, layer="blocks.2.norm1", sign="signed")(X, 3)
    last = gs.LibraGrad(vit, layer="blocks.2", sign="signed")(X, 3)
    tokens = []
    with vit.blocks[2].norm1.register_forward_hook(lambda m, a, out: tokens.append(out)):
        rules = LibraRules(X)
        tape = rules.record(vit, X)
    gradient = tape.gradient_at(tokens[0], F.one_hot(torch.tensor([3, 3]), 10).float())
    cells = (tokens[0].detach() * gradient).sum(-1)[:, 1:].view(2, 1, 4, 4)
    own = F.interpolate(cells, SIDE, mode="bilinear") / 16**2
    assert relative_error(found, (own + last) / 2) < 1e-4


class Tokens(nn.Module):
    """The mean of 8 px patches. The patch at (1, 2) holds a fixed, huge vector if `sink` is set."""

    def __init__(self, sink):
        super().__init__()
        self.embed = timm.layers.PatchEmbed(SIDE, 8, 3, 8)
        self.scratch = Function(lambda t: t + self.constant)
        self.head = nn.Linear(8, 2)
        self.constant = torch.zeros(64, 8).index_fill_(0, torch.tensor(10), 100.0 * sink)

    def forward(self, x):
        return self.head(self.scratch(self.embed(x)).mean(1))


def brightest_cell(maps):
    return int(F.avg_pool2d(maps.abs(), 8).flatten().argmax())


def test_a_sink_token_gets_the_mean_of_its_neighbours():
    network = awake(lambda: Tokens(sink=True))
    raw, filled = (
        gs.LibraGrad(network, fill_sinks=f, sign="signed")(X[:1], 0) for f in (False, True)
    )
    assert brightest_cell(raw) == 10
    with torch.no_grad():
        cells = (network.embed(X[:1]) @ network.head.weight[0]).view(1, 1, 8, 8) / 64
    cells[0, 0, 1, 2] = (cells[0, 0, :3, 1:4].sum() - cells[0, 0, 1, 2]) / 8
    assert relative_error(filled, F.interpolate(cells, SIDE, mode="bilinear") / 64) < 1e-5


@pytest.mark.parametrize("sink", [False, True])
def test_a_token_whose_norm_is_high_for_what_it_shows_is_kept(sink):
    network, x = awake(lambda: Tokens(sink)), X[:1].clone()
    x[..., 40:48, 16:24] *= 30
    assert brightest_cell(gs.LibraGrad(network, sign="signed")(x, 0)) == 5 * 8 + 2


def test_views_are_moved_back_before_they_are_averaged():
    network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = images(2, 3, 24, 40)
    single = gs.LibraGrad(network, layer="", sign="signed")(x, 0)
    # This network treats every pixel alike, so all views must agree, up to the borders.
    torch.testing.assert_close(
        gs.LibraGrad(network, layer="", views=8, sign="signed")(x, 0), single
    )


def test_the_second_view_is_shifted_by_half_a_patch():
    vit = awake(FAMILIES["timm vit"])
    one, two = (gs.LibraGrad(vit, views=views, sign="signed") for views in (1, 2))
    shifted = F.pad(X, (8, 0, 8, 0), mode="reflect")[..., :SIDE, :SIDE]
    own, found = one(X, 3), two(X, 3)
    expected = (own[..., :-16, :-16] + one(shifted, 3)[..., 8:-8, 8:-8]) / 2
    torch.testing.assert_close(found[..., :-16, :-16], expected)
    torch.testing.assert_close(found[..., -8:], own[..., -8:])  # The shift moved this out of view.


def test_a_map_takes_the_passes_that_it_states():
    network = Counted(awake(FAMILIES["timm vit"]))
    for explainer in (gs.LibraGrad(network), gs.LibraGrad(network, views=3), gs.DeepLift(network)):
        explainer(X, 1)  # The first call also surveys the network.
        network.forwards = network.backwards = 0
        explainer(X, 1)
        assert network.forwards + network.backwards == len(X) * explainer.passes(X.shape[2:])


@pytest.mark.parametrize("last", [nn.Softmax(-1), nn.LogSoftmax(-1), nn.Sigmoid()])
def test_a_final_activation_neither_empties_the_map_nor_opens_a_gap(last):
    result = gs.LibraGrad(nn.Sequential(awake(FAMILIES["timm vit"]), last)).explain(X)
    assert result.maps.flatten(1).any(1).all()
    assert max(remarks.details["completeness_gap"] for remarks in result.remarks) < 1e-3


def test_a_single_logit_gives_opposite_maps_for_its_two_classes():
    explainer = gs.LibraGrad(tiny_cnn(classes=1, activation=nn.GELU))
    torch.testing.assert_close(explainer(X, 0), -explainer(X, 1))


def test_a_network_without_a_grid_is_explained_at_its_input_with_a_warning():
    network, weights = linear(3, 4, 4)
    x = images(1, 3, 4, 4)
    with pytest.warns(gs.ExplanationWarning, match="the map is from the input"):
        found = gs.LibraGrad(network, sign="signed")(x, 2)
    torch.testing.assert_close(found, (x * weights[2]).sum(1, keepdim=True))


class Wrapped(nn.Module):
    def __init__(self, vit, run):
        super().__init__()
        self.vit, self.run = vit, run

    def forward(self, x):
        return self.vit.forward_head(self.run(self.vit.forward_features, x))


@pytest.mark.parametrize(
    "run",
    [lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: torch.no_grad()(f)(x)],
    ids=["checkpointed", "frozen"],
)
def test_training_aids_change_nothing(run):
    vit = awake(FAMILIES["timm vit"])
    torch.testing.assert_close(gs.LibraGrad(Wrapped(vit, run))(X, 3), gs.LibraGrad(vit)(X, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", ["timm vit", "timm efficientnet"])
def test_an_exported_program_gets_the_same_rules_even_when_decomposed(family):
    network = awake(FAMILIES[family])
    whole = torch.export.export(network, (X,))
    for program in (whole, whole.run_decompositions()):
        exported = ExportedNetwork(program, graphs.plain(program), chunk=len(X))
        for method, settings in ((gs.LibraGrad, {"layer": ""}), (gs.DeepLift, {})):
            found, expected = (method(n, **settings).explain(X, 3) for n in (exported, network))
            assert relative_error(found.maps, expected.maps) < 1e-4
            assert found.remarks[0].warnings == []


@pytest.mark.parametrize("method", [gs.LibraGrad, gs.GradCAM])
def test_a_prediction_on_another_thread_meanwhile_changes_nothing(method):
    vit, other = awake(FAMILIES["timm vit"]), images(2, 3, SIDE, SIDE, seed=1)

    def after_another_thread(features, x):
        thread = threading.Thread(target=vit, args=[other])
        thread.start()
        thread.join()
        return features(x)

    found = method(Wrapped(vit, after_another_thread), sign="signed")(X, 3)
    torch.testing.assert_close(found, method(vit, sign="signed")(X, 3))


def test_an_image_that_gives_nan_leaves_the_gaps_of_its_batch_alone():
    inputs = torch.cat([X[:1], torch.full_like(X[:1], torch.nan)])
    good, _ = gs.LibraGrad(tiny_cnn(activation=nn.GELU)).explain(inputs, 0).remarks
    assert good.details["completeness_gap"] < 1e-3


@pytest.mark.parametrize("method", [gs.LibraGrad, gs.DeepLift])
def test_an_accelerated_network_gives_the_plain_ones_maps(method):
    network = awake(FAMILIES["timm resnet"])
    fast = planned(network, FUSED, X)
    assert relative_error(method(fast)(X, 3), method(network)(X, 3)) < 1e-4


@pytest.mark.parametrize("method", [gs.LibraGrad, gs.DeepLift])
def test_torchscript_is_refused(method):
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(tiny_cnn(activation=nn.GELU))
    with pytest.raises(gs.NotApplicableError, match="TorchScript"):
        method(scripted)(X)


@pytest.mark.parametrize("method", [gs.LibraGrad, gs.DeepLift])
def test_the_adversarial_search_does_not_take_it_for_the_plain_gradient(method):
    search = gs.Robustness(4, SOFTMAX, search="adversarial", num_perturbations=1)
    (score,) = search.measure(method(tiny_cnn(activation=nn.GELU), sign="signed"), X[:1, :, :8, :8])
    assert "cannot be searched" in score.reason
