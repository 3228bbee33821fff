"""A cue's trials: running them, what they show, and how they are stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.discover import ruling
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.record import Effect, Effects, Sign, Together, TrialRecord
from gradsight.app.analyses.discover.sweep import score_of
from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.findings.record import Finding, Verdict
from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.analyses.gate.traces import CueResponse
from gradsight.app.imaging.budget import decoding
from gradsight.explain.cues.evidence import ALPHA, FEWEST_SOURCES, MIN_SHARE, MeanEffect, class_gap
from gradsight.explain.cues.interventions import Trial, TrialOutcome, arm_logits
from gradsight.explain.geometry import PixelBox, Region, UnitBox, area, scaled

# The mean of pasting and removal has to reach the least effect, and each this share of it.
_EACH_SHARE = 0.4
# The crops that are stored of a cue that is relied on, and of another. They are most of the file.
_CROPS, _FEW_CROPS = 8, 2
_CROP_SIDE = 128
_NOUNS = {
    "same_pixels": "a repeated mark",
    "at_border": "something at the border",
    "outside_boxes": "something outside the object",
    "fixed_place": "something in a fixed place",
}


@dataclass(frozen=True)
class TrialResult:
    trial: Trial
    outcome: TrialOutcome
    logits: Tensor  #: (2, K), with the cue and without it.

    @property
    def pasted(self) -> bool:
        return self.trial.host is not None


@dataclass(frozen=True)
class Tested:
    """A cue's trials, without those on which the network gave no answer."""

    results: list[TrialResult]

    @classmethod
    def run(cls, experiment: Experiment, group: int, trials: Sequence[Trial]) -> Self:
        score = score_of(experiment.served, group)
        pairs = zip(trials, arm_logits(trials, experiment.load, experiment.logits), strict=True)
        results = (
            TrialResult(trial, TrialOutcome.of(logits, score), logits) for trial, logits in pairs
        )
        return cls([each for each in results if math.isfinite(each.outcome.effect)])

    def of_kind(self, *, pasted: bool) -> list[TrialResult]:
        return [each for each in self.results if each.pasted == pasted]

    def estimate(self, *, pasted: bool) -> MeanEffect:
        results = self.of_kind(pasted=pasted)
        by_source = MeanEffect.of((r.trial.source, r.outcome.effect) for r in results)
        if not pasted:
            return by_source
        # Where hosts are few they are used again and again, and so may be what limits the evidence.
        by_host = MeanEffect.of((r.trial.host, r.outcome.effect) for r in results)
        return by_source.no_surer_than(by_host)

    def effect(self, *, pasted: bool) -> Effect:
        flips = [each.outcome.flipped for each in self.of_kind(pasted=pasted)]
        return as_effect(self.estimate(pasted=pasted), len(flips), sum(flips))

    @property
    def effects(self) -> Effects:
        return Effects(paste=self.effect(pasted=True), removal=self.effect(pasted=False))

    @property
    def both(self) -> MeanEffect:
        """Pasting and removal together. Every source has as many trials of one as of the other."""
        return MeanEffect.of((each.trial.source, each.outcome.effect) for each in self.results)

    @property
    def gap(self) -> float:
        """The control arms show the margins of images with the cue and of others."""
        sources = [each.outcome.with_cue for each in self.of_kind(pasted=False)]
        hosts = [each.outcome.without for each in self.of_kind(pasted=True)]
        return class_gap(sources, hosts)

    @property
    def min_effect(self) -> float:
        return MIN_SHARE * self.gap

    def is_clear(self, *, pasted: bool) -> bool:
        """Whether this kind of trial by itself shows an effect that is large enough."""
        estimate = self.estimate(pasted=pasted)
        return estimate.reaches(self.min_effect) and estimate.p <= ALPHA / 2

    def reliance(self, p: float) -> ruling.Ruling:
        paste, removal = self.estimate(pasted=True), self.estimate(pasted=False)
        if removal.images < FEWEST_SOURCES:
            return ruling.Ruling(
                False,
                f"Only {removal.images} of the images that did not form it have it, and a test "
                f"needs {FEWEST_SOURCES}.",
            )
        if paste.images < FEWEST_SOURCES:
            return ruling.Ruling(False, "Too few images are free of it to paste it on.")
        if not paste.reaches(_EACH_SHARE * self.min_effect):
            return ruling.Ruling(False, "Pasting it does not raise the margin enough.")
        if not removal.reaches(_EACH_SHARE * self.min_effect):
            return ruling.Ruling(False, "Removing it does not lower the margin enough.")
        if not self.both.reaches(self.min_effect):
            return ruling.Ruling(False, "Its effect is too small to matter.")
        if p > ALPHA or paste.p > ALPHA / 2:
            return ruling.Ruling(
                False, "Its effect varies too much to be sure of with so few images."
            )
        if removal.p > ALPHA / 2:
            reason = "Pasting it raises the margin. The effect of removing it is less sure."
            return ruling.Ruling(True, reason)
        return ruling.Ruling(True, "Pasting it raises the margin, and removing it lowers it.")

    def no_effect(self) -> ruling.Ruling:
        """Check that the effect is small. A correction for other cues would make that easier."""

        def intervention(name: str, *, pasted: bool) -> ruling.Intervention:
            outcomes = [each.outcome for each in self.of_kind(pasted=pasted)]
            return ruling.Intervention(name, self.estimate(pasted=pasted), outcomes)

        paste = intervention("Pasting it", pasted=True)
        small = ruling.no_effect(paste, intervention("Removing it", pasted=False), self.gap)
        if small.passed and self.reliance(self.both.p).passed:
            return ruling.Ruling(
                False,
                f"Its mean effect of {self.both.mean:.2f} is significantly above 0, and reaches "
                f"the {self.min_effect:.2f} from which a cue counts.",
            )
        return small

    def response(self, *, pasted: bool) -> CueResponse:
        outcomes = [each.outcome for each in self.of_kind(pasted=pasted)]
        return CueResponse(
            effect=self.estimate(pasted=pasted),
            gap=self.gap,
            margins=[(each.without, each.with_cue) for each in outcomes],
            misled=sum(each.flipped for each in outcomes),
            misled_by_control=sum(o.wins_without and not o.wins_with_cue for o in outcomes),
            is_masked=pasted and ruling.masking(outcomes) is not None,
        )

    def records(self, experiment: Experiment) -> list[TrialRecord]:
        photos = experiment.by_position
        return [
            TrialRecord(
                source=(source := photos[each.trial.source]).item.name,
                host=None if each.trial.host is None else photos[each.trial.host].item.name,
                box=source.upright(each.trial.box),
                control=source.upright(each.trial.control),
                effect=each.outcome.effect,
                faded=each.trial.faded,
                partners=[source.upright(box) for box in each.trial.partners],
            )
            for each in self.results
        ]


