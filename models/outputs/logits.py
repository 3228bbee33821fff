"""Make a classifier map any batch of (N, C, H, W) images to a plain (N, K) tensor of logits."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.screen.outputs import is_ranking
from gradsight.explain.state import recording
from gradsight.models.errors import ModelError
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.outputs.final_activation import find_inverse
from gradsight.models.outputs.parts import OTHER_TASKS, choose_part, is_rows, parts_of
from gradsight.models.outputs.trial import NetworkOptions, Reading, TrialPass, first_trial
from gradsight.models.parts import Activation
from gradsight.models.remarks import Remark


class Logits(Wrapper):
    """A classifier that is called and read by a `Reading`."""

    def __init__(self, network: nn.Module, reading: Reading, *, declared: bool = False) -> None:
        super().__init__(network)
        self.reading = reading
        self.returns_logits = declared  # The screen takes this on trust.

    def forward(self, images: Tensor) -> Tensor:
        return self.reading.logits(self.wrapped, images, lambda t: t.reshape(images.shape[0], -1))


@dataclass(frozen=True)
class DryRun:
    """The result of `dry_run`. `network` is the given one, wrapped in `Logits` if it needs that."""

    network: nn.Module
    outputs: int
    activation: Activation | None  #: The one that the network ends in.
    notes: list[Remark]


def dry_run(network: nn.Module, spec: InputSpec, stated: NetworkOptions) -> DryRun:
    """Run two images and then one, since a stray `squeeze()` shows only in a batch of one."""
    pair, notes = first_trial(network, spec, stated.channels_last)
    name, choice_notes = choose_part(pair.output, 2, stated.output, stated.labels)
    scores = parts_of(pair.output)[name]
    single = TrialPass.run(network, spec, pair.reading, 1).output
    alone = parts_of(single).get(name)
    if not is_rows(scores, 2) or alone is None or scores.numel() != 2 * alone.numel():
        raise ModelError(
            f"The network gave {scores.dtype} of shape {tuple(scores.shape)} for 2 images. "
            f"A classifier returns a row of logits for each image. {OTHER_TASKS}"
        )
    if is_ranking(scores):
        raise ModelError(
            "The network returns its best scores in order, so a column is no one class. Return the "
            "scores of all classes, without topk or sort."
        )
    with recording():
        rows = scores.reshape(2, -1)
        inverse, inverse_notes = find_inverse(rows, pair.calls, stated.returns, stated.activation)
    notes += [*choice_notes, *inverse_notes]
    if not inverse.logits(rows.detach(), pair.calls).isfinite().all():
        notes.append(
            Remark.warning(
                "The logits for a trial image are not finite: the weights may be damaged."
            )
        )
    reading = replace(pair.reading, part=name, inverse=inverse)
    declared = stated.returns is not None
    if reading != Reading() or declared or not scores.ndim == alone.ndim == 2:
        network = Logits(network, reading, declared=declared)
    return DryRun(network, rows.shape[1], inverse.activation, notes)
