"""The Python calls, answered by a server."""

import logging
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from gradsight.app import remote
from gradsight.app.analyses.audit import Audit
from gradsight.app.analyses.audit.options import AuditOptions
from gradsight.app.analyses.discover.analysis import DiscoverOptions, Discovery
from gradsight.app.analyses.maps import MapFolder, Maps, MapsOptions
from gradsight.app.analyses.scores import Evaluation, ScoresOptions
from gradsight.app.datasets import Annotations, ColumnNames, Listing, list_folder, without_masks
from gradsight.app.datasets.in_memory import Images, spooled
from gradsight.app.errors import validated
from gradsight.app.imaging.arrays import as_file
from gradsight.app.imaging.erase import EraseSource, Erasure
from gradsight.app.imaging.reader import ImageSource
from gradsight.app.remote.service import PATIENCE_SECONDS
from gradsight.app.runs.analysis import AnalysisOptions
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.signals import clean_stop
from gradsight.app.service.inspection import ModelCard
from gradsight.app.service.predictions import Predictions
from gradsight.app.service.questions import Question
from gradsight.app.service.saliency import Saliency
from gradsight.app.settings import read_settings
from gradsight.models import Labels

log = logging.getLogger("gradsight")


class Client:
    """The calls of `gradsight.app`, with the same arguments and results, against a server.

    `model` is a served name, and may be left out where there is only one. `key` is
    `GRADSIGHT_API_KEY` unless given. While the server is busy or restarting, a request is repeated
    when its `Retry-After` allows, for `patience` seconds at most.
    """

    def __init__(
        self, url: str, key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        connection = ExitStack()
        self._service = connection.enter_context(remote.connect(url, key, patience))
        self._close = weakref.finalize(self, connection.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def models(self) -> list[str]:
        return list(self._service.get("v1/models")["models"])

    def predict(
        self,
        image: ImageSource,
        model: str | None = None,
        *,
        erase: EraseSource | None = None,
        fill: str | None = None,
        include: Sequence[str | int] = (),
        box: Sequence[float] | None = None,
    ) -> Predictions:
        erasure, box = Erasure.of(erase, fill), validated(Question, {"box": box}).box
        answer = self._service.predict(as_file(image), model, erasure, include, box)
        return Predictions.from_dict(answer)

    def explain(
        self,
        image: ImageSource,
        model: str | None = None,
        *,
        erase: EraseSource | None = None,
        fill: str | None = None,
        **question: Any,
    ) -> Saliency:
        asked, erasure = validated(Question, question), Erasure.of(erase, fill)
        return self._service.saliency(as_file(image), model, asked, erasure)

    def explain_many(
        self,
        images: Images,
        model: str | None = None,
        *,
        labels: str | Path | None = None,
        columns: ColumnNames = None,
        npy: bool = True,
        out: str | Path | None = None,
        overwrite: bool = False,
        **question: Any,
    ) -> Maps:
        """The evaluation is removed from the server once its maps are here."""
        asked = validated(Question, question)
        folder = MapFolder(OutputFolder.of(out, overwrite, labels, question.get("reference")))
        fields = _fields(
            "maps",
            MapsOptions.of(asked, npy=npy),
            model,
            None,
            Annotations.at(labels, None, columns),
        )
        with self._batch(images, fields) as (source, listing, given):
            if source and source.is_dir():
                listing, source = list_folder(source), None
            listing = listing and without_masks(listing)
            upload = remote.Upload.of(source, given, listing)
            with self._ended(upload, model, folder.path if out else None) as run:
                maps = folder.collect(run, listing.images if listing else (), asked)
                run.delete()
        return maps

    def evaluate(
        self,
        images: Images,
        model: str | None = None,
        *,
        methods: Sequence[str] | None = None,
        benchmarks: Sequence[str] = ("robustness",),
        labels: str | Path | None = None,
        boxes: str | Path | None = None,
        columns: ColumnNames = None,
        out: str | Path | None = None,
        overwrite: bool = False,
        name: str | None = None,
        **plan: Any,
    ) -> Evaluation:
        """The evaluation stays on the server, under `name` if one is given."""
        named = {} if methods is None else {"methods": methods}
        options = validated(ScoresOptions, {**named, "benchmarks": benchmarks, **plan})
        fields = _fields("scores", options, model, name, Annotations.at(labels, boxes, columns))
        output = OutputFolder.of(out, overwrite, labels, boxes)
        with self._finished(images, fields, output) as run:
            return Evaluation.of(run, run.summary(), run.status["sha256"])

    def audit(
        self,
        images: Images,
        model: str | None = None,
        *,
        labels: str | Path | None = None,
        boxes: str | Path | None = None,
        columns: ColumnNames = None,
        out: str | Path | None = None,
        overwrite: bool = False,
        name: str | None = None,
        **request: Any,
    ) -> Audit:
        """It takes no `custom` explainers, and its pictures are only in the report."""
        fields = _fields(
            "audit",
            validated(AuditOptions, request),
            model,
            name,
            Annotations.at(labels, boxes, columns),
        )
        output = OutputFolder.of(out, overwrite, labels, boxes)
        with self._finished(images, fields, output) as run:
            return Audit.of(run)

    def discover(
        self,
        images: Images,
        model: str | None = None,
        *,
        labels: str | Path | None = None,
        boxes: str | Path | None = None,
        columns: ColumnNames = None,
        only: str | int | Sequence[str | int] | None = None,
        recheck: Discovery | str | Path | None = None,
        seed: int = 0,
        out: str | Path | None = None,
        overwrite: bool = False,
        name: str | None = None,
    ) -> Discovery:
        options = DiscoverOptions.of(only, recheck, seed, out)
        fields = _fields("discover", options, model, name, Annotations.at(labels, boxes, columns))
        output = OutputFolder.of(out, overwrite, labels, boxes, recheck)
        with self._finished(images, fields, output) as run:
            return Discovery.of(run)

    @contextmanager
    def _finished(
        self, images: Images, fields: dict[str, Any], out: OutputFolder | None
    ) -> Iterator[remote.RemoteRun]:
        with self._batch(images, fields) as (source, listing, given):
            upload = remote.Upload.of(source, given, listing)
            with self._ended(upload, fields["model"], out.path if out else None, out) as run:
                yield run

    @contextmanager
    def _batch(
        self, images: Images, fields: dict[str, Any]
    ) -> Iterator[tuple[Path | None, Listing | None, dict[str, Any]]]:
        """A folder or an archive, or else items; and the fields, with any labels that those had."""
        if isinstance(images, str | os.PathLike):
            with clean_stop():
                yield Path(images), None, fields
            return
        most = read_settings().max_evaluation_images
        labels = self._labels(fields["model"])
        with clean_stop(), spooled(images, labels, max_images=most) as (items, warnings):
            for warning in warnings:
                log.warning("%s", warning)
            own = {} if "labels" in fields else Annotations.of_items(items).as_fields()
            yield None, Listing(items), fields | own

    @contextmanager
    def _ended(
        self,
        upload: remote.Upload,
        model: str | None,
        keep_in: Path | None,
        out: OutputFolder | None = None,
    ) -> Iterator[remote.RemoteRun]:
        """Give an evaluation that has succeeded, and whose results are saved in any `out`."""
        with remote.RemoteRun.submitted(self._service, upload, model, keep_in, out) as run:
            try:
                run.wait()
            except (KeyboardInterrupt, SystemExit):
                if not keep_in:  # No later call could find it again, so it would run for nobody.
                    run.delete()
                raise
            if out:
                run.save_results(out)
            run.check_success()
            yield run

    def _labels(self, model: str | None) -> Labels | None:
        card = ModelCard.model_validate(self._service.card(model))
        return Labels(card.labels, card.aliases) if card.task == "classification" else None


def _fields(
    analysis: str,
    options: AnalysisOptions,
    model: str | None,
    name: str | None,
    annotations: Annotations,
) -> dict[str, Any]:
    asked = options.model_dump(exclude_unset=True) | annotations.as_fields()
    return asked | {"analysis": analysis, "model": model, "name": name}
