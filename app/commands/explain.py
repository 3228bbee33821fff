"""`gradsight explain`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import typer
from rich.table import Table
from rich.text import Text

from gradsight.app.calls.arguments import files_named, read_options
from gradsight.app.calls.backend import Backend
from gradsight.app.calls.batches import draw_maps
from gradsight.app.calls.listing import Locations, folder_of_images
from gradsight.app.calls.remote import UnreachableError
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import DEFAULT_OUT, ExplainFlags
from gradsight.app.datasets import Item, Listing
from gradsight.app.datasets.items import file_digest
from gradsight.app.datasets.locations import is_packed, needs_listing
from gradsight.app.errors import NOT_FINITE, SEE_THE_LOG, UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.app.imaging.sources import FileSource
from gradsight.app.maps.index import Drawn, MapRow, question_cells
from gradsight.app.maps.saving import save_maps
from gradsight.app.options.analyses import AUTO, TRUTH, Question
from gradsight.app.options.checking import checked, given_of
from gradsight.app.runs.rows import image_fields
from gradsight.app.runs.signals import clean_stop
from gradsight.app.runs.stored_output import folder_of, output_folder
from gradsight.app.service.answers import Saliency
from gradsight.app.service.band_effects import BandEffect, mean_effects
from gradsight.app.stores.finding import is_pattern
from gradsight.models.stores import redacted

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_MOST_ROWS = 100  # Of the table that is printed. The index has them all.
_MOST_BANDS = 16
_SAVED_TOGETHER = 32


def run(flags: ExplainFlags) -> None:
    given: dict[str, Any] = {"npy": False, "out": DEFAULT_OUT} | shared.keywords(flags)
    images = _images(flags.images)
    # Named files get no labels unless those are asked for: their folders need not be classes.
    needs_table = "labels" in given or "inputs" in given or given.get("target") == TRUTH
    is_batch = needs_table or isinstance(images, Path) or not all(map(_is_image, flags.images))
    is_tiled = bool(given.get("tiles"))  # It takes long, and only a run shows its progress.
    is_long = is_batch or is_tiled or len(flags.images) > 1
    with_bar = is_long and printing.console(stderr=True).is_terminal
    observer = printing.TerminalObserver(with_bar=with_bar)
    with clean_stop(), shared.calls(flags, observer) as calls:
        backend = calls.backend(flags.model)
        if flags.server is None:
            from gradsight.explain import METHODS  # It imports torch, which a client does without.

            METHODS[given.get("method", AUTO)]  # An unknown name is refused before the model loads.
        report = _Report(backend.warnings(), backend.notes(), shares_log=flags.server is None)
        if flags.server and isinstance(images, Listing) and not (is_batch or is_tiled):
            printing.warn(backend.warnings())
            index = _draw_singly(backend, images.images, given, report)
        else:
            index, *_ = draw_maps(
                backend,
                images,
                given,
                folder_of(given["out"]),
                report.add,
                observer,
                annotate=is_batch,
            )
    report.show(index)
    raise typer.Exit(int(report.failed > 0))


def _is_image(argument: str) -> bool:
    """Tell whether an argument names a single image."""
    if needs_listing(argument):
        return has_image_suffix(redacted(argument)) and not is_pattern(argument)
    return not (Path(argument).is_dir() or is_packed(argument))


def _images(arguments: Sequence[str]) -> Listing | Path | Locations:
    """Give the one archive, or the named files and each folder's images, or what is to list."""
    paths = list(map(Path, arguments))
    if len(paths) == 1 and paths[0].is_file() and paths[0].name.lower().endswith(_ARCHIVES):
        return paths[0]
    if any(needs_listing(each) or is_packed(each) for each in arguments):
        return Locations(arguments)
    listing = Listing([])
    for path in paths:
        if path.is_dir():
            if (found := folder_of_images(path)) is None:
                return Locations(arguments)
            listing.images.extend(found.images)
            # One folder's labels must not reach another's namesakes.
            listing.sidecars.extend(found.sidecars if len(paths) == 1 else found.left_out)
        else:
            listing.images.append(Item(str(path), FileSource(path)))
    return listing


