"""Whether the trials of a cue or a probe show that its effect is small."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradsight.explain.cues.evidence import (
    FEWEST_SOURCES,
    REVERSED_SHARE,
    SMALL_SHARE,
    MeanEffect,
    decides_more,
)
from gradsight.explain.cues.interventions import TrialOutcome


@dataclass(frozen=True)
class Ruling:
    passed: bool
    reason: str


@dataclass(frozen=True)
class Intervention:
    """A probe's trials, or a cue's of one kind."""

    name: str  #: To begin a sentence with, such as "Pasting it".
    estimate: MeanEffect
    outcomes: Sequence[TrialOutcome]


def is_small(tested: Intervention, lowest: float, highest: float) -> Ruling:
    """Check that an effect is shown to be small, by equivalence bounds and by its flips."""
    estimate, trials = tested.estimate, len(tested.outcomes)
    if estimate.ci95 is None or estimate.images < FEWEST_SOURCES:
        return Ruling(
            False,
            f"{tested.name} was tested with {estimate.images} images, "
            f"and a test needs {FEWEST_SOURCES}.",
        )
    flips = sum(outcome.flipped for outcome in tested.outcomes)
    back = sum(o.wins_without and not o.wins_with_cue for o in tested.outcomes)
    low, high = estimate.ci95
    figures = (
        f"{tested.name} has an effect of {estimate.mean:.2f} ({low:.2f} to {high:.2f}), and "
        f"decides {flips} of {trials} predictions, where its control decides {back}."
    )
    if decides_more(flips, back, trials):
        return Ruling(False, figures)
    if not estimate.lies_within(lowest, highest):
        bounds = _between(lowest, highest)
        return Ruling(False, f"{figures} To pass, that interval has to lie {bounds}.")
    return Ruling(True, figures)


def no_effect(paste: Intervention, removal: Intervention, gap: float) -> Ruling:
    """Check that both of a cue's effects are small, and that the pastes could have shown one."""
    bounds = -REVERSED_SHARE * gap, SMALL_SHARE * gap
    checks = [is_small(each, *bounds) for each in (paste, removal)]
    if failed := [check for check in checks if not check.passed]:
        return failed[0]
    if reason := masking(paste.outcomes):
        return Ruling(False, reason)
    figures = " ".join(check.reason for check in checks)
    return Ruling(True, f"{figures} Both intervals lie {_between(*bounds)}.")


def masking(pastes: Sequence[TrialOutcome]) -> str | None:
    """Say why these pastes could not have shown an effect, if their controls hide it."""
    masked = sum(outcome.wins_with_cue and outcome.wins_without for outcome in pastes)
    if masked <= len(pastes) / 2:
        return None
    return (
        f"In {masked} of {len(pastes)} pastes the model chooses the class with the control too, "
        "which would hide the cue's effect."
    )


def _between(lowest: float, highest: float) -> str:
    return f"between {lowest:.2f} and {highest:.2f}"
