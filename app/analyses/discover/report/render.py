"""Filling in the discovery's page, and making its pictures."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover import summary
from gradsight.app.analyses.discover.background import SwapExample
from gradsight.app.analyses.discover.conclusion import image_list
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.probes import Difference, can_compare, changed
from gradsight.app.analyses.discover.record import (
    RECORD,
    Cue,
    DiscoveryRecord,
    Mistake,
    ProbeResult,
    Recheck,
)
from gradsight.app.analyses.discover.sweep import score_of
from gradsight.app.analyses.discover.trials import restored
from gradsight.app.analyses.drawing import input_picture, outline, spread, square_around
from gradsight.app.analyses.findings.record import Finding
from gradsight.app.analyses.pages import templates
from gradsight.explain.geometry import PixelBox, UnitBox, scaled

_CROPS, _MISTAKES = 10, 18
_CROP_SIDE, _SIDE = 96, 224
_SURE = math.log(999)


@dataclass(frozen=True)
class Shown:
    """A picture, the model's answer for it, and how likely it finds the class in question."""

    picture: Image.Image
    answer: str
    chance: str


def render(record: DiscoveryRecord, experiment: Experiment, swaps: Sequence[SwapExample]) -> str:
    def download(cue: Cue) -> str:
        return _data_url("text/csv", image_list(record, [cue]))

    def commands(found: Finding) -> tuple[str, str, str]:
        return (
            summary.whatif_line(found.id, RECORD, "FOLDER", ["--model", "MODEL"]),
            summary.repair_line(
                found.id, RECORD, "FOLDER", ["--model", "MODEL", "--out", "repaired"]
            ),
            summary.recheck_line(found.id, RECORD, "FOLDER", ["--model", "RETRAINED"]),
        )

    standing, rechecked = summary.RankedFindings.of(record), summary.rechecked(record)
    shown_apart = {"background", *(each.id for each in rechecked)}
    page = templates("gradsight.app.analyses.discover.report").get_template("report.html")
    return page.render(
        record=record,
        standing=standing,
        rechecked=rechecked,
        unconfirmed=[each for each in standing.rest if each.id not in shown_apart],
        accuracies=summary.accuracies(record),
        pictures=_Pictures(record, experiment),
        download=download,
        swaps=swaps,
        has_bands=experiment.served.model.input.has_bands,
        file_url=_data_url,
        commands=commands,
        sizes={each.class_index: each.images for each in record.classes},
        uncompared=[c.label for c in record.classes if not can_compare(experiment, c.class_index)],
        mistakes=record.errors.misclassified[:_MISTAKES] if record.errors else [],
        failed=[image for image in record.images if image.error],
    )


def chance(margin: float) -> str:
    """Put a margin into words: a percentage, or odds where that would be 0% or 100%."""
    if not math.isfinite(margin):
        return "no finite answer"
    if abs(margin) <= _SURE:
        return f"{1 / (1 + math.exp(-margin)):.1%}"
    power = abs(margin) / math.log(10)
    odds = f"{float(f'{10**power:.2g}'):,.0f}" if power < 9 else f"10^{power:.0f}"
    return f"odds of {odds} to 1" if margin > 0 else f"odds of 1 to {odds}"


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


class _Pictures:
    """All of them show the network's input, which may be a crop of the photo."""

    def __init__(self, record: DiscoveryRecord, experiment: Experiment) -> None:
        self._record, self._experiment = record, experiment
        self._photos = {photo.item.name: photo for photo in experiment.photos}

    def crops(self, cue: Cue, most: int = _CROPS) -> list[Image.Image]:
        return [self._crop(self._photos[each.name], each.box) for each in spread(cue.images, most)]

    def earlier_crops(self, cue: Recheck) -> list[Image.Image]:
        boxes = {trial.source: trial.box for trial in cue.trials}
        return [self._crop(self._photos[name], box) for name, box in list(boxes.items())[:2]]

    def trial(self, cue: Cue, *, pasted: bool) -> list[Shown]:
        """Show the trial whose effect is the median, among those that flip an image if any do."""
        stored = cue.trials
        if cue.together and (cue.together.repeated == "paste") == pasted:
            stored = cue.together.trials
        trials = [each for each in stored if (each.host is not None) == pasted]
        flipped = {flip.name for flip in cue.flipped}
        trials = [each for each in trials if each.host in flipped] or trials
        trial = restored(sorted(trials, key=lambda t: t.effect)[len(trials) // 2], self._photos)
        with_cue, without = trial.arms(self._experiment.load)
        pair = (without, with_cue) if pasted else (with_cue, without)
        return self._shown(cue.class_index, trial.altered, pair, trial.box)

    def probe(self, probe: ProbeResult) -> list[Shown]:
        """Show an image as it is and changed, and one that flips if there is any."""
        experiment, group = self._experiment, probe.class_index
        found = Difference.stored(experiment, probe, group)
        side = experiment.others(group) if found.favours else experiment.groups[group]
        flipped = {flip.name for flip in probe.flipped}
        photo = next((each for each in side if each.item.name in flipped), side[0])
        pair = (
            experiment.load(photo.position),
            changed(experiment, photo, found.about, found.amount),
        )
        return self._shown(group, photo.position, pair)

    def mistake(self, mistake: Mistake) -> Image.Image:
        """Show the image, and outline the cues that the model relies on for its prediction."""
        photo = self._photos[mistake.name]
        boxes = [
            photo.region.to_unit(image.box)
            for cue in self._record.cues
            if cue.verdict == "relied_on" and cue.class_index == photo.predicted
            for image in cue.images
            if image.name == mistake.name
        ]
        return self._picture(self._experiment.load(photo.position), *boxes)

    def _crop(self, photo: Photo, box: PixelBox) -> Image.Image:
        picture = self._picture(self._experiment.load(photo.position))
        return square_around(picture, scaled(photo.region.to_unit(box), picture.size), _CROP_SIDE)

    def _shown(
        self, group: int, position: int, inputs: tuple[Tensor, Tensor], *boxes: UnitBox
    ) -> list[Shown]:
        served = self._experiment.served
        logits = self._experiment.logits(torch.stack(inputs), [position] * 2)
        margins = score_of(served, group).margins(logits).tolist()
        return [
            Shown(self._picture(image, *boxes), served.labels[answer], chance(margin))
            for image, answer, margin in zip(
                inputs, logits.argmax(1).tolist(), margins, strict=True
            )
        ]

    def _picture(self, tensor: Tensor, *boxes: UnitBox) -> Image.Image:
        picture = input_picture(tensor, self._experiment.served.model.input, _SIDE)
        for box in boxes:
            outline(picture, scaled(box, picture.size), width=2)
        return picture
