"""`--min NAME=VALUE`: the least that the new model's accuracy or a score may be."""

import math
from collections.abc import Collection, Mapping, Sequence

from gradsight.app.analyses.gate import Check
from gradsight.app.analyses.gate.counts import FEWEST_IMAGES
from gradsight.app.errors import UserError
from gradsight.explain.benchmarks.statistics import estimate, wilson_lower_bound
from gradsight.models.errors import some, suggestion

ACCURACY = "accuracy"


def parse_minimums(given: str | Sequence[str] | Mapping[str, float] | None) -> dict[str, float]:
    """Read each NAME=VALUE, where a value may be a percentage. Of repeats, the highest holds."""
    if isinstance(given, Mapping):
        given = [f"{name}={value}" for name, value in given.items()]
    minimums: dict[str, float] = {}
    for text in [given] if isinstance(given, str) else given or ():
        name, value = _parsed(text)
        minimums[name] = max(value, minimums.get(name, value))
    return minimums


def check_minimums(
    minimums: Collection[str], classes: Collection[str], scores: Sequence[tuple[str, str]]
) -> None:
    """Refuse a name that will not be measured. `scores` has pairs of a method and a benchmark."""
    known = [ACCURACY] if classes else []
    known += dict.fromkeys(benchmark for _, benchmark in scores)
    known += [score_name(method, benchmark) for method, benchmark in scores]
    known += [f"{ACCURACY}:{label}" for label in sorted(classes)]
    for name in minimums:
        if _is_accuracy(name) and not classes:
            raise UserError(f"A minimum for {name} needs a classifier and labelled images.")
        if name in classes and name not in known:
            raise UserError(f"For the accuracy on a class, set min to {ACCURACY}:{name}=VALUE.")
        if name not in known:
            raise UserError(
                f"{name[:100]} is not measured; give min one of {some(known, 8) or 'nothing'}, "
                f"or add a benchmark.{suggestion(name, known)}"
            )


def score_name(method: str, benchmark: str) -> str:
    return f"{benchmark}:{method}"


def minimum_checks(
    minimums: Mapping[str, float], measured: Mapping[str, Sequence[float]]
) -> list[Check]:
    """Check the new model's value for each image. A benchmark's minimum is for every method."""
    checks = []
    for name, least in minimums.items():
        names = [name]
        if name not in measured and not _is_accuracy(name):
            names = [each for each in measured if each.startswith(f"{name}:")] or names
        checks += [_check(each, least, measured.get(each, ())) for each in names]
    return checks


def _is_accuracy(name: str) -> bool:
    return name.partition(":")[0] == ACCURACY


def _parsed(text: str) -> tuple[str, float]:
    name, _, written = (part.strip() for part in text.rpartition("="))
    try:
        value = float(written[:-1]) / 100 if written.endswith("%") else float(written)
    except ValueError:
        value = math.nan
    if not name or not math.isfinite(value):
        raise UserError(f"min takes NAME=VALUE, such as accuracy=0.9, and not {text[:100]!r}.")
    if _is_accuracy(name) and not 0 <= value <= 1:
        raise UserError(f"{name} is a share from 0 to 1, such as 0.9 or 90%, not {written}.")
    return name, value


def _check(name: str, least: float, values: Sequence[float]) -> Check:
    """Compare the mean with its minimum. On a few images, the mean's interval has to reach it."""
    title, found = f"min {name}", estimate(values)
    if found.mean is None:
        return Check.failure(title, f"No image could be measured for the minimum of {name}")
    figures = f"it is {found.mean:.4g} on {found.count:,} images."
    if found.mean < least and not math.isclose(found.mean, least):
        return Check.failure(title, f"The minimum of {least:g} for {name} is missed", figures)
    lowest = found.ci95[0] if found.ci95 else -math.inf
    if _is_accuracy(name):
        lowest = max(wilson_lower_bound(round(sum(values)), found.count), 0)
    if found.count < FEWEST_IMAGES and lowest < least:
        doubt = f"to show that {name} reaches {least:g}"
        return Check.too_few(title, doubt, figures, FEWEST_IMAGES)
    reason = f"The minimum of {least:g} for {name} is met: {figures}"
    return Check(name=title, passed=True, reason=reason)
