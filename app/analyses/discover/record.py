"""`discovery.json`. Fields may be added to a format version, but never renamed or changed."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.provenance import Environment, ModelRecord
from gradsight.explain.geometry import PixelBox

FORMAT_VERSION = 1
RECORD = "discovery.json"

Verdict = Literal["relied_on", "unconfirmed"]
#: Rounded, because the last digits depend on how images were batched.
Figure = Annotated[float, AfterValidator(lambda value: round(value, 3))]


class _OfAClass(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    label: str = Field(validation_alias="class", serialization_alias="class")
    class_index: int = Field(description="Among the model's outputs, whose labels may repeat.")


class Effect(BaseModel):
    """On the class's margin, which is its log-odds, beyond the effect of a matched control."""

    effect: Figure | None
    ci95: tuple[Figure, Figure] | None
    flips: int = Field(0, description="Trials in which the cue decided the prediction.")
    trials: int = 0
    images: int = Field(0, description="That the cue came from. None of them formed it.")


class Sighting(BaseModel):
    name: str
    box: PixelBox
    strength: Figure


class Sign(BaseModel):
    name: Literal["same_pixels", "fixed_place", "at_border", "outside_boxes", "on_errors"]
    value: Figure
    text: str


class TrialRecord(BaseModel):
    """The cue in `source` was pasted on `host`, or with no host was removed."""

    model_config = ConfigDict(allow_inf_nan=False)

    source: str
    host: str | None
    box: PixelBox
    control: PixelBox
    effect: Figure


class CueVerdict(_OfAClass):
    """A cue without its two long lists."""

    id: str
    rank: int
    verdict: Verdict
    reason: str
    paste: Effect
    removal: Effect
    min_effect: Figure | None = Field(description="That the mean of the two had to reach.")
    p: float = Field(description="Of that mean, corrected for all of the run's cues.")
    signs: list[Sign]
    in_class: int = Field(description="How many of `images` are of this class.")


class Cue(CueVerdict):
    images: list[Sighting] = Field(description="Of any class, the strongest first.")
    trials: list[TrialRecord] = Field(description="What a recheck repeats.")


class ProbeResult(_OfAClass):
    name: str
    description: str = Field(description="How the class's images differ, such as 'bluer'.")
    separation: Figure = Field(description="The chance that one of them is more so than another.")
    effect: Figure | None = Field(
        description="On the margin, of making an image that much more so."
    )
    ci95: tuple[Figure, Figure] | None
    verdict: Verdict


class Effects(BaseModel):
    paste: Effect
    removal: Effect


class Recheck(_OfAClass):
    """`difference` is now less before, paired by trial."""

    id: str
    verdict: Verdict
    reason: str
    verdict_before: Verdict
    before: Effects
    now: Effects
    difference: Effects
    no_effect: bool = Field(False, description="Whether its effect is shown to be small.")
    no_effect_reason: str = Field("", description="The figures that show it, or why none do.")


class ClassAccuracy(_OfAClass):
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
    cues: list[str]


class Errors(BaseModel):
    accuracy: Figure
    classes: list[ClassAccuracy]
    confusions: list[Confusion]
    misclassified: list[Mistake]


class ExaminedClass(_OfAClass):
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
    layers: list[str]


class DiscoveryRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str
    summary: str
    model: ModelRecord
    environment: Environment
    plan: DiscoveryPlanRecord
    classes: list[ExaminedClass] = Field(description="Those that were searched for cues.")
    errors: Errors | None = Field(description="Only with labels.")
    cues: list[Cue]
    probes: list[ProbeResult] = Field(description="The properties that differ between the classes.")
    recheck: list[Recheck] | None
    gate: GateResult | None = Field(None, description="Only if cues were forbidden.")
    warnings: list[str]
    notes: list[str] = Field([], description="How the labels and boxes were read.")
    images: list[DiscoveryImage]
