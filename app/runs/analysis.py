"""What an analysis gives the loop. The loop handles chunks, faults, storage and progress."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

from pydantic import BaseModel

from gradsight.app.datasets import Item
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import NoOptions
from gradsight.app.runs.exhibits import Exhibit
from gradsight.app.runs.files import Content
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import Round
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch, Runner
from gradsight.explain.registry import Registry
from gradsight.models.tasks.base import Subject


@dataclass(frozen=True)
class Case:
    """An image that has been decoded, and is ready to be measured."""

    position: int
    item: Item
    prepared: Prepared
    #: What is asked about it, where an analysis asks anything.
    subject: Subject | None = field(default=None, kw_only=True)
    #: In a run in rounds, the `needs` of this image's round.
    needs: Mapping[str, Any] | None = field(default=None, kw_only=True)

    def runner(self, served: ServedModel) -> Runner:
        return self.subject.runner(served.runner) if self.subject else served.runner


@dataclass(frozen=True)
class ImageResult:
    rows: Sequence[ImageRow]  #: `rows_per_image` of them, which users download.
    artefact: BaseModel | None = None  #: A few kilobytes more, which only the stages read.
    #: Whole files by name, such as pictures. They too are kept only for the stages.
    attachments: Mapping[str, bytes] = field(default_factory=dict)


#: What is left of an image's work once the model has run, to be done off the device's thread.
Deferred = Callable[[], ImageResult]


@dataclass(frozen=True)
class StageInput:
    """All that the run has so far. Rows and artefacts are read from disk anew at each call."""

    folder: RunFolder
    items: Sequence[Item]
    rows: Callable[[], Iterator[Any]]
    artefacts: Callable[[], Iterator[Any]]
    on_device: Callable[[Callable[[], Any]], Any]  #: Runs work that uses the model.
    attachments: Callable[[], Iterator[dict[str, bytes]]]  #: Those of each image in turn.


@dataclass(frozen=True)
class StageOutput:
    files: Mapping[str, Content | bytes]  #: By name. A later stage reads one with `folder.file`.
    warnings: Sequence[str] = field(default=())


class LostImagesError(Exception):
    """A stage can no longer read these images as they were measured.

    Each then fails alone, with its reason, and the stages start again without it.
    """

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons  #: By position.


class References(Protocol):
    """Some of a run's images, with which every image is compared."""

    def positions(self, items: Sequence[Item]) -> Sequence[int]:
        """Choose them, in the same way in every process."""

    def take(self, cases: Sequence[Case]) -> None:
        """Receive those that could be decoded, before this process measures any image."""


@dataclass(frozen=True)
class Schedule:
    """How a run's images depend on each other. By default each is measured, and by itself."""

    references: References | None = None
    #: Chooses the images a round at a time, whenever those so far have their rows. The run may
    #: then end without the rest.
    next_round: Callable[[StageInput], Round] | None = None

    def reference_positions(self, items: Sequence[Item]) -> Sequence[int]:
        return self.references.positions(items) if self.references else ()


class Analysis(ABC):
    """Options that have been checked against their model.

    Any process may build one from the stored options and measure any of the images. So an image's
    result depends on no other image but through the `schedule`, and nothing else is
    kept between calls.
    """

    Options: ClassVar[type] = NoOptions  #: Its declaration. `options` has every key of it.
    Row: ClassVar[type[ImageRow]] = ImageRow
    Artefact: ClassVar[type[BaseModel] | None] = None
    #: Making them costs so much, beside the model, that all cores share `load` and deferred work.
    has_attachments: ClassVar[bool] = False
    stages: ClassVar[tuple[str, ...]] = ()  #: Run in this order, once every image has its rows.
    files: ClassVar[tuple[str, ...]] = ()  #: The stages' files that users get.

    rows_per_image = 1
    passes = 1  #: The most model passes that one image costs.
    schedule = Schedule()

    def __init__(self, served: ServedModel, options: Any) -> None:
        """Raise for options that do not fit the model. `self.options` spells out every default."""
        self.served, self.options = served, options
        self.warnings: list[str] = []

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        """Make the analysis of a new run. Override it to choose defaults, or to refuse a batch."""
        return cls(served, options)

    def expected_passes(self, images: int) -> int:
        """Estimate the model passes of a whole run."""
        return self.passes * images

    def load(self, position: int, item: Item) -> Case:
        """Decode an image, off the device's thread. An error fails this image alone."""
        return Case(position, item, self.served.reader.prepare(item.source))

    @abstractmethod
    def measure(self, cases: Sequence[Case], batch: Batch) -> Sequence[ImageResult | Deferred]:
        """Measure each case, on the device's thread. `batch` holds the cases' tensors."""

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        """Give the result of an image that cannot be measured."""
        fields = image_fields(position, item, self.served.labels) | {"error": error}
        artefact = self.Artefact.model_validate(fields) if self.Artefact else None
        return ImageResult([self.Row.model_validate(fields)] * self.rows_per_image, artefact)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        raise NotImplementedError(f"{type(self).__name__} lists the stage {stage} but lacks it")

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        """Summarise the rows so far. This is also called where the model is not loaded."""
        return []

    @classmethod
    def exhibits(cls, folder: RunFolder) -> Iterable[Exhibit]:
        """Offer the gallery what a run that has succeeded has in its files."""
        return ()


ANALYSES: Registry[Analysis] = Registry("analysis")
