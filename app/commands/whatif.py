"""`gradsight whatif`."""

from pathlib import Path

from gradsight.app.analyses.discover.summary import repair_line
from gradsight.app.analyses.whatif.record import RECORD, REPORT, WhatIfRecord
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import WhatIfFlags

_MOST_CLASSES, _MOST_PULLS = 10, 5


def run(flags: WhatIfFlags) -> None:
    given = shared.keywords(flags)
    with shared.calls(flags) as calls:
        out = shared.choose_out(calls, "whatif", given)
        record = calls.what_if(flags.folder, flags.model, **given).record
    console = printing.console()
    console.print(record.sentence, soft_wrap=True)
    _show_classes(record)
    if pulls := record.pulled_toward[:_MOST_PULLS]:
        favoured = ", ".join(f"{pull.label} ({pull.effect:+.2f})" for pull in pulls)
        console.print(f"\nMost favoured, in log-odds over the control: {favoured}.", soft_wrap=True)
    console.print(f"\n{record.reason}", soft_wrap=True)
    if record.can_be_repaired:
        line = _repair_line(record, flags, out)
        console.print(f"To repair the model, if it should ignore that:\n  {line}", soft_wrap=True)
    console.print(f"The report is {shared.shown(out / REPORT)}", soft_wrap=True)


def _repair_line(record: WhatIfRecord, flags: WhatIfFlags, out: Path) -> str:
    findings, repaired = shared.as_word(out / RECORD), shared.as_word(out / "repaired")
    folder = shared.as_word(flags.folder)
    model = [] if flags.model is None else ["--model", shared.shown(flags.model)]
    model += [*shared.kept_flags(flags), "--out", repaired]
    return repair_line(record.id, findings, folder, model)


def _show_classes(record: WhatIfRecord) -> None:
    if not 0 < len(record.classes) <= _MOST_CLASSES:
        return
    table = printing.table("class", "images", "right before", "control", "after", "flips")
    for each in record.classes:
        shares = ("" if s is None else f"{s:.0%}" for s in (each.before, each.control, each.after))
        table.add_row(each.label, f"{each.images:,}", *shares, f"{each.flips:,}")
    printing.console().print("", table)