@dataclass(frozen=True)
class CueTest:
    """All that was tried of a cue.

    Where a model needs either of two cues, removing one does nothing. Where it needs both, pasting
    one does nothing. `repeated` has the trials of that kind again, with the partners' help.
    """

    group: int
    alone: Tested
    repeated: Tested | None = None

    @property
    def repeats_pastes(self) -> bool:
        return self.repeated is not None and bool(self.repeated.of_kind(pasted=True))

    @property
    def together(self) -> Tested | None:
        if self.repeated is None:
            return None
        return Tested(self.repeated.results + self.alone.of_kind(pasted=not self.repeats_pastes))

    @property
    def deciding(self) -> Tested:
        """The trials with partners count only if they show clearly what the others did not."""
        together = self.together
        if together and together.is_clear(pasted=self.repeats_pastes):
            return together
        return self.alone

    @property
    def p(self) -> float:
        """Before any correction for other cues. The trials with partners are a second chance."""
        deciding = self.deciding
        return min(deciding.both.p * (1 if deciding is self.alone else 2), 1)

    def no_effect(self) -> ruling.Ruling:
        small = self.alone.no_effect()
        if small.passed and self.together and not (joint := self.together.no_effect()).passed:
            return ruling.Ruling(False, f"Together with other cues: {joint.reason}")
        return small

    def trace(self, earlier_share: float | None) -> str | None:
        """Give the pastes' figures, if every kind of trial shows only a trace of an effect."""
        traces = [
            tested.response(pasted=pasted).trace(earlier_share)
            for tested in filter(None, (self.alone, self.together))
            for pasted in (True, False)
        ]
        return traces[0] if all(traces) else None

    def verdict(self, p: float) -> tuple[Verdict, str]:
        reliance = self.deciding.reliance(p)
        if not reliance.passed and self.no_effect().passed:
            return "no_effect", "Pasting it and removing it are both shown to do next to nothing."
        if not reliance.passed:
            return "unconfirmed", reliance.reason
        if self.deciding is self.alone:
            return "relied_on", reliance.reason
        if self.repeats_pastes:
            return "relied_on", "Removing it lowers the margin. Pasted, it needs other cues too."
        return (
            "relied_on",
            "Pasting it raises the margin. Removed, other cues stand in for it.",
        )

    def together_record(self, experiment: Experiment, partners: Sequence[str]) -> Together | None:
        if self.repeated is None or self.together is None:
            return None
        return Together(
            cues=list(partners),
            repeated="paste" if self.repeats_pastes else "removal",
            trials=self.repeated.records(experiment),
            **dict(self.together.effects),
        )

    def wording(self, experiment: Experiment, cue_id: str, signs: Sequence[Sign]) -> Wording:
        names = {sign.name for sign in signs}
        noun = next((noun for name, noun in _NOUNS.items() if name in names), "a recurring detail")
        helped = self.repeats_pastes and self.deciding is not self.alone
        return Wording(
            subject=f"{noun} ({cue_id}) for “{experiment.served.labels[self.group]}”",
            condition=f"with it pasted on other images{' beside other cues' if helped else ''}",
            control="with another patch",
        )

    def finding(
        self, experiment: Experiment, cue_id: str, wording: Wording, verdict: tuple[Verdict, str]
    ) -> Finding:
        """Make the record of pasting the cue, with crops that paste it anywhere else."""
        label = experiment.served.labels[self.group]
        evidence = experiment.weigh(self._observations(experiment))
        finding = evidence.finding(cue_id, wording, verdict)
        most = _CROPS if finding.verdict == "relied_on" else _FEW_CROPS
        if patches := self._patches(experiment, most):
            finding.change = Paste(patches=patches, favours=label).stored()
        return finding

    def _observations(self, experiment: Experiment) -> list[Observation]:
        photos, pastes = experiment.by_position, self.deciding.of_kind(pasted=True)
        hosts = [photos[each.trial.host] for each in pastes if each.trial.host is not None]
        return [
            Observation(
                image=host.item.name,
                before=before,
                control=result.logits[1],
                after=result.logits[0],
                truths=host.item.truths,
                toward=self.group,
                source=photos[result.trial.source].item.name,
            )
            for result, host, before in zip(
                pastes, hosts, experiment.plain_logits(hosts), strict=True
            )
        ]

    def _patches(self, experiment: Experiment, most: int) -> list[Patch]:
        photos = experiment.by_position
        trials = {each.trial.source: each.trial for each in self.alone.results}.values()
        visible = [trial for trial in trials if area(photos[trial.source].clipped(trial.box)) >= 1]
        return [_patch(experiment, trial) for trial in visible[:most]]


