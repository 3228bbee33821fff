"""The contests that need the `bench` extra, or only run the network forward.

Methods with hundreds of passes get fewer than their default, and their peers get the same samples.
They run at the precision that the default number would get, since less noise hides less rounding.
"""

import contextlib
import copy
import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest import mock

import matplotlib
import numpy as np
import pytorch_grad_cam
import quantus
import saliency.core
import timm
import torch
import torch.nn.functional as F
import torchcam.methods
from captum import attr
from captum._utils.models.linear_model import SkLearnRidge
from contests import (
    SOFTMAX,
    Contest,
    Contests,
    from_float64,
    from_peer,
    from_plain_score,
    median_error,
    without_tf32,
)
from measuring import Work
from PIL import Image
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor, nn

from gradsight import app, explain
from gradsight.app.samples import SAMPLES
from gradsight.explain.backend import rounding
from gradsight.explain.methods import xrai as xrai_module
from gradsight.explain.methods.superpixels import Surrogate, superpixels
from gradsight.models import Model

DELETION_STEPS = 12  # Quantus needs the values that go in one step to divide the number of pixels.
SAMPLES_A_MAP, SEGMENTS, WINDOW, XRAI_STEPS = 64, 12, 28, 12
MOST_CHANNELS = 128  # Score-CAM reads the last stage that has no more, or else the stem.
WARMING_CALLS = 60  # A `Model` gets its plan once the work has repaid the measuring.


def other_gradcams(contests: Contests) -> Contest:
    image, target, layer = contests.image, contests.target, contests.cam_layer
    hooked, also_hooked = copy.deepcopy(contests.plain), copy.deepcopy(contests.plain)
    grad_cam = pytorch_grad_cam.GradCAM(hooked, [hooked.get_submodule(layer)])
    torch_cam = torchcam.methods.GradCAM(also_hooked, layer)
    others = {
        "pytorch-grad-cam": partial(grad_cam, image, [ClassifierOutputTarget(target)]),
        "torch-cam": lambda: torch_cam(target, also_hooked(image)),
    }
    return replace(contests.gradcam(), peers=others)


def photo_to_overlay(contests: Contests, model: Model) -> Contest:
    """`explain` with its defaults, against a script that predicts, calls Captum and draws."""
    path, network = SAMPLES["cat"], contests.plain
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    def script() -> Image.Image:
        photo = Image.open(path).convert("RGB")
        image = transform(photo)[None].to(contests.image)
        with torch.no_grad():
            target = int(network(image).argmax())
        cam = contests.captum_cam(network, image, target)[0, 0].detach().cpu().numpy()
        heat = Image.fromarray(matplotlib.colormaps["inferno"](cam / cam.max(), bytes=True))
        heat = heat.convert("RGB").resize(photo.size, Image.Resampling.BILINEAR)
        return Image.blend(photo, heat, 0.6)

    def ours() -> Tensor:
        found = app.explain(path, model)
        found.overlay.load()
        return torch.from_numpy(found.map)[None]

    image = model.preprocess(Image.open(path))[0][None].to(contests.image).double()
    true = contests.captum_cam(contests.wide, image, int(contests.wide(image).argmax()))
    return Contest(
        "Photo to overlay, once warm",
        ours,
        {"A Captum script": script},
        from_float64(true),
        rounds=11,
        warm_up=lambda: [ours() for _ in range(WARMING_CALLS)],
    )


