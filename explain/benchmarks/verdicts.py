"""From scores to verdicts: three gates, then a ranking of the methods that pass them all.

A gate passes or fails only where a 95% interval lies wholly on one side of its limit. The rules
see numbers alone, and treat a control as they treat a method.

A method whose true lead is just the limit clears that gate up to one time in forty. Ties in the
ranking do not chain: A may tie with B, and B with C, while A beats C.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gradsight.explain.benchmarks.statistics import (
    Estimate,
    bootstrap,
    paired,
    shown,
    wilson_lower_bound,
)

Verdict = Literal["pass", "fail", "inconclusive"]
USABLE_MAPS, DEPENDS_ON_MODEL, BEATS_CONTROLS = "usable_maps", "depends_on_model", "beats_controls"
GATES = (USABLE_MAPS, DEPENDS_ON_MODEL, BEATS_CONTROLS)

#: The fewest images for a verdict. With 16, a fault that affects one image in six is missed only
#: about one time in twenty.
MIN_IMAGES = 16
#: The largest share of maps that may be empty, flat or not finite. An occasional empty map is an
#: honest answer, but a method that gives more cannot be relied on.
MAX_UNUSABLE = 0.1
#: Above this correlation, an untrained network accounts for most of the variance of a map's ranks.
MAX_SIMILARITY = math.sqrt(0.5)
#: A lead in relevance gain of under one point of probability is too small to act on.
MIN_LEAD = 0.01


@dataclass(frozen=True)
class GateInputs:
    """One explainer's results. All explainers have the same images in the same order."""

    usable: NDArray[np.bool_]  #: (N,).
    similarity: NDArray[np.float64]  #: (N, stages), NaN where it is undefined.
    gain: NDArray[np.float64]  #: (N,), NaN where it is undefined.

    @property
    def earned(self) -> NDArray[np.float64]:
        """The gains, with 0 for each unusable map.

        That is what a random map expects, so a method gains nothing by failing on hard images.
        """
        return np.where(self.usable, self.gain, 0.0)

    def first(self, count: int) -> "GateInputs":
        return GateInputs(self.usable[:count], self.similarity[:count], self.gain[:count])


@dataclass(frozen=True)
class Gate:
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Judgement:
    gates: dict[str, Gate]
    gain: Estimate
    similarity: list[Estimate]  #: By stage.
    advantage: dict[str, Estimate]  #: The gain minus each control's.
    images: dict[str, int]  #: How many each gate was judged on.
    rank: int | None = None  #: 1 plus the number of passing methods that are clearly better.
    tied_with: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        found = {gate.verdict for gate in self.gates.values()}
        if "fail" in found:
            return "fail"
        return "pass" if found == {"pass"} else "inconclusive"

    @property
    def reasons(self) -> list[str]:
        """The reasons given by the gates that decided the verdict."""
        deciding = (gate.reason for gate in self.gates.values() if gate.verdict == self.verdict)
        return list(dict.fromkeys(deciding))


def judge(
    scores: Mapping[str, GateInputs], controls: Collection[str], min_lead: float = MIN_LEAD
) -> dict[str, Judgement]:
    """Judge each explainer. To pass, it must beat each of `controls` by more than `min_lead`."""
    judged = {name: judge_one(name, scores, controls, min_lead) for name in scores}
    passed = {name: scores[name].earned for name in judged if judged[name].verdict == "pass"}
    return judged | {name: _ranked(judged[name], name, passed) for name in passed}


def judge_one(
    name: str,
    scores: Mapping[str, GateInputs],
    controls: Collection[str],
    min_lead: float,
    *,
    looks: int = 1,
    last: bool = True,
) -> Judgement:
    """Judge one explainer, with no rank. Intervals allow for this many `looks`.

    `last` says that no more images will come.
    """
    own, total = scores[name], len(scores[name].usable)
    similarity = [bootstrap(stage[own.usable], looks).within(-1, 1) for stage in own.similarity.T]
    advantage = {c: paired(own.earned, scores[c].earned, looks) for c in controls if c != name}
    gates = {
        USABLE_MAPS: _usable_maps(own.usable, looks, last=last),
        DEPENDS_ON_MODEL: _depends_on_model(similarity, total),
        BEATS_CONTROLS: _beats_controls(advantage, total, min_lead),
    }
    gain = bootstrap(own.earned, looks).within(-1, 1)
    return Judgement(gates, gain, similarity, advantage, dict.fromkeys(gates, total))


