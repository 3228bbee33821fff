"""What the gallery shows of a discovery: its findings in short, and where its cues lie."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from gradsight.app.analyses.discover.background import Background, SwapExample
from gradsight.app.analyses.discover.earlier import Earlier
from gradsight.app.analyses.discover.leaks import Leak
from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.record import (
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
from gradsight.app.analyses.discover.surroundings import Surroundings
from gradsight.app.analyses.drawing import spread
from gradsight.app.runs.exhibits import CuePlace
from gradsight.app.runs.folder import RunFolder
from gradsight.explain.geometry import PixelBox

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


class Findings(BaseModel):
    summary: str
    headline: str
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
    record, positions = _read(folder)
    for cue in record.cues:
        for each in cue.images:
            yield CuePlace(positions[each.name], cue.id, each.box, each.strength)


def findings(folder: RunFolder) -> Findings:
    """Give the findings, with a few examples of each cue in place of its images and trials."""
    record, positions = _read(folder)
    sizes = {each.class_index: each.images for each in record.classes}

    def listed(cue: Cue) -> ListedCue:
        shown = spread(cue.images, _EXAMPLES)
        examples = [CueExample(position=positions[each.name], **dict(each)) for each in shown]
        counts = {"images": len(cue.images), "class_images": sizes[cue.class_index]}
        return ListedCue.model_validate(dict(cue) | _LEFT_OUT | counts | {"examples": examples})

    return Findings(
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
