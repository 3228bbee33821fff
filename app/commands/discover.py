"""`gradsight discover`."""

from collections.abc import Sequence
from pathlib import Path

import typer
from rich.table import Table

from gradsight.app.analyses.discover import Discover, summary
from gradsight.app.analyses.discover.analysis import REPORT
from gradsight.app.analyses.discover.record import (
    RECORD,
    Cost,
    Cue,
    DiscoveryRecord,
    ProbeResult,
    Rechecked,
)
from gradsight.app.analyses.findings.record import Finding, OfAClass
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
    _show(record)
    _show_next_step(record, flags, out)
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


def _show(record: DiscoveryRecord) -> None:
    """Print the summary and the other suspects in words, and then every finding's figures."""
    console, standing = printing.console(), summary.RankedFindings.of(record)
    earlier = summary.rechecked(record)
    known = {each.id for each in earlier}
    suspects: list[Finding] = [each for each in earlier if each.suspected]
    suspects += [each for each in standing.suspects if each.id not in known]
    console.print(record.summary, soft_wrap=True)
    for sentence in [each.sentence for each in suspects] + [leak.sentence for leak in record.leaks]:
        if sentence != record.headline:
            console.print(f"- {sentence}", soft_wrap=True)
    if record.errors:
        wrong = len(record.errors.misclassified)
        console.print(f"\nAccuracy {record.errors.accuracy:.1%}, with {wrong:,} misclassified.")
    if earlier:
        console.print(_recheck_table(earlier), "")
    found = (*standing.suspects, *standing.also_relied_on, *standing.rest)
    if new := [each for each in found if each.id not in known]:
        console.print(_table(new, suspects))


def _table(findings: Sequence[Finding], suspects: Sequence[Finding]) -> Table:
    table = printing.table("finding", "class", "verdict", "accuracy", "flips", "signs")
    for found in findings:
        verdict = f"{found.verdict}, suspect" if found in suspects else found.verdict
        accuracy = found.accuracy and f"{found.accuracy.before:.0%} to {found.accuracy.after:.0%}"
        signs = ", ".join(sign.name for sign in found.signs) if isinstance(found, Cue) else ""
        table.add_row(found.id, _class(found), verdict, accuracy or "", _flips(found), signs)
    return table


def _recheck_table(findings: Sequence[Rechecked]) -> Table:
    table = printing.table("earlier finding", "class", "was", "is", "flips then", "flips now")
    for found in findings:
        flips = _flips(found.cost_before or Cost()), _flips(found)
        table.add_row(found.id, _class(found), found.verdict_before, found.verdict, *flips)
    return table


def _show_next_step(record: DiscoveryRecord, flags: DiscoverFlags, out: Path) -> None:
    console = printing.console()
    for found in summary.RankedFindings.of(record).suspects[:1]:
        where = found.id, shared.as_word(out / RECORD), shared.as_word(flags.folder)
        kept = shared.kept_flags(flags)
        model = [] if flags.model is None else ["--model", shared.shown(flags.model)]
        model += [*kept, "--out"]
        whatif = summary.whatif_line(*where, [*model, shared.as_word(out / found.id)])
        repair = summary.repair_line(*where, [*model, shared.as_word(out / "repaired")])
        recheck = summary.recheck_line(*where, ["--model", "RETRAINED", *kept])
        console.print(f"\nTo try {found.id} on every image:\n  {whatif}", soft_wrap=True)
        console.print(f"To repair the model, if that is a shortcut:\n  {repair}", soft_wrap=True)
        console.print(f"To see that retraining has removed it:\n  {recheck}", soft_wrap=True)
    console.print(f"\nThe report is {shared.shown(out / REPORT)}", soft_wrap=True)


def _class(found: Finding) -> str:
    if isinstance(found, ProbeResult):
        return f"{found.label} ({found.description})"
    return found.label if isinstance(found, OfAClass) else ""


def _flips(found: Finding | Cost) -> str:
    return f"{found.flips:,} of {found.tested:,}" if found.tested else ""
