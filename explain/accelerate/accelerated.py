"""The module that `accelerate` returns."""

import copy
from typing import Any

from torch import Tensor, nn

from gradsight.explain.accelerate.building import Build
from gradsight.explain.accelerate.calibration import ChosenRecipe
from gradsight.explain.accelerate.planned import PlannedNetwork
from gradsight.explain.accelerate.planned_runner import PlannedRunner
from gradsight.explain.accelerate.plans import Plan
from gradsight.explain.accelerate.source import SourceWatch
from gradsight.explain.backend.runner import RunnerOwner


class Accelerated(RunnerOwner):
    """Maps images to logits by `plan`. It is made by `accelerate`, and is fixed from then on.

    This module lists no layers or parameters. They are in `original`, the plain network on the same
    device, which must not be changed. A deep copy is a plain network that may be changed.

    Once the network that it was made from has changed, as in a training step, it refuses to run.
    """

    original: nn.Module

    def __init__(
        self,
        original: nn.Module,
        build: Build,
        plan: Plan,
        samples: Tensor,
        source: nn.Module | None = None,
        choice: ChosenRecipe | None = None,
    ) -> None:
        super().__init__()
        # Not registered as a child module, because each pass walks the children to set their mode.
        vars(self)["original"] = original
        self.plan = plan
        self.choice = choice  #: What calibration chose, which `accelerate` can take again.
        check = None
        if source is not None and source is not original:
            check = SourceWatch(source, original, samples[:1]).check
        # Nothing here refers back to this module. In a cycle, its CUDA graphs would be destroyed
        # whenever the collector ran, even during another capture.
        self.runner = PlannedRunner(
            PlannedNetwork(original, build, samples),
            samples,
            rounded_recipe=choice.rounded if choice else None,
            check=check,
        )
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        self.runner.notice_changes()
        logits: Tensor = self.runner.network(images)
        return logits

    def extra_repr(self) -> str:
        return f"{type(self.original).__name__}: {self.plan.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self.original, memo)
