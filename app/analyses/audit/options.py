"""What an audit measures, when the user leaves it open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import AuditOptions
from gradsight.app.service.served import ServedModel
from gradsight.explain import BENCHMARKS, NotApplicableError, setting
from gradsight.explain.benchmarks.verdicts import MIN_LEAD
from gradsight.explain.methods.auto import AUTO
from gradsight.explain.registry import Registration
from gradsight.explain.settings import Configurable

RANDOMISATION, GAIN = "randomisation", "relevance_gain"
VERDICTS = "verdicts"  #: The entry of `params` that sets the gates' limits.

#: The usual methods of each family, as far as two cores can audit them in a quarter of an hour.
#: The method that `auto` picks joins them.
DEFAULT_METHODS = (
    "gradient",
    "input_x_gradient",
    "integrated_gradients",
    "guided_backprop",
    "gradcam",
)
DEFAULT_BENCHMARKS = ("robustness", "class_sensitivity")

# Methods keep their own defaults, so that a verdict is about the maps that users get. Benchmarks
# take fewer samples than usual, since an audit averages over images. Robustness also gets a smaller
# radius: at its usual 0.2, most draws change the prediction and have to be drawn again.
_CHEAPER_SETTINGS: dict[str, dict[str, Any]] = {
    GAIN: {"steps": 8},
    "robustness": {"radius": 0.02, "num_perturbations": 1},
}
_FEWEST_STAGES = 4
#: The steps that integrated gradients takes on the randomised copies, unless an image needs all.
FIRST_STEPS = 8


@dataclass
class GateLimits(Configurable):
    min_lead: float = setting(MIN_LEAD, "The least lead over each control.", low=0, high=1)

    @staticmethod
    def of(params: Mapping[str, Any]) -> "GateLimits":
        return Registration(VERDICTS, GateLimits, "", {}).create(params.get(VERDICTS))


def with_defaults(
    served: ServedModel, options: AuditOptions, items: Sequence[Item]
) -> tuple[AuditOptions, list[str]]:
    """Options with both lists filled in, and a warning for each default method that is left out."""
    methods, warnings = options["methods"], []
    if methods is None:
        refusals = _refusals(served, options)
        methods = [name for name in DEFAULT_METHODS if name not in refusals]
        methods, options = _with_auto(served, methods, options)
        warnings = [f"{name} was left out: {reason}" for name, reason in refusals.items()]
    beside = options["benchmarks"]
    if options["quick"]:
        beside = _nothing_beside(beside or ())
    elif beside is None:
        beside = list(DEFAULT_BENCHMARKS)
        if any(item.has_objects for item in items):
            beside.append("localization")
        beside = [n for n in beside if served.true_classes or not BENCHMARKS[n].cls.needs_classes]
    benchmarks = list(dict.fromkeys([RANDOMISATION, GAIN, *beside]))
    cheaper = {
        name: {**settings, **options["params"].get(name, {})}
        for name, settings in _CHEAPER_SETTINGS.items()
        if name in benchmarks
    }
    _check_stages(options["params"].get(RANDOMISATION, {}))
    chosen: AuditOptions = {
        "methods": methods,
        "benchmarks": benchmarks,
        "params": {**options["params"], **cheaper},
    }
    return options | chosen, warnings


def _nothing_beside(benchmarks: Sequence[str]) -> list[str]:
    if others := [name for name in benchmarks if name not in (RANDOMISATION, GAIN)]:
        raise UserError(
            f"A quick audit measures only what decides a verdict; leave out {', '.join(others)}, "
            "or run a full audit."
        )
    return []


def _with_auto(
    served: ServedModel, methods: list[str], options: AuditOptions
) -> tuple[list[str], AuditOptions]:
    """Add the method that `auto` picks. It keeps the name `auto` if `params` has that entry."""
    if AUTO in options["params"]:
        return [AUTO, *methods], options
    choice = served.choice()
    if choice.method in methods:
        return methods, options
    params = {
        **options["params"],
        choice.method: {**choice.params, **options["params"].get(choice.method, {})},
    }
    return [choice.method, *methods], options | {"params": params}


def _refusals(served: ServedModel, options: AuditOptions) -> dict[str, str]:
    refusals = {}
    for name in DEFAULT_METHODS:
        try:
            served.check(served.explainer(name, options["params"].get(name), None, 0))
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
