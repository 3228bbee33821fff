"""What was measured of two models, from which their record and its documents are made."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from PIL import Image

from gradsight.app.analyses.compare.record import ComparedImage, ComparedModels, ComparePlan
from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.analyses.provenance import Environment


@dataclass(frozen=True)
class ScoreSeries:
    """One method under one benchmark, with an entry for each image. None is a missing score."""

    method: str
    benchmark: str
    old: Sequence[float | None]
    new: Sequence[float | None]


@dataclass(frozen=True)
class ModelTrials:
    """One model's trials of a finding. The fields are the arguments of `weigh`."""

    observations: Iterable[Observation]  #: In this model's own class indices. Read once.
    labels: Sequence[str] | None
    independent: bool = False
    has_origin: bool = True


@dataclass(frozen=True)
class FindingTrials:
    """A finding's change, made to the same images for both models. Copies of a file come once."""

    id: str
    change: Change | None  #: None if it could not be restored, which `obstacle` then says.
    old: ModelTrials
    new: ModelTrials
    #: Why these trials cannot show that it is gone, such as that it lies outside the new crop.
    obstacle: str | None = None
    discovered: bool = False


@dataclass(frozen=True)
class Measurements:
    models: ComparedModels
    environment: Environment
    plan: ComparePlan
    images: Sequence[ComparedImage]
    scores: Sequence[ScoreSeries] = ()
    findings: Iterable[FindingTrials] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    old_environment: Environment | None = None


@dataclass(frozen=True)
class MapPair:
    """An image, and each model's map drawn over it."""

    picture: Image.Image
    old: Image.Image
    new: Image.Image


@dataclass(frozen=True)
class ChangedPair:
    """An image under a finding's control, and under its change."""

    name: str
    control: Image.Image
    changed: Image.Image


@dataclass(frozen=True)
class ComparePictures:
    maps: Mapping[int, MapPair] = field(default_factory=dict)  #: By position, for `pictured`.
    findings: Mapping[str, Sequence[ChangedPair]] = field(default_factory=dict)  #: By id.
