"""The screen: at most ten passes, once for each network, and what they found.

It does not test the gradient of a network that is random or depends on its batch. Derivatives such
as `compute_gradients` are never screened, and differentiate exactly what the network returns.
"""

import logging
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import graph_of
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.changes import structure_of
from gradsight.explain.screen.differences import missing_share, seeded
from gradsight.explain.screen.outputs import feeds_a_layer, is_linear, may_be_scores, output_kind
from gradsight.explain.screen.watcher import SWITCHES, Cut, Watcher
from gradsight.explain.state import evaluating, recording

logger = logging.getLogger("gradsight")

Kind = Literal["output", "layout", "scale", "random", "batch", "no_grad", "cut"]

_LEAST_MISSING = 0.02
# Pictures of another kind, or a mean and std applied twice, change the scale by up to about 10.
_MOST_SCALE = 25
_CUTS: dict[Cut, str] = {
    "no_grad": "no_grad() at {}",
    "inference_mode": "inference_mode() at {}",
    "detach": "detach(), .data or a Python number at {}",
    "rounding": "rounding at {}",
    "custom": "a custom backward at {}",
    "hook": "register_hook() at {}",
}


@dataclass(frozen=True)
class ScreenFinding:
    """A way in which a network breaks what the methods assume. The message names the cure."""

    kind: Kind
    message: str


@dataclass(frozen=True)
class _Screened:
    structure: Hashable
    purpose: Hashable
    findings: tuple[ScreenFinding, ...]


_SCREENED: weakref.WeakKeyDictionary[nn.Module, _Screened] = weakref.WeakKeyDictionary()


def findings_for(network: nn.Module, inputs: Tensor) -> tuple[ScreenFinding, ...]:
    """What is known about `network`. The first time, it is screened on the first of `inputs`."""
    if (findings := recall(network)) is None:
        image = inputs[:1].detach()
        if not (image.isfinite().all() and image.min() < image.max()):
            image = _noise(image)
        others = (
            image.flip(-1, -2) + image.std(correction=0) * _noise(image) / 2,
            -image.roll(1, -1) / 2,
        )
        findings = screen(network, torch.cat([image, *others]))
        remember(network, findings)
    return findings


def recall(network: nn.Module, purpose: Hashable = None) -> tuple[ScreenFinding, ...] | None:
    """The findings that were remembered, for this `purpose` if one is given."""
    known = _SCREENED.get(network)
    if known is None or known.structure != structure_of(network):
        return None
    return known.findings if purpose in (None, known.purpose) else None


def remember(
    network: nn.Module, findings: Sequence[ScreenFinding], purpose: Hashable = None
) -> None:
    """Keep findings for as long as `network` lives and its layers and their settings stay."""
    _SCREENED[network] = _Screened(structure_of(network), purpose, tuple(findings))


def screen(network: nn.Module, images: Tensor) -> tuple[ScreenFinding, ...]:
    """Observe `network` on three different images. If it raises, the findings so far stand."""
    findings: list[ScreenFinding] = []
    try:
        with recording():
            findings.extend(_observe(network, images.detach().clone()))
    # A network may refuse a batch of two, or float64. The caller's own pass reports a real fault.
    except Exception as error:
        logger.info("The screen of %s stopped early: %s", type(network).__name__, error)
    return tuple(findings)


def _observe(network: nn.Module, images: Tensor) -> Iterator[ScreenFinding]:
    if images.shape[-1] in (1, 3) and min(images.shape[1], images.shape[-2]) > 4:
        axes = "D, H, W" if is_volume(images) else "H, W"
        yield ScreenFinding(
            "layout",
            f"The inputs seem to be (N, {axes}, C), but maps need (N, C, {axes}). Permute them, "
            "and explain Model(network, channels_last=True).network.",
        )
    # The image comes last in each pair, because a recurrent layer that runs over the batch by
    # mistake leaves the first row alone.
    pair, other_pair = images[[1, 0]].requires_grad_(), images[[2, 0]].requires_grad_()
    watcher = Watcher(pair)
    output = _run(network, pair, watcher)
    rows = logits_of(output).reshape(2, -1)
    first, unseen = rows[1].detach(), _has_unseen_backward(network, rows)
    if _starts_with_features(output):
        yield _FEATURES_FIRST
    elif (kind := output_kind(rows)) != "logits" and not getattr(network, "returns_logits", False):
        yield _not_logits(certain=kind != "squashed", logarithmic=kind.startswith("log"))
    del output, rows  # They hold the whole pass in memory.
    if watcher.scale and not 1 / _MOST_SCALE < watcher.scale < _MOST_SCALE:
        yield _wrong_scale(watcher.scale)
    # The six passes that are left after the next pair serve only one of these three tests.
    second = _last_row(network, other_pair, seed=1)
    if _differ(first, second):
        # With the first pass's draws, a batch-dependent network still repeats the second answer.
        random = _differ(second, _last_row(network, other_pair))
        yield _random(watcher.draw) if random else _BATCH_DEPENDENT
    elif watcher.cuts or unseen:
        yield from _gradient_findings(network, images[:1], watcher.cuts)
    elif watcher.draw:
        # A draw such as a random flip often leaves the answer as it was.
        answers = (_last_row(network, images[:1], seed) for seed in range(2, 8))
        first_answer = next(answers)
        if any(_differ(first_answer, answer) for answer in answers):
            yield _random(watcher.draw)


