"""`gradsight explain`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

from gradsight.app import remote
from gradsight.app.analyses.maps import MapsAnalysis, MapsOptions
from gradsight.app.analyses.maps.index import Drawn, MapRow, question_cells
from gradsight.app.analyses.maps.saving import save_maps, unpacked
from gradsight.app.analyses.provenance import file_digest
from gradsight.app.analyses.scores import TRUTH
from gradsight.app.commands import shared
from gradsight.app.commands.flags import ExplainFlags
from gradsight.app.commands.folder_runs import run_here, run_on_server
from gradsight.app.datasets import Annotations, Item, Listing, list_folder, without_masks
from gradsight.app.errors import NOT_FINITE, SEE_THE_LOG, UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.sources import FileSource
from gradsight.app.runs.local import local_images, plan_run
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.signals import clean_stop
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.questions import Question
from gradsight.app.service.saliency import Saliency
from gradsight.explain import METHODS
from gradsight.explain.methods.auto import AUTO

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_MOST_ROWS = 100  # Of the table that is printed. The index has them all.
_SAVED_TOGETHER = 32


def run(flags: ExplainFlags) -> None:
    question = shared.validated(
        Question,
        method=flags.method,
        params=shared.from_json(flags.params, "params"),
        weights=shared.from_json(flags.weights, "weights"),
        target=flags.target,
        versus=flags.versus,
        sign=flags.sign,
        seed=flags.seed,
        **shared.task_question(flags),
    )
    reads = [Path(each) for each in (flags.labels, flags.reference, flags.erase) if each]
    request = ExplainRequest(
        flags.images,
        question,
        Annotations.at(flags.labels, None, flags.columns),
        flags.npy,
        OutputFolder(flags.out, flags.overwrite, reads),
        Erasure.of(flags.erase, flags.fill),
    )
    if flags.server is None:
        settings = shared.settings(flags, flags.model)
        METHODS[question.method]  # An unknown name is refused before a model is loaded for it.
        with clean_stop(), Catalog(settings, plain=True) as catalog:
            report = request.here(catalog)
    else:
        shared.refuse_with_server(flags)
        with clean_stop(), remote.connect(flags.server) as service:
            report = request.on_server(service, flags.model)
    report.show()
    raise typer.Exit(int(report.failed > 0))


@dataclass
class _Report:
    """Names each image's warnings and error as its map is saved, and prints a table at the end."""

    model_warnings: Sequence[str]
    notes: Sequence[str]
    shares_log: bool = False  #: Whether the run's log goes to this terminal too.
    index: Path | None = None
    drawn: int = 0
    failed: int = 0
    first_maps: list[tuple[MapRow, Path]] = field(default_factory=list)

    def add(self, row: MapRow, files: list[Path]) -> None:
        if row.error:
            self.failed += 1
            was_logged = self.shares_log and row.error.endswith(SEE_THE_LOG)
            error = "It has no map; the index has the error." if was_logged else row.error
            shared.warn([error], f"gradsight: {row.name}")
            return
        shared.warn((w for w in row.warnings if w not in self.model_warnings), row.name)
        self.drawn += 1
        if len(self.first_maps) < _MOST_ROWS:
            self.first_maps.append((row, files[0]))

    def show(self) -> None:
        if not self.drawn:
            return
        table = shared.table("image", "prediction", "explained", "overlay")
        for row, overlay in self.first_maps:
            prediction = _with_number(row.predicted_label, row.probability)
            target = _with_number(row.target_label, row.target_probability, row.value)
            place = f" at {[round(edge) for edge in row.box]}" if row.box else ""
            table.add_row(row.name, prediction, target + place, str(overlay))
        console = shared.console()
        console.print(table, "")
        if self.drawn > 1:
            console.print(f"{self.index} lists all {self.drawn:,} maps.", soft_wrap=True)
        picked = [_picked(row.details)] if row.method == AUTO else []
        console.print(*picked, row.legend, *self.notes, sep="\n")


