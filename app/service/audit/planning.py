"""What an audit measures, when the user leaves it open."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.service.evaluation import Evaluator, Plan
from gradsight.app.service.saliency import Seed
from gradsight.app.service.served import ServedModel
from gradsight.explain import NotApplicableError
from gradsight.explain.methods.base import Sign

USABLE, RANDOMISATION, GAIN = "usable_map", "randomisation", "relevance_gain"

#: The usual methods of each family, as far as two cores can audit them in a quarter of an hour.
DEFAULT_METHODS = (
    "gradient",
    "input_x_gradient",
    "integrated_gradients",
    "guided_backprop",
    "gradcam",
)
DEFAULT_BENCHMARKS = ("robustness", "class_sensitivity")

# Methods keep their own defaults, so that a verdict is about the maps that users get. Benchmarks
# take fewer samples than alone, since an audit averages over images. At the radius of 0.2 most
# draws change the prediction, and are drawn again.
_THRIFTY: dict[str, dict[str, Any]] = {
    GAIN: {"steps": 8},
    "robustness": {"radius": 0.02, "num_perturbations": 3},
}
_FEWEST_STAGES = 4


class AuditRequest(BaseModel):
    """As `Plan`, but both lists may be left out, and `benchmarks` come on top of the gates'."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    methods: list[str] | None = Field(None, min_length=1)
    benchmarks: list[str] | None = None
    params: dict[str, dict[str, Any]] = {}
    target: str | int | None = None
    sign: Sign | None = None
    seed: Seed = 0


def plan_audit(
    served: ServedModel, request: AuditRequest, items: Sequence[Item]
) -> tuple[Plan, list[str]]:
    """The plan for an `Auditor`, and a warning for each default method that had to be left out."""
    methods, warnings = request.methods, []
    if methods is None:
        refusals = _refusals(served, request)
        methods = [name for name in DEFAULT_METHODS if name not in refusals]
        warnings = [f"{name} was left out: {reason}" for name, reason in refusals.items()]
    beside = request.benchmarks
    if beside is None:
        beside = [*DEFAULT_BENCHMARKS, *["localization"] * any(item.boxes for item in items)]
    benchmarks = list(dict.fromkeys([RANDOMISATION, GAIN, *beside]))
    thrifty = {
        name: settings | request.params.get(name, {})
        for name, settings in _THRIFTY.items()
        if name in benchmarks
    }
    _check_stages(request.params.get(RANDOMISATION, {}))
    chosen = {"methods": methods, "benchmarks": benchmarks, "params": request.params | thrifty}
    return Plan.model_validate(dict(request) | chosen), warnings


def _refusals(served: ServedModel, request: AuditRequest) -> dict[str, str]:
    refusals = {}
    for name in DEFAULT_METHODS:
        plan = Plan.model_validate(
            {"methods": [name], "params": {name: request.params.get(name, {})}}
        )
        try:
            Evaluator(served, plan).check_methods()
        except NotApplicableError as error:
            refusals[name] = str(error)
    return refusals


def _check_stages(settings: Mapping[str, Any]) -> None:
    stages = settings.get("stages")
    if isinstance(stages, int) and stages < _FEWEST_STAGES:
        raise UserError(
            f"An audit needs {_FEWEST_STAGES} or more stages of randomisation, not {stages}: "
            "with fewer, a method that only redraws the image can pass."
        )
