"""What the gallery shows of a discovery: its findings in short, and where its cues lie."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from gradsight.app.analyses.discover.background import Background, SwapExample
from gradsight.app.analyses.discover.earlier import Earlier
from gradsight.app.analyses.discover.leaks import Leak
from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.record import (
    ENOUGH_IMAGES,
    RECORD,
    Cue,
    CueVerdict,
    DiscoveryRecord,
    FolderAccuracy,
    ProbeRecheck,
    ProbeResult,
    Recheck,
    Rechecked,
)
from gradsight.app.analyses.discover.summary import RankedFindings, rechecked
from gradsight.app.analyses.discover.surroundings import Surroundings
from gradsight.app.analyses.drawing import spread
from gradsight.app.analyses.findings.record import Finding
from gradsight.app.runs.exhibits import CuePlace
from gradsight.app.runs.folder import RunFolder
from gradsight.explain.geometry import PixelBox

_Tone = Literal["pass", "fail", "inconclusive"]
_EXAMPLES = 8
_LEFT_OUT: dict[str, Any] = {"change": None, "trials": []}  # They are large, and in the file.


class CueExample(BaseModel):
    position: int
    name: str
    box: PixelBox


class ListedCue(CueVerdict):
    images: int = Field(description="That have it, of any class.")
    class_images: int = Field(description="Of its class, with it or without.")
    examples: list[CueExample] = Field(description="Spread from the clearest to the faintest.")


class ListedRecheck(Recheck):
    examples: list[CueExample]


class ListedProbe(ProbeResult):
    mirror: ProbeResult | None = Field(description="The same test, seen from the only other class.")


class FindingKey(BaseModel):
    """Names one of `cues`, `probes` or the `background`. Probes of two classes may share an id."""

    id: str
    class_index: int | None = None


class Findings(BaseModel):
    summary: str
    headline: str
    verdict: str = Field(description="In a few words.")
    tone: _Tone
    to_fix: str | None = Field(description="The id of the suspect to test or to repair first.")
    suspects: list[FindingKey] = Field(description="The suspected shortcuts, the costliest first.")
    also_relied_on: list[FindingKey]
    earlier: list[Rechecked] = Field(
        description="In a recheck: the findings that either model relies on, the suspects first."
    )
    cues: list[ListedCue]
    probes: list[ListedProbe]
    background: Background | None
    swaps: list[SwapExample] = Field(description="Examples of the test of the background.")
    leaks: list[Leak]
    recheck: list[ListedRecheck] | None
    recheck_probes: list[ProbeRecheck]
    recheck_background: Rechecked | None
    accuracy: FolderAccuracy | None
    accuracy_before: FolderAccuracy | None


def cue_places(folder: RunFolder) -> Iterator[CuePlace]:
    """Give each sighting of each cue, with the suspects first."""
    record, positions = _read(folder)
    for cue in sorted(record.cues, key=lambda cue: not cue.suspect):
        favours = cue.class_index if cue.verdict == "relied_on" else None
        for each in cue.images:
            yield CuePlace(positions[each.name], cue.id, each.box, each.strength, favours)


def findings(folder: RunFolder) -> Findings:
    """Give the findings, with a few examples of each cue in place of its images and trials."""
    record, positions = _read(folder)
    sizes = {each.class_index: each.images for each in record.classes}

    def listed(cue: Cue) -> ListedCue:
        shown = spread(cue.images, _EXAMPLES)
        examples = [CueExample(position=positions[each.name], **dict(each)) for each in shown]
        counts = {"images": len(cue.images), "class_images": sizes[cue.class_index]}
        return ListedCue.model_validate(dict(cue) | _LEFT_OUT | counts | {"examples": examples})

    ranked = RankedFindings.of(record)
    earlier = [
        Rechecked(**dict(each) | _LEFT_OUT)
        for each in rechecked(record)
        if "relied_on" in (each.verdict_before, each.verdict)
    ]
    left = [each for each in earlier if each.suspected and _is_left(each)]
    verdict, tone = verdict_of(record, ranked.suspects, [e for e in earlier if e.suspected])
    return Findings(
        verdict=verdict,
        tone=tone,
        to_fix=next((each.id for each in (*left, *ranked.suspects)), None),
        suspects=[FindingKey(**dict(each)) for each in ranked.suspects],
        also_relied_on=[FindingKey(**dict(each)) for each in ranked.also_relied_on],
        earlier=earlier,
        summary=record.summary,
        headline=record.headline or record.summary,
        cues=[listed(cue) for cue in record.cues],
        probes=[ListedProbe(**dict(p), mirror=mirror) for p, mirror in with_mirrors(record.probes)],
        recheck=None if record.recheck is None else _rechecked(record, folder),
        recheck_probes=[probe for probe, _ in with_mirrors(record.recheck_probes)],
        recheck_background=record.recheck_background,
        background=record.background,
        swaps=Surroundings.stored_in(folder).examples if record.background else [],
        leaks=record.leaks,
        accuracy=record.errors,
        accuracy_before=record.accuracy_before,
    )


def _is_left(found: Rechecked) -> bool:
    return found.verdict == "relied_on" and not found.no_effect


def verdict_of(
    record: DiscoveryRecord, suspects: Sequence[Finding], earlier: Sequence[Rechecked]
) -> tuple[str, _Tone]:
    """Sum a run up. A recheck is about the first of the `earlier` suspects, as its headline is."""
    if earlier:
        first = earlier[0]
        if _is_left(first):
            return f"The model relies on {first.id}", "fail"
        if not first.no_effect:
            return f"These images cannot tell whether {first.id} is gone", "inconclusive"
        if suspects:
            return f"The model is free of {first.id}, though other suspects are left", "pass"
        return f"The model is free of {first.id}", "pass"
    if suspects:
        return f"Suspected shortcuts: {len(suspects)}", "fail"
    if not record.classes:
        return "There are too few images to search", "inconclusive"
    if record.leaks:
        return "No shortcut was found, but the files give the class away", "inconclusive"
    if any(each.images < ENOUGH_IMAGES for each in record.classes):
        return "No shortcut was found, but so few images can hide one", "inconclusive"
    return "No shortcut was found", "pass"


def _read(folder: RunFolder) -> tuple[DiscoveryRecord, dict[str, int]]:
    """Read the record, with each image's position by its name."""
    record = DiscoveryRecord.model_validate_json(folder.file(RECORD).read_bytes())
    return record, {image.name: position for position, image in enumerate(record.images)}


def _rechecked(record: DiscoveryRecord, folder: RunFolder) -> list[ListedRecheck]:
    """The earlier run's images are known by their content, since they may have other names now."""
    earlier = Earlier.of(folder.record.plan["recheck"])
    now = {image.sha256: n for n, image in enumerate(record.images) if not image.error}
    positions = {image.name: now[image.sha256] for image in earlier.images if image.sha256 in now}
    found = []
    for cue, recheck in zip(earlier.all_cues, record.recheck or (), strict=True):
        boxes = {positions[t.source]: t.box for t in cue.trials if t.source in positions}
        examples = [
            CueExample(position=n, name=record.images[n].name, box=box)
            for n, box in spread([*boxes.items()], _EXAMPLES)
        ]
        found.append(ListedRecheck(**dict(recheck) | _LEFT_OUT, examples=examples))
    return found
