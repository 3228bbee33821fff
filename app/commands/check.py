"""`gradsight check`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gradsight.app.analyses.accuracy import NO_LABELS
from gradsight.app.calls.backend import Backend, Observer
from gradsight.app.calls.batches import requested
from gradsight.app.calls.local import LocalBackend
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import CheckFlags
from gradsight.app.errors import UserError
from gradsight.app.runs.summary import Summary
from gradsight.app.service import inspection
from gradsight.app.service.card import ModelCard
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.models.errors import shorten, some
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.volumes.scans import USUAL_ORIENTATION

_INTENSITIES = {
    None: "the value_range becomes 0 to 1, and is clipped",
    "minmax": "each scan's least and greatest values become 0 and 1",
    "zscore": "each scan gets a mean of 0 and a deviation of 1",
    "zscore_nonzero": "each scan's voxels that are not 0 get a mean of 0 and a deviation of 1",
    "stored": "the file's values, in its own units",
}


def run(flags: CheckFlags) -> None:
    given = shared.keywords(flags)
    if "labels" in given and not flags.folder:
        raise UserError("--labels needs its images: gradsight check MODEL FOLDER --labels FILE.")
    with shared.calls(flags) as calls:
        backend = calls.backend(flags.model)
        card = backend.card()
        summaries = _measure(backend, flags.folder, given, calls.observer) if flags.folder else None
    if isinstance(backend, LocalBackend):
        count = sum(parameter.numel() for parameter in backend.served.model.network.parameters())
        facts = [*_facts(card, f"{count:,} parameters, "), *_methods(backend.served)]
        gradient, fault = _gradient(backend.served)
    else:
        facts, fault = list(_facts(card, "")), None
        gradient = "not checked; run this command without --server, where the model's files are"
    report = printing.table("", "")
    report.show_header = False
    facts.append(("gradient", gradient))
    if card.task == "classification":
        facts.append(("accuracy", _accuracy(summaries)))
    for line in facts:
        report.add_row(*line)
    printing.console().print(report)
    if fault:
        raise UserError(fault)


def _measure(
    backend: Backend, folder: str, given: Mapping[str, Any], observer: Observer
) -> list[Summary]:
    """This command writes no files, so an interrupted run waits in the cache folder."""
    cache = read_settings().cache_dir.expanduser()
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    keep_in = cache if os.access(cache, os.W_OK) else None
    with (
        requested(backend, "accuracy", folder, given, keep_in) as request,
        backend.run(request, observer) as results,
    ):
        return results.summary()


def _facts(card: ModelCard, size: str) -> Iterator[tuple[str, str]]:
    spec, precision = card.input, card.precision
    yield "model", f"{card.name} ({card.arch or 'exported'}), {size}all loaded"
    yield "sha256", card.sha256
    yield from (("note", note) for note in card.notes if note not in card.warnings)
    yield from (("WARNING", warning) for warning in card.warnings)
    yield "task", card.task
    if card.task != "embedding":
        noun, names = "outputs" if card.task == "regression" else "classes", card.labels[:5]
        activation = "" if card.activation == "none" else f", {card.activation}"
        yield noun, f"{len(card.labels)}{activation}: {', '.join(names)}"
    source = "GUESSED" if spec.guessed else "as the model states"
    resizing = f"{spec.resize} at {spec.crop_fraction:g}, {spec.interpolation}, "
    shape = " x ".join(map(str, (spec.channels, *spec.size)))
    if spec.is_scan:
        fitting = "squash" if spec.resize == "squash" else "cropped or padded"
        resizing = f"{fitting}, {spec.interpolation}, "
    if spec.transform:
        source, resizing = "your transform", ""
    yield (
        "preprocessing",
        f"{source}: {shape}, {resizing}"
        f"mean {list(spec.mean)}, std {list(spec.std)}"
        + (f", value_range {spec.stored()['value_range']}" if spec.value_range else ""),
    )
    if spec.is_scan:
        yield from _scan_facts(spec)
    elif spec.is_volume:
        yield "clip", f"{spec.size[0]} frames, spread evenly over each clip"
    if spec.has_bands:
        shown = ", ".join(dict.fromkeys(spec.bands[band] for band in spec.displayed))
        yield "bands", f"{spec.channels}: {some(spec.bands, 16)}; drawn with {shown}"
    for name, about in card.inputs.items():
        default = "" if about.is_view else f"; by default {shorten(str(about.default), 60)}"
        yield "input", f"{name}: {about.wanted}{default}"
    error = "not measured" if precision.error is None else f"{precision.error:.2%} from float64"
    yield "precision", f"{precision.requested}: {precision.plan} on {card.device}, {error}"
    yield "CAM layer", card.layers.default or "none found"
    if card.tiles.size:
        width, height = card.tiles.size
        yield (
            "tiles",
            f"--tiles explains a large image at full size, in tiles of {width} x {height}",
        )
    elif card.tiles.refusal:
        yield "tiles", f"no. {card.tiles.refusal}"


def _scan_facts(spec: InputSpec) -> Iterator[tuple[str, str]]:
    turned = f"{spec.orientation}: each scan is turned to it, by its header"
    others = {
        None: f"NOT STATED, so each scan is turned to {USUAL_ORIENTATION}",
        "stored": "each file's own axis order",
    }
    yield "orientation", others.get(spec.orientation, turned)
    if isinstance(spec.spacing, tuple):
        yield "spacing", f"resampled to {' x '.join(f'{n:g}' for n in spec.spacing)} mm"
    else:
        yield "spacing", "each file's own" if spec.spacing else "whatever fits the scan to the size"
    intensity = _INTENSITIES[spec.intensity]
    if spec.percentiles:
        intensity = "percentiles {:g} to {:g} become 0 to 1, and are clipped".format(
            *spec.percentiles
        )
    yield "intensity", intensity


def _methods(served: ServedModel) -> Iterator[tuple[str, str]]:
    refusals = inspection.refusals(served)
    yield "methods", ", ".join(name for name, reason in refusals.items() if reason is None)
    for reason in dict.fromkeys(filter(None, refusals.values())):
        yield "not", f"{', '.join(name for name in refusals if refusals[name] == reason)}: {reason}"


def _gradient(served: ServedModel) -> tuple[str, str | None]:
    """The report's line, and the error to end on, if any."""
    if reason := served.model.task_handler.detached_part:
        return f"not checked against finite differences, since {reason}", None
    found = inspection.verified_gradient(served)
    if found.outcome == "empty" and served.model.task == "detection":
        return "not checked; the model detects nothing in the sample pictures", None
    if found.outcome == "wrong":
        return "WRONG", (
            f"The input gradient is wrong: it is at least {found.error:.1%} from finite "
            "differences at every step and point tried; look for detach(), rounding, a custom "
            "backward or a backward hook in the network."
        )
    if found.outcome == "empty":
        return "EMPTY", (
            "The input gradient is zero or not finite on every sample picture; look for detach() "
            "or rounding in the network, or for ReLUs that are all off."
        )
    if found.outcome == "unknown":
        causes = "is random, does not run in float64, or hardly depends on the image"
        return f"not checked; the network {causes}", None
    return "agrees with finite differences in float64", None


def _accuracy(summaries: Sequence[Summary] | None) -> str:
    if summaries is None:
        return "not measured; give a labelled folder"
    top1, top5 = summaries
    if top1.mean is None or top5.mean is None:
        raise UserError(f"{NO_LABELS} --classes sets those.")
    count = top1.count
    return (
        f"top-1 {round(top1.mean * count)}/{count} ({top1.mean:.1%}), "
        f"top-5 {round(top5.mean * count)}/{count}, {top1.failed} unreadable or failed. "
        "If that is below what training gave, suspect the preprocessing or the class order."
    )
