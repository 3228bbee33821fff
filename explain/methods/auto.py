"""The method and the layer that suit a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import Probe
from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.survey import survey
from gradsight.explain.methods.base import METHODS, Explainer, Remarks, Sign
from gradsight.explain.methods.choice import MOST_PASSES, Choice, choose
from gradsight.explain.screen.findings import ScreenFinding
from gradsight.explain.settings import setting
from gradsight.explain.targets import Target

AUTO = "auto"
_ONLY_THE_GRADIENT = (
    "the map is the plain gradient, which auto takes when no layer that it can read has features "
    "on the image's grid and all of the gradient, and it may say little about the class; use "
    "occlusion, or give the method gradient by name"
)


@METHODS.register(AUTO)
@dataclass(eq=False, kw_only=True)
class Auto(Explainer):
    """The method and the layer that suit this network, named in the map's details.

    The choice depends on the network's structure and never on an image. It is made at first use,
    and written into `method` and `method_params`, so that `settings` give the same maps again.

    >>> maps = Auto(network)(images)
    """

    method: Literal["libragrad", "gradcam", "gradient"] | None = setting(
        None, "The method that was picked. Leave it out, unless to repeat an earlier run."
    )
    method_params: dict[str, Any] | None = setting(None, "That method's own parameters.")

    default_sign = "positive"
    per_channel = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.picked: Explainer | None = None
        if self.method is not None:
            self.settle(Choice(self.method, {}))

    def settle(self, choice: Choice) -> Explainer:
        """Become the chosen method. Parameters that the user gave override the choice's."""
        params = choice.params | (self.method_params or {})
        picked = METHODS[choice.method].create(params, network=self.network, sign=self.sign)
        self.picked, self.method, self.method_params = picked, choice.method, picked.settings
        self.per_channel, self.is_slope = picked.per_channel, picked.is_slope
        return picked

    def probe(self, batch: Batch) -> Probe | None:
        return self._for(batch.runner, batch.inputs).probe(batch)

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        return self._for(batch.runner, batch.inputs).attribute(batch, weights)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        remarks = self._for(batch.runner, batch.inputs).remarks(batch, weights, values)
        found = survey(batch.runner, batch.inputs)
        for entry in remarks:
            entry.details = {"method": self.method, "layer": "", **entry.details}
            if entry.details["layer"] and found.early:
                entry.warnings.append(
                    "the network branches early, so the map is from the layers before that and "
                    "may say little about the class; use gradcam with a layer to see one branch"
                )
            elif self.method == "gradient":
                entry.warnings.append(_ONLY_THE_GRADIENT)
        return remarks

    def caveats(self, inputs: Tensor) -> list[str]:
        self._for(self.runner, self.runner.place(inputs[:1]))
        return super().caveats(inputs)

    def is_misled_by(self, finding: ScreenFinding) -> bool:
        return self.picked is None or self.picked.is_misled_by(finding)

    def sign_for(self, targets: Sequence[Target], logits: Tensor) -> Sign:
        sign_for = self.picked.sign_for if self.picked else super().sign_for
        return sign_for(targets, logits)

    def passes(self, size: Sequence[int]) -> int:
        return self.picked.passes(size) if self.picked else MOST_PASSES

    def _for(self, runner: Runner, like: Tensor) -> Explainer:
        return self.picked or self.settle(choose(runner, like))
