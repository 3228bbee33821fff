"""What an analysis gives the loop. The loop handles chunks, faults, storage and progress."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from pydantic import BaseModel

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import NoOptions
from gradsight.app.runs.exhibits import Exhibit
from gradsight.app.runs.files import Content
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.runs.records import Round
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.runs.summary import Summary
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.pacing import Pacing
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch, Runner
from gradsight.models.tasks.base import Subject

_T = TypeVar("_T")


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
    inputs: ImageInputs | None = field(default=None, kw_only=True)  #: See `with_inputs`.

    def with_inputs(self, served: ServedModel) -> Self:
        """Add the image's values of this model's further inputs. It decodes any second view."""
        if not served.model.inputs:
            return self
        inputs = ImageInputs.of_item(served, self.item, to_draw=self.prepared.canvas is not None)
        warnings = (*self.prepared.warnings, *inputs.warnings)
        return replace(self, inputs=inputs, prepared=replace(self.prepared, warnings=warnings))

    def runner(self, served: ServedModel) -> Runner:
        if served.model.inputs and self.inputs is None:
            raise RuntimeError("the case lacks its further inputs")
        runner = self.inputs.runner(served) if self.inputs else served.runner
        return self.subject.runner(runner) if self.subject else runner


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
    #: Takes what the stage is at, and how many of how many steps of that are done. It shows them
    #: as the run's progress, and raises `AbandonedError` if the run is to stop.
    advance: Callable[[str, int, int], None]
    abandoned: threading.Event  #: Is set once the run is cancelled, or the process is stopping.
    priority: Priority  #: That of the run's work on the device.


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


class Analysis:
    """Options that have been checked against their model.

    Any process may build one from the stored options and measure any of the images. So an image's
    result depends on no other image but through the `schedule`, and nothing else is
    kept between calls.

    A subclass needs only `measure`. A run uses its members in this order:

    - `check_model` and `plan` refuse what cannot work, and choose the defaults. `Options` declares
      what may be asked, and `passes` is what one image costs.
    - `load` decodes each image, and `measure` gives a batch's rows, which are of the class `Row`.
      It may also give an `Artefact` for the stages.
    - `run_stage` is called for each of `stages`, once every image has its rows. Users get those of
      its files that `files` or `optional_files` name.
    - `summarise` and `exhibits` give what the status and the gallery show.
    """

    Options: ClassVar[type] = NoOptions  #: Its declaration. `options` has every key of it.
    Row: ClassVar[type[ImageRow]] = ImageRow
    Artefact: ClassVar[type[BaseModel] | None] = None
    #: Making them costs so much, beside the model, that all cores share `load` and deferred work.
    has_attachments: ClassVar[bool] = False
    stages: tuple[str, ...] = ()  #: Run in this order, once every image has its rows.
    files: tuple[str, ...] = ()  #: The stages' files that users get.
    optional_files: ClassVar[tuple[str, ...]] = ()  #: More of those, which a run may end without.
    takes_holdout: ClassVar[bool] = False  #: Whether some of its items may be `held_out`.

    rows_per_image = 1
    passes = 1  #: The most model passes that one image costs.
    #: Whether an image takes so long that `measure_alone` replaces `load` and `measure`.
    measures_alone = False
    schedule = Schedule()
    against: ServedModel | None = None  #: The second model, which only a `PairAnalysis` has.

    def __init__(self, served: ServedModel, options: Any) -> None:
        """Raise for options that do not fit the model. `self.options` spells out every default."""
        self.served, self.options = served, options
        self.warnings: list[str] = []

    @classmethod
    def terms(cls, served: ServedModel | None) -> dict[str, dict[str, str]]:
        """Explain the names that are in no registry, by the option that they are values of."""
        return {}

    @classmethod
    def check_model(cls, served: ServedModel) -> None:
        """Refuse a model that no options and no images would suit."""

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        """Make the analysis of a new run. Override it to choose defaults, or to refuse a batch."""
        return cls(served, options)

    def with_models(self, served: ServedModel, against: ServedModel | None) -> "Analysis":
        """Make the same analysis on other forms of its models, such as more precise ones."""
        return built(type(self), served, self.options, against)

    def expected_passes(self, images: int) -> int:
        """Estimate the model passes of a whole run."""
        return self.passes * images

    def load(self, position: int, item: Item) -> Case:
        """Decode an image, off the device's thread. An error fails this image alone."""
        return Case(position, item, self.served.reader.prepare(item.source))

    def measure(self, cases: Sequence[Case], batch: Batch) -> Sequence[ImageResult | Deferred]:
        """Measure each case, on the device's thread. `batch` holds the cases' tensors."""
        raise NotImplementedError(f"{type(self).__name__} has neither measure nor results")

    def results(self, cases: Sequence[Case]) -> Sequence[ImageResult | Deferred | None]:
        """Call `measure` on batches that fit. Override it to run more than one model."""
        return in_batches(self.served, cases, self.measure)

    def measure_alone(self, position: int, item: Item, pacing: Pacing) -> ImageResult:
        """Decode and measure one image, off the device's thread, and use that in steps."""
        raise NotImplementedError(f"{type(self).__name__} lacks measure_alone")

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


class PairAnalysis(Analysis):
    """An analysis of two models. `served` is the new one, and the option `against` names the old.

    Its images are labelled with the classes of both.
    """

    def __init__(self, pair: ModelPair, options: Any) -> None:
        super().__init__(pair.new.served, {**options, "against": pair.old.served.name})
        self.pair, self.against = pair, pair.old.served

    def check(self, items: Sequence[Item]) -> None:
        """Refuse a new run's batch, or add to the warnings about it."""


def built(
    kind: type[Analysis], served: ServedModel, options: Any, against: ServedModel | None = None
) -> Analysis:
    """Make the analysis of a run that has been planned."""
    if not issubclass(kind, PairAnalysis):
        return kind(served, options)
    if against is None:
        raise UserError("A comparison needs two models; give against, or use gradsight compare.")
    return kind(ModelPair(served, against), options)


def planned(
    kind: type[Analysis],
    served: ServedModel,
    options: Any,
    items: Sequence[Item],
    against: ServedModel | None = None,
) -> Analysis:
    """Make the analysis of a new run, on one model or on two."""
    if not issubclass(kind, PairAnalysis):
        return kind.plan(served, options, items)
    analysis = built(kind, served, options, against)
    assert isinstance(analysis, PairAnalysis)
    analysis.check(items)
    return analysis


def in_batches(
    served: ServedModel,
    cases: Sequence[Case],
    measure: Callable[[Sequence[Case], Batch], Sequence[_T]],
) -> list[_T | None]:
    """Measure the cases in batches that fit. One on which the model gives NaN gets None."""

    def measure_part(part: range) -> list[_T | None]:
        some = cases[part.start : part.stop]
        batch = Batch(some[0].runner(served), torch.stack([case.prepared.tensor for case in some]))
        results = measure(some, batch)
        finite = served.activation(batch.logits()).isfinite().all(1).tolist()
        return [result if ok else None for result, ok in zip(results, finite, strict=True)]

    most = 1 if served.model.inputs else None  # A runner has one image's further inputs.
    parts = served.runner.in_chunks(len(cases), cases[0].prepared.tensor[None], measure_part, most)
    return [result for part in parts for result in part]
