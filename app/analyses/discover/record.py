"""`discovery.json`. Fields may be added to a format version, but never renamed or changed.

Boxes are [left, top, right, bottom] in the upright image's pixels. Every `class` is a label, and
has a `class_index` beside it.
"""

from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, computed_field

from gradsight.app.analyses.discover.background import Background
from gradsight.app.analyses.discover.leaks import Leak
from gradsight.app.analyses.findings.record import Accuracies, Figure, Finding, OfAClass, Verdict
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.provenance import Environment, ModelRecord
from gradsight.explain.geometry import PixelBox

FORMAT_VERSION = 1
RECORD = "discovery.json"
ENOUGH_IMAGES = 30  #: In a class with fewer, a cue is easily missed.

#: These probes are of how a picture was taken and stored. The others may be of the object's own
#: colours, and are suspected only if they cost this much accuracy.
_ARTEFACTS, _COSTLY = ("sharpness", "noise", "compression", "border"), 0.1


class Effect(BaseModel):
    """On the class's margin, which is its log-odds, beyond the effect of a matched control."""

    effect: Figure | None
    ci95: tuple[Figure, Figure] | None
    flips: int = Field(default=0, description="Trials in which the cue decided the prediction.")
    trials: int = 0
    images: int = Field(default=0, description="That the cue came from. None of them formed it.")


class Sighting(BaseModel):
    """An image in which a cue was found."""

    name: str
    box: PixelBox
    strength: Figure = Field(description="How well that place matches the cue's detector.")


class Sign(BaseModel):
    """A measured sign that a cue is a shortcut. `text` says it in words.

    - `same_pixels`: the fine detail of its sightings has a median correlation of 0.65 or more.
    - `fixed_place`: three in four sightings are within 8% of the side of one place.
    - `at_border`: three in four are centred in the outer 16% of the model's input.
    - `outside_boxes`: three in four lie mostly outside the image's boxes.
    - `on_errors`: it is more common on images that are wrongly taken for its class than on the
      other images of other classes, by Fisher's test at 1%.
    """

    name: Literal["same_pixels", "fixed_place", "at_border", "outside_boxes", "on_errors"]
    value: Figure
    text: str


class TrialRecord(BaseModel):
    """The cue in `source` was pasted on `host`, or with no host was removed."""

    model_config = ConfigDict(allow_inf_nan=False)

    source: str
    host: str | None
    box: PixelBox
    control: PixelBox = Field(description="The other patch of `source` that the control took.")
    effect: Figure
    faded: bool = Field(
        default=False, description="Whether a paste fades into its host at the edge."
    )
    partners: list[PixelBox] = Field(
        [],
        max_length=16,
        exclude_if=lambda partners: not partners,
        description="Other cues in `source`, which were pasted or removed in both arms.",
    )


class Effects(BaseModel):
    paste: Effect
    removal: Effect


class Together(Effects):
    """One of the two tests again, with other cues of the class pasted or removed in both arms."""

    cues: list[str] = Field(description="The ids of those other cues.")
    repeated: Literal["paste", "removal"]
    trials: list[TrialRecord] = Field(max_length=100)


class Cost(BaseModel):
    """What a finding's change does to a model's answers."""

    tested: int = 0
    flips: int = 0
    accuracy: Accuracies | None = None


def cost_of(found: Finding | Cost) -> float:
    """Give the fall in accuracy from the control, or with no labels the share that flips."""
    if found.accuracy:
        return found.accuracy.control - found.accuracy.after
    return found.flips / max(found.tested, 1)


def hints_at_shortcut(signs: list[Sign]) -> bool:
    """Being on mistakes is not enough, since an object's own parts mislead a model too."""
    return any(sign.name != "on_errors" for sign in signs)


class CueVerdict(Finding, OfAClass):
    """A cue without its two long lists. The fields of a `Finding` are those of pasting it."""

    rank: int
    paste: Effect
    removal: Effect
    together: Together | None = Field(
        default=None, description="Only if other cues may have hidden it."
    )
    min_effect: Figure | None = Field(description="That the mean of the two had to reach.")
    p: float = Field(description="Of that mean, corrected for all of the run's cues.")
    signs: list[Sign]
    in_class: int = Field(description="How many of `images` are of this class.")

    @computed_field(description="Whether it is relied on, and looks like a shortcut.")  # type: ignore[prop-decorator]
    @property
    def suspect(self) -> bool:
        return self.verdict == "relied_on" and hints_at_shortcut(self.signs)


