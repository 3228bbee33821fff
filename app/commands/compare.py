"""`gradsight compare`."""

from pathlib import Path

import typer

from gradsight.app.analyses.compare.record import REPORT, CompareRecord
from gradsight.app.analyses.compare.report.view import ComparisonView
from gradsight.app.calls.here import Here
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import NOT_PASSED, CompareFlags
from gradsight.app.errors import UserError


def run(flags: CompareFlags) -> None:
    given = shared.keywords(flags)
    of_old = {
        "arch": flags.against_arch,
        "classes": flags.against_classes,
        "prompts": shared.prompts_setting(flags.against_prompts),
        "input": flags.against_input,
        "input_transform": flags.against_input_transform,
    }
    of_old = {name: value for name, value in of_old.items() if value is not None}
    with shared.calls(flags) as calls:
        if isinstance(calls, Here):
            calls.of_old_model = of_old
        elif of_old:
            flag = f"--against-{next(iter(of_old))}".replace("_", "-")
            raise UserError(f"{flag} is the service's to choose; leave out it or --server.")
        out = shared.choose_out(calls, "compare", given)
        record = calls.compare(flags.folder, flags.model, flags.against, **given).record
    if all(image.old.error and image.new.error for image in record.images):
        raise UserError("No image could be measured; the error column of results.csv says why.")
    _show(record, out)
    if not record.gate.passed:
        printing.warn(record.gate.reasons, "gate")
        if record.plan.gate:
            raise typer.Exit(NOT_PASSED)


def _show(record: CompareRecord, out: Path) -> None:
    console, view = printing.console(), ComparisonView(record)
    table = printing.table("", "old", "new", "difference", "95% interval", "")
    for line in (*view.accuracy_lines, *view.output_lines, *view.score_lines):
        table.add_row(line.name, line.old, line.new, line.difference, line.interval, line.about)
    if table.rows:
        console.print(table, "")
    if record.changed and not record.accuracy:
        console.print(f"The answers differ on {len(record.changed):,} of the images.")
    for finding in view.findings:
        console.print(f"{finding.id}, {finding.change}: {finding.sentence}", soft_wrap=True)
    console.print(f"{record.summary}\nThe report is {shared.shown(out / REPORT)}", soft_wrap=True)
