"""`gradsight evaluate`."""

from collections.abc import Sequence

from gradsight.app.calls.batches import declaration_of, requested
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import EvaluateFlags
from gradsight.app.errors import UserError
from gradsight.app.options.calls import BatchKeywords
from gradsight.app.options.checking import checked
from gradsight.app.options.fields import joined
from gradsight.app.runs.summary import Summary


def run(flags: EvaluateFlags) -> None:
    given, analysis = shared.keywords(flags, check=False), flags.analysis
    with shared.calls(flags) as calls:
        backend = calls.backend(flags.model)  # It loads the plugins, which may add the analysis.
        checked(joined(analysis, declaration_of(analysis), BatchKeywords), given, prefix="--")
        out = shared.choose_out(calls, analysis, given)
        with (
            requested(backend, analysis, flags.folder, given, calls.keep_in) as request,
            backend.run(request, calls.observer) as results,
        ):
            summaries = results.summary()
    if summaries:
        _show(summaries)
    else:
        printing.console().print(f"The results are in {shared.shown(out)}", soft_wrap=True)


def _show(summaries: Sequence[Summary]) -> None:
    table = printing.table(
        "method", "benchmark", "mean", "95% interval", "scored", "failed", "warned"
    )
    for s in summaries:
        mean = "" if s.mean is None else f"{s.mean:.3f}"
        interval = "" if s.ci95 is None else f"{s.ci95[0]:.3f} to {s.ci95[1]:.3f}"
        table.add_row(
            s.method, s.benchmark, mean, interval, *map(str, (s.count, s.failed, s.warned))
        )
    printing.console().print(table)
    if not any(summary.count for summary in summaries):
        raise UserError("No image could be scored; the error column of results.csv says why.")
