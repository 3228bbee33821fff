"""DeepLIFT."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradsight.explain.accelerate.ruled import network_for_rules
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.base import METHODS, Explainer, Remarks
from gradsight.explain.methods.baselines import ABOUT_BASELINE, Baseline, baselines_for
from gradsight.explain.methods.completeness import gaps, refuse_torchscript, remarks_on
from gradsight.explain.rules.rescale import RescaleRules
from gradsight.explain.settings import setting


@METHODS.register("deeplift")
@dataclass(eq=False, kw_only=True)
class DeepLift(Explainer):
    """Each pixel's share of the score's change from a baseline image, in one backward pass.

    `(x - b) · m`, where m is the gradient with each activation's slope replaced by `Δy / Δx`. The
    values sum to `score(x) - score(b)`; `completeness_gap` is the share of that by which they miss.

    A product's factor is multiplied by the other's mean over image and baseline, and a softmax gets
    its exact secant. In max pooling, a rise goes to the image's winner and a fall to the
    baseline's. The values equal Captum's where those are complete, except where a flat baseline
    ties in a pool. They are also complete where an activation is a function or is used twice.

    >>> maps = DeepLift(network, baseline="blur")(images)
    """

    baseline: Baseline = setting("zero", ABOUT_BASELINE)
    seed: int = 0

    paper = "Shrikumar et al. 2017, arXiv:1704.02685"
    default_sign = "signed"

    def probe(self, batch: Batch) -> "FromBaselines":
        return batch.shared(
            self, lambda: FromBaselines(baselines_for(self.baseline, batch, self.seed))
        )

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        probe = self.probe(batch)
        return (batch.inputs - probe.baselines) * batch.gradient(weights, probe)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        probe = self.probe(batch)
        changes = (weights * probe.logit_changes).sum(1)
        misses = values.flatten(1).sum(1) - changes
        return [remarks_on(gap, probe.unruled) for gap in gaps(misses, changes, values)]

    def passes(self, size: Sequence[int]) -> int:
        return 3


@dataclass(eq=False)
class FromBaselines:
    """One batch's probe for DeepLIFT's multipliers. Recording fills in its last two fields."""

    baselines: Tensor
    logit_changes: Tensor = field(init=False)
    unruled: list[str] = field(init=False, default_factory=list)

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        refuse_torchscript(runner.original)
        rules = RescaleRules()
        with network_for_rules(runner, inputs) as network:
            starts = runner.columns(rules.record(network, self.baselines).logits, len(inputs))
            tape = rules.record(network, inputs)
        recording = Recording.of(runner, tape, len(inputs), tape.gradient)
        self.logit_changes, self.unruled = recording.logits - starts, rules.unruled
        return recording
