"""Kernel SHAP, LIME, XRAI and Score-CAM, against their peers and against closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captum import attr
from captum._utils.models.model import Model as CaptumModel
from PIL import Image
from saliency import core as pair
from torch import nn
from torch.testing import assert_close

from gradsight import explain as gs
from gradsight.app.samples import SAMPLES
from gradsight.explain.backend.runner import Rounded
from gradsight.explain.methods.superpixels import superpixels
from support import relative_error
from support.networks import SOFTMAX, Function, images, seeded, tiny_cnn

X = images(2, 3, 24, 24)
SIX = torch.arange(6).reshape(2, 3).repeat_interleave(12, 0).repeat_interleave(8, 1)


def photo(height, width):
    picture = Image.open(SAMPLES["cat"]).resize((width, height))
    return (torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255 - 0.45) / 0.22


def by_segment(maps, labels):
    return torch.stack([maps[0, 0][labels == each][0] for each in labels.unique()])


def linear_network(seed):
    weights = torch.randn(3, 24, 24, generator=torch.Generator().manual_seed(seed))
    return weights, Function(
        lambda x: torch.stack([(x * weights).sum((1, 2, 3)), x[:, 0, 0, 0]], 1)
    )


class Ridge(CaptumModel):
    """What Captum takes from scikit-learn, as one least-squares problem with a free intercept."""

    def __init__(self, alpha):
        self.alpha = alpha

    def fit(self, batches):
        shown, scores, weights = (torch.cat(part).double() for part in zip(*batches, strict=True))
        count, root = shown.shape[1], weights.sqrt()
        rows = root[:, None] * F.pad(shown, (0, 1), value=1)
        rows = torch.cat([rows, math.sqrt(self.alpha) * torch.eye(count, count + 1)])
        wanted = F.pad(root * scores, (0, count))
        self.found = torch.linalg.lstsq(rows, wanted[:, None]).solution[:-1].T.float()

    def representation(self):
        return self.found

    def __call__(self, x):
        raise NotImplementedError


def shared_with(peer, ours, image):
    """Our map, and the peer's from the same segments and the same sets of them."""
    drawn, draw = [], ours.draw
    ours.draw = lambda *args: drawn.append(draw(*args)) or drawn[-1]
    found = ours(image, 1)

    def replay(*_, **__):
        yield from drawn[0].long().split(1)

    peer.perturb_func = replay
    labels = superpixels(image[0], ours.segments).unique(return_inverse=True)[1]
    options = {"n_samples": len(drawn[0]), "perturbations_per_eval": 50}
    return found, peer.attribute(image, target=1, feature_mask=labels[None, None], **options)[:, :1]


def test_kernel_shap_is_captums_on_the_same_samples():
    network = tiny_cnn()
    peer = attr.KernelShap(nn.Sequential(network, SOFTMAX))
    peer.interpretable_model = Ridge(0)
    ours = gs.KernelShap(network, SOFTMAX, segments=20, samples=200)
    assert relative_error(*shared_with(peer, ours, photo(48, 64))) < 2e-3


def test_lime_is_captums_on_the_same_samples_and_kernel():
    def nearness(image, copy, shown, **_):
        distance = 1 - F.cosine_similarity(shown.float(), torch.ones(shown.shape))
        return torch.exp(-(distance**2) / 0.25**2).sqrt()

    network = tiny_cnn()
    peer = attr.Lime(nn.Sequential(network, SOFTMAX), Ridge(1), nearness)
    ours = gs.Lime(network, SOFTMAX, segments=20, samples=200)
    assert relative_error(*shared_with(peer, ours, photo(48, 64))) < 2e-3


def shapley_values(network, image, labels):
    """By the definition: the mean over all orders of what each segment adds to those before it."""
    count = int(labels.max()) + 1
    sets = list(itertools.product([0, 1], repeat=count))
    with torch.no_grad():
        scores = SOFTMAX(network(image * torch.tensor(sets)[:, labels][:, None]))[:, 1]
    worth = dict(zip(sets, scores.tolist(), strict=True))
    values = torch.zeros(count, dtype=torch.float64)
    for order in itertools.permutations(range(count)):
        shown = [0] * count
        for segment in order:
            before, shown[segment] = worth[tuple(shown)], 1
            values[segment] += worth[tuple(shown)] - before
    return (values / math.factorial(count)).float()


