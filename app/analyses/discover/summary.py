"""A discovery in plain words: which findings come first, the summary, and what to do next."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from gradsight.app.analyses.discover.background import Background
from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.recheck import RECHECK_OPENINGS
from gradsight.app.analyses.discover.record import (
    ClassAccuracy,
    Cost,
    Cue,
    DiscoveryRecord,
    ProbeResult,
    Rechecked,
    cost_of,
)
from gradsight.app.analyses.findings.record import Finding
from gradsight.models.errors import some

_NOTABLE_FALL = 0.05  # In a class's accuracy.
_Found = TypeVar("_Found", bound=Finding)


@dataclass(frozen=True)
class RankedFindings:
    """A run's findings, the costliest first. A probe and its mirror count once."""

    suspects: list[Finding]
    also_relied_on: list[Finding]
    rest: list[Finding]

    @classmethod
    def of(cls, record: DiscoveryRecord) -> Self:
        found: list[Cue | ProbeResult] = [*record.cues]
        found += [probe for probe, _ in with_mirrors(record.probes)]
        suspects: list[Finding] = [each for each in found if each.suspect]
        others: list[Finding] = [each for each in found if not each.suspect]
        if background := record.background:
            (suspects if background.verdict == "relied_on" else others).insert(0, background)
        relied = [each for each in others if each.verdict == "relied_on"]
        return cls(
            suspects=_cues_first(sorted(suspects, key=cost_of, reverse=True), record.background),
            also_relied_on=sorted(relied, key=cost_of, reverse=True),
            rest=[each for each in others if each.verdict != "relied_on"],
        )


def rechecked(record: DiscoveryRecord) -> list[Rechecked]:
    """List the earlier findings: the suspects, then others that were relied on, by their cost."""
    found: list[Rechecked] = [record.recheck_background] if record.recheck_background else []
    found += record.recheck or ()
    found += [probe for probe, _ in with_mirrors(record.recheck_probes)]

    def standing(each: Rechecked) -> tuple[bool, bool, float]:
        cost = max(cost_of(each), cost_of(each.cost_before or Cost()))
        return each.suspected, "relied_on" in (each.verdict_before, each.verdict), cost

    return _cues_first(sorted(found, key=standing, reverse=True), record.background)


def _cues_first(ranked: list[_Found], background: Background | None) -> list[_Found]:
    """Move the cues that the background includes to just before it, unless they come earlier."""
    ids = [each.id for each in ranked]
    if background is None or background.id not in ids:
        return ranked
    place = ids.index(background.id)
    later = sorted(ranked[place:], key=lambda each: each.id not in background.includes)
    return ranked[:place] + later


def accuracies(record: DiscoveryRecord) -> list[tuple[ClassAccuracy, ClassAccuracy]]:
    """Pair each class's earlier accuracy with its present one, the largest fall first."""
    if record.accuracy_before is None or record.errors is None:
        return []
    earlier = {each.label: each for each in record.accuracy_before.classes}
    pairs = [(earlier[now.label], now) for now in record.errors.classes if now.label in earlier]
    return sorted(pairs, key=lambda pair: pair[1].accuracy - pair[0].accuracy)


def sentences(record: DiscoveryRecord) -> list[str]:
    """Sum a discovery up. The first sentence is about the costliest suspect."""
    standing, earlier = RankedFindings.of(record), rechecked(record)
    if not earlier:
        return list(_about_search(standing, searched=bool(record.classes)))
    known = {each.id for each in earlier}
    new = [each for each in standing.suspects if each.id not in known]
    said = [*_about_recheck(earlier), *_about_accuracy(record)]
    if new:
        said.append(f"A new search finds {_suspects(new, 'new')}.")
    elif record.classes:
        said.append("A new search finds no new suspect.")
    return said


def whatif_line(finding: str, findings: str, folder: str, model: Sequence[str]) -> str:
    """Give the command that tries a finding on every image. `model` has the flags that load it."""
    line = ["whatif", folder, *model, "--findings", findings, "--finding", finding]
    return shlex.join(["gradsight", *line])


def repair_line(finding: str, findings: str, folder: str, model: Sequence[str]) -> str:
    """Give the command that trains a copy of the model to ignore a finding."""
    line = ["repair", folder, *model, "--findings", findings, "--remove", finding]
    return shlex.join(["gradsight", *line])


def recheck_line(finding: str, findings: str, folder: str, model: Sequence[str]) -> str:
    """Give the command that passes only if the model is shown to be free of a finding."""
    line = ["discover", folder, *model, "--recheck", findings, "--forbid", finding]
    return shlex.join(["gradsight", *line])


def _about_search(standing: RankedFindings, *, searched: bool) -> Iterator[str]:
    others = standing.also_relied_on
    if standing.suspects:
        first, *more = standing.suspects
        yield first.sentence
        if more:
            yield f"It relies on {_suspects(more, 'more')}."
        if others:
            yield f"It also relies on {_things(others)}, with no sign of a shortcut."
    elif others:
        yield f"The model relies on {_things(others)}, with no sign of a shortcut."
    elif searched:
        yield "Nothing was found that the model clearly relies on."
    else:
        yield "No class has enough images to search."


def _about_recheck(earlier: Sequence[Rechecked]) -> Iterator[str]:
    relied = [each for each in earlier if "relied_on" in (each.verdict_before, each.verdict)]
    if not relied:
        yield "As before, none of the earlier findings is confirmed."
        return
    yield relied[0].sentence
    if all(each.verdict == each.verdict_before for each in relied):
        yield "There is no change in which of the earlier findings it relies on."
        return
    by_change = defaultdict(list)
    for each in relied[1:]:
        by_change[RECHECK_OPENINGS[each.verdict_before == "relied_on", each.verdict]].append(each)
    for opening, found in by_change.items():
        yield f"{opening.replace('The model', 'It')} {_ids(found)}."


def _about_accuracy(record: DiscoveryRecord) -> Iterator[str]:
    before, now = record.accuracy_before, record.errors
    if before is None or now is None:
        return
    text = f"Its accuracy was {before.accuracy:.0%} and is {now.accuracy:.0%}"
    sizes = [sum(each.images for each in run.classes) for run in (before, now)]
    if sizes[0] != sizes[1]:
        text += f", though on {sizes[0]:,} images then and {sizes[1]:,} now"
    for then, worst in accuracies(record)[:1]:
        if then.accuracy - worst.accuracy >= _NOTABLE_FALL:
            text += f"; on “{worst.label}” it fell from {then.accuracy:.0%} to {worst.accuracy:.0%}"
    yield f"{text}."


def _ids(found: Sequence[Finding]) -> str:
    return some(dict.fromkeys(map(_named, found)), 4)


def _named(found: Finding) -> str:
    """Give a finding's id, with a gloss where that alone would mislead."""
    if isinstance(found, Background) and found.includes:
        return f"{found.id} (which includes {some(found.includes, 4)})"
    return "border (the width of a black frame)" if found.id == "border" else found.id


def _suspects(found: Sequence[Finding], which: str) -> str:
    return f"{_counted(len(found), f'{which} suspected shortcut')}: {_ids(found)}"


def _things(found: Sequence[Finding]) -> str:
    cues = sum(isinstance(each, Cue) for each in found)
    properties = len({each.id for each in found}) - cues
    parts = [_counted(cues, "cue")] if cues else []
    if properties:
        parts.append(f"{properties} whole-image {'property' if properties == 1 else 'properties'}")
    return " and ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
