"""`gradsight check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from gradsight.app.commands import shared
from gradsight.app.errors import UserError
from gradsight.app.service import inspection
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.folders import local_batch
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings


def check(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder, a checkpoint or a manifest.")],
    folder: Annotated[
        Path | None, typer.Argument(help="Labelled images, to measure accuracy on.", exists=True)
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A CSV file of true classes.")] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    arch: shared.Arch = None,
    classes: shared.Classes = None,
) -> None:
    """See whether a model loads whole, its gradient is right and its preprocessing fits."""
    if labels and not folder:
        raise UserError("--labels needs its images: gradsight check MODEL FOLDER --labels FILE.")
    settings = read_settings(
        models=[model], device=device, precision=precision, arch=arch, classes=classes
    )
    report = shared.table("", "")
    report.show_header = False
    with Catalog(settings) as catalog:
        served = catalog.get()
        measured = (
            _accuracy(served, folder, labels) if folder else "not measured; give a labelled folder"
        )
        for line in _facts(served):
            report.add_row(*line)
        fault = inspection.gradient_fault(served)
    report.add_row("gradient", "WRONG" if fault else "agrees with finite differences in float64")
    report.add_row("accuracy", measured)
    shared.console().print(report)
    if fault:
        raise UserError(f"The input gradient is wrong: {fault}.")


def _facts(served: ServedModel) -> Iterator[tuple[str, str]]:
    card = inspection.card(served)
    spec, precision = card.input, card.precision
    count = sum(parameter.numel() for parameter in served.model.network.parameters())
    yield "model", f"{card.name} ({card.arch or 'exported'}), {count:,} parameters, all loaded"
    yield "sha256", card.sha256
    yield from (("note", note) for note in card.notes)
    yield "classes", f"{len(card.labels)}, {card.activation}: {', '.join(card.labels[:5])}"
    yield (
        "preprocessing",
        f"{'GUESSED' if spec.guessed else 'as the model states'}: {spec.channels} x "
        f"{spec.size[0]} x {spec.size[1]}, {spec.resize} at {spec.crop_fraction:g}, "
        f"{spec.interpolation}, mean {list(spec.mean)}, std {list(spec.std)}",
    )
    error = "not measured" if precision.error is None else f"{precision.error:.2%} from float64"
    yield "precision", f"{precision.requested}: {precision.plan} on {card.device}, {error}"
    yield "CAM layer", card.layers.default or "none found"
    refusals = inspection.refusals(served)
    yield "methods", ", ".join(name for name, reason in refusals.items() if reason is None)
    for reason in dict.fromkeys(filter(None, refusals.values())):
        yield "not", f"{', '.join(name for name in refusals if refusals[name] == reason)}: {reason}"


def _accuracy(served: ServedModel, folder: Path, labels: Path | None) -> str:
    with local_batch(served, folder, labels) as (items, warnings):
        shared.warn(warnings)
        found = inspection.accuracy(served, items)
    if not found.count:
        raise UserError(
            "No readable image has a label; give --labels, or name folders after the model's "
            "classes, which --classes sets."
        )
    return (
        f"top-1 {found.top1}/{found.count} ({found.top1 / found.count:.1%}), "
        f"top-5 {found.top5}/{found.count}, {found.unreadable} unreadable. "
        "If that is below what training gave, suspect the preprocessing or the class order."
    )
