"""What every explainer shares. A new method implements `attribute` and `passes`."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from gradsight.explain.axes import at_size
from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch, check_images
from gradsight.explain.backend.further import beside
from gradsight.explain.backend.probes import Probe
from gradsight.explain.backend.runner import Runner
from gradsight.explain.backend.variants import Variant
from gradsight.explain.errors import ExplanationWarning, SettingError
from gradsight.explain.methods.further import InputAttribution, input_slopes, occluded
from gradsight.explain.registry import Registry
from gradsight.explain.screen.findings import ScreenFinding, findings_for
from gradsight.explain.settings import Configurable
from gradsight.explain.targets import Target, targets_for, weights_for

_T = TypeVar("_T")
Sign = Literal["absolute", "positive", "signed"]
Activation = Callable[[Tensor], Tensor]
SIGNS: tuple[Sign, ...] = ("absolute", "positive", "signed")
ALL_ZERO = "the map is all zero, so it explains nothing"


@dataclass
class Remarks:
    """What a method reports about one image, beside the map."""

    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """Maps for N images, with the logits, attributions and remarks that belong to them."""

    maps: Tensor  #: (N, 1, H, W), not normalised.
    attributions: Tensor | None  #: (N, C, H, W) and signed, where the method has them.
    logits: Tensor  #: (N, K).
    weights: Tensor  #: (N, K): the weighting of the logits that was explained.
    sign: Sign
    remarks: list[Remarks]
    #: By name, each further input's signed attribution, with a row for each image.
    inputs: dict[str, Tensor] = field(default_factory=dict)

    def with_room_for(self, count: int, device: torch.device) -> "Explanation":
        """An empty explanation of `count` images like these, to be filled by `add`."""
        room: dict[str, Any] = {
            name: tensor.new_empty((count, *tensor.shape[1:]), device=device)
            for name, tensor in self._tensors().items()
        }
        inputs = {
            name: values.new_empty((count, *values.shape[1:]), device=device)
            for name, values in self.inputs.items()
        }
        return replace(self, **room, remarks=[], inputs=inputs)

    def add(self, part: "Explanation") -> None:
        """Copy in the next batch's results.

        Keeping each batch's own tensors instead would fragment the heap, and memory would grow.
        """
        rows = slice(len(self.remarks), len(self.remarks) + len(part.remarks))
        for name, tensor in self._tensors().items():
            tensor[rows] = getattr(part, name)
        for name, values in self.inputs.items():
            values[rows] = part.inputs[name]
        self.remarks.extend(part.remarks)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(eq=False)
class Explainer(Configurable, ABC):
    """Makes (N, 1, H, W) maps when called on images, and leaves the network as it was.

    For volumes and clips, each (H, W) here and in the benchmarks stands for (D, H, W).

    `sign` says how signed channels become one map: `absolute` is the largest magnitude, `signed`
    the sum, and `positive` the sum where it is above zero. The default is the method's own, except
    for one class against another and for a single logit, where only a signed map tells the two
    classes apart, and `signed` replaces a default of `positive` for a regression.

    A method of your own is a subclass with these members. Only the first two are required.

    - `attribute` gives the signed values, and `passes` their cost, on which a server's limits and a
      run's chunk sizes rest. Raise `NotApplicableError` for a network that the method does not
      suit.
    - `remarks` gives each image's details and warnings, which reach answers, rows and reports.
    - `probe` names the `Probe` that `attribute` will use, such as `AT_INPUT`, so that one forward
      pass serves the prediction too.
    - `per_channel` is false if `attribute` gives one channel, on a grid of any size.
    - `default_sign` and `signs` are its own sign and those that it allows. `paper` is its source.
    - A field that is made by `setting` is a parameter that users may set.
    - A field named `seed` gets the request's seed, and one named `activation_fn` the model's
      softmax or sigmoid.
    """

    network: nn.Module = field(repr=False)
    _: KW_ONLY
    sign: Sign | None = None

    paper: ClassVar[str] = ""
    signs: ClassVar[tuple[Sign, ...]] = SIGNS
    uses_gradients: ClassVar[bool] = True
    default_sign: ClassVar[Sign] = "absolute"
    per_channel = True
    # Whether a value's sign says what brightening the pixel would do to the score, and not whether
    # the pixel's content supports the class.
    is_slope = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sign not in (None, *self.signs):
            raise SettingError(
                f"sign must be {' or '.join(self.signs)} for this method, not {self.sign!r}"
            )
        self.runner = Runner.of(self.network)

    @abstractmethod
    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        """Signed (N, C, H, W) values for the score `(weights * logits).sum(1)`.

        A method that is not `per_channel` gives one channel, on a grid of any size.
        """

    @abstractmethod
    def passes(self, size: Sequence[int]) -> int:
        """The cost of one map of this (H, W) or (D, H, W). A forward or backward pass counts 1."""

    def attribute_each(self, batch: Batch, variants: Sequence[Variant]) -> list[Tensor]:
        """`attribute` for each variant. Unless it `shares_with_copies`, all are on its network."""
        return [self.attribute(batch, variant.weights) for variant in variants]

    def attribute_inputs(self, batch: Batch, weights: Tensor) -> dict[str, InputAttribution]:
        """Each further input's attribution: its gradient, times its value unless `is_slope`.

        One that has no gradient, such as an index, gets the score's fall when it is set to zero.
        """
        further, found = batch.runner.further, dict[str, InputAttribution]()
        for name, slopes in input_slopes(batch, weights).items():
            if self.is_slope:
                found[name] = InputAttribution("gradient", slopes)
            else:
                products = slopes * beside(further[name], batch.inputs)
                found[name] = InputAttribution("input_x_gradient", products)
        return found | occluded(batch, weights, further.keys() - found.keys(), nn.Identity())

    def on(self, runner: Runner) -> Self:
        """This explainer on a runner with one image's further inputs. Any other leaves it as is."""
        if not runner.further:
            return self
        bound = copy.copy(self)
        bound.network, bound.runner = runner.network, runner
        return bound

    def in_parts(
        self, images: Tensor, further: Mapping[str, Any] | None, work: Callable[[Self, range], _T]
    ) -> tuple[list[str], Iterator[_T]]:
        """Give the `caveats`, and `work` on each batch. With `further`, each image runs alone."""
        if further is None:
            caveats = self.caveats(images)
            if self.runner.further and self.runner.further is self.runner.whole.further:
                names = ", ".join(self.runner.further)
                caveats.append(f"every image has the default {names}; give further= for their own")
            return caveats, self.runner.in_chunks(len(images), images, partial(work, self))
        each = [self.on(runner) for runner in self.runner.for_each(further, len(images))]
        parts = (work(own, range(row, row + 1)) for row, own in enumerate(each))
        return each[0].caveats(images), parts

    @property
    def shares_with_copies(self) -> bool:
        """Whether `attribute_each` also takes variants on randomised copies, and saves passes."""
        return False

    def probe(self, batch: Batch) -> Probe | None:
        """The probe that `attribute` will use on `batch`, so the logits can come from that pass."""
        return None

    def check(self, batch: Batch) -> None:
        """Raise if the method does not apply to this network. It costs about one gradient."""
        self.passes(batch.inputs.shape[2:])
        if probe := self.probe(batch):
            self.attribute(batch, weights_for([Target()] * len(batch), batch.logits(probe)))

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        """Details and warnings for each image, given what `attribute` returned."""
        return [Remarks() for _ in range(len(batch))]

    def is_misled_by(self, finding: ScreenFinding) -> bool:
        """Whether something that the screen found about the network affects this method's maps."""
        return self.uses_gradients or finding.kind not in ("cut", "no_grad")

    def caveats(self, inputs: Tensor) -> list[str]:
        """Warnings for every map of this network. The first call for a network screens it."""
        self.runner.notice_changes()
        whole, first = self.runner.whole, self.runner.place(inputs[:1])
        screen = partial(findings_for, whole.original, first)
        # A plan's copy of the network never changes, so it need not be looked over again.
        findings = whole.remember("findings", screen) if whole.has_plan(first) else screen()
        # The scale is left to the service, which screens on photos. A tensor may be anything.
        return [f.message for f in findings if f.kind != "scale" and self.is_misled_by(f)]

    def __call__(
        self,
        inputs: Tensor,
        targets: Any = None,
        *,
        versus: Any = None,
        weights: Any = None,
        further: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """The maps of `explain`, with its warnings raised as `ExplanationWarning`.

        Targets of shape (N, L) give (N, L, H, W), from one forward pass.
        """
        columns = [targets]
        if _is_table(targets):
            columns = list(torch.as_tensor(targets).T)
        explanations = self._explain(inputs, columns, versus, weights, further, channels=False)
        messages = (w for each in explanations for entry in each.remarks for w in entry.warnings)
        for message in dict.fromkeys(messages):
            warnings.warn(message, ExplanationWarning, stacklevel=2)
        return torch.cat([explanation.maps for explanation in explanations], dim=1)

    def explain(
        self,
        inputs: Tensor,
        targets: Any = None,
        *,
        versus: Any = None,
        weights: Any = None,
        further: Mapping[str, Any] | None = None,
    ) -> Explanation:
        """Explain `targets` (by default the predictions), minus `versus`, or else `weights`.

        Each is given once or once an image. `weights` has a number for each class, or maps class
        indices to numbers. `further` has the other arguments of `forward` by name, each with a
        row for each image, and the result's `inputs` has their attribution.
        """
        return self._explain(inputs, [targets], versus, weights, further, channels=True)[0]

    def explain_batch(self, batch: Batch, targets: Sequence[Target], sign: Sign) -> Explanation:
        """Explain images that fit in one pass, sharing what has been run on them already."""
        logits = batch.logits(self.probe(batch))
        weights = weights_for(targets, logits)
        with rounding.allowed_in_maps():
            values = self.attribute(batch, weights)
        maps = self.to_maps(values, sign, batch)
        remarks = self.remarks(batch, weights, values)
        for entry, fault in zip(remarks, map_faults(maps), strict=True):
            if fault:
                entry.warnings.append(fault)
        inputs = {}
        if further := batch.runner.further:
            found = self.attribute_inputs(batch, weights)
            inputs = {name: found[name].values for name in further}
            for entry in remarks:
                entry.details["inputs_method"] = {name: found[name].method for name in further}
        return Explanation(
            maps, values if self.per_channel else None, logits, weights, sign, remarks, inputs
        )

    def maps(self, batch: Batch, weights: Tensor, sign: Sign) -> Tensor:
        """The maps alone, with no pass spent on remarks."""
        return self.to_maps(self.attribute(batch, weights), sign, batch)

    def sign_for(self, targets: Sequence[Target], logits: Tensor) -> Sign:
        # Of a number that may be an answer by being low, the positive part alone would mislead.
        one_sided = self.default_sign == "positive" and self.runner.traits.low_is_an_answer
        needs_sign = one_sided or two_sided(targets, logits)
        return self.sign or (
            "signed" if needs_sign and "signed" in self.signs else self.default_sign
        )

    def to_maps(self, values: Tensor, sign: Sign, batch: Batch) -> Tensor:
        if sign == "absolute":
            maps = values.abs().amax(1, keepdim=True)
        else:
            maps = values.sum(1, keepdim=True)
        return at_size(maps.relu() if sign == "positive" else maps, batch.inputs.shape[2:])

    def _explain(
        self,
        inputs: Tensor,
        columns: Sequence[Any],
        versus: Any,
        weights: Any,
        further: Mapping[str, Any] | None,
        *,
        channels: bool,
    ) -> list[Explanation]:
        check_images(inputs)
        wanted = [targets_for(len(inputs), column, versus, weights) for column in columns]

        def explain_rows(own: Explainer, rows: range) -> list[Explanation]:
            part = slice(rows.start, rows.stop)
            batch = Batch(own.runner, inputs[part])
            logits = batch.logits(own.probe(batch))
            return [own.explain_batch(batch, t[part], own.sign_for(t, logits)) for t in wanted]

        results: list[Explanation] = []
        caveats, batches = self.in_parts(inputs, further, explain_rows)
        for parts in batches:
            if not results:
                kept = parts if channels else [replace(part, attributions=None) for part in parts]
                results = [part.with_room_for(len(inputs), inputs.device) for part in kept]
            for result, part in zip(results, parts, strict=True):
                for entry in part.remarks:
                    entry.warnings[:0] = caveats
                result.add(part)
        return results


METHODS: Registry[Explainer] = Registry("method")


def two_sided(targets: Sequence[Target], logits: Tensor) -> bool:
    """Whether one class is set against another, as the two of a single logit always are."""
    single_logit = logits.shape[1] == 2 and torch.equal(logits[:, 0], -logits[:, 1])
    return single_logit or any(target.contrastive for target in targets)


def map_faults(maps: Tensor) -> list[str | None]:
    """For each map, the reason why it is unusable (all zero or not finite), or None."""
    return [_fault(peak) for peak in maps.flatten(1).abs().amax(1).tolist()]


def _fault(peak: float) -> str | None:
    if peak == 0:
        return ALL_ZERO
    return None if math.isfinite(peak) else "the map is not finite"


def _is_table(targets: Any) -> bool:
    if isinstance(targets, list | tuple):
        return bool(targets) and isinstance(targets[0], list | tuple)
    return getattr(targets, "ndim", 0) == 2