@dataclass(frozen=True)
class ExplainRequest:
    """What the command asks for, to be run here or on a server."""

    paths: Sequence[Path]
    question: Question
    annotations: Annotations
    npy: bool
    out: OutputFolder
    erasure: Erasure | None = None

    def here(self, catalog: Catalog) -> _Report:
        served = catalog.get()
        report = _Report(served.warnings, served.model.notes, shares_log=True)
        with ExitStack() as stack:
            listing = self._listing()
            items = files = listing.images
            if self._archive:
                listing = stack.enter_context(local_images(self._archive, served.settings))
            warnings = served.remarks
            if self._is_batch:
                items, warnings = served.annotated(listing, self.annotations)
            keep_in = None if self.erasure else self.out.path
            analysis = plan_run(MapsAnalysis, served, self._options, items, keep_in)
            if (faster := catalog.suited_to(served, analysis.passes * len(items))) is not served:
                analysis = plan_run(MapsAnalysis, faster, self._options, items, keep_in)
            analysis.erasure = self.erasure
            shared.warn(warnings)
            with_bar = len(items) > 1 and shared.console(stderr=True).is_terminal
            with run_here(analysis, items, warnings, self.out.path, with_bar=with_bar) as run:
                self._save(unpacked(run.folder), files, report)
        return report

    def on_server(self, service: remote.Service, model: str | None) -> _Report:
        """A batch is a job. Named files are a request each, so they wait for no worker."""
        card, listing = service.card(model), self._listing()
        files = listing.images
        report = _Report(card["warnings"], card["notes"])
        if not self._is_batch:
            shared.warn(card["warnings"])
            for start in range(0, len(files), _SAVED_TOGETHER):
                some = files[start : start + _SAVED_TOGETHER]
                maps = list(self._asked_singly(service, model, some))
                self._save(maps, some, report)
            return report
        if self.erasure:
            raise UserError(
                "A job cannot erase; with --server and --erase, name the image files themselves."
            )
        fields = self._options.model_dump(exclude_unset=True) | self.annotations.as_fields()
        fields |= {"analysis": "maps", "model": model}
        upload = remote.Upload.of(self._archive, fields, listing)
        with run_on_server(service, upload, model, self.out.path) as run:
            run.check_success()
            self._save(unpacked(run), files, report)
            run.delete()
        return report

    def _save(self, maps: Iterable[Drawn], items: Sequence[Item], report: _Report) -> None:
        asked = question_cells(self.question, self.erasure)
        report.index = save_maps(maps, self.out, items, asked, report.add)

    def _asked_singly(
        self, service: remote.Service, model: str | None, items: Sequence[Item]
    ) -> Iterator[Drawn]:
        for position, item in enumerate(items):
            about: dict[str, Any] = {"position": position, "name": item.name}
            about |= {"method": self.question.method, "image_sha256": file_digest(item)}
            try:
                found = service.saliency(as_file(item.file), model, self.question, self.erasure)
                if not _is_finite(found):
                    raise UserError(NOT_FINITE)
                yield Drawn.of(found, npy=self.npy, **about)
            except remote.UnreachableError:
                raise
            except UserError as error:
                yield Drawn(MapRow(error=str(error), **about))

    @property
    def _options(self) -> MapsOptions:
        return MapsOptions.of(self.question, npy=self.npy)

    @property
    def _archive(self) -> Path | None:
        path, *others = self.paths
        is_one = not others and path.is_file() and path.name.lower().endswith(_ARCHIVES)
        return path if is_one else None

    @property
    def _is_batch(self) -> bool:
        """Only a batch gets labels: the folders in a named file's path need not be classes."""
        needs_labels = bool(self.annotations.labels) or self.question.target == TRUTH
        return needs_labels or bool(self._archive) or any(path.is_dir() for path in self.paths)

    def _listing(self) -> Listing:
        """The named files, and each folder's images but for the overlays of an earlier run."""
        listing = Listing([])
        for path in () if self._archive else self.paths:
            if not path.is_dir():
                listing.images.append(Item(str(path), FileSource(path)))
                continue
            found = list_folder(path)
            listing.images.extend(found.images)
            # One folder's labels must not reach another's namesakes.
            listing.sidecars.extend(found.sidecars if len(self.paths) == 1 else found.overlays)
        return without_masks(listing) if self._is_batch else listing


def _is_finite(found: Saliency) -> bool:
    if found.task != "classification":
        return found.target.value is not None
    return None not in (found.predictions[0].probability, found.target.probability)


def _with_number(label: str | None, probability: float | None, value: float | None = None) -> str:
    if probability is not None:
        return f"{label} ({probability:.1%})"
    return label or "" if value is None else f"{label} ({value:.4g})"


def _picked(details: Mapping[str, Any]) -> str:
    where = f", with layer {details['layer']}" if details["layer"] else ""
    return f"auto picked {details['method']}{where}."
