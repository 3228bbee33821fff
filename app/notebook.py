"""The service's use cases as plain calls, on the caller's own thread.

A `Model` is used as it is at that moment, on whatever device it is on, so it may go on training
between calls. A Hub id or a path is loaded for the one call, onto the GPU if there is one.

The calls on many images take a folder, an archive, or a list, a `Dataset` or a `DataLoader` of
images or of (image, label). Their `out` replaces another run's results only with `overwrite`, and
never a file of the user's.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from gradsight.app.analyses.audit import Audit, AuditAnalysis
from gradsight.app.analyses.audit.options import AuditOptions
from gradsight.app.analyses.discover.analysis import Discover, DiscoverOptions, Discovery
from gradsight.app.analyses.maps import MapFolder, Maps, MapsAnalysis, MapsOptions
from gradsight.app.analyses.scores import Evaluation, Scores, ScoresOptions
from gradsight.app.datasets import Annotations, ColumnNames, Item, Listing
from gradsight.app.datasets.in_memory import Images, spooled
from gradsight.app.errors import validated
from gradsight.app.imaging.erase import EraseSource, Erasure
from gradsight.app.imaging.reader import ImageSource
from gradsight.app.plugins import load_plugins
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.local import local_images, plan_run, run_locally
from gradsight.app.runs.loop import Run
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.signals import clean_stop
from gradsight.app.service import predictions
from gradsight.app.service.factory import ModelSource, build_served
from gradsight.app.service.predictions import Predictions
from gradsight.app.service.questions import Question
from gradsight.app.service.saliency import Saliency, SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import DEFAULT_MODEL, read_settings
from gradsight.explain import Explainer
from gradsight.models.remarks import Remark


def predict(
    image: ImageSource,
    model: ModelSource = DEFAULT_MODEL,
    *,
    erase: EraseSource | None = None,
    fill: str | None = None,
    include: Sequence[str | int] = (),
    box: Sequence[float] | None = None,
) -> Predictions:
    """The model's answer for a path, a file's bytes, a PIL image, an array or a tensor.

    `erase` is boxes or a mask, whose pixels first become `fill`. `include` names more classes.
    With a `box`, a segmenter's areas are those within it.
    """
    erasure = Erasure.of(erase, fill)
    box = validated(Question, {"box": box}).box
    return predictions.predict(_served(model), image, erasure=erasure, include=include, box=box)


def explain(
    image: ImageSource,
    model: ModelSource = DEFAULT_MODEL,
    *,
    erase: EraseSource | None = None,
    fill: str | None = None,
    **question: Any,
) -> Saliency:
    """A photo's map. `.overlay` is the picture, and `.map` the numbers.

    The keywords are those of `/v1/saliency`: method, params, target, versus, weights, sign, seed,
    and for other tasks than classification box, detection and reference.
    """
    asked, erasure = validated(Question, question), Erasure.of(erase, fill)
    return SaliencyRequest(_served(model), asked).answer(image, erasure=erasure)


def explain_many(
    images: Images,
    model: ModelSource = DEFAULT_MODEL,
    *,
    labels: str | Path | None = None,
    columns: ColumnNames = None,
    npy: bool = True,
    out: str | Path | None = None,
    overwrite: bool = False,
    **question: Any,
) -> Maps:
    """Every image's map, with the keywords of `explain`. `target="truth"` explains each label.

    `out` gets the files of `gradsight explain`, and `npy=False` leaves out the raw values. With
    `out`, a call that was interrupted continues when it is repeated.
    """
    asked, served = validated(Question, question), _served(model)
    folder = MapFolder(OutputFolder.of(out, overwrite, labels, question.get("reference")))
    keep_in = folder.path if out else None
    with _batch(served, images, Annotations.at(labels, None, columns)) as (items, warnings):
        analysis = plan_run(MapsAnalysis, served, MapsOptions.of(asked, npy=npy), items, keep_in)
        is_archive = isinstance(images, str | os.PathLike) and Path(images).is_file()
        with run_locally(analysis, items, warnings, keep_in=keep_in) as run:
            return folder.collect(run.folder, () if is_archive else items, asked)


def evaluate(
    images: Images,
    model: ModelSource = DEFAULT_MODEL,
    *,
    methods: Sequence[str] | None = None,
    benchmarks: Sequence[str] = ("robustness",),
    labels: str | Path | None = None,
    boxes: str | Path | None = None,
    columns: ColumnNames = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    **plan: Any,
) -> Evaluation:
    """Score methods, by default `auto`, on many images. Other keywords: params, target, sign, seed.

    `out` gets `results.csv`. With it, a call that was interrupted continues when it is repeated.
    """
    named = {} if methods is None else {"methods": methods}
    options = validated(ScoresOptions, {**named, "benchmarks": benchmarks, **plan})
    served, output = _served(model), OutputFolder.of(out, overwrite, labels, boxes)
    with _batch(served, images, Annotations.at(labels, boxes, columns)) as (items, warnings):
        analysis = plan_run(Scores, served, options, items, output.path if output else None)
        with _finished(analysis, items, warnings, output) as run:
            return Evaluation.of(run.folder, run.summary(), served.model.sha256)


def audit(
    images: Images,
    model: ModelSource = DEFAULT_MODEL,
    *,
    custom: Mapping[str, Explainer] | None = None,
    labels: str | Path | None = None,
    boxes: str | Path | None = None,
    columns: ColumnNames = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    **request: Any,
) -> Audit:
    """A verdict for each method, and the report. `out` gets the files of `gradsight audit`.

    `custom` names your own explainers of `model.network`, to be audited beside `methods`. Other
    keywords: methods, benchmarks, params, target, sign, seed, and `quick=True` to stop once the
    verdicts are decided. With `out` and no `custom`, a call that was interrupted continues when it
    is repeated.
    """
    options, served = validated(AuditOptions, request), _served(model)
    output = OutputFolder.of(out, overwrite, labels, boxes)
    with _batch(served, images, Annotations.at(labels, boxes, columns)) as (items, warnings):
        analysis = AuditAnalysis.plan(served, options, items, custom)
        with _finished(analysis, items, warnings, output) as run:
            return analysis.conclusion(run.stage_input())


def discover(
    images: Images,
    model: ModelSource = DEFAULT_MODEL,
    *,
    labels: str | Path | None = None,
    boxes: str | Path | None = None,
    columns: ColumnNames = None,
    only: str | int | Sequence[str | int] | None = None,
    recheck: Discovery | str | Path | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Discovery:
    """What the model relies on in these images, each finding tested by intervention.

    `only` names the classes to search. `recheck` is an earlier result or its `discovery.json`,
    whose cues are tested again. With `out`, which gets the command's files, a call that was
    interrupted continues when it is repeated.
    """
    options, served = DiscoverOptions.of(only, recheck, seed, out), _served(model)
    output = OutputFolder.of(out, overwrite, labels, boxes, recheck)
    with (
        _batch(served, images, Annotations.at(labels, boxes, columns)) as (items, warnings),
        _finished(Discover.plan(served, options, items), items, warnings, output) as run,
    ):
        return Discovery.of(run.folder)


def _served(source: ModelSource) -> ServedModel:
    settings = read_settings()
    load_plugins(settings.plugins)
    return build_served(source, settings)


@contextmanager
def _batch(
    served: ServedModel, images: Images, given: Annotations
) -> Iterator[tuple[list[Item], list[Remark]]]:
    if isinstance(images, str | os.PathLike):
        with clean_stop(), local_images(Path(images), served.settings) as listing:
            yield served.annotated(listing, given)
        return
    most = served.settings.max_evaluation_images
    with clean_stop(), spooled(images, served.true_classes, max_images=most) as (found, doubts):
        items, warnings = served.annotated(Listing(found), given)
        yield items, [*warnings, *doubts]


def _finished(
    analysis: Analysis, items: list[Item], warnings: list[Remark], out: OutputFolder | None
) -> AbstractContextManager[Run]:
    return run_locally(analysis, items, warnings, keep_in=out.path if out else None, out=out)
