"""`gradsight audit`."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from gradsight.app import remote
from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.audit import replay as replaying
from gradsight.app.analyses.audit.conclusion import RECORD, REPORT
from gradsight.app.analyses.audit.duration import expected_seconds
from gradsight.app.analyses.audit.options import GAIN
from gradsight.app.analyses.audit.record import UNUSED, AuditRecord, settings_text
from gradsight.app.analyses.provenance import ModelRecord
from gradsight.app.commands import shared
from gradsight.app.commands.flags import NOT_PASSED, NOT_REPRODUCED, AuditFlags
from gradsight.app.commands.folder_runs import FolderRun
from gradsight.app.datasets import Annotations
from gradsight.app.errors import UserError
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import comma_separated
from gradsight.explain import METHODS
from gradsight.explain.benchmarks.statistics import shown
from gradsight.explain.benchmarks.verdicts import MAX_UNUSABLE, MIN_IMAGES
from gradsight.explain.methods.auto import AUTO
from gradsight.models.files.manifest import read_manifest


def run(flags: AuditFlags) -> None:
    shared.check_name(flags.name, flags.server)
    asked = {
        "methods": None if flags.methods is None else comma_separated(flags.methods),
        "benchmarks": None if flags.benchmarks is None else comma_separated(flags.benchmarks),
        "params": shared.from_json(flags.params, "params"),
        "target": flags.target,
        "sign": flags.sign,
        "seed": flags.seed,
        "quick": flags.quick or None,
        **shared.task_question(flags),
    }
    out = flags.out or (flags.replay.parent / "replay" if flags.replay else None)
    required = [each for names in flags.require or () for each in comma_separated(names)]
    if not all(map(comma_separated, flags.require or ())):
        raise UserError("--require names no method; name one, or leave it out.")
    given = {key: value for key, value in asked.items() if value is not None}
    if (
        AUTO in required
        and flags.methods is None
        and isinstance(own := given.get("params", {}), dict)
    ):
        given["params"] = {AUTO: {}} | own  # So the default methods list the pick under this name.
    folder_run = FolderRun(
        "audit",
        given,
        flags.folder,
        out,
        Annotations.at(flags.labels, flags.boxes, flags.columns),
        overwrite=flags.overwrite,
        reads=[flags.replay, flags.labels, flags.boxes],
        check=partial(_check_has, required),
    )
    folder_run.check_options()
    then, model = None, flags.model
    if flags.replay:
        _check_replay(
            flags.replay,
            out,
            asked | {"labels": flags.labels, "boxes": flags.boxes, "columns": flags.columns},
        )
        then = AuditRecord.parse(flags.replay.read_bytes())
    if flags.server is None:
        if then:
            flags = replace(flags, precision=flags.precision or then.environment.precision)
            if model is None:
                model, arch = _recorded_model(then.model, flags.arch)
                flags = replace(flags, arch=arch, task=flags.task or _recorded_task(then.model))
        settings = shared.settings(flags, model)
        if then and flags.model is None and settings.input is None:
            settings = settings.model_copy(update={"input": _recorded_input(then.model)})
        with Catalog(settings) as catalog:
            folder_run = _as_recorded(folder_run, then, METHODS)
            folder_run.here(catalog.get(), _announce)
    else:
        shared.refuse_with_server(flags)
        with remote.connect(flags.server) as service:
            offered = [each["name"] for each in service.get("v1/methods")["methods"]]
            if then and model is None and then.model.name in service.get("v1/models")["models"]:
                model = then.model.name
            folder_run = _as_recorded(folder_run, then, offered)
            folder_run.on_server(service, model, flags.name)
    out = folder_run.output.path
    now = AuditRecord.parse((out / RECORD).read_bytes())
    _show(now, out)
    reproduced = then is None or _compare(then, now)
    shared.warn(unmet := _unmet(required, now), "gradsight")
    raise typer.Exit(NOT_PASSED if unmet else 0 if reproduced else NOT_REPRODUCED)


def _unmet(required: list[str], record: AuditRecord) -> list[str]:
    """Say why `--require` fails. A pass on the few images that could be measured is not enough."""
    reasons = [
        f"{name} is required, but its verdict is {record.verdicts[name].verdict}"
        for name in required
        if record.verdicts[name].verdict != "pass"
    ]
    taken = [image for image in record.images if image.excluded != UNUSED]
    # An image that is excluded although it has a prediction is a copy of another.
    failed = [image for image in taken if image.excluded and image.predicted is None]
    if required and len(failed) > MAX_UNUSABLE * len(taken):
        reasons.append(
            f"--require needs {1 - MAX_UNUSABLE:.0%} of the images measured, but {len(failed):,} "
            f"of {len(taken):,} failed, such as {failed[0].name}: {failed[0].excluded}"
        )
    return reasons


def _check_replay(replay: Path, out: Path | None, given: dict[str, object]) -> None:
    for name in (name for name, value in given.items() if value is not None):
        raise UserError(f"--replay takes its settings from the file; leave out --{name}.")
    if out and (out / RECORD).resolve() == replay.resolve():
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


def _recorded_task(model: ModelRecord) -> str | None:
    return None if model.task == "classification" else model.task


def _recorded_input(model: ModelRecord) -> dict[str, Any] | None:
    """A guess is made anew, and a manifest states its own, so that a change in either shows."""
    steps = dict(model.preprocessing)
    is_guess = steps.pop("guessed", False)
    return None if is_guess or model.source.lower().endswith(".toml") else steps


def _as_recorded(run: FolderRun, then: AuditRecord | None, methods: Container[str]) -> FolderRun:
    if then is None:
        return run
    options = replaying.recorded_options(then, methods).model_dump()
    return replace(run, options=options, select=partial(replaying.recorded_items, then))


def _check_has(required: list[str], options: Mapping[str, Any]) -> None:
    for name in (name for name in required if name not in options["methods"]):
        raise UserError(
            f"--require {name} is not among the methods: {','.join(options['methods'])}."
        )


def _announce(analysis: AuditAnalysis, images: int) -> None:
    first = min(images, MIN_IMAGES) if analysis.in_rounds else images
    duration = shared.roughly(expected_seconds(analysis, first))
    more = f" The other {images - first:,} are used only while a verdict is open."
    shared.console(stderr=True).print(
        f"Auditing {', '.join(analysis.methods)} on {first:,} images will take {duration}."
        + more * (first < images),
        soft_wrap=True,
    )


def _show(record: AuditRecord, out: Path) -> None:
    quick = record.plan.quick
    table = shared.table(
        "method", "verdict", "images" if quick else "rank", "relevance gain", "why"
    )
    for name, finding in record.verdicts.items():
        gain = finding.scores[GAIN]
        figure = "" if gain.mean is None else shown(gain.mean)
        figure += "" if gain.ci95 is None else f" ({shown(gain.ci95[0])} to {shown(gain.ci95[1])})"
        rank = f"{finding.rank or ''}"
        rank += f", tied with {', '.join(finding.tied_with)}" if finding.tied_with else ""
        why = "" if finding.verdict == "pass" or finding.control else " ".join(finding.reasons)
        table.add_row(name, finding.verdict, f"{finding.images:,}" if quick else rank, figure, why)
    console = shared.console()
    console.print(table)
    for name, finding in record.verdicts.items():
        if settings := settings_text(finding.params):
            console.print(f"The verdict on {name} holds for {settings}.", soft_wrap=True)
    if quick:
        console.print(f"This quick audit used {record.counted:,} of {len(record.images):,} images.")
    console.print(f"\n{record.summary}\nThe report is {out / REPORT}", soft_wrap=True)


def _compare(then: AuditRecord, now: AuditRecord) -> bool:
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
