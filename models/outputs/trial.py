"""A trial run on noise, which finds out how a network has to be called."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Self, get_args

import torch
from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.screen.differences import seeded
from gradsight.explain.screen.watcher import SWITCHES, Watcher
from gradsight.explain.state import evaluating, recording
from gradsight.models.errors import ModelError, as_model_error, reason
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.outputs.final_activation import ActivationCalls, InverseActivation
from gradsight.models.outputs.parts import parts_of
from gradsight.models.parts import Activation, Returns, TaskName
from gradsight.models.remarks import Remark


@dataclass(frozen=True)
class NetworkOptions:
    """What the user says about a network's two ends. The rest is observed."""

    input: InputSpec
    labels: Labels | None = None
    output: str | int | None = None
    returns: Returns | None = None
    channels_last: bool | None = None
    activation: Activation | None = None
    task: TaskName | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.returns not in (None, *get_args(Returns)):
            choices = ", ".join(get_args(Returns))
            raise ModelError(f"The key returns is {self.returns!r}. Make it one of {choices}.")


@dataclass(frozen=True)
class Reading:
    """How to call a network, and how to get logits from what it returns."""

    channels_last: bool = False
    through_no_grad: bool = False
    pixels: bool = False  #: Whether the logits are of each pixel.
    part: str = ""
    axes: int = 0  #: How many that part has, unless a `squeeze()` takes the batch's from one image.
    inverse: InverseActivation = field(default_factory=InverseActivation)

    def call(self, network: nn.Module, images: Tensor) -> object:
        if self.channels_last:
            images = images.movedim(1, -1).contiguous()
        if not self.through_no_grad:
            return network(images)
        with ThroughNoGrad():
            return network(images)

    def read(self, network: nn.Module, images: Tensor) -> Tensor:
        """The chosen part of the output, before anything is undone."""
        values = parts_of(self.call(network, images))[self.part]
        return values[None] if values.ndim < self.axes else values

    def logits(
        self, network: nn.Module, images: Tensor, shaped: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """That part as `shaped` lays it out, with the classes second, before any activation."""
        recorded = ActivationCalls(pixels=self.pixels)
        with nullcontext() if self.inverse.call is None else recorded:
            output = self.read(network, images)
        return self.inverse.logits(shaped(output), recorded)


class Logits(Wrapper):
    """A classifier that is called and read by a `Reading`."""

    def __init__(self, network: nn.Module, reading: Reading, *, declared: bool = False) -> None:
        super().__init__(network)
        self.reading = reading
        self.returns_logits = declared  # The screen takes this on trust.

    def forward(self, images: Tensor) -> Tensor:
        return self.reading.logits(self.wrapped, images, lambda t: t.reshape(images.shape[0], -1))


@dataclass(frozen=True)
class TrialPass:
    reading: Reading
    output: object
    calls: ActivationCalls
    watcher: Watcher

    @classmethod
    def run(cls, network: nn.Module, spec: InputSpec, reading: Reading, count: int) -> Self:
        weight = any_weight(network)
        shape = (count, spec.channels, *spec.trial_size)
        fed = (count, *spec.trial_size, spec.channels) if reading.channels_last else shape
        with (
            evaluating(network),
            recording(),
            seeded(weight),
            as_model_error(
                f"The network cannot take images of shape {fed}",
                "Give the size and channels that it was trained with (a manifest's [input]), "
                "and let it take any batch size. The size of a volume or a clip is three numbers.",
            ),
        ):
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
            images = noise.to(weight, copy=True)
            with Watcher(noise) as watcher, ActivationCalls(pixels=reading.pixels) as calls:
                return cls(reading, reading.call(network, images), calls, watcher)


def first_trial(
    network: nn.Module, stated: NetworkOptions, *, count: int = 2, pixels: bool = False
) -> tuple[TrialPass, list[Remark]]:
    """A trial on `count` images, called in the way that suits the network."""
    spec, reading = stated.input, Reading(bool(stated.channels_last), pixels=pixels)
    try:
        return _recorded_trial(network, spec, reading, count)
    except ModelError as refusal:
        if stated.channels_last is None:
            with suppress(ModelError):
                permuted = replace(reading, channels_last=True)
                trial, notes = _recorded_trial(network, spec, permuted, count)
                note = "The network takes images as (N, H, W, C), so it is given them that way."
                return trial, [Remark.note(note), *notes]
        if refusal.__cause__ and _runs_unrecorded(network, spec, reading, count):
            raise ModelError(
                "The network runs under no_grad(), but not while its gradient is recorded "
                f"({reason(refusal.__cause__)}). Change that line of its code; or, if its weights "
                "were made in inference mode, make them outside it."
            ) from refusal.__cause__
        raise


def _recorded_trial(
    network: nn.Module, spec: InputSpec, reading: Reading, count: int
) -> tuple[TrialPass, list[Remark]]:
    """A trial that is recorded through any block that switches autograd off."""
    through = replace(reading, through_no_grad=True)
    try:
        trial = TrialPass.run(network, spec, reading, count)
    except ModelError:
        # What an inference_mode() block returns cannot go into a recorded layer.
        with suppress(ModelError):
            return TrialPass.run(network, spec, through, count), [_ignored("inference_mode()")]
        raise
    if blocks := [f"{cut}() at {at}" for cut, at in trial.watcher.cuts.items() if cut in SWITCHES]:
        # The block may hold what autograd refuses to record. The screen then warns of the cut.
        with suppress(ModelError):
            return TrialPass.run(network, spec, through, count), [*map(_ignored, blocks)]
    return trial, []


def _ignored(block: str) -> Remark:
    return Remark.note(f"The network's {block} is ignored, so gradients are whole.")


def _runs_unrecorded(network: nn.Module, spec: InputSpec, reading: Reading, count: int) -> bool:
    weight = any_weight(network)
    with suppress(Exception), evaluating(network), seeded(weight), torch.no_grad():
        reading.call(network, torch.randn(count, spec.channels, *spec.trial_size).to(weight))
        return True
    return False


def any_weight(network: nn.Module) -> Tensor:
    return next((p for p in network.parameters() if p.is_floating_point()), torch.empty(0))