def test_kernel_shap_is_exact_once_the_samples_cover_every_set():
    maps = gs.KernelShap(tiny_cnn(), SOFTMAX, segments=SIX)(X[:1], 1)
    assert relative_error(by_segment(maps, SIX), shapley_values(tiny_cnn(), X[:1], SIX)) < 1e-3


def test_drawn_sets_lead_to_the_shapley_values():
    """Three of 16 segments win only together, so each is worth a third and the rest nothing."""
    labels = torch.arange(16).reshape(4, 4)
    together = Function(lambda x: x[:, 0, 0, :3].prod(1, keepdim=True).expand(-1, 2))
    method = gs.KernelShap(together, nn.Identity(), segments=labels, samples=8000)
    method.perturbation_per_eval = 64
    expected = (labels < 3) / 3
    assert_close(method(torch.ones(1, 1, 4, 4), 0)[0, 0], expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_kernel_shap_sums_to_the_rise_from_a_blank_image(seed):
    network, labels = (
        tiny_cnn(),
        torch.randint(9 + seed, (24, 24), generator=torch.manual_seed(seed)),
    )
    maps = gs.KernelShap(network, SOFTMAX, segments=labels, samples=61, seed=seed)(X[:1], 1)
    whole, blank = SOFTMAX(network(torch.cat([X[:1], 0 * X[:1]])))[:, 1].tolist()
    assert float(by_segment(maps, labels).sum()) == pytest.approx(whole - blank, abs=1e-6)


@pytest.mark.parametrize(("method", "settings"), [(gs.KernelShap, {}), (gs.Lime, {"ridge": 0})])
def test_on_a_linear_network_a_segment_gets_its_own_terms(method, settings):
    weights, network = linear_network(0)
    labels = 7 * torch.arange(24).expand(24, 24) - 3  # The numbers need not run from 0.
    maps = method(network, nn.Identity(), segments=labels, samples=100, **settings)(X[:1], 0)
    assert relative_error(by_segment(maps, labels), (weights * X[0]).sum((0, 1))) < 1e-4


@pytest.mark.parametrize("method", [gs.KernelShap, gs.Lime])
def test_too_few_samples_are_reported(method):
    (remarks,) = method(tiny_cnn(), SOFTMAX, segments=SIX, samples=8).explain(X[:1]).remarks
    assert remarks.details == {"segments": 6}
    assert "use at least 24" in remarks.warnings[0]


def test_segments_of_another_size_are_refused():
    with pytest.raises(gs.SettingError, match=r"in shape \(24, 24\)"):
        gs.Lime(tiny_cnn(), SOFTMAX, segments=SIX[:5])(X)


@pytest.mark.parametrize("method", [gs.KernelShap, gs.Lime])
@pytest.mark.parametrize("image", [torch.ones(1, 1, 9, 7), images(1, 1, 1, 30), images(1, 3, 2, 2)])
def test_flat_gray_and_tiny_images(method, image):
    network = Function(lambda x: torch.stack([x.mean((1, 2, 3)), x.amax((1, 2, 3))], 1))
    maps = method(network, SOFTMAX, samples=40).explain(image, 0).maps
    assert maps.shape == (1, 1, *image.shape[2:])
    assert maps.isfinite().all()


def test_superpixels_follow_an_objects_edge():
    y, x = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    disc = (y - 30) ** 2 + (x - 35) ** 2 < 17**2
    labels = superpixels(disc * torch.tensor([1.0, -1.0, 0.5])[:, None, None], 30)
    shares = torch.stack([disc[labels == each].float().mean() for each in labels.unique()])
    assert ((shares < 0.2) | (shares > 0.8)).all()


@pytest.mark.slow
def test_xrai_is_the_authors_on_the_same_gradients():
    image, network = photo(72, 96), tiny_cnn()
    found = gs.XRAI(network, steps=8).explain(image, 1)
    from_each_end = (
        attr.IntegratedGradients(network).attribute(image, float(level), 1, n_steps=8)
        for level in (image.min(), image.max())
    )
    channels = (sum(from_each_end) / 2).detach()
    assert relative_error(found.attributions, channels.float()) < 1e-3
    pixels, values = (each[0].permute(1, 2, 0).numpy() for each in (image, found.attributions))
    expected = pair.XRAI().GetMask(pixels, None, base_attribution=values)
    assert relative_error(found.maps[0, 0], torch.from_numpy(expected).float().relu()) < 1e-4


def test_xrais_signed_map_sums_to_the_change_from_its_baselines():
    weights, network = linear_network(1)
    method = gs.XRAI(network, steps=1, sign="signed")
    maps = method(X[:1], 0)
    change = (weights * (X[0] - (X[0].min() + X[0].max()) / 2)).sum()
    assert float(maps.sum()) == pytest.approx(float(change), rel=1e-4)
    assert_close(method(X[:1], 0, versus=1), -method(X[:1], 1, versus=0))


def convolutions():
    with seeded():
        return nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 12, 4, 4), nn.ReLU()),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(12, 3),
        )


