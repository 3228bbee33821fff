"""`require`: the methods that have to pass an audit."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradsight.app.analyses.audit.record import UNUSED, AuditRecord
from gradsight.app.analyses.gate import GateResult
from gradsight.app.errors import UserError
from gradsight.app.settings import comma_separated
from gradsight.explain.benchmarks.verdicts import MAX_UNUSABLE
from gradsight.explain.methods.auto import AUTO


def required_methods(require: str | Sequence[str] | None) -> list[str]:
    if require is None:
        return []
    groups = [
        comma_separated(each) for each in ([require] if isinstance(require, str) else require)
    ]
    if not (groups and all(groups)):  # An unset shell variable must not open the gate.
        raise UserError("--require names no method; name one, or leave it out.")
    return [name for group in groups for name in group]


def naming_auto(required: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Have the default methods list `auto`'s pick under that name, if `auto` is required."""
    params = options.get("params") or {}
    if AUTO in required and options.get("methods") is None and isinstance(params, dict):
        return {**options, "params": {AUTO: {}} | params}
    return dict(options)


def decide(required: Sequence[str], record: AuditRecord) -> GateResult:
    """A pass on the few images that could be measured is not enough."""
    reasons = [
        f"{name} is required, but its verdict is {record.verdicts[name].verdict}"
        for name in required
        if record.verdicts[name].verdict != "pass"
    ]
    taken = [image for image in record.images if image.excluded != UNUSED]
    # An image that is excluded although it has a prediction is a copy of another.
    failed = [image for image in taken if image.excluded and image.predicted is None]
    if len(failed) > MAX_UNUSABLE * len(taken):
        reasons.append(
            f"--require needs {1 - MAX_UNUSABLE:.0%} of the images measured, but {len(failed):,} "
            f"of {len(taken):,} failed, such as {failed[0].name}: {failed[0].excluded}"
        )
    return GateResult(passed=not reasons, reasons=reasons or [f"{', '.join(required)} passed."])
