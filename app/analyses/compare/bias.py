"""Telling a class that got worse from one that only lost the favour of a shortcut.

A model that learnt "a mark means ants" answers "bees" whenever the mark is absent. So it is right
on more unmarked bees than a model that looks at the insect, and on fewer ants.
"""

from collections.abc import Sequence

from gradsight.app.analyses.compare.minimums import ACCURACY
from gradsight.app.analyses.compare.record import FindingEffect, PairedClass, PairedFinding
from gradsight.app.analyses.gate import Check


def without_bias(
    checks: Sequence[Check], classes: Sequence[PairedClass], cured: Sequence[PairedFinding]
) -> list[Check]:
    """Pass the falls in classes that one of the `cured` findings explains, and say so."""
    explained = {
        f"{ACCURACY}:{each.label}": why
        for finding in cured
        for each in classes
        if (why := _explanation(each, classes, finding))
    }
    return [
        Check(name=check.name, passed=True, reason=f"{check.reason} {explained[check.name]}")
        if check.name in explained and not check.passed and check.images_needed is None
        else check
        for check in checks
    ]


def _explanation(
    fallen: PairedClass, classes: Sequence[PairedClass], finding: PairedFinding
) -> str | None:
    """Explain a fall if the cue's class rose, and was worse than the fallen one is now.

    The fallen class must also be no worse when half of its images have the cue.
    """
    labels = [pull.label for pull in finding.old.pulled_toward[:1]]
    favoured = next((each for each in classes if each.label in labels), None)
    old, new = (_half_with_cue(each, fallen.label) for each in (finding.old, finding.new))
    if favoured is None or old is None or new is None or new < old:
        return None
    if (favoured.difference or 0) <= 0 or (fallen.new or 0) < (favoured.old or 0):
        return None
    return (
        f"That does not count, since the old model owed it to the absence of {finding.id}: with "
        f"that on half of these images, it was {old:.1%} and is {new:.1%}. On {favoured.label!r} "
        f"it rose from {favoured.old:.1%} to {favoured.new:.1%}."
    )


def _half_with_cue(effect: FindingEffect, label: str) -> float | None:
    for each in effect.classes:
        if each.label == label and each.before is not None and each.after is not None:
            return (each.before + each.after) / 2
    return None