def _run(
    network: nn.Module,
    images: Tensor,
    mode: AbstractContextManager[object] | None = None,
    seed: int = 0,
) -> object:
    with evaluating(network), custom_derivatives(network), seeded(images, seed):
        own = images.clone()
        with mode or nullcontext():
            return network(own)


def _last_row(network: nn.Module, images: Tensor, seed: int = 0) -> Tensor:
    return logits_of(_run(network, images, seed=seed)).detach().reshape(len(images), -1)[-1]


def _starts_with_features(output: object) -> bool:
    """Whether a tuple's first item, which the methods explain, is features beside the scores."""
    if not isinstance(output, tuple | list) or hasattr(output, "logits"):
        return False
    first = logits_of(output)
    others = [part for part in output[1:] if isinstance(part, Tensor) and part.ndim == 2]
    if first.ndim != 2 or not (scores := [part for part in others if is_linear(part)]):
        return False
    return feeds_a_layer(first, scores) or not may_be_scores(first)


def _has_unseen_backward(network: nn.Module, output: Tensor) -> bool:
    """Whether the gradient may be changed in a way that leaves no call for a `Watcher` to see."""
    return any(isinstance(node, BackwardCFunction) for node in graph_of([output])) or any(
        layer._backward_hooks or isinstance(layer, torch.jit.ScriptModule)
        for layer in network.modules()
    )


def _gradient_findings(
    network: nn.Module, image: Tensor, cuts: dict[Cut, str]
) -> Iterator[ScreenFinding]:
    try:
        share = missing_share(network, image)
    # Code that leaves torch, for OpenCV or another runtime, often refuses float64.
    except Exception:
        if not cuts:
            raise
        share = None
    if share is None or share > _LEAST_MISSING:
        yield _cut(cuts, share)


def _differ(first: Tensor, second: Tensor) -> bool:
    """Both are the same row of equally shaped batches, so they should even round alike."""
    tolerance = max(1e-5, 4 * torch.finfo(first.dtype).eps)
    return bool((first - second).abs().max() > tolerance * first.abs().max())


def _wrong_scale(ratio: float) -> ScreenFinding:
    size = f"{ratio:.0f} times larger" if ratio > 1 else f"{1 / ratio:.0f} times smaller"
    return ScreenFinding(
        "scale",
        f"The inputs are about {size} than those on which the network's first batch norm was "
        "trained. Check mean and std under [input]: they apply to values from 0 to 1, so a network "
        "that takes 0 to 255 needs mean = 0 and std = 0.00392.",
    )


def _not_logits(*, certain: bool, logarithmic: bool) -> ScreenFinding:
    what = "log-probabilities" if logarithmic else "probabilities"
    return ScreenFinding(
        "output",
        f"The network {'returns' if certain else 'seems to return'} {what}, and the maps are of "
        "those, so they fade where it is sure. Return the logits, or explain "
        "Model(network, input=...).network, which does.",
    )


def _random(draw: str | None) -> ScreenFinding:
    cause = f"it draws random numbers ({draw})" if draw else "it is random or keeps state"
    return ScreenFinding(
        "random",
        f"The network gives one image different answers in eval mode, because {cause}. Each map "
        "is of one draw. Make that depend on self.training, as in "
        "F.dropout(x, p, training=self.training).",
    )


_BATCH_DEPENDENT = ScreenFinding(
    "batch",
    "The network's answer for an image depends on the other images in its batch, so maps depend "
    "on how images are batched. Look for a batch norm with no running statistics, or for a mean, "
    "softmax or attention over dimension 0.",
)


_FEATURES_FIRST = ScreenFinding(
    "output",
    "The maps are of the first item that the network returns, which seems to be features and not "
    "class scores. Return the logits first, or explain Model(network, input=...).network, which "
    "finds them.",
)


def _cut(cuts: dict[Cut, str], share: float | None) -> ScreenFinding:
    """`share` is how much is missing, or None if that could not be measured."""
    causes = " and ".join(_CUTS[cut].format(line) for cut, line in cuts.items())
    causes = causes or "its custom backward, backward hooks or TorchScript"
    extent = "most or all" if share and share > 0.9 else "part"
    misses = "may miss" if share is None else "misses"
    return ScreenFinding(
        "no_grad" if cuts and cuts.keys() <= {*SWITCHES} else "cut",
        f"The network's gradient {misses} {extent} of how its output depends on the image, and so "
        f"do maps made from it. Look at {causes}, or use occlusion or rise, which need no "
        "gradient.",
    )


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