def deletion(contests: Contests) -> Contest:
    """Quantus batches over images, so both get all of them."""
    images, targets = contests.images, contests.targets
    maps = contests.true_maps[:, None].float()
    benchmark = explain.Faithfulness(contests.classes, SOFTMAX, "DeletionAUC", steps=DELETION_STEPS)
    flipping = quantus.PixelFlipping(images[0].numel() // DELETION_STEPS, disable_warnings=True)
    arrays = (each.cpu().numpy() for each in (images, targets, maps))

    def score(network: nn.Module) -> object:
        return benchmark.evaluate(explain.Gradient(network), images, targets, maps)

    return Contest(
        f"Deletion, {len(images)} maps of {DELETION_STEPS} steps",
        partial(score, contests.fast),
        {"Quantus": without_tf32(partial(flipping, contests.plain, *arrays, device=images.device))},
        from_plain_score(partial(score, contests.plain)),
        rounds=2,
    )


def occlusion(contests: Contests) -> Contest:
    image, target = contests.image, contests.target
    method = explain.Occlusion(contests.fast, SOFTMAX, window=WINDOW)
    attribute = attr.Occlusion(nn.Sequential(contests.plain, SOFTMAX)).attribute
    window = (image.shape[1], WINDOW, WINDOW)
    options = {"target": target, "perturbations_per_eval": contests.peer_batch}
    return Contest(
        f"Occlusion, {method.passes(image.shape[2:]) - 1} windows",
        partial(method, image, target),
        {"Captum": without_tf32(lambda: attribute(image, window, window, **options)[:, :1])},
        from_peer,
        rounds=2,
    )


def rise(contests: Contests) -> Contest:
    """No library has RISE for torch. The peer is the paper's loop, with its masks ready made."""
    image, target = contests.image, contests.target
    method = explain.RISE(contests.fast, SOFTMAX, masks=SAMPLES_A_MAP, sign="signed")
    masks = method.draw_masks(explain.Batch(method.runner, image), 0, range(method.masks))

    @torch.no_grad()
    def loop() -> Tensor:
        parts = masks.split(contests.peer_batch)
        scores = torch.cat([SOFTMAX(contests.plain(image * part))[:, target] for part in parts])
        values = (scores - scores.mean()) @ masks.flatten(1) / len(masks)
        return (values - values.mean())[None]

    return _sampled(contests, f"RISE, {method.masks} masks", method, {"The paper's loop": loop})


def kernel_shap(contests: Contests) -> Contest:
    peer = attr.KernelShap(nn.Sequential(contests.plain, SOFTMAX))
    return _surrogate(contests, "Kernel SHAP", explain.KernelShap, peer)


def lime(contests: Contests) -> Contest:
    def nearness(image: Tensor, copy: Tensor, shown: Tensor, **_: object) -> Tensor:
        distance = 1 - F.cosine_similarity(shown.float(), torch.ones_like(shown.float()))
        return torch.exp(-((distance / 0.25) ** 2) / 2)

    peer = attr.Lime(nn.Sequential(contests.plain, SOFTMAX), SkLearnRidge(alpha=1), nearness)
    return _surrogate(contests, "LIME", explain.Lime, peer)


def xrai(contests: Contests) -> Contest:
    """The peer sums its gradients by another rule, so for the error it is given ours."""
    image, target = contests.image, contests.target
    method, peer = explain.XRAI(contests.fast, steps=XRAI_STEPS), saliency.core.XRAI()
    pixels = _channels_last(image)[0]
    options = saliency.core.XRAIParameters(steps=XRAI_STEPS)

    def gradients(points: np.ndarray, **_: object) -> dict[str, np.ndarray]:
        inputs = torch.from_numpy(points).permute(0, 3, 1, 2).to(image).contiguous()
        found = attr.Saliency(contests.plain).attribute(inputs.requires_grad_(), target, abs=False)
        return {saliency.core.INPUT_OUTPUT_GRADIENTS: _channels_last(found)}

    def ours() -> explain.Explanation:
        xrai_module._regions.cache_clear()  # The peer segments the image each time too.
        return method.explain(image, target)

    def error(found: explain.Explanation, _: object) -> str:
        values = peer.GetMask(pixels, None, base_attribution=_channels_last(found.attributions)[0])
        return f"{from_peer(found.maps, torch.from_numpy(values).relu()[None])}, on our gradients"

    run = partial(peer.GetMask, batch_size=contests.peer_batch, extra_parameters=options)
    return Contest(
        f"XRAI, twice {XRAI_STEPS} steps",
        ours,
        {"PAIR's saliency": without_tf32(partial(run, pixels, gradients))},
        error,
        rounds=1,
    )


def scorecam(contests: Contests) -> Contest:
    image, target = contests.image, contests.target
    layer, channels = _last_narrow_layer(contests.plain, image)
    hooked, also_hooked = copy.deepcopy(contests.plain), copy.deepcopy(contests.plain)
    torch_cam = torchcam.methods.ScoreCAM(hooked, layer, contests.peer_batch)
    grad_cam = pytorch_grad_cam.ScoreCAM(also_hooked, [also_hooked.get_submodule(layer)])
    grad_cam.batch_size = contests.peer_batch

    @torch.no_grad()
    def by_torch_cam() -> Tensor:
        hooked(image)
        (coarse,) = torch_cam(target, normalized=False)
        return F.interpolate(coarse[None], image.shape[2:], mode="bilinear")

    def by_grad_cam() -> object:
        with contextlib.redirect_stderr(io.StringIO()):  # It always draws a progress bar.
            return grad_cam(image, [ClassifierOutputTarget(target)])

    return Contest(
        f"Score-CAM, {channels} channels",
        partial(explain.ScoreCAM(contests.fast, layer), image, target),
        {"torch-cam": without_tf32(by_torch_cam), "pytorch-grad-cam": without_tf32(by_grad_cam)},
        from_peer,
        rounds=2,
    )


def _surrogate(contests: Contests, name: str, kind: type[Surrogate], peer: attr.Lime) -> Contest:
    image, target = contests.image, contests.target
    method = kind(contests.fast, SOFTMAX, segments=SEGMENTS, samples=SAMPLES_A_MAP)
    batch = explain.Batch(method.runner, image)

    def replay(*_: object, num_interp_features: int, **__: object) -> object:
        shown = method.draw(num_interp_features, batch.generator(0, method.seed, "superpixels"))
        yield from shown.long().to(image.device).split(1)

    def captum() -> Tensor:
        labels = superpixels(image[0], SEGMENTS).to(image.device)[None, None] - 1
        options = {"n_samples": method.samples, "perturbations_per_eval": contests.peer_batch}
        return peer.attribute(image, target=target, feature_mask=labels, **options)[:, :1]

    peer.perturb_func = replay
    return _sampled(contests, f"{name}, {method.samples} samples", method, {"Captum": captum})


def _sampled(
    contests: Contests, work: str, method: explain.Explainer, peers: dict[str, Work]
) -> Contest:
    """A draw with another seed warms our side up, and shows the method's own noise."""

    def ours(method: explain.Explainer) -> Tensor:
        with _rounding_as_by_default(method):
            return method(contests.image, contests.target)

    another_draw = ours(replace(method, seed=1))

    def error(found: Tensor, peers_map: Tensor) -> str:
        noise = median_error(another_draw, found)
        return f"{from_peer(found, peers_map)}; draws differ by {noise:.0%}"

    return Contest(
        work,
        partial(ours, method),
        {name: without_tf32(peer) for name, peer in peers.items()},
        error,
        rounds=2,
        warm_up=lambda: None,
    )


def _rounding_as_by_default(method: explain.Explainer) -> contextlib.AbstractContextManager[object]:
    usual, choose = type(method)(method.network, SOFTMAX), rounding.for_random_masks
    if isinstance(usual, Surrogate):
        counts = {"draws": usual.samples // usual.copies_a_draw, "parts": usual.segments}
    else:
        counts = {"draws": usual.masks, "parts": usual.cells**2}
    return mock.patch.object(
        rounding, "for_random_masks", lambda *args, **_: choose(*args, **counts)
    )


def _last_narrow_layer(network: nn.Module, image: Tensor) -> tuple[str, int]:
    found: list[tuple[str, int]] = []

    def note(name: str) -> Callable[..., None]:
        return lambda layer, inputs, output: found.append((name, output.shape[1]))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, layer in network.named_children():
            hooks.enter_context(layer.register_forward_hook(note(name)))
        network(image)
    return [each for each in found if each[1] <= MOST_CHANNELS][-1]


def _channels_last(images: Tensor) -> np.ndarray:
    return images.detach().permute(0, 2, 3, 1).cpu().numpy()
