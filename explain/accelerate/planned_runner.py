"""The runner of a network that has a plan. It picks the form of the network that suits the work."""

from collections.abc import Callable

from torch import Tensor, nn

from gradsight.explain.accelerate import building
from gradsight.explain.accelerate.patches import PatchGraphs
from gradsight.explain.accelerate.planned import PlannedNetwork
from gradsight.explain.accelerate.plans import Recipe
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.further import Further
from gradsight.explain.backend.readout import Quantity
from gradsight.explain.backend.runner import Rounded, Runner
from gradsight.explain.state import exact_step, recording

_ROUNDING_SAMPLES = 4


class PlannedRunner(Runner):
    """`samples` are the pictures on which the plan was checked.

    `rounded_recipe` is the plan's form with a bfloat16 forward pass, if that is faster. `check`
    raises if the network has changed since it was copied.
    """

    network: PlannedNetwork

    def __init__(
        self,
        network: PlannedNetwork,
        samples: Tensor,
        *,
        rounded_recipe: Recipe | None = None,
        check: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(network, network.original)
        self.rounds_recordings = network.build.recipe.forward != "float32"
        self._samples = samples[:_ROUNDING_SAMPLES].clone()
        self._rounded_recipe, self._check = rounded_recipe, check

    def notice_changes(self) -> None:
        if self._check and self.whole.may_change:
            self._check()

    def rounded(self, inputs: Tensor) -> Rounded | None:
        if (recipe := self._rounded_recipe) is None or not self.network.covers(inputs):
            return None

        def build() -> Rounded:
            size = self.batch_size(self._samples)
            with exact_step(), recording():
                built = building.build(recipe, self.original, self._samples, size)
            network = PlannedNetwork(self.original, built, self._samples, rounds_logits=True)
            runner = Runner(network, self.original)
            runner.max_pixels = self.max_pixels
            return Rounded(runner, self._samples)

        return self.remember("rounded", build)

    def logits_near(self, image: Tensor) -> Callable[[Tensor], Tensor]:
        build = self.network.build
        suits = image.is_cpu and self.quantity is None and build.recipe.forward == "float32"
        # A recorded graph would keep the further inputs of the first image.
        if (
            self.further
            or is_volume(image[None])
            or not (suits and self.network.covers(image[None]))
        ):
            return self.logits
        return self.remember("patches", lambda: PatchGraphs(build.network)).near(image, self.logits)

    def has_plan(self, inputs: Tensor) -> bool:
        return self.network.covers(inputs)

    def with_layer(self, name: str, inputs: Tensor) -> nn.Module:
        build = self.network.build
        # A probe calls the optimised copy directly, so it gets neither the engine's casts nor its
        # guard against float16 overflow.
        needs_no_engine = build.recipe.forward == "float32" and build.recipe.backward != "float16"
        usable = needs_no_engine and name not in build.changed_layers
        return build.network if usable and self.network.covers(inputs) else self.original

    def layered_network(self, inputs: Tensor) -> nn.Module | None:
        if not self.network.covers(inputs):
            return self.original
        recipe = self.network.build.recipe
        is_bare = recipe.forward == "float32" and recipe.backward in ("float32", "bfloat16")
        needs_engine = not is_bare or recipe.graphs or recipe.compiled
        return None if needs_engine else self.network.build.network

    def optimised_alike(self, network: nn.Module, inputs: Tensor) -> nn.Module:
        if not self.network.covers(inputs):
            return network
        return building.build(self.network.build.recipe, network, inputs, len(inputs)).network

    def _note_state(self) -> None:
        """`notice_changes` watches the caller's network, and not this copy of it."""

    def _binding(self, further: Further) -> Runner:
        return PlannedRunner(self.network.given(further), self._samples, check=self._check)

    def _reading(self, quantity: Quantity) -> Runner:
        return PlannedRunner(self.network.of(quantity), self._samples, check=self._check)
