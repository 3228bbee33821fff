"""`gradsight audit`."""

from pathlib import Path

import typer

from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.audit.conclusion import REPORT
from gradsight.app.analyses.audit.duration import expected_seconds
from gradsight.app.analyses.audit.options import GAIN
from gradsight.app.analyses.audit.record import AuditRecord, settings_text
from gradsight.app.analyses.audit.replay import Differences
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import NOT_PASSED, NOT_REPRODUCED, AuditFlags
from gradsight.explain.benchmarks.statistics import shown
from gradsight.explain.benchmarks.verdicts import MIN_IMAGES


def run(flags: AuditFlags) -> None:
    given = shared.keywords(flags)
    with shared.calls(flags, printing.TerminalObserver(_estimate)) as calls:
        out = shared.choose_out(calls, "audit", given, beside="replay")
        found = calls.audit(flags.folder, flags.model, **given)
    _show(found.record, out)
    if found.differences:
        _show_differences(found.differences)
    if found.gate and not found.gate.passed:
        printing.warn(found.gate.reasons, "gradsight")
        raise typer.Exit(NOT_PASSED)
    if found.differences and not found.differences.reproduced:
        raise typer.Exit(NOT_REPRODUCED)


def _estimate(analysis: AuditAnalysis, images: int) -> str:
    first = min(images, MIN_IMAGES) if analysis.options["quick"] else images
    duration = printing.roughly(expected_seconds(analysis, first))
    estimate = f"Auditing {', '.join(analysis.methods)} on {first:,} images will take {duration}."
    if first < images:
        estimate += f" The other {images - first:,} are used only while a verdict is open."
    return estimate


def _show(record: AuditRecord, out: Path) -> None:
    quick = record.plan.quick
    table = printing.table(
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
    console = printing.console()
    console.print(table)
    for name, finding in record.verdicts.items():
        if settings := settings_text(finding.params):
            console.print(f"The verdict on {name} holds for {settings}.", soft_wrap=True)
    if quick:
        console.print(f"This quick audit used {record.counted:,} of {len(record.images):,} images.")
    console.print(f"\n{record.summary}\nThe report is {shared.shown(out / REPORT)}", soft_wrap=True)


def _show_differences(found: Differences) -> None:
    console = printing.console()
    for about, lines in (
        ("input", found.inputs),
        ("result", found.results),
        ("note", found.circumstances),
    ):
        for line in lines:
            console.print(f"{about}: {line}", soft_wrap=True)
    console.print(f"The audit is {'reproduced' if found.reproduced else 'not reproduced'}.")
