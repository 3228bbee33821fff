"""What may be asked of a comparison."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from gradsight.app.options.analyses import MOST_RECORD_BYTES, Names, ParamsByName, TargetOptions
from gradsight.app.options.fields import REPEATED, File, option


def _as_pairs(value: Any) -> Any:
    """Write a mapping as its NAME=VALUE texts, which is how every way in can carry it."""
    if isinstance(value, Mapping):
        return [f"{name}={least}" for name, least in value.items()]
    return value


class ComparisonQuestions(TargetOptions, total=False):
    methods: Annotated[
        Names, option(("auto",), "The methods' names. The first one's maps are compared.")
    ]
    benchmarks: Annotated[
        Sequence[str], option(("robustness",), "The benchmarks' names, or `none`.")
    ]
    params: ParamsByName
    against_params: Annotated[
        Mapping[str, dict[str, Any]] | None,
        option(None, "The old model's `params`, if they differ, as a layer's name may."),
    ]
    against_reference: Annotated[
        Any, File(), option(None, "The old model's `reference`, if that is a vector.")
    ]
    findings: Annotated[
        Any,
        File(MOST_RECORD_BYTES),
        option(None, "A discovery.json or a whatif.json, whose findings are tried on both models."),
    ]
    forbid: Annotated[
        Sequence[str],
        REPEATED,
        option((), "A finding's id. The gate passes only if it is shown to be gone."),
    ]
    min: Annotated[
        Sequence[str] | Mapping[str, float],
        BeforeValidator(_as_pairs),
        REPEATED,
        option(
            (),
            "NAME=VALUE that the new model has to reach. NAME is accuracy, accuracy:CLASS, a "
            "benchmark or BENCHMARK:METHOD.",
        ),
    ]
    gate: Annotated[
        bool, option(False, "A failed gate fails the command, as it does with `forbid` or `min`.")
    ]
    discover: Annotated[
        bool, option(False, "Also search the new model for findings that the old one lacks.")
    ]


class CompareOptions(ComparisonQuestions, total=False):
    against: Annotated[str | None, option(None, "The old model, by the name that it is served as.")]
