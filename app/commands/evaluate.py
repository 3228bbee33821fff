"""`gradsight evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from gradsight.app.commands import shared
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.evaluation import Evaluator, Plan, Row
from gradsight.app.service.folders import local_batch
from gradsight.app.service.results import Summary, as_csv, summarise
from gradsight.app.settings import comma_separated, read_settings
from gradsight.explain import BENCHMARKS, METHODS


def evaluate(
    folder: Annotated[Path, typer.Argument(help="A folder or an archive of images.", exists=True)],
    model: shared.ModelOption = None,
    methods: Annotated[
        str, typer.Option(help=f"Comma-separated, of {', '.join(METHODS)}.")
    ] = "gradient",
    benchmarks: Annotated[
        str, typer.Option(help=f"Comma-separated, of {', '.join(BENCHMARKS)}.")
    ] = "robustness",
    params: Annotated[
        str | None, typer.Option(help=Plan.model_fields["params"].description)
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A CSV file of true classes.")] = None,
    boxes: Annotated[Path | None, typer.Option(help="A CSV file of objects' boxes.")] = None,
    target: Annotated[
        str | None, typer.Option(help=Plan.model_fields["target"].description)
    ] = None,
    sign: shared.Sign = None,
    seed: shared.Seed = 0,
    out: Annotated[Path, typer.Option(help="The folder for results.csv.")] = Path("gradsight-out"),
    device: shared.Device = None,
    precision: shared.Precision = None,
    arch: shared.Arch = None,
    classes: shared.Classes = None,
) -> None:
    """Score methods under benchmarks on a folder of images."""
    plan = shared.validated(
        Plan,
        methods=comma_separated(methods),
        benchmarks=comma_separated(benchmarks),
        params=shared.from_json(params, "params"),
        target=target,
        sign=sign,
        seed=seed,
    )
    settings = read_settings(
        models=model and [model], device=device, precision=precision, arch=arch, classes=classes
    )
    rows: list[Row] = []
    with Catalog(settings) as catalog, local_batch(catalog.get(), folder, labels, boxes) as batch:
        items, warnings = batch
        evaluator = Evaluator(catalog.get(), plan)
        evaluator.check_items(items)
        evaluator.check_methods()
        out.mkdir(parents=True, exist_ok=True)
        shared.warn(warnings)
        with Progress(console=shared.console(stderr=True)) as progress:
            bar = progress.add_task("Evaluating", total=len(items))
            for chunk in evaluator.chunks(items):
                rows += chunk
                progress.update(bar, completed=chunk[-1].position + 1)
    with (out / "results.csv").open("w", encoding="utf-8", newline="") as file:
        file.writelines(as_csv(rows))
    _show(summarise(rows))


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