@dataclass
class _Report:
    """Names each image's warnings and error as its map is saved, and prints a table at the end."""

    model_warnings: Sequence[str]
    notes: Sequence[str]
    shares_log: bool  #: Whether the run's log goes to this terminal too.
    drawn: int = 0
    failed: int = 0
    first_maps: list[tuple[MapRow, Path]] = field(default_factory=list)
    bands: list[Sequence[BandEffect]] = field(default_factory=list)

    def add(self, row: MapRow, files: list[Path]) -> None:
        if row.error:
            self.failed += 1
            was_logged = self.shares_log and row.error.endswith(SEE_THE_LOG)
            error = "It has no map; the index has the error." if was_logged else row.error
            printing.warn([error], f"gradsight: {row.name}")
            return
        printing.warn((w for w in row.warnings if w not in self.model_warnings), row.name)
        self.drawn += 1
        if row.bands:
            self.bands.append(row.bands)
        if len(self.first_maps) < _MOST_ROWS:
            self.first_maps.append((row, files[0]))

    def show(self, index: Path) -> None:
        if not self.drawn:
            return
        table = printing.table("image", "prediction", "explained", "overlay")
        for name in (names := list(self.first_maps[0][0].inputs or ())):
            table.add_column(Text(f"from {name}"))
        for row, overlay in self.first_maps:
            prediction = _with_number(row.predicted_label, row.probability)
            target = _with_number(row.target_label, row.target_probability, row.value)
            place = f" at {[round(edge) for edge in row.box]}" if row.box else ""
            shares = (np.array((row.inputs or {})[name], float).sum() for name in names)
            totals = (f"{share:+.3g}" for share in shares)
            table.add_row(row.name, prediction, target + place, shared.shown(overlay), *totals)
        console = printing.console()
        console.print(table, "")
        if bands := mean_effects(self.bands):
            console.print(_band_table(bands), "")
        if self.drawn > 1:
            console.print(f"{shared.shown(index)} lists all {self.drawn:,} maps.", soft_wrap=True)
        picked = [_picked(row.details)] if row.method == AUTO else []
        console.print(*picked, row.legend, *self.notes, sep="\n")


def _band_table(bands: Sequence[BandEffect]) -> Table:
    """List the bands that mattered most."""
    table = printing.table("band", "share", "mean drop without it")
    for band in sorted(bands, key=lambda band: -(band.share or 0))[:_MOST_BANDS]:
        table.add_row(band.name, f"{band.share:.0%}", f"{band.drop:z.3f}")
    if len(bands) > _MOST_BANDS:
        table.add_row(f"and {len(bands) - _MOST_BANDS:,} more")
    return table


def _draw_singly(
    backend: Backend, items: Sequence[Item], given: Mapping[str, Any], report: _Report
) -> Path:
    """Make a request of each named file, which so waits for no worker."""
    asked = read_options(Question, given_of(Question, given))
    question = checked(Question, asked)
    out = output_folder(given["out"], "overwrite" in given, files_named(Question, given))

    def drawn(some: Sequence[Item]) -> Iterator[Drawn]:
        for position, item in enumerate(some):
            about: dict[str, Any] = {
                "method": question["method"],
                "image_sha256": file_digest(item),
            }
            try:
                if not _is_finite(found := backend.explain(item.file, asked)):
                    raise UserError(NOT_FINITE)
                about |= image_fields(position, item, (), found.predictions)
                yield Drawn.of(found, npy=given["npy"], **about)
            except UnreachableError:
                raise
            except UserError as error:
                yield Drawn(MapRow(position=position, name=item.name, error=str(error), **about))

    for start in range(0, len(items), _SAVED_TOGETHER):
        some = items[start : start + _SAVED_TOGETHER]
        index = save_maps(list(drawn(some)), out, some, question_cells(question), report.add)
    return index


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
