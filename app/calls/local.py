"""A model in this process. It runs on the caller's own thread."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gradsight.app.analyses import ANALYSES
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.calls.backend import Observer, RunRequest, check_required
from gradsight.app.calls.listing import limits_for
from gradsight.app.datasets import Item, Listing
from gradsight.app.datasets.holdout import with_holdout
from gradsight.app.errors import DeviceError, UserError
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.options.analyses import AuditOptions, PredictOptions, Question
from gradsight.app.options.checking import checked
from gradsight.app.plugins import load_plugins
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.local import plan_run, run_locally, unpacked_archive
from gradsight.app.runs.loop import Run
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.runs.progress import Progress
from gradsight.app.runs.summary import Summary
from gradsight.app.runs.upgrades.inputs import with_earlier_input
from gradsight.app.service.answers import Predictions, Saliency
from gradsight.app.service.card import ModelCard
from gradsight.app.service.factory import (
    ModelSource,
    build_served,
    calibrated,
    described,
    planned_for_call,
    planned_for_run,
    without_plan,
)
from gradsight.app.service.inspection import card
from gradsight.app.service.pacing import Pacing
from gradsight.app.service.predictions import predict
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.app.service.tiles.maps import USUAL_TILES, TiledRequest
from gradsight.app.settings import Settings
from gradsight.explain import METHODS
from gradsight.models import Labels, Model
from gradsight.models.files.folders import WEIGHT_SUFFIXES
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.remarks import Remark, texts
from gradsight.models.stores import StoreError, is_url, redacted

_PREPROCESSING = ("input", "input_transform")
_DESCRIBING = ("arch", "classes", *_PREPROCESSING)


class LocalBackend:
    """A `Model` is used as and where it is. Any other is loaded when it is first needed."""

    def __init__(self, model: ModelSource, settings: Settings) -> None:
        load_plugins(settings.plugins)
        self.source, self._settings = model, settings
        self.replayed_input: Mapping[str, Any] | None = None  #: As the replayed audit has it.

    @cached_property
    def served(self) -> ServedModel:
        return with_earlier_input(build_served(self.source, self._settings), self.replayed_input)

    def card(self) -> ModelCard:
        self.served = calibrated(self.served)
        return card(self.served)

    def notes(self) -> Sequence[str]:
        return self.served.model.notes

    def warnings(self) -> Sequence[str]:
        return self.served.warnings

    def true_classes(self) -> Labels | None:
        return self.served.true_classes

    def takes_volumes(self) -> bool:
        return self.served.model.input.is_volume

    def limits(self) -> Settings:
        return self.served.settings

    def further_inputs(self) -> Mapping[str, FurtherInput]:
        return self.served.model.inputs

    def allowed_urls(self) -> Sequence[str]:
        return ()

    def methods(self) -> Collection[str]:
        return list(METHODS)

    def predict(self, image: ImageSource, options: Mapping[str, Any]) -> Predictions:
        self.served = planned_for_call(self.served, 1)
        return predict(self.served, image, checked(PredictOptions, options))

    def explain(self, image: ImageSource, question: Mapping[str, Any]) -> Saliency:
        request = SaliencyRequest(self.served, checked(Question, question))
        if request.question["tiles"]:
            self.served = planned_for_call(self.served, USUAL_TILES * request.passes)
            tiled = TiledRequest(self.served, request.question)
            return tiled.answer(image, Pacing.of_request(self.served))
        self.served = planned_for_call(self.served, request.passes)
        if request.served is not self.served:
            request = SaliencyRequest(self.served, request.question)
        return request.answer(image)

    @contextmanager
    def run(self, request: RunRequest, observer: Observer) -> Iterator["LocalResults"]:
        if request.name is not None:
            raise UserError(
                "Only an evaluation on a server has a name; add --server, or leave it out."
            )
        with ExitStack() as stack:
            listing = self._unpacked(
                request.images, stack, tiles=bool(request.options.get("tiles"))
            )
            old = _second(request)
            models = ModelPair(self.served, old.served) if old else self.served
            items, remarks = listing.images, models.remarks
            if request.annotations is not None:
                items, remarks = models.annotated(listing, request.annotations)
            if request.holdout:
                held = models.annotated(
                    self._unpacked(request.holdout[0], stack), request.holdout[1]
                )
                items, remarks = with_holdout((items, remarks), held)
            remarks = [*remarks, *map(Remark.warning, request.warnings)]
            analysis = self._planned(request, items)
            built_in = [name for name in request.required_methods if name not in request.custom]
            check_required(built_in, analysis.options)
            observer.remarked(
                texts(remarks, "note"), [*texts(remarks, "warning"), *analysis.warnings]
            )
            has_started = False

            def on_progress(progress: Progress) -> None:
                nonlocal has_started
                if not has_started:
                    observer.starting(analysis, progress)
                has_started = True
                observer.advanced(progress)

            running = run_locally(
                analysis,
                items,
                remarks,
                keep_in=None if request.custom else request.keep_in,  # No option holds those.
                out=request.out and self._sparing_model(request.out),
                on_progress=on_progress,
            )
            try:
                run = stack.enter_context(running)
            except DeviceError as error:
                raise UserError(f"{error}; repeat the request to resume.") from error
            except StoreError as error:
                if request.keep_in and not request.custom:
                    raise StoreError(f"{error} Repeat the request to resume.") from None
                raise
            finally:
                observer.ended()
            observer.remarked(run.folder.notes(), run.folder.warnings())
            yield LocalResults(run, analysis)

    def _unpacked(
        self, images: Listing | Path, stack: ExitStack, *, tiles: bool = False
    ) -> Listing:
        if isinstance(images, Listing):
            return images
        return stack.enter_context(unpacked_archive(images, limits_for(self, tiles=tiles)))

    def _sparing_model(self, out: OutputFolder) -> OutputFolder:
        """Keep a run from replacing its own model's files, as a repair of a repair could."""
        if (source := self.served.model.source) == "memory":
            return out
        return replace(out, reads=[*out.reads, *described(source, self._settings).files()])

    def _planned(self, request: RunRequest, items: Sequence[Item]) -> Analysis:
        """Plan the analysis, on a calibrated model if the work repays that."""
        old = _second(request)

        def plan() -> Analysis:
            if request.custom:
                options = checked(AuditOptions, request.options)
                return AuditAnalysis.plan(self.served, options, items, request.custom)
            kind = ANALYSES[request.analysis].cls
            against = old.served if old else None
            return plan_run(kind, self.served, request.options, items, request.keep_in, against)

        if request.custom:
            self.served = without_plan(self.served)
            return plan()
        analysis, backends = plan(), [self, old] if old else [self]
        before = [each.served for each in backends]
        after = planned_for_run(before, analysis.expected_passes(len(items)) // len(backends))
        for backend, served in zip(backends, after, strict=True):
            backend.served = served
        return analysis if after == before else plan()


def pair_settings(
    settings: Settings, new: ModelSource, old: ModelSource, of_old: Mapping[str, Any]
) -> tuple[Settings, Settings]:
    """Share out the settings that describe a model between the two of a comparison.

    They describe both, unless only one is a bare checkpoint. Then the other describes itself, and
    its own classes and preprocessing are not overridden. A setting that is also in `of_old` is
    the new model's alone.
    """
    if of_old.keys() & _PREPROCESSING:  # Either way of stating it replaces the other too.
        of_old = {**dict.fromkeys(_PREPROCESSING), **of_old}
    undescribed = dict.fromkeys(_DESCRIBING)
    for_new, for_old = dict[str, Any](), dict[str, Any]()
    if _is_checkpoint(new) and not _is_checkpoint(old):
        for_old = undescribed
    if _is_checkpoint(old) and not _is_checkpoint(new):
        for_new = {name: None for name in undescribed if name not in of_old}
    return settings.model_copy(update=for_new), settings.model_copy(update={**for_old, **of_old})


def _is_checkpoint(source: ModelSource) -> bool:
    if isinstance(source, Model):
        return False
    if is_url(source):
        return redacted(source).lower().endswith((*WEIGHT_SUFFIXES, ".json"))
    path = Path(source).expanduser()
    return path.is_file() and path.suffix.lower() != ".toml"


def _second(request: RunRequest) -> LocalBackend | None:
    assert isinstance(request.against, LocalBackend | None)
    return request.against


@dataclass(frozen=True)
class LocalResults:
    run: Run
    analysis: Analysis

    def rows(self) -> Iterator[bytes]:
        return self.run.folder.rows()

    def file(self, name: str) -> Path:
        return self.run.folder.file(name)

    def warnings(self) -> list[str]:
        return self.run.folder.warnings()

    def notes(self) -> list[str]:
        return self.run.folder.notes()

    def summary(self) -> list[Summary]:
        return self.run.summary()

    def sha256(self) -> str:
        return self.run.folder.record.model.sha256
