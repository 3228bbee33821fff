"""Repeating an earlier discovery's trials on another model."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from gradsight.app.analyses.discover import gate
from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.proof import Tested, as_effect
from gradsight.app.analyses.discover.record import (
    FORMAT_VERSION,
    RECORD,
    Effect,
    Effects,
    Recheck,
    TrialRecord,
    Verdict,
)
from gradsight.app.analyses.gate import GateResult
from gradsight.app.errors import UserError
from gradsight.explain.cues.evidence import FEWEST_SOURCES, MeanEffect
from gradsight.explain.cues.interventions import Trial
from gradsight.models import Labels
from gradsight.models.errors import some


class EarlierCue(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    id: str
    label: str = Field(alias="class")
    class_index: int | None = None
    verdict: Verdict
    paste: Effect
    removal: Effect
    trials: list[TrialRecord] = Field(max_length=200)

    def trials_on(self, names: Container[str | None]) -> list[TrialRecord]:
        """Give the trials whose images are among these, where None is the host of a removal."""
        return [trial for trial in self.trials if trial.source in names and trial.host in names]

    def needs_more_than(self, trials: Sequence[TrialRecord]) -> bool:
        """Whether so few of its trials could not confirm it."""
        sources = {trial.source for trial in trials if trial.host}
        too_few = len(sources) < FEWEST_SOURCES <= self.paste.images
        return too_few or len(trials) < 0.8 * len(self.trials)


class EarlierImage(BaseModel):
    name: str
    sha256: str | None
    # Only a gate reads these two.
    truth: str | None = Field(default=None, exclude_if=lambda label: label is None)
    predicted: str | None = Field(default=None, exclude_if=lambda label: label is None)


class Earlier(BaseModel):
    """The part of a `discovery.json` that a recheck needs. Images are known by their content."""

    format_version: int
    cues: list[EarlierCue] = Field(max_length=1000)
    images: list[EarlierImage]

    @classmethod
    def of(cls, document: Mapping[str, Any] | bytes) -> Self:
        if isinstance(document, bytes):
            try:
                document = TypeAdapter(dict[str, Any]).validate_json(document)
            except ValidationError:
                raise UserError(f"recheck is not a {RECORD}: it holds no JSON object.") from None
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"That {RECORD} has format {version}; upgrade Gradsight to read it.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise UserError(f"recheck must be a {RECORD} ({where}: {first['msg']}).") from None

    def without_predictions(self) -> Self:
        """Keep only the trials' images, which are all that a run with no gate has to store."""
        used = {name for cue in self.cues for t in cue.trials for name in (t.source, t.host)}
        images = [EarlierImage(name=i.name, sha256=i.sha256) for i in self.images if i.name in used]
        return self.model_copy(update={"images": images})

    def class_of(self, cue: EarlierCue, labels: Labels) -> int:
        """By name, since retraining may reorder the classes. The index settles a shared name."""
        named = [index for index, label in enumerate(labels) if label == cue.label]
        if not named:
            raise UserError(f"The cue {cue.id} is of {cue.label!r}, a class that this model lacks.")
        if len(named) == 1:
            return named[0]
        if cue.class_index is None or cue.class_index not in named:
            raise UserError(
                f"The cue {cue.id} is of {cue.label!r}, which names {len(named)} classes here."
            )
        return cue.class_index

    def check_repeatable(self, digests: Container[str | None]) -> None:
        """Refuse images among which too few of a cue's trials could be repeated."""
        present = {None, *(i.name for i in self.images if i.sha256 and i.sha256 in digests)}
        for cue in self.cues:
            if cue.needs_more_than(cue.trials_on(present)):
                names = (n for t in cue.trials for n in (t.source, t.host) if n not in present)
                raise UserError(
                    f"The cue {cue.id} was tested on images that are missing or changed here, "
                    f"such as {next(names)!r}; recheck on the folder in which it was found."
                )

    def photos(self, experiment: Experiment) -> dict[str, Photo]:
        """This run's images, by the names that they had then."""
        by_digest = {photo.sha256: photo for photo in experiment.photos}
        return {i.name: by_digest[i.sha256] for i in self.images if i.sha256 in by_digest}


def check_forbidden(forbidden: Sequence[str], earlier: Earlier | None) -> list[str]:
    """Refuse a gate that cannot be decided, and warn of a cue that may be the wrong one."""
    if not forbidden:
        return []
    if earlier is None:
        raise UserError(f"--forbid names a cue of an earlier run; give its {RECORD} as --recheck.")
    cues = {cue.id: cue for cue in earlier.cues}
    for name in forbidden:
        if name not in cues:
            raise UserError(
                f"--forbid {name} is not among that file's cues: {some(cues, 12) or 'none'}."
            )
        if cues[name].paste.images < FEWEST_SOURCES:
            raise UserError(f"--forbid {name} could never pass, because too few images test it.")
    if not any(image.predicted is not None for image in earlier.images):
        raise UserError(f"--forbid needs the earlier model's predictions; give the whole {RECORD}.")
    return [
        f"{name} was already unconfirmed in that file; is it the cue that you mean?"
        for name in forbidden
        if cues[name].verdict != "relied_on"
    ]


