"""The documents that a run keeps on disk.

Every later release has to read these. A new field needs a default; any other change needs a
step in `upgrades`.
"""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gradsight.app.datasets import Item, Mask
from gradsight.app.datasets.label_volume import LabelVolume
from gradsight.app.imaging.sources import Source
from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.runs.places import Place
from gradsight.app.runs.summary import Summary
from gradsight.app.service.identity import ModelIdentity
from gradsight.app.settings import Precision
from gradsight.explain.geometry import PixelBox


def now() -> datetime:
    return datetime.now(UTC)


class Layout(BaseModel):
    """What the analysis stores, so that results can be checked and served without its code."""

    columns: list[str]
    rows_per_image: int
    artefacts: bool
    attachments: bool = False
    stages: list[str]
    files: list[str]
    #: Those that a run may succeed without.
    optional_files: list[str] = Field(default=[], exclude_if=lambda names: not names)
    #: Whether it measures only the images of its rounds.
    in_rounds: bool = Field(default=False, exclude_if=lambda in_rounds: not in_rounds)


class RunRecord(BaseModel):
    """What was asked for. It never changes."""

    created_at: datetime = Field(default_factory=now)
    owner: str = DEFAULT_NAME  #: The name of the key that submitted it.
    name: str | None = None
    source: str | None = None  #: The id of the evaluation whose images it took.
    url: str | None = Field(default=None, exclude_if=lambda url: url is None)  #: Of its images.
    #: If any of a job's images stay in a store: a digest of them all, as they were listed.
    images_digest: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    release: str
    model: ModelIdentity
    #: The second model of a comparison.
    against: ModelIdentity | None = Field(default=None, exclude_if=lambda model: model is None)
    precision: Precision
    analysis: str
    plan: dict[str, Any]  #: The analysis's options, with every default spelled out.
    layout: Layout
    extensions: dict[str, str] = {}  #: A digest of the code of each plugin's class that it uses.
    max_image_bytes: int
    max_image_pixels: int
    total: int
    warnings: list[str] = []
    notes: list[str] = []  #: How its labels and boxes were read.

    @property
    def is_in_a_store(self) -> bool:
        return self.images_digest is not None

    @property
    def models(self) -> list[ModelIdentity]:
        return [self.model, self.against] if self.against else [self.model]

    @property
    def digests(self) -> frozenset[str]:
        """Those of the models that a process needs to run it."""
        return frozenset(model.digest for model in self.models)


class Start(BaseModel):
    """When the first worker began, and its precision plan. No later worker may be coarser."""

    at: datetime = Field(default_factory=now)
    plan: str
    error: float | None


class Round(BaseModel):
    """The images that a run in rounds measures next. A round with none ends the measuring."""

    positions: list[int]
    needs: dict[str, Any] = {}  #: What the analysis has to measure on them, in its own terms.


class StageRecord(BaseModel):
    sizes: dict[str, int]  #: Of the files that the stage wrote, by name.
    warnings: list[str] = []


class RunOutcome(BaseModel):
    at: datetime = Field(default_factory=now)
    status: Literal["succeeded", "failed", "cancelled"]
    error: str | None = None
    summary: list[Summary] | None = None
    failed_images: int | None = None


class AnnotatedImage(BaseModel):
    """An image's name, labels and boxes, as they are stored."""

    name: str
    truth: int | None = None
    boxes: tuple[PixelBox, ...] = Field((), description="xmin, ymin, xmax, ymax")
    drawn_on: tuple[int, int] | None = Field(None, description="The boxes' image's width, height.")
    mask: Mask | None = Field(None, description="Its width, height and COCO's compressed runs.")
    other_truths: tuple[int, ...] = Field((), description="An image's labels after the first.")
    inputs: dict[str, Any] = Field(
        {}, description="Its values of further inputs.", exclude_if=lambda inputs: not inputs
    )
    label_volume: LabelVolume | None = Field(
        None, description="A scan's, as bits.", exclude_if=lambda volume: volume is None
    )

    @classmethod
    def of(cls, item: Item, **others: Any) -> Self:
        return cls(**_annotations(item), **others)

    def item(self, source: Source, error: str | None, **others: Any) -> Item:
        return Item(source=source, error=error, **others, **_annotations(self))


class ItemRecord(AnnotatedImage):
    file: Place
    error: str | None = None
    held_out: bool = False
    views: dict[str, Place] = {}  #: The file of each of its second views.


def _annotations(image: Item | AnnotatedImage) -> dict[str, Any]:
    return {field: getattr(image, field) for field in AnnotatedImage.model_fields}
