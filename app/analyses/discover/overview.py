"""What the gallery shows of a discovery: its findings in short, and where its cues lie."""

from collections.abc import Iterator

from pydantic import BaseModel, Field

from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.recheck import Earlier
from gradsight.app.analyses.discover.record import (
    RECORD,
    Cue,
    CueVerdict,
    DiscoveryRecord,
    ProbeResult,
    Recheck,
)
from gradsight.app.analyses.drawing import spread
from gradsight.app.runs.exhibits import CuePlace
from gradsight.app.runs.folder import RunFolder
from gradsight.explain.geometry import PixelBox

_EXAMPLES = 8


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
    cues: list[ListedCue]
    probes: list[ListedProbe]
    recheck: list[ListedRecheck] | None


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
        return ListedCue.model_validate(dict(cue) | counts | {"examples": examples})

    return Findings(
        summary=record.summary,
        cues=[listed(cue) for cue in record.cues],
        probes=[ListedProbe(**dict(p), mirror=mirror) for p, mirror in with_mirrors(record.probes)],
        recheck=None if record.recheck is None else _rechecked(record, folder),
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
    for cue, recheck in zip(earlier.cues, record.recheck or (), strict=True):
        boxes = {positions[t.source]: t.box for t in cue.trials if t.source in positions}
        examples = [
            CueExample(position=n, name=record.images[n].name, box=box)
            for n, box in spread([*boxes.items()], _EXAMPLES)
        ]
        found.append(ListedRecheck(**dict(recheck), examples=examples))
    return found
