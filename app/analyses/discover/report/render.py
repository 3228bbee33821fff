"""Filling in the discovery's page, and making its pictures."""

import base64
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover.conclusion import image_list
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.probes import (
    can_compare,
    changed,
    differences_of,
    with_mirrors,
)
from gradsight.app.analyses.discover.recheck import Earlier
from gradsight.app.analyses.discover.record import Cue, DiscoveryRecord, Mistake, ProbeResult
from gradsight.app.analyses.discover.sweep import score_of
from gradsight.app.analyses.drawing import input_picture, outline, spread, square_around
from gradsight.app.analyses.pages import templates
from gradsight.explain.cues.interventions import Trial
from gradsight.explain.geometry import PixelBox, UnitBox, scaled

_CROPS, _MISTAKES = 10, 18
_CROP_SIDE, _SIDE = 96, 224


@dataclass(frozen=True)
class Change:
    """An image without something and with it, and the class's probability on each."""

    pictures: tuple[Image.Image, Image.Image]
    probabilities: tuple[float, float]


def render(record: DiscoveryRecord, experiment: Experiment, earlier: Earlier | None) -> str:
    def download(cue: Cue) -> str:
        return f"data:text/csv;base64,{base64.b64encode(image_list(record, [cue])).decode()}"

    page = templates("gradsight.app.analyses.discover.report").get_template("report.html")
    return page.render(
        record=record,
        pictures=_Pictures(record, experiment, earlier),
        download=download,
        sizes={each.class_index: each.images for each in record.classes},
        # Those with signs of a shortcut come first.
        relied=sorted(
            (c for c in record.cues if c.verdict == "relied_on"), key=lambda c: not c.signs
        ),
        unconfirmed=[cue for cue in record.cues if cue.verdict != "relied_on"],
        probes=with_mirrors(record.probes),
        uncompared=[c.label for c in record.classes if not can_compare(experiment, c.class_index)],
        mistakes=record.errors.misclassified[:_MISTAKES] if record.errors else [],
        failed=[image for image in record.images if image.error],
    )


class _Pictures:
    """All of them show the network's input, which may be a crop of the photo."""

    def __init__(
        self, record: DiscoveryRecord, experiment: Experiment, earlier: Earlier | None
    ) -> None:
        self._record, self._experiment = record, experiment
        self._earlier_trials = {cue.id: cue.trials for cue in earlier.cues} if earlier else {}
        self._earlier_photos = earlier.photos(experiment) if earlier else {}
        self._photos = {photo.item.name: photo for photo in experiment.photos}

    def crops(self, cue: Cue, most: int = _CROPS) -> list[Image.Image]:
        return [self._crop(self._photos[each.name], each.box) for each in spread(cue.images, most)]

    def earlier_crops(self, cue: str) -> list[Image.Image]:
        """Show a rechecked cue, since in this run its id names another."""
        photos = self._earlier_photos
        boxes = {t.source: t.box for t in self._earlier_trials[cue] if t.source in photos}
        return [self._crop(photos[name], box) for name, box in list(boxes.items())[:2]]

    def trial(self, cue: Cue, *, pasted: bool) -> Change:
        """Show the trial whose effect is the median."""
        trials = [each for each in cue.trials if (each.host is not None) == pasted]
        chosen = sorted(trials, key=lambda each: each.effect)[len(trials) // 2]
        source = self._photos[chosen.source]
        host = None if chosen.host is None else self._photos[chosen.host].position
        box = source.region.to_unit(chosen.box)
        with_cue, without = Trial(
            source.position, box, source.region.to_unit(chosen.control), host
        ).arms(self._experiment.load)
        if pasted:
            return self._change(cue.class_index, without, with_cue, box)
        return self._change(cue.class_index, self._experiment.load(source.position), without, box)

    def probe(self, probe: ProbeResult) -> Change:
        """Show an image with less of the property, and the same image with more."""
        experiment, group = self._experiment, probe.class_index
        (found,) = (d for d in differences_of(experiment, group) if d.about.name == probe.name)
        toward = found.about.raises == found.higher
        photo = (experiment.others(group) if toward else experiment.groups[group])[0]
        pair = (
            experiment.load(photo.position),
            changed(experiment, photo, found.about, found.amount),
        )
        return self._change(group, *(pair if toward else pair[::-1]))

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

    def _change(self, group: int, before: Tensor, after: Tensor, *boxes: UnitBox) -> Change:
        logits = self._experiment.logits(torch.stack([before, after]))
        margins = score_of(self._experiment.served, group).margins(logits)
        first, second = margins.sigmoid().tolist()
        return Change(
            (self._picture(before, *boxes), self._picture(after, *boxes)), (first, second)
        )

    def _picture(self, tensor: Tensor, *boxes: UnitBox) -> Image.Image:
        picture = input_picture(tensor, self._experiment.served.model.input, _SIDE)
        for box in boxes:
            outline(picture, scaled(box, picture.size), width=2)
        return picture