def _usable_maps(usable: NDArray[np.bool_], looks: int, *, last: bool) -> Gate:
    """While more images may come, a share that only happens to be low is no reason to stop."""
    total, bad = len(usable), int((~usable).sum())
    if total < MIN_IMAGES:
        return _too_few(total, total, "")
    if not bad:
        return Gate("pass", f"All {total} maps are usable.")
    found = f"{bad} of {total} maps are empty, flat or not finite"
    highest_share = 1 - wilson_lower_bound(total - bad, total, looks)
    if bad <= MAX_UNUSABLE * total and (last or highest_share <= MAX_UNUSABLE):
        return Gate("pass", f"Only {found}.")
    if wilson_lower_bound(bad, total, looks) > MAX_UNUSABLE:
        return Gate("fail", f"{found}; at most {MAX_UNUSABLE:.0%} may be.")
    return Gate("inconclusive", f"{found}, which may or may not be over {MAX_UNUSABLE:.0%}.")


def _depends_on_model(stages: list[Estimate], total: int) -> Gate:
    count = min((stage.count for stage in stages), default=0)
    if not _enough(count, total):
        return _too_few(count, total, "The dependence on the model")

    def at(stage: Estimate) -> str:
        number = stages.index(stage) + 1
        return (
            f"the rank correlation is {_with_interval(stage)} at stage {number} of {len(stages)}, "
            f"against a limit of {MAX_SIMILARITY:.2f}"
        )

    surest, closest = max(stages, key=_low), max(stages, key=_high)
    if _low(surest) > MAX_SIMILARITY:
        return Gate("fail", f"Its maps stay much the same on randomised weights: {at(surest)}.")
    if _high(closest) < MAX_SIMILARITY:
        return Gate(
            "pass", f"Its maps change on randomised weights; at the closest, {at(closest)}."
        )
    return Gate("inconclusive", f"Its maps may survive randomised weights: {at(closest)}.")


def _beats_controls(advantage: dict[str, Estimate], total: int, min_lead: float) -> Gate:
    count = min((each.count for each in advantage.values()), default=0)
    if not _enough(count, total):
        return _too_few(count, total, "The relevance gain")

    def against(control: str) -> str:
        lead = _with_interval(advantage[control], "+")
        return f"its lead in relevance gain over {control} is {lead}"

    needed = f"and a pass needs over {min_lead:g}"
    surest = min(advantage, key=lambda control: _high(advantage[control]))
    closest = min(advantage, key=lambda control: _low(advantage[control]))
    if _high(advantage[surest]) <= 0:
        return Gate("fail", f"It does no better than a control: {against(surest)}.")
    if _high(advantage[surest]) <= min_lead:
        return Gate("fail", f"It gains too little: {against(surest)}, {needed}.")
    if _low(advantage[closest]) > min_lead:
        return Gate("pass", f"It beats every control; at the closest, {against(closest)}.")
    if _low(advantage[closest]) > 0:
        return Gate("inconclusive", f"It may gain too little: {against(closest)}, {needed}.")
    return Gate("inconclusive", f"It cannot be told from a control: {against(closest)}.")


def _ranked(own: Judgement, name: str, gains: Mapping[str, NDArray[np.float64]]) -> Judgement:
    leads = {other: paired(gains[other], gains[name]) for other in gains if other != name}
    better = sum(_low(lead) > 0 for lead in leads.values())
    tied = tuple(other for other, lead in leads.items() if _low(lead) <= 0 <= _high(lead))
    return replace(own, rank=1 + better, tied_with=tied)


def _enough(count: int, total: int) -> bool:
    """Whether enough images have a score. Fewer than half may not be representative."""
    return count >= max(MIN_IMAGES, total / 2)


def _too_few(count: int, total: int, what: str) -> Gate:
    if total < MIN_IMAGES:
        return Gate("inconclusive", f"A verdict needs {MIN_IMAGES} images, and this has {total}.")
    return Gate("inconclusive", f"{what} could be measured on only {count} of {total} images.")


def _low(found: Estimate) -> float:
    return found.ci95[0] if found.ci95 else -math.inf


def _high(found: Estimate) -> float:
    return found.ci95[1] if found.ci95 else math.inf


def _with_interval(found: Estimate, sign: str = "") -> str:
    mean, low, high = (shown(x, sign) for x in (found.mean or 0, _low(found), _high(found)))
    return f"{mean} ({low} to {high})"
