"""The gradient methods, by Gradsight and by Captum. `peers.py` has the other work and libraries."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from captum import attr
from captum.metrics import sensitivity_max
from measuring import Work, medians
from torch import Tensor, nn

from gradsight import explain
from gradsight.explain.state import float32_as

SOFTMAX = nn.Softmax(-1)


@dataclass(frozen=True)
class Contest:
    """One piece of work. `error` describes our result, given that and the first peer's."""

    work: str
    ours: Work
    peers: dict[str, Work]
    error: Callable[[object, object], str]
    rounds: int
    warm_up: Work | None = None  #: What runs once before the timing, if not `ours`.


class Contests:
    """Inputs start on the device. The truth is Captum's answer on a float64 copy."""

    def __init__(self, network: nn.Module, fast: explain.Accelerated, images: Tensor) -> None:
        self.fast, self.images = fast, images
        self.plain = copy.deepcopy(network).to(images.device).eval()
        self.wide = copy.deepcopy(self.plain).double()
        logits = fast(images)
        self.targets, self.classes = logits.argmax(1), logits.shape[1]
        self.image, self.target = images[:1], int(self.targets[0])
        self.full = 64 if images.is_cuda else 8

    def __iter__(self) -> Iterator[Contest]:
        yield self.one_at_a_time()
        yield self.batch()
        yield self.robustness()
        yield self.integrated_gradients()
        # On a transformer, the peers need code of one's own to find the grid.
        if not any("Attention" in type(layer).__name__ for layer in self.plain.modules()):
            yield self.gradcam()

    @cached_property
    def true_maps(self) -> Tensor:
        return captum_saliency(self.wide, self.images.double(), self.targets, 1)

    @cached_property
    def peer_batch(self) -> int:
        """The best of three batch sizes for Captum's gradient."""
        sizes = [16, 32, 64] if self.images.is_cuda else [2, 4, 8]

        def one_batch(size: int) -> Tensor:
            rows = torch.arange(size) % len(self.images)
            return captum_saliency(self.plain, self.images[rows], self.targets[rows], size)

        times = medians([partial(one_batch, size) for size in sizes], 2, self.images.device)
        return min(zip(sizes, times, strict=True), key=lambda pair: pair[1] / pair[0])[0]

    @cached_property
    def cam_layer(self) -> str:
        return explain.GradCAM(self.fast).explain(self.image).remarks[0].details["layer"]

    def one_at_a_time(self, network: nn.Module | None = None, work: str = "Gradient") -> Contest:
        gradient = explain.Gradient(network or self.fast)
        pairs = list(zip(self.images.split(1), self.targets.split(1), strict=True))
        captum = partial(captum_saliency, self.plain, self.images, self.targets, 1)
        return Contest(
            f"{work}, {len(pairs)} maps one at a time",
            lambda: torch.cat([gradient(*pair) for pair in pairs]),
            {"Captum": without_tf32(captum)},
            from_float64(self.true_maps),
            rounds=3,
        )

    def bare(self) -> Contest:
        return self.one_at_a_time(copy.deepcopy(self.plain), "Bare `Gradient(network)`")

    def batch(self) -> Contest:
        rows = torch.arange(self.full) % len(self.images)
        images, targets = self.images[rows], self.targets[rows]
        captum = partial(captum_saliency, self.plain, images, targets, self.peer_batch)
        return Contest(
            f"Gradient, {self.full} maps in a batch",
            partial(explain.Gradient(self.fast), images, targets),
            {"Captum": without_tf32(captum)},
            from_float64(self.true_maps[rows]),
            rounds=3,
        )

    def robustness(self) -> Contest:
        robustness = explain.Robustness(self.classes, SOFTMAX, radius=0.02, threshold=None)
        saliency = attr.Saliency(self.plain)

        def captum(inputs: tuple[Tensor], target: int) -> tuple[Tensor]:
            return (saliency.attribute(inputs[0].detach().requires_grad_(), target),)

        def score(network: nn.Module) -> object:
            return robustness.evaluate(explain.Gradient(network), self.image, self.target)

        options = {"target": self.target, "max_examples_per_batch": min(10, self.peer_batch)}
        return Contest(
            "Robustness, 10 perturbations",
            partial(score, self.fast),
            {"Captum": without_tf32(partial(sensitivity_max, captum, (self.image,), **options))},
            from_plain_score(partial(score, self.plain)),
            rounds=3,
        )

    def integrated_gradients(self) -> Contest:
        steps = 50 if self.images.is_cuda else 24
        method = explain.IntegratedGradients(self.fast, steps=steps)
        options = {"target": self.target, "n_steps": steps, "internal_batch_size": self.peer_batch}
        attribute = attr.IntegratedGradients(self.plain).attribute
        return Contest(
            f"Integrated gradients, {steps} steps",
            lambda: method.explain(self.image, self.target).maps,
            {"Captum": without_tf32(lambda: attribute(self.image, **options).sum(1))},
            from_peer,
            rounds=2,
        )

    def smoothgrad(self) -> Contest:
        """The two draw different noise, so the reference is our own on the plain network."""
        tunnel = attr.NoiseTunnel(attr.Saliency(self.plain))
        spread = 0.15 * float(self.image.max() - self.image.min())
        options = {"nt_samples_batch_size": self.peer_batch, "stdevs": spread, "abs": False}
        captum = partial(tunnel.attribute, nt_samples=32, target=self.target, **options)

        def ours(network: nn.Module, seed: int = 0) -> Tensor:
            return explain.SmoothGrad(network, seed=seed)(self.image, self.target)

        another_draw = ours(self.fast, seed=1)

        def error(found: Tensor, _: object) -> str:
            rounding = median_error(ours(self.plain), found)
            noise = median_error(another_draw, found)
            return f"{rounding:.1%} from float32; draws differ by {noise:.0%}"

        return Contest(
            "SmoothGrad, 32 samples",
            partial(ours, self.fast),
            {"Captum": without_tf32(partial(captum, self.image.clone().requires_grad_()))},
            error,
            rounds=2,
            warm_up=lambda: None,
        )

    def gradcam(self) -> Contest:
        return Contest(
            "Grad-CAM",
            partial(explain.GradCAM(self.fast), self.image, self.target),
            {"Captum": partial(self.captum_cam, self.plain, self.image, self.target)},
            from_float64(self.captum_cam(self.wide, self.image.double(), self.target)),
            rounds=11,
        )

    def captum_cam(self, network: nn.Module, image: Tensor, target: int) -> Tensor:
        cam = attr.LayerGradCam(network, network.get_submodule(self.cam_layer))
        coarse = cam.attribute(image, target, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, image.shape[2:], "bilinear")


def captum_saliency(network: nn.Module, images: Tensor, targets: Tensor, batch: int) -> Tensor:
    attribute = attr.Saliency(network).attribute
    parts = zip(images.split(batch), targets.split(batch), strict=True)
    return torch.cat([attribute(x.detach().requires_grad_(), t).amax(1) for x, t in parts])


def without_tf32(work: Work) -> Work:
    """Holds the peer to our error. On a CPU it changes nothing."""
    return float32_as("ieee")(work)


def from_float64(true: Tensor) -> Callable[[Tensor, object], str]:
    return lambda found, _: f"{median_error(true, found):.2%} from float64"


def from_peer(found: Tensor, peers: Tensor) -> str:
    return f"{median_error(peers, found):.2%} from the peer"


def from_plain_score(score: Work) -> Callable[[object, object], str]:
    """For a benchmark whose peer alters other pixels, so that only their passes are alike."""
    return lambda found, _: f"{abs(found - score()).max():.4f} from the float32 score"


def median_error(true: Tensor, found: Tensor) -> float:
    """Give the median over images of the relative L2 distance."""
    true, found = true.detach().flatten(1), found.detach().flatten(1).to(true)
    return float(((found - true).norm(dim=1) / true.norm(dim=1)).quantile(0.5))
