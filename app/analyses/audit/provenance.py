"""What an audit measured, in enough detail to run it again."""

from pydantic_core import to_jsonable_python

from gradsight.app.analyses.audit.options import USABLE
from gradsight.app.analyses.audit.record import PlanRecord
from gradsight.app.analyses.scores import TRUTH, Scores, open_settings
from gradsight.explain import BENCHMARKS, METHODS
from gradsight.explain.methods.controls import CONTROLS


def plan_record(analysis: Scores) -> PlanRecord:
    options = analysis.options
    methods = {name: each for name, each in analysis.explainers.items() if name not in CONTROLS}
    benchmarks = {name: each for name, each in analysis.benchmarks.items() if name != USABLE}
    params = open_settings(METHODS, methods) | open_settings(BENCHMARKS, benchmarks)
    target = options["target"]
    if target is not None and target != TRUTH:
        target = f"index:{analysis.served.labels.resolve(target)}"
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
    )