def recheck(experiment: Experiment, earlier: Earlier) -> list[Recheck]:
    photos, found = earlier.photos(experiment), []
    for cue in earlier.cues:
        records = cue.trials_on({None, *photos})
        before = {
            Trial(
                (source := photos[each.source]).position,
                source.region.to_unit(each.box),
                source.region.to_unit(each.control),
                None if each.host is None else photos[each.host].position,
            ): each.effect
            for each in records
        }
        group = earlier.class_of(cue, experiment.served.labels)
        tested = Tested.run(experiment, group, list(before))
        # Each cue is judged alone, because a correction would make a gate easier to pass.
        verdict, reason = tested.verdict(tested.both.p)
        unanswered = len(before) - len(tested.results)
        if obstacle := _obstacle(cue, photos, unanswered):
            small = gate.Check(False, obstacle)
            reason = reason if verdict == "relied_on" else obstacle
        else:
            small = _no_effect(tested, verdict)
        changes: list[Sequence[tuple[int, float]]] = [
            [(t.source, o.effect - before[t]) for t, o in tested.of_kind(pasted=pasted)]
            for pasted in (True, False)
        ]
        paste, removal = (as_effect(MeanEffect.of(each), len(each)) for each in changes)
        found.append(
            Recheck(
                id=cue.id,
                label=cue.label,
                class_index=group,
                verdict=verdict,
                reason=reason,
                verdict_before=cue.verdict,
                before=Effects(paste=cue.paste, removal=cue.removal),
                now=Effects(paste=tested.effect(pasted=True), removal=tested.effect(pasted=False)),
                difference=Effects(paste=paste, removal=removal),
                no_effect=small.passed,
                no_effect_reason=small.reason,
            )
        )
    return found


def _obstacle(cue: EarlierCue, photos: Mapping[str, Photo], unanswered: int) -> str | None:
    """Say why the repeated trials cannot show that a cue is gone, whatever their figures."""
    records = cue.trials_on({None, *photos})
    if cue.needs_more_than(records):
        return f"Only {len(records)} of its {len(cue.trials)} trials have their images here."
    if unanswered:
        return f"The model gives no finite answer on {unanswered} of its {len(records)} trials."
    if _is_out_of_view(cue, photos):
        return "It often lies outside this model's crop of the photos, where it cannot be tested."
    return None


def _no_effect(tested: Tested, verdict: Verdict) -> gate.Check:
    def intervention(name: str, *, pasted: bool) -> gate.Intervention:
        outcomes = [outcome for _, outcome in tested.of_kind(pasted=pasted)]
        return gate.Intervention(name, tested.estimate(pasted=pasted), outcomes)

    paste = intervention("Pasting it", pasted=True)
    small = gate.no_effect(paste, intervention("Removing it", pasted=False), tested.gap)
    if small.passed and verdict == "relied_on":
        return gate.Check(
            False,
            f"Its mean effect of {tested.both.mean:.2f} is significantly above 0, and reaches the "
            f"{tested.min_effect:.2f} from which a cue counts.",
        )
    return small


def gate_of(experiment: Experiment, earlier: Earlier, forbidden: Sequence[Recheck]) -> GateResult:
    failed_before = {image.name for image in earlier.images if image.predicted is None}
    failed = [
        row.name for row in experiment.run.rows() if row.error and row.name not in failed_before
    ]
    answered = {image.sha256 for image in earlier.images if image.predicted is not None}
    new_images = {photo.sha256 for photo in experiment.photos} - answered
    return gate.decide(forbidden, list(_paired(experiment, earlier)), failed, len(new_images))


def _paired(experiment: Experiment, earlier: Earlier) -> Iterator[gate.PairedImage]:
    """Pair the two models' answers on each different image. Today's labels judge both."""
    labels, photos = experiment.served.labels, earlier.photos(experiment)
    known = set(labels)
    for image in {image.sha256: image for image in earlier.images}.values():
        if image.predicted is None:
            continue
        photo = photos.get(image.name)
        truths = tuple(labels[index] for index in photo.item.truths) if photo else ()
        then = image.predicted if image.truth is None else image.truth
        # An answer under a name that this model lacks can only be judged by its own run's label.
        judges = truths if truths and image.predicted in known else (then,)
        yield gate.PairedImage(
            name=image.name,
            classes=truths or (then,),
            labelled=bool(truths) or image.truth is not None,
            was_right=image.predicted in judges,
            predicted=labels[photo.predicted] if photo else None,
        )


def _is_out_of_view(cue: EarlierCue, photos: Mapping[str, Photo]) -> bool:
    boxes = [photos[t.source].region.to_unit(t.box) for t in cue.trials if t.source in photos]
    centres = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in boxes]
    return sum(min(centre) < 0 or max(centre) > 1 for centre in centres) > 0.1 * len(boxes)


def out_of_view(experiment: Experiment, earlier: Earlier) -> list[str]:
    """A warning if this model's crop is tighter, and leaves out cues that the earlier one saw."""
    photos = earlier.photos(experiment)
    hidden = [cue.id for cue in earlier.cues if _is_out_of_view(cue, photos)]
    if not hidden:
        return []
    return [
        f"Earlier cues often lie outside this model's crop of the photos: {some(hidden)}. Such a "
        "trial tests the nearest patch instead, so a smaller effect may come from the crop alone."
    ]
