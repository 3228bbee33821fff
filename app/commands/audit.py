"""`gradsight audit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from gradsight.app.commands import shared
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.service.audit import replay as replaying
from gradsight.app.service.audit.auditor import Auditor
from gradsight.app.service.audit.conclusion import RECORD, REPORT
from gradsight.app.service.audit.local import expected_seconds, run_audit
from gradsight.app.service.audit.planning import (
    DEFAULT_BENCHMARKS,
    DEFAULT_METHODS,
    GAIN,
    AuditRequest,
    plan_audit,
)
from gradsight.app.service.audit.record import ModelRecord, Record
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.evaluation import Plan
from gradsight.app.service.folders import local_batch
from gradsight.app.settings import comma_separated, read_settings
from gradsight.explain.benchmarks.statistics import shown
from gradsight.explain.benchmarks.verdicts import MIN_IMAGES
from gradsight.models.manifest import read_manifest

NOT_PASSED, NOT_REPRODUCED = 3, 4  # 1 is an error, and 2 a mistake in the command line.

_METHODS = f"Comma-separated. [default: {','.join(DEFAULT_METHODS)}]"
_BENCHMARKS = (
    "Comma-separated, to show beside the verdicts; '' for none. "
    f"[default: {','.join(DEFAULT_BENCHMARKS)}, and localization with --boxes]"
)
_REQUIRE = f"Exit with {NOT_PASSED} unless this method passes. May be repeated."
_REPLAY = f"Run this {RECORD} again, and exit with {NOT_REPRODUCED} if it comes out otherwise."
_OUT = (
    f"The folder for results.csv, {RECORD} and {REPORT}. "
    "[default: gradsight-out, or replay beside the replayed file]"
)


def audit(
    folder: Annotated[Path, typer.Argument(help="A folder or an archive of images.", exists=True)],
    model: shared.ModelOption = None,
    methods: Annotated[str | None, typer.Option(help=_METHODS)] = None,
    benchmarks: Annotated[str | None, typer.Option(help=_BENCHMARKS)] = None,
    params: Annotated[
        str | None, typer.Option(help=Plan.model_fields["params"].description)
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A CSV file of true classes.")] = None,
    boxes: Annotated[Path | None, typer.Option(help="A CSV file of objects' boxes.")] = None,
    target: Annotated[
        str | None, typer.Option(help=Plan.model_fields["target"].description)
    ] = None,
    sign: shared.Sign = None,
    seed: Annotated[int | None, typer.Option(help="Fixes all randomness. [default: 0]")] = None,
    require: Annotated[list[str] | None, typer.Option(help=_REQUIRE, metavar="METHOD")] = None,
    replay: Annotated[Path | None, typer.Option(help=_REPLAY, exists=True, dir_okay=False)] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT)] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    arch: shared.Arch = None,
    classes: shared.Classes = None,
) -> None:
    """Say which methods can be trusted on a model, in a report."""
    asked = {
        "methods": None if methods is None else comma_separated(methods),
        "benchmarks": None if benchmarks is None else comma_separated(benchmarks),
        "params": shared.from_json(params, "params"),
        "target": target,
        "sign": sign,
        "seed": seed,
    }
    request, then = shared.validated(AuditRequest, **asked), None
    out = out or (replay.parent / "replay" if replay else Path("gradsight-out"))
    if replay:
        _check_replay(replay, out, asked | {"labels": labels, "boxes": boxes})
        then = Record.parse(replay.read_bytes())
        precision = precision or then.environment.precision
        if model is None:
            model, arch = _recorded_model(then.model, arch)
    settings = read_settings(
        models=model and [model], device=device, precision=precision, arch=arch, classes=classes
    )
    required = [name for names in require or () for name in comma_separated(names)]
    with Catalog(settings) as catalog, local_batch(catalog.get(), folder, labels, boxes) as batch:
        served, (items, warnings) = catalog.get(), batch
        if then:
            plan, items = replaying.recorded_plan(then), replaying.recorded_items(then, items)
        else:
            plan, left_out = plan_audit(served, request, items)
            warnings = [*warnings, *left_out]
        shared.warn(warnings)
        for name in (name for name in required if name not in plan.methods):
            raise UserError(f"--require {name} is not among the methods: {','.join(plan.methods)}.")
        now = _run(Auditor(served, plan), items, warnings, out)
    _show(now, out)
    reproduced = then is None or _compare(then, now)
    unmet = [name for name in required if now.verdicts[name].verdict != "pass"]
    shared.warn(
        (f"{n} is required, but its verdict is {now.verdicts[n].verdict}" for n in unmet),
        "gradsight",
    )
    raise typer.Exit(NOT_PASSED if unmet else 0 if reproduced else NOT_REPRODUCED)


def _check_replay(replay: Path, out: Path, given: dict[str, object]) -> None:
    for name in (name for name, value in given.items() if value is not None):
        raise UserError(f"--replay takes its settings from the file; leave out --{name}.")
    if (out / RECORD).resolve() == replay.resolve():
        raise UserError("The replay would overwrite the file that it replays; give another --out.")


def _recorded_model(model: ModelRecord, arch: str | None) -> tuple[str, str | None]:
    """The file may be a stranger's, so it does not get to choose a Python file to run."""
    if model.source == "memory":
        raise UserError("This audit was of a network in memory; name its files with --model.")
    source = Path(model.source).expanduser()
    if arch or not source.is_file():
        return model.source, arch
    is_manifest = source.suffix.lower() == ".toml"
    built_by = read_manifest(source).arch if is_manifest else model.arch
    if built_by and built_by.rpartition(":")[0].endswith(".py"):
        raise UserError(
            f"This audit's model, {model.source}, is built by the code in {built_by}; "
            "if you trust that, name it yourself with --model (and --arch for a checkpoint)."
        )
    return model.source, None if is_manifest else built_by


