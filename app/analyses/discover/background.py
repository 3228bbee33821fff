"""Whether the model relies on what surrounds the subject, by swapping it between the classes."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image, ImageFilter
from pydantic import BaseModel, ConfigDict, Field

from gradsight.app.analyses.discover.experiment import Experiment, Photo, distinct
from gradsight.app.analyses.drawing import fitted
from gradsight.app.analyses.findings.change import Scene, UnsuitableImageError, content_seed
from gradsight.app.analyses.findings.evidence import Evidence, weigh
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.findings.pictures import edges_of
from gradsight.app.analyses.findings.record import Finding
from gradsight.app.analyses.findings.swap import Regions, Swap, can_swap
from gradsight.app.imaging.budget import decoding
from gradsight.explain.cues.subject import Mask
from gradsight.explain.geometry import Frame, PixelBox, scaled

SWAPPED_IMAGES = 100  #: As many again are swapped if the model relies on the background.
_PILOT_IMAGES = 20
_MOST_KEPT = 0.6  # Of a box in the background. It is over half, since a box is larger than its cue.
_EXAMPLES, _EXAMPLE_SIDE = 4, 224


class LeftOut(BaseModel):
    name: str
    reason: str


class Background(Finding):
    regions: Regions = Field(
        description="What told each subject from its surroundings: the `masks` or `boxes` that "
        "were given, masks that were `found` by colour and texture, or a band at the `border`."
    )
    left_out: list[LeftOut] = Field([], description="Such as the images with a doubtful mask.")
    includes: list[str] = Field(
        [], description="The suspect cues in it, each of which costs about as much as it, or more."
    )


class SwapExample(BaseModel):
    """One image as it is with its mask drawn, under the control, and swapped. They are JPEGs."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    donor: str = Field(description="The class that the swapped surroundings come from.")
    pictures: tuple[bytes, bytes, bytes]
    answers: tuple[str, str, str]


def examine(
    experiment: Experiment, regions: Regions | None = None
) -> tuple[Background | None, list[str], list[SwapExample]]:
    """Test the background on a sample of the images, and give warnings and examples too.

    Masks that were found may take in the periphery, or leave out the images in which it matters.
    So where they show nothing the border is tested as well, and both tests are corrected for that.
    A recheck names the earlier run's `regions`.
    """
    photos = distinct(experiment.photos)
    if not can_swap(photo.group for photo in photos):
        return None, [], []
    hosts, more = photos[:SWAPPED_IMAGES], photos[SWAPPED_IMAGES : 2 * SWAPPED_IMAGES]
    trials = _Trials.of(experiment, Swap(regions=regions or "masks"))
    trials.run(hosts)
    tests = 2 if trials.swap.regions == "found" else 1
    if tests == 2 and not regions and not trials.show_reliance(tests):
        trials = _telling_border(experiment, hosts, tests) or trials
    if trials.show_reliance(tests):
        trials.run(more)  # Its accuracy will head the report, so that is worth a larger sample.
    return trials.finding(tests), trials.warnings(), trials.examples()


def is_swapped(
    experiment: Experiment, regions: Regions, places: Sequence[tuple[Photo, PixelBox]]
) -> bool:
    """Tell whether these places lie mostly in what a swap of these regions replaces."""
    swap, kept = Swap(regions=regions), []
    for photo, box in places:
        with suppress(UnsuitableImageError), _scene(experiment, photo) as scene:
            subject = swap.subject(scene)
            (rows, columns), (width, height) = subject.shape, photo.size
            cells = scaled(box, (columns / width, rows / height))
            left, top, right, bottom = edges_of(cells, (columns, rows))
            kept.append(subject[top:bottom, left:right].mean())
    return bool(kept) and bool(np.mean(kept) < _MOST_KEPT)


def _telling_border(experiment: Experiment, hosts: Sequence[Photo], tests: int) -> "_Trials | None":
    """Swap the border, and give the trials only if their effect is large over all of the classes.

    A smaller one may come from the subjects' own edges. Stopping after a pilot can only make a
    false verdict rarer.
    """
    trials = _Trials.of(experiment, Swap(regions="border"))
    trials.run(hosts[:_PILOT_IMAGES])
    if not trials.reach(0.5):
        return None
    trials.run(hosts[_PILOT_IMAGES:])
    return trials if trials.reach(1) and trials.show_reliance(tests) else None


