"""`gradsight discover`."""

from pathlib import Path

import typer

from gradsight.app.analyses.discover import Discover
from gradsight.app.analyses.discover.analysis import REPORT
from gradsight.app.analyses.discover.probes import with_mirrors
from gradsight.app.analyses.discover.record import (
    DiscoveryRecord,
    Effect,
    ProbeResult,
)
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.timing import seconds_a_pass
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import NOT_PASSED, DiscoverFlags
from gradsight.app.errors import UserError


def run(flags: DiscoverFlags) -> None:
    given = shared.keywords(flags)
    with shared.calls(flags, printing.TerminalObserver(_estimate)) as calls:
        out = shared.choose_out(calls, "discover", given, beside="recheck")
        record = calls.discover(flags.folder, flags.model, **given).record
    if all(image.error for image in record.images):
        raise UserError("No image could be measured; the error column of results.csv says why.")
    _show(record, out)
    if record.gate:
        _show_gate(record.gate)
    if "forbid" in given and not (record.gate and record.gate.passed):
        raise typer.Exit(NOT_PASSED)


def _show_gate(gate: GateResult) -> None:
    if gate.passed:
        printing.console().print("\n".join(["The gate passed.", *gate.reasons]), soft_wrap=True)
    else:
        printing.warn(["The gate failed.", *gate.reasons], "gradsight")


def _estimate(analysis: Discover, images: int) -> str:
    served = analysis.served
    seconds = analysis.expected_passes(images) * seconds_a_pass(served, served.network)
    return f"Discovery will take {printing.roughly(seconds)}."


def _show(record: DiscoveryRecord, out: Path) -> None:
    console = printing.console()
    if record.errors:
        wrong = len(record.errors.misclassified)
        console.print(f"Accuracy {record.errors.accuracy:.1%}, with {wrong:,} misclassified.")
    table = printing.table("finding", "class", "verdict", "images", "pasted", "removed", "signs")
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
        table = printing.table("earlier cue", "class", "verdict now", "pasted before", "pasted now")
        for each in record.recheck:
            effects = map(_figure, (each.before.paste, each.now.paste))
            table.add_row(each.id, each.label, each.verdict, *effects)
        console.print(table)
    console.print(f"\n{record.summary}\nThe report is {out / REPORT}", soft_wrap=True)


def _figure(found: Effect | ProbeResult) -> str:
    if found.effect is None or found.ci95 is None:
        return ""
    return f"{found.effect:.2f} \N{PLUS-MINUS SIGN} {found.ci95[1] - found.effect:.2f}"