def as_effect(estimate: MeanEffect, trials: int, flips: int = 0) -> Effect:
    return Effect(
        effect=estimate.mean, ci95=estimate.ci95, flips=flips, trials=trials, images=estimate.images
    )


def restored(record: TrialRecord, photos: Mapping[str, Photo]) -> Trial:
    """Make a stored trial again, on the photos that have its images' names."""
    source = photos[record.source]
    return Trial(
        source=source.position,
        box=source.region.to_unit(record.box),
        control=source.region.to_unit(record.control),
        host=None if record.host is None else photos[record.host].position,
        partners=tuple(map(source.region.to_unit, record.partners)),
        faded=record.faded,
    )


def _patch(experiment: Experiment, trial: Trial) -> Patch:
    photo = experiment.by_position[trial.source]
    picture = Image.fromarray((255 * experiment.picture(photo)).round().astype(np.uint8))
    whole = Region(0, 0, *photo.size)

    def crop(box: PixelBox) -> Image.Image:
        left, top, right, bottom = map(round, scaled(whole.to_unit(box), picture.size))
        part = picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        part.thumbnail((_CROP_SIDE, _CROP_SIDE))
        return part

    box = photo.clipped(trial.box)
    place = UnitBox(*(round(edge, 6) for edge in whole.to_unit(box)))
    cue = crop(box)
    opacity = 255 * trial.opacity(experiment.load(trial.source))
    cue.putalpha(Image.fromarray(opacity.round().byte().numpy()).resize(cue.size))
    control, reader = photo.upright(trial.control), experiment.served.reader
    patch = Patch.of(cue, place, control=crop(control))
    if not reader.spec.has_bands:
        return patch
    with decoding(reader.max_decoding_bytes), experiment.unchanged(photo):
        return patch.with_bands(reader.picture(photo.item.source), reader.spec, box, control)
