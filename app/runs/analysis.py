"""What an analysis gives the loop. The loop handles chunks, faults, storage and progress."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from gradsight.app.datasets import Item
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import NoOptions
from gradsight.app.runs.files import Content
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.records import Round
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch, Runner
from gradsight.explain.registry import Registry
from gradsight.models.tasks.base import Subject


class ImageRow(BaseModel):
    """The least that a row says. An analysis adds its columns, each with a default."""

    position: int
    name: str
    error: str | None = None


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
    rows: Sequence[BaseModel]  #: `rows_per_image` of them, which users download.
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


class Analysis(ABC):
    """Options that have been checked against their model.

    Any process may build one from the stored options and measure any of the images. So an image's
    result depends on no other image but through the references or its round, and nothing else is
    kept between calls.
    """

    Options: ClassVar[type] = NoOptions  #: Its declaration. `options` has every key of it.
    Row: ClassVar[type[BaseModel]] = ImageRow
    Artefact: ClassVar[type[BaseModel] | None] = None
    has_attachments: ClassVar[bool] = False
    #: Whether `load` and deferred work cost so much, beside the model, that all cores share them.
    uses_all_cores: ClassVar[bool] = False
    stages: ClassVar[tuple[str, ...]] = ()  #: Run in this order, once every image has its rows.
    files: ClassVar[tuple[str, ...]] = ()  #: The stages' files that users get.

    rows_per_image = 1
    passes = 1  #: The most model passes that one image costs.
    resumable = True  #: False if the results depend on something that the options do not hold.
    #: Whether it chooses its images a round at a time, and may end without the rest.
    in_rounds = False
    erasure: Erasure | None = None  #: For every image.

    def __init__(self, served: ServedModel, options: Any) -> None:
        """Raise for options that do not fit the model. `self.options` spells out every default."""
        self.served, self.options = served, options
        self.warnings: list[str] = []

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        """The analysis for a new run. Override it to choose defaults or refuse a hopeless batch."""
        return cls(served, options)

    @classmethod
    def columns(cls) -> list[str]:
        """Those of `results.csv`."""
        return sorted(cls.Row.model_fields, key=lambda column: column == "position")

    def expected_passes(self, images: int) -> int:
        """Estimate the model passes of a whole run."""
        return self.passes * images

    def reference_positions(self, total: int) -> Sequence[int]:
        """Which of the run's images every image is compared with. The same in every process."""
        return ()

    def take_references(self, cases: Sequence[Case]) -> None:
        """Gets those that could be decoded, before this process measures any image."""
        raise NotImplementedError(f"{type(self).__name__} asks for references but takes none")

    def next_round(self, run: StageInput) -> Round:
        """Called at the start, and whenever the images of the rounds so far have their rows."""
        raise NotImplementedError(f"{type(self).__name__} is in rounds but chooses none")

    def load(self, position: int, item: Item) -> Case:
        """Runs off the device's thread. An error fails this image alone."""
        return Case(position, item, self.served.reader.prepare(item.source, erasure=self.erasure))

    @abstractmethod
    def measure(self, cases: Sequence[Case], batch: Batch) -> Sequence[ImageResult | Deferred]:
        """A result for each case, on the device's thread. `batch` holds the cases' tensors."""

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        """The result of an image that cannot be measured."""
        about = {"position": position, "name": item.name, "truth": item.truth, "error": error}
        artefact = self.Artefact.model_validate(about) if self.Artefact else None
        return ImageResult([self.Row.model_validate(about)] * self.rows_per_image, artefact)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        raise NotImplementedError(f"{type(self).__name__} lists the stage {stage} but lacks it")

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        """For the status, of the rows so far. It is also called where the model is not loaded."""
        return []

    @property
    def name(self) -> str:
        return next(name for name in ANALYSES if ANALYSES[name].cls is type(self))


ANALYSES: Registry[Analysis] = Registry("analysis")