class Cue(CueVerdict):
    images: list[Sighting] = Field(description="Of any class, the strongest first.")
    trials: list[TrialRecord] = Field(description="What a recheck repeats.")


class ProbeResult(Finding, OfAClass):
    id: str = Field(validation_alias=AliasChoices("id", "name"))
    name: str
    description: str = Field(description="How the class's images differ, such as 'bluer'.")
    separation: Figure = Field(description="The chance that one of them is more so than another.")
    effect: Figure | None = Field(
        description="On the margin, of making an image that much more so."
    )
    ci95: tuple[Figure, Figure] | None

    @computed_field(description="Whether it is relied on, and looks like a shortcut.")  # type: ignore[prop-decorator]
    @property
    def suspect(self) -> bool:
        return self.verdict == "relied_on" and (self.name in _ARTEFACTS or cost_of(self) >= _COSTLY)


class Rechecked(Finding):
    """An earlier finding, on this model."""

    verdict_before: Verdict
    cost_before: Cost | None = None
    suspected: bool = Field(default=False, description="Whether it was a suspect, or is one now.")
    no_effect: bool = Field(default=False, description="Whether its effect is shown to be small.")
    no_effect_reason: str = Field(
        default="", description="The figures that show it, or why none do."
    )


class Recheck(Rechecked, OfAClass):
    """An earlier cue. `difference` is now less before, paired by trial."""

    before: Effects
    now: Effects
    difference: Effects
    found_share: Figure | None = Field(
        default=None,
        description="Its paste's effect in the run that found it, as a share of that model's gap.",
    )
    together: Together | None = None
    signs: list[Sign] = Field(default=[], description="From the run that found it.")
    trials: list[TrialRecord] = Field(default=[], description="What a further recheck repeats.")


class ProbeRecheck(Rechecked, ProbeResult):
    pass


class ClassAccuracy(OfAClass):
    images: int
    accuracy: Figure


class Confusion(BaseModel):
    truth: str
    predicted: str
    images: int


class Mistake(BaseModel):
    name: str
    truth: str
    predicted: str
    probability: Figure
    cues: list[str] = Field(description="The ids of the cues that were found on it.")


class FolderAccuracy(BaseModel):
    accuracy: Figure
    classes: list[ClassAccuracy]


class Errors(FolderAccuracy):
    confusions: list[Confusion]
    misclassified: list[Mistake]


class ExaminedClass(OfAClass):
    images: int


class DiscoveryImage(BaseModel):
    name: str
    sha256: str | None = Field(description="Of the file.")
    truth: str | None
    predicted: str | None
    error: str | None


class DiscoveryPlanRecord(BaseModel):
    only: list[str] | None
    seed: int
    layers: list[str] = Field(description="Those whose features were searched.")


class DiscoveryRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str
    summary: str
    headline: str = Field(default="", description="The first sentence of `summary`.")
    model: ModelRecord
    environment: Environment
    plan: DiscoveryPlanRecord
    classes: list[ExaminedClass] = Field(description="Those that were searched for cues.")
    errors: Errors | None = Field(description="Only with labels.")
    cues: list[Cue]
    probes: list[ProbeResult] = Field(description="The properties that differ between the classes.")
    background: Background | None = Field(
        default=None, description="None with fewer than two classes."
    )
    leaks: list[Leak] = Field(
        default=[], description="Traits of the files that give the class away."
    )
    recheck: list[Recheck] | None = Field(
        description="In a recheck, the earlier run's cues on this model."
    )
    recheck_probes: list[ProbeRecheck] = []
    recheck_background: Rechecked | None = None
    accuracy_before: FolderAccuracy | None = Field(
        default=None, description="The earlier run's, in a recheck."
    )
    gate: GateResult | None = Field(default=None, description="Only if findings were forbidden.")
    warnings: list[str]
    notes: list[str] = Field(default=[], description="How the labels and boxes were read.")
    images: list[DiscoveryImage]
