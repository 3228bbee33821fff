"""Whether no more is left of a cue than a model shows that never saw it.

Any network responds a little to a bold mark, in either direction, and enough trials confirm that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gradsight.app.analyses.gate.counts import LARGE_FALL
from gradsight.explain.cues.evidence import (
    MIN_SHARE,
    REVERSED_SHARE,
    SMALL_SHARE,
    MeanEffect,
    decides_more,
)

_MOST_OF_EARLIER = 0.25  # The share of the earlier model's effect that may be left.
_MOST_COST = 0.05  # The share of the answers that the cue may cost.


@dataclass(frozen=True)
class CueResponse:
    """What a cue does to the margin of the class that it used to favour."""

    effect: MeanEffect
    gap: float
    margins: Sequence[tuple[float, float]]  #: Of each trial, with the control and with the cue.
    misled: int  #: The trials whose answer the cue alone alters, other than by correcting it.
    misled_by_control: int
    is_masked: bool  #: Whether the control alters so many answers that it could hide an effect.

    def trace(self, earlier_share: float | None) -> str | None:
        """Give the figures that show the response to be a trace, or None if they do not.

        `earlier_share` is the earlier model's effect, as a share of its own gap.
        """
        most = min(max(_MOST_OF_EARLIER * (earlier_share or 0), MIN_SHARE), SMALL_SHARE)
        if not self.effect.lies_within(-REVERSED_SHARE * self.gap, 2 * most * self.gap):
            return None
        share = (self.effect.mean or 0) / self.gap
        if share > most or self.is_masked or self._costs_answers:
            return None
        if share < 0 and self._harms_its_class:
            return None
        earlier = "" if earlier_share is None else f", where it was {earlier_share:+z.0%}"
        return (
            f"Its effect is {share:+z.0%} of the gap between the classes' margins{earlier}, and it "
            "costs no more answers than chance explains."
        )

    @property
    def _costs_answers(self) -> bool:
        trials = len(self.margins)
        if self.misled - self.misled_by_control > _MOST_COST * trials:
            return True
        return decides_more(self.misled, self.misled_by_control, trials)

    @property
    def _harms_its_class(self) -> bool:
        """Whether a cue that now counts against its class would cost that class many answers.

        It is not pasted on that class's images. These stand in for them, with each move reversed.
        """
        lost = sum((2 * control - cue > 0) - (control > 0) for control, cue in self.margins)
        return lost > LARGE_FALL * len(self.margins)
