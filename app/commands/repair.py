"""`gradsight repair`."""

import shlex
from pathlib import Path

import typer

from gradsight.app.analyses.repair import RepairAnalysis
from gradsight.app.analyses.repair.record import REPORT, RepairRecord
from gradsight.app.analyses.timing import seconds_a_pass
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import NOT_PASSED, RepairFlags
from gradsight.app.settings import DEFAULT_MODEL, comma_separated
from gradsight.models.saved.record import MANIFEST

_VERDICTS = {"pass": "shown", "inconclusive": "not shown", "fail": "failed"}


def run(flags: RepairFlags) -> None:
    given = shared.keywords(flags)
    if flags.more and "remove" not in given:
        raise typer.BadParameter(f"{flags.more[0]} is a second folder, or an id with no --remove.")
    named = [*given.get("remove", ()), *(flags.more or ())]
    given["remove"] = [name for each in named for name in comma_separated(each)]
    with shared.calls(flags, printing.TerminalObserver(_estimate)) as calls:
        out = shared.choose_out(calls, "repair", given)
        record = calls.repair(flags.folder, flags.model, **given).record
    console = printing.console()
    console.print(record.summary, soft_wrap=True)
    for check in record.checks:
        if check.reason not in record.summary:
            console.print(f"- {_VERDICTS[check.verdict]}: {check.reason}", soft_wrap=True)
    if record.repaired:
        _show_model(record, flags, out)
    console.print(f"\nThe report is {shared.shown(out / REPORT)}", soft_wrap=True)
    if not record.repaired:
        raise typer.Exit(NOT_PASSED)


def _estimate(analysis: RepairAnalysis, images: int) -> str:
    if not images:
        return "The training goes on from where it stopped."
    served = analysis.served
    seconds = analysis.expected_passes(images) * seconds_a_pass(served, served.runner.original)
    return f"The repair will take {printing.roughly(seconds)}, if the last layer is enough."


def _show_model(record: RepairRecord, flags: RepairFlags, out: Path) -> None:
    console = printing.console()
    written = ", ".join(shared.shown(out / name) for name in record.files)
    console.print(f"\nWrote {written}", soft_wrap=True)
    if MANIFEST not in record.files or flags.server:
        return
    old = shared.shown(flags.model or DEFAULT_MODEL)
    models = ["--model", shared.as_word(out / MANIFEST), "--against", old]
    forbidden = [word for name in record.remove for word in ("--forbid", name)]
    line = ["gradsight", "compare", "VALIDATION", *models, *shared.loading_flags(flags)]
    line += ["--findings", shared.shown(flags.given["findings"]), *forbidden]
    console.print(f"To see whether it may ship:\n  {shlex.join(line)}", soft_wrap=True)