def _run(auditor: Auditor, items: Sequence[Item], warnings: list[str], out: Path) -> Record:
    auditor.check_items(items)
    auditor.check_methods()
    if len(items) < MIN_IMAGES:
        shared.warn([f"with fewer than {MIN_IMAGES} images, every verdict will be inconclusive"])
    console = shared.console(stderr=True)
    duration = _roughly(expected_seconds(auditor, len(items)))
    console.print(
        f"Auditing {', '.join(auditor.methods)} on {len(items):,} images will take {duration}.",
        soft_wrap=True,
    )
    with Progress(console=console) as progress:
        bar = progress.add_task("Auditing", total=len(items))
        return run_audit(
            auditor,
            items,
            warnings,
            out=out,
            on_progress=lambda n: progress.update(bar, completed=n),
        ).record


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 45 else "under a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 5400
        else f"about {seconds / 3600:.1f} hours"
    )


def _show(record: Record, out: Path) -> None:
    table = shared.table("method", "verdict", "rank", "relevance gain", "why")
    for name, finding in record.verdicts.items():
        gain = finding.scores[GAIN]
        figure = "" if gain.mean is None else shown(gain.mean)
        figure += "" if gain.ci95 is None else f" ({shown(gain.ci95[0])} to {shown(gain.ci95[1])})"
        rank = f"{finding.rank or ''}"
        rank += f", tied with {', '.join(finding.tied_with)}" if finding.tied_with else ""
        why = "" if finding.verdict == "pass" or finding.control else " ".join(finding.reasons)
        table.add_row(name, finding.verdict, rank, figure, why)
    console = shared.console()
    console.print(table)
    console.print(f"\n{record.summary}\nThe report is {out / REPORT}", soft_wrap=True)


def _compare(then: Record, now: Record) -> bool:
    found, console = replaying.differences(then, now), shared.console()
    for about, lines in (
        ("input", found.inputs),
        ("result", found.results),
        ("note", found.circumstances),
    ):
        for line in lines:
            console.print(f"{about}: {line}", soft_wrap=True)
    console.print(f"The audit is {'reproduced' if found.reproduced else 'not reproduced'}.")
    return found.reproduced