@dataclass
class _Trials:
    """The trials of one swap so far."""

    experiment: Experiment
    swap: Swap
    done: list[tuple[Photo, Observation]] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    @classmethod
    def of(cls, experiment: Experiment, swap: Swap) -> "_Trials":
        photos = experiment.photos
        items = [replace(photo.item, truth=photo.group) for photo in photos]

        def scenes() -> Iterator[Scene]:
            for place in swap.donors(items, experiment.seed):
                with _scene(experiment, photos[place]) as scene:
                    yield scene

        return cls(experiment, swap.with_donors(scenes()))

    def run(self, hosts: Sequence[Photo]) -> None:
        self.experiment.plain_logits(hosts)  # They are kept, and cost less in batches.
        for host in hosts:
            try:
                self.done.append((host, self._observe(host)))
            except UnsuitableImageError as reason:
                self.left_out.append(LeftOut(name=host.item.name, reason=str(reason)))

    def show_reliance(self, tests: int) -> bool:
        return self.finding(tests).verdict == "relied_on"

    def reach(self, share: float) -> bool:
        """Tell whether the mean effect reaches this share of the least that counts."""
        evidence = self._evidence()
        return evidence.followed.over_control.reaches(share * evidence.least)

    def finding(self, tests: int) -> Background:
        evidence = self._evidence()
        verdict = evidence.verdict(tests * evidence.p)
        fields = dict(evidence.finding("background", self.swap.wording, verdict))
        fields["change"] = self.swap.stored()
        return Background(**fields, regions=self.swap.regions, left_out=self.left_out)

    def warnings(self) -> list[str]:
        if not self.left_out:
            return []
        (reason, count), *_ = Counter(each.reason for each in self.left_out).most_common()
        sampled = len(self.left_out) + len(self.done)
        return [
            f"The test of the background leaves out {len(self.left_out)} of {sampled} images. "
            f"The reason for {count} of them: {reason}"
        ]

    def examples(self) -> list[SwapExample]:
        """Show images of several classes, of which at most half are chosen for having flipped."""
        flipped = {flip.name for flip in self.finding(1).flipped}
        chosen = [trial for trial in self.done if trial[1].image in flipped][: _EXAMPLES // 2]
        shown = {photo.position for photo, _ in chosen}
        groups = {photo.group for photo, _ in chosen}
        rest = [trial for trial in self.done if trial[0].position not in shown]
        chosen += sorted(rest, key=lambda trial: trial[0].group in groups)
        return [self._example(*trial) for trial in chosen[:_EXAMPLES]]

    def _evidence(self) -> Evidence:
        served = self.experiment.served
        return weigh(
            [observation for _, observation in self.done],
            list(served.labels),
            independent=served.model.activation == "sigmoid",
            least_share=self.swap.least_share,
        )

    def _observe(self, host: Photo) -> Observation:
        experiment, item = self.experiment, host.item
        with _scene(experiment, host) as scene:
            arms = self.swap.arms(scene)
            pictures = arms.control, arms.changed
            inputs = [experiment.served.reader.preprocessed(each).tensor for each in pictures]
        (before,) = experiment.plain_logits([host])
        control, after = experiment.logits(torch.stack(inputs), [host.position] * 2)
        return Observation(item.name, before, control, after, item.truths, arms.toward, arms.source)

    def _example(self, host: Photo, observation: Observation) -> SwapExample:
        labels = self.experiment.served.labels
        with _scene(self.experiment, host) as scene:
            arms, subject = self.swap.arms(scene), self.swap.subject(scene)
            size = fitted(host.size, _EXAMPLE_SIDE)
            plain, control, changed = (
                each.image.resize(size) for each in (scene.picture, arms.control, arms.changed)
            )
        assert arms.toward is not None
        before, under_control, after = (labels[int(n)] for n in observation.outputs().argmax(1))
        return SwapExample(
            name=host.item.name,
            donor=labels[arms.toward],
            pictures=(_jpeg(_outlined(plain, subject)), _jpeg(control), _jpeg(changed)),
            answers=(before, under_control, after),
        )


@contextmanager
def _scene(experiment: Experiment, photo: Photo) -> Iterator[Scene]:
    reader = experiment.served.reader
    with decoding(reader.max_decoding_bytes):
        with experiment.unchanged(photo):
            picture = reader.picture(photo.item.source)
        frame = Frame(photo.region, photo.size, reader.spec.size)
        seed = content_seed(experiment.seed, photo.sha256)
        yield Scene(photo.item, picture, reader.spec, frame, seed, photo.group)


def _outlined(picture: Image.Image, subject: Mask) -> Image.Image:
    mask = Image.fromarray(subject).convert("L").resize(picture.size, Image.Resampling.BILINEAR)
    inside = mask.point(lambda level: 255 * (level > 127))
    for width, colour in ((5, "black"), (3, "yellow")):
        wider = np.asarray(inside.filter(ImageFilter.MaxFilter(width)))
        narrower = np.asarray(inside.filter(ImageFilter.MinFilter(3)))
        picture.paste(colour, mask=Image.fromarray(wider > narrower))
    return picture


def _jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=80)
    return file.getvalue()
