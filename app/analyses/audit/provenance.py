"""What an audit measured, in enough detail to run it again."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from gradsight.app.analyses.audit.record import PlanRecord
from gradsight.app.analyses.scorer import USABLE, Scorer
from gradsight.app.analyses.subjects import open_settings
from gradsight.app.options.analyses import TRUTH
from gradsight.explain import BENCHMARKS, METHODS
from gradsight.explain.methods.controls import CONTROLS


def plan_record(scorer: Scorer, options: Mapping[str, Any]) -> PlanRecord:
    methods = {name: each for name, each in scorer.explainers.items() if name not in CONTROLS}
    benchmarks = {name: each for name, each in scorer.benchmarks.items() if name != USABLE}
    params = open_settings(METHODS, methods) | open_settings(BENCHMARKS, benchmarks)
    target = options["target"]
    if target is not None and target != TRUTH:
        target = f"index:{scorer.served.labels.resolve(target)}"
    return PlanRecord(
        methods=list(methods),
        benchmarks=list(benchmarks),
        params=to_jsonable_python(params, fallback=lambda value: f"<{type(value).__name__}>"),
        target=target,
        sign=options["sign"],
        seed=options["seed"],
        quick=options["quick"],
        box=options["box"],
        detection=options["detection"],
        reference=options["reference"],
        text=options["text"],
    )
