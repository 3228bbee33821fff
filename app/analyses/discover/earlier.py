"""The part of an earlier `discovery.json` that a recheck needs."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Self

from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from gradsight.app.analyses.discover.experiment import Experiment, Photo
from gradsight.app.analyses.discover.record import (
    FORMAT_VERSION,
    RECORD,
    Cost,
    Effect,
    FolderAccuracy,
    ProbeResult,
    Sign,
    Together,
    TrialRecord,
)
from gradsight.app.analyses.findings.record import Verdict
from gradsight.app.analyses.findings.swap import Regions
from gradsight.app.errors import UserError
from gradsight.explain.cues.evidence import FEWEST_SOURCES, MIN_SHARE
from gradsight.models import Labels
from gradsight.models.errors import some


class EarlierFinding(Cost):
    id: str
    verdict: Verdict


class EarlierBackground(EarlierFinding):
    regions: Regions


class EarlierCue(EarlierFinding, serialize_by_alias=True):
    """A cue that the earlier run found, or one that it rechecked in its turn."""

    label: str = Field(alias="class")
    class_index: int | None = None
    paste: Effect = Field(validation_alias=AliasChoices("paste", AliasPath("now", "paste")))
    removal: Effect = Field(validation_alias=AliasChoices("removal", AliasPath("now", "removal")))
    signs: list[Sign] = Field(default=[])
    together: Together | None = None
    trials: list[TrialRecord] = Field(default=[], max_length=200)
    # A cue that was found has the first, and one that was rechecked the second.
    min_effect: float | None = Field(default=None, exclude_if=lambda effect: effect is None)
    found_share: float | None = Field(default=None, exclude_if=lambda share: share is None)

    @property
    def share(self) -> float | None:
        """Its paste's effect on the model in which it was found, as a share of that one's gap."""
        if self.min_effect and self.paste.effect is not None:
            return MIN_SHARE * self.paste.effect / self.min_effect
        return self.found_share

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
    """Images are known by their content. If that run was a recheck, its findings are carried on."""

    format_version: int
    cues: list[EarlierCue] = Field(max_length=1000)
    probes: list[ProbeResult] = Field(default=[], max_length=1000)
    background: EarlierBackground | None = None
    recheck: list[EarlierCue] | None = Field(default=None, max_length=1000)
    recheck_probes: list[ProbeResult] = Field(default=[], max_length=1000)
    errors: FolderAccuracy | None = None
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

    @property
    def all_cues(self) -> list[EarlierCue]:
        """One for each id. A cue that was found again keeps the trials that first gave its id."""
        carried = {cue.id: cue for cue in self.recheck or () if cue.trials}
        return [*carried.values(), *(cue for cue in self.cues if cue.id not in carried)]

    @property
    def all_probes(self) -> list[ProbeResult]:
        carried = {(probe.name, probe.label) for probe in self.recheck_probes}
        return [*self.recheck_probes, *(p for p in self.probes if (p.name, p.label) not in carried)]

    def without_predictions(self) -> Self:
        """Keep only the trials' images, which are all that a run with no gate has to store."""
        used = {name for cue in self.all_cues for t in cue.trials for name in (t.source, t.host)}
        images = [EarlierImage(name=i.name, sha256=i.sha256) for i in self.images if i.name in used]
        return self.model_copy(update={"images": images})

    def check_repeatable(self, digests: Container[str | None]) -> None:
        """Refuse images among which too few of a cue's trials could be repeated."""
        present = {None, *(i.name for i in self.images if i.sha256 and i.sha256 in digests)}
        for cue in self.all_cues:
            if cue.needs_more_than(trials_on(cue.trials, present)):
                names = (n for t in cue.trials for n in (t.source, t.host) if n not in present)
                raise UserError(
                    f"The cue {cue.id} was tested on images that are missing or changed here, "
                    f"such as {next(names)!r}; recheck on the folder in which it was found."
                )

    def photos(self, experiment: Experiment) -> dict[str, Photo]:
        """This run's images, by the names that they had then."""
        by_digest = {photo.sha256: photo for photo in experiment.photos}
        return {i.name: by_digest[i.sha256] for i in self.images if i.sha256 in by_digest}


def trials_on(trials: Sequence[TrialRecord], names: Container[str | None]) -> list[TrialRecord]:
    """Give the trials whose images are among these, where None is the host of a removal."""
    return [trial for trial in trials if trial.source in names and trial.host in names]


def class_of(found: EarlierCue | ProbeResult, labels: Labels) -> int:
    """Find a class by name, since retraining may reorder them. The index settles a shared name."""
    named = [index for index, label in enumerate(labels) if label == found.label]
    about = f"The finding {found.id} is of {found.label!r}"
    if not named:
        raise UserError(f"{about}, a class that this model lacks.")
    if len(named) == 1:
        return named[0]
    if found.class_index is None or found.class_index not in named:
        raise UserError(f"{about}, which names {len(named)} classes here.")
    return found.class_index


def check_forbidden(forbidden: Sequence[str], earlier: Earlier | None) -> list[str]:
    """Refuse a gate that cannot be decided, and warn of a finding that may be the wrong one."""
    if not forbidden:
        return []
    if earlier is None:
        raise UserError(f"forbid names a cue of an earlier run; give its {RECORD} as recheck.")
    cues = {cue.id: cue for cue in earlier.all_cues}
    others: list[EarlierFinding | ProbeResult] = [*earlier.all_probes]
    if earlier.background:
        others.insert(0, earlier.background)
    other_ids = list(dict.fromkeys(found.id for found in others))
    for name in forbidden:
        if name not in cues and name not in other_ids:
            raise UserError(
                f"The forbidden {name} is not among that file's cues: {some(cues, 12) or 'none'}; "
                f"nor among its other findings: {some(other_ids, 12) or 'none'}."
            )
        if name in cues and cues[name].paste.images < FEWEST_SOURCES:
            raise UserError(f"Forbidding {name} could never pass, because too few images test it.")
    if not any(image.predicted is not None for image in earlier.images):
        raise UserError(f"forbid needs the earlier model's predictions; give the whole {RECORD}.")
    relied = {found.id for found in [*cues.values(), *others] if found.verdict == "relied_on"}
    return [
        f"{name} was not relied on in that file; is it the finding that you mean?"
        for name in forbidden
        if name not in relied
    ]