def test_scorecam_is_the_papers_algorithm():
    network = convolutions().requires_grad_(False)
    network[0][0].bias[[4, 7]] = -100  # Dead channels, which have no range to scale by.
    network[3].weight *= 30
    features = network[0](X[:1])[0]
    scores = []
    for channel in features:
        unit = (channel - channel.min()) / (channel.max() - channel.min() + 1e-12)
        mask = F.interpolate(unit[None, None], (24, 24), mode="bilinear")
        scores.append(network(X[:1] * mask)[0, 2] - network(0 * X[:1])[0, 2])
    coarse = torch.einsum("k,khw->hw", torch.stack(scores).softmax(0), features)
    expected = F.interpolate(coarse[None, None], (24, 24), mode="bilinear")
    assert_close(gs.ScoreCAM(network, "0")(X[:1], 2), expected)


def halves(logits):
    """Channel 0 is evidence for the first class, and channel 1 for the second."""
    head = nn.Linear(2, logits, bias=False).requires_grad_(False)
    head.weight.copy_(torch.eye(2) if logits == 2 else torch.tensor([[-1.0, 1.0]]))
    image = torch.zeros(1, 2, 8, 8)
    image[0, 0, :, :4] = image[0, 1, :, 4:] = 1
    return nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), image


@pytest.mark.parametrize(("logits", "versus"), [(2, 1), (1, None)])
def test_scorecam_marks_the_other_classs_evidence_as_against(logits, versus):
    network, image = halves(logits)
    found = gs.ScoreCAM(network, "0")(image, 0, versus=versus)
    assert_close(found[0, 0].sign(), image[0, 0] - image[0, 1])


def test_scorecam_is_negated_by_swapping_the_classes():
    method = gs.ScoreCAM(convolutions(), "0")
    assert_close(method(X, 0, versus=2), -method(X, 2, versus=0))


def test_a_map_of_one_region_says_that_it_is_flat():
    network = convolutions()
    for method in (
        gs.Lime(network, SOFTMAX, segments=2, samples=16),
        gs.XRAI(network, steps=2, dilation=64),
    ):
        with pytest.warns(gs.ExplanationWarning, match="the map is flat"):
            assert len(method(X[:1]).unique()) == 1


def test_a_segment_for_every_pixel_is_refused_before_it_fills_the_memory():
    method = gs.KernelShap(convolutions(), SOFTMAX, segments=torch.arange(224**2).view(224, 224))
    with pytest.raises(gs.SettingError, match="50,176 different values"):
        method(images(1, 3, 224, 224))


def test_checking_scorecam_takes_one_pass_and_learns_its_cost():
    method = gs.ScoreCAM(convolutions())
    method.check(gs.Batch(method.runner, X[:1]))
    assert method.passes((24, 24)) == 13


class Noisy(gs.Runner):
    """Has a rounded form, whose logits are up to half a percent off."""

    def rounded(self, like):
        def off(x):
            logits = self.network(x)
            return logits * (1 + 0.005 * torch.sin(1e4 * logits))

        return Rounded(gs.Runner(Function(off)), X)


def plain_and_rounded(method):
    plain = method(X[:1], 1)
    method.runner = Noisy(method.network)
    return plain, method(X[:1], 1)


def test_rounding_leaves_the_sum_of_shapley_values_exact():
    labels = torch.arange(24).expand(24, 24)
    network = tiny_cnn()
    plain, rounded = plain_and_rounded(
        gs.KernelShap(network, nn.Identity(), segments=labels, samples=100)
    )
    assert not torch.equal(plain, rounded)
    assert float(rounded.sum()) == pytest.approx(float(plain.sum()), rel=1e-4)


def test_exact_shapley_values_are_never_rounded():
    assert torch.equal(*plain_and_rounded(gs.KernelShap(tiny_cnn(), SOFTMAX, segments=SIX)))


def test_scorecam_scores_its_heaviest_channels_again_without_rounding():
    network = convolutions().requires_grad_(False)
    network[3].weight *= 300
    plain, rounded = plain_and_rounded(gs.ScoreCAM(network, "0"))
    assert 0 < relative_error(rounded, plain) < 0.01
