"""`gradsight evaluate`."""

from collections.abc import Sequence

from gradsight.app import remote
from gradsight.app.commands import shared
from gradsight.app.commands.flags import EvaluateFlags
from gradsight.app.commands.folder_runs import FolderRun
from gradsight.app.datasets import Annotations
from gradsight.app.errors import UserError
from gradsight.app.runs.summary import Summary
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import comma_separated


def run(flags: EvaluateFlags) -> None:
    shared.check_name(flags.name, flags.server)
    options = {
        "methods": comma_separated(flags.methods),
        "benchmarks": comma_separated(flags.benchmarks),
        "params": shared.from_json(flags.params, "params"),
        "target": flags.target,
        "sign": flags.sign,
        "seed": flags.seed,
    }
    # An analysis has its own defaults, and refuses an option that it does not have.
    given = {key: value for key, value in options.items() if shared.was_given(flags.context, key)}
    folder_run = FolderRun(
        flags.analysis,
        given | shared.task_question(flags),
        flags.folder,
        flags.out,
        Annotations.at(flags.labels, flags.boxes, flags.columns),
        overwrite=flags.overwrite,
        reads=[flags.labels, flags.boxes],
    )
    if flags.server is None:
        settings = shared.settings(flags, flags.model)
        folder_run.check_options()
        with Catalog(settings) as catalog:
            summaries = folder_run.here(catalog.get())
    else:
        shared.refuse_with_server(flags)
        with remote.connect(flags.server) as service:
            summaries = folder_run.on_server(service, flags.model, flags.name)
    if summaries:
        _show(summaries)
    else:
        shared.console().print(f"The results are in {folder_run.output.path}", soft_wrap=True)


def _show(summaries: Sequence[Summary]) -> None:
    table = shared.table(
        "method", "benchmark", "mean", "95% interval", "scored", "failed", "warned"
    )
    for s in summaries:
        mean = "" if s.mean is None else f"{s.mean:.3f}"
        interval = "" if s.ci95 is None else f"{s.ci95[0]:.3f} to {s.ci95[1]:.3f}"
        table.add_row(
            s.method, s.benchmark, mean, interval, *map(str, (s.count, s.failed, s.warned))
        )
    shared.console().print(table)
    if not any(summary.count for summary in summaries):
        raise UserError("No image could be scored; the error column of results.csv says why.")
