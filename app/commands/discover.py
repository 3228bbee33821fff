"""`gradsight discover`."""

from pathlib import Path

import typer

from gradsight.app import remote
from gradsight.app.analyses.discover import Discover
from gradsight.app.analyses.discover.analysis import REPORT
from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.recheck import Earlier, check_forbidden, read_record
from gradsight.app.analyses.discover.record import (
    RECORD,
    DiscoveryGate,
    DiscoveryRecord,
    Effect,
    ProbeResult,
)
from gradsight.app.analyses.timing import seconds_a_pass
from gradsight.app.commands import shared
from gradsight.app.commands.flags import NOT_PASSED, DiscoverFlags
from gradsight.app.commands.folder_runs import FolderRun
from gradsight.app.datasets import Annotations
from gradsight.app.errors import UserError
from gradsight.app.service.catalog import Catalog


def run(flags: DiscoverFlags) -> None:
    shared.check_name(flags.name, flags.server)
    out = flags.out or (flags.recheck.parent / "recheck" if flags.recheck else None)
    earlier = read_record(flags.recheck, out)
    check_forbidden(flags.forbid or [], None if earlier is None else Earlier.of(earlier))
    asked = {
        "only": flags.only or None,
        "recheck": earlier,
        "forbid": flags.forbid or None,
        "seed": flags.seed,
    }
    given = {key: value for key, value in asked.items() if value is not None}
    folder_run = FolderRun(
        "discover",
        given,
        flags.folder,
        out,
        Annotations.at(flags.labels, flags.boxes, flags.columns),
        overwrite=flags.overwrite,
        reads=[flags.recheck, flags.labels, flags.boxes],
    )
    folder_run.check_options()
    if flags.server is None:
        with Catalog(shared.settings(flags, flags.model)) as catalog:
            folder_run.here(catalog.get(), _announce)
    else:
        shared.refuse_with_server(flags)
        with remote.connect(flags.server) as service:
            folder_run.on_server(service, flags.model, flags.name)
    record = DiscoveryRecord.model_validate_json((folder_run.output.path / RECORD).read_bytes())
    if all(image.error for image in record.images):
        raise UserError("No image could be measured; the error column of results.csv says why.")
    _show(record, folder_run.output.path)
    if record.gate:
        _show_gate(record.gate)
    if flags.forbid and not (record.gate and record.gate.passed):
        raise typer.Exit(NOT_PASSED)


def _show_gate(gate: DiscoveryGate) -> None:
    if gate.passed:
        shared.console().print("\n".join(["The gate passed.", *gate.reasons]), soft_wrap=True)
    else:
        shared.warn(["The gate failed.", *gate.reasons], "gradsight")


def _announce(analysis: Discover, images: int) -> None:
    served = analysis.served
    seconds = analysis.expected_passes(images) * seconds_a_pass(served, served.network)
    shared.console(stderr=True).print(f"Discovery will take {shared.roughly(seconds)}.")


def _show(record: DiscoveryRecord, out: Path) -> None:
    console = shared.console()
    if record.errors:
        wrong = len(record.errors.misclassified)
        console.print(f"Accuracy {record.errors.accuracy:.1%}, with {wrong:,} misclassified.")
    table = shared.table("finding", "class", "verdict", "images", "pasted", "removed", "signs")
    for cue in record.cues:
        effects, signs = map(_figure, (cue.paste, cue.removal)), (s.name for s in cue.signs)
        table.add_row(
            cue.id, cue.label, cue.verdict, f"{len(cue.images):,}", *effects, ", ".join(signs)
        )
    for probe, _ in with_mirrors([each for each in record.probes if each.verdict == "relied_on"]):
        table.add_row(probe.description, probe.label, probe.verdict, "", _figure(probe), "", "")
    if table.rows:
        console.print(table)
    if record.recheck:
        table = shared.table("earlier cue", "class", "verdict now", "pasted before", "pasted now")
        for each in record.recheck:
            effects = map(_figure, (each.before.paste, each.now.paste))
            table.add_row(each.id, each.label, each.verdict, *effects)
        console.print(table)
    console.print(f"\n{record.summary}\nThe report is {out / REPORT}", soft_wrap=True)


def _figure(found: Effect | ProbeResult) -> str:
    if found.effect is None or found.ci95 is None:
        return ""
    return f"{found.effect:.2f} \N{PLUS-MINUS SIGN} {found.ci95[1] - found.effect:.2f}"
