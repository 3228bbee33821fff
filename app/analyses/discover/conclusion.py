"""The record of a discovery: its errors, its findings, and their summary."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from gradsight.app.analyses.discover.background import Background, is_swapped
from gradsight.app.analyses.discover.experiment import Experiment, by_class
from gradsight.app.analyses.discover.recheck import Rechecks
from gradsight.app.analyses.discover.record import (
    ClassAccuracy,
    Confusion,
    Cue,
    DiscoveryImage,
    DiscoveryPlanRecord,
    DiscoveryRecord,
    Errors,
    ExaminedClass,
    Mistake,
    ProbeResult,
    cost_of,
)
from gradsight.app.analyses.discover.summary import sentences
from gradsight.app.analyses.discover.surroundings import Surroundings
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.provenance import environment, model_record
from gradsight.app.datasets.export import csv_lines
from gradsight.app.runs.files import for_excel
from gradsight.explain.geometry import PixelBox

_ABOUT_AS_MUCH = 0.75  # A cue's cost, against the background's.
_PLACES = 12  # Of a cue, that are compared with the subjects.


def conclude(
    experiment: Experiment,
    plan: DiscoveryPlanRecord,
    classes: Sequence[int],
    cues: list[Cue],
    probes: list[ProbeResult],
    surroundings: Surroundings,
    rechecks: Rechecks | None,
    gate: GateResult | None,
) -> DiscoveryRecord:
    served, run = experiment.served, experiment.run
    members = by_class(experiment.photos)
    images = [
        DiscoveryImage(
            name=row.name,
            sha256=seen.sha256,
            truth=row.truth_label,
            predicted=row.predicted_label,
            error=row.error,
        )
        for row, seen in zip(run.rows(), run.artefacts(), strict=True)
    ]
    record = DiscoveryRecord(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        summary="",
        model=model_record(served, run.folder.record.model),
        environment=environment(served),
        plan=plan,
        classes=[
            ExaminedClass(label=served.labels[c], class_index=c, images=len(members[c]))
            for c in classes
        ],
        errors=_errors(experiment, cues),
        cues=cues,
        probes=probes,
        background=_with_its_cues(experiment, surroundings.background, cues),
        leaks=surroundings.leaks,
        recheck=rechecks.cues if rechecks else None,
        recheck_probes=rechecks.probes if rechecks else [],
        recheck_background=rechecks.background if rechecks else None,
        accuracy_before=rechecks.accuracy_before if rechecks else None,
        gate=gate,
        warnings=run.folder.warnings(),
        notes=run.folder.record.notes,
        images=images,
    )
    said = sentences(record)
    return record.model_copy(update={"headline": said[0], "summary": " ".join(said)})


def image_list(record: DiscoveryRecord, cues: Sequence[Cue]) -> bytes:
    """List each image that has one of these cues, as CSV."""
    images = {image.name: image for image in record.images}
    rows = (
        {"cue": cue.id, "class": cue.label, "verdict": cue.verdict, "strength": each.strength}
        | dict(images[each.name])
        | each.box._asdict()
        for cue in cues
        for each in cue.images
    )
    edges = PixelBox._fields
    columns = ("name", "truth", "predicted", "cue", "class", "verdict", *edges, "strength")
    return b"".join(for_excel(csv_lines(columns, rows)))


def _with_its_cues(
    experiment: Experiment, background: Background | None, cues: Sequence[Cue]
) -> Background | None:
    """Name the cues that a swap carries along, and that are costly enough to be why it tells."""
    if background is None or background.verdict != "relied_on":
        return background
    photos = {photo.item.name: photo for photo in experiment.photos}
    includes = []
    for cue in cues:
        if cue.suspect and cost_of(cue) > _ABOUT_AS_MUCH * cost_of(background):
            places = [(photos[each.name], each.box) for each in cue.images[:_PLACES]]
            if is_swapped(experiment, background.regions, places):
                includes.append(cue.id)
    if not includes:
        return background
    sentence = f"{background.sentence} It includes {', '.join(includes)}, which may be the reason."
    return background.model_copy(update={"includes": includes, "sentence": sentence})


def _errors(experiment: Experiment, cues: Sequence[Cue]) -> Errors | None:
    labels = experiment.served.labels
    labelled = sorted(
        (p for p in experiment.photos if p.item.truth is not None), key=lambda p: p.position
    )
    if not labelled:
        return None
    carried = defaultdict(list)
    for cue in cues:
        for image in cue.images:
            carried[image.name].append(cue.id)
    mistakes = [photo for photo in labelled if photo.mistaken]
    sizes = Counter(group for photo in labelled for group in photo.groups)
    wrong = Counter(group for photo in mistakes for group in photo.groups)
    confusions = Counter((photo.group, photo.predicted) for photo in mistakes)
    return Errors(
        accuracy=1 - len(mistakes) / len(labelled),
        classes=[
            ClassAccuracy(
                label=labels[group],
                class_index=group,
                images=size,
                accuracy=1 - wrong[group] / size,
            )
            for group, size in sorted(sizes.items())
        ],
        confusions=[
            Confusion(truth=labels[truth], predicted=labels[predicted], images=count)
            for (truth, predicted), count in confusions.most_common()
        ],
        misclassified=[
            Mistake(
                name=photo.item.name,
                truth=labels[photo.group],
                predicted=labels[photo.predicted],
                probability=photo.probability,
                cues=carried[photo.item.name],
            )
            for photo in sorted(mistakes, key=lambda photo: -round(photo.probability, 3))
        ],
    )
