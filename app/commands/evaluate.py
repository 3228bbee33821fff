"""`gradsight evaluate`."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from gradsight.app.commands import remote, shared
from gradsight.app.errors import UserError
from gradsight.app.jobs import files, local
from gradsight.app.jobs.errors import DeviceError
from gradsight.app.jobs.submission import record_for
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.evaluation import Evaluator, Plan
from gradsight.app.service.folders import local_batch
from gradsight.app.service.results import Summary, as_csv
from gradsight.app.settings import Settings, comma_separated, read_settings
from gradsight.explain import BENCHMARKS, METHODS


@dataclass(frozen=True)
class _Order:
    plan: Plan
    source: Path
    labels: Path | None
    boxes: Path | None
    out: Path


def evaluate(
    folder: Annotated[Path, typer.Argument(help="A folder or an archive of images.", exists=True)],
    model: Annotated[
        str | None, typer.Option(help=f"With --server, a served name. {shared.MODEL_FORMS}")
    ] = None,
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
    server: Annotated[
        str | None, typer.Option(help="A service's URL, to run it there and not here.")
    ] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    arch: shared.Arch = None,
    classes: shared.Classes = None,
) -> None:
    """Score methods under benchmarks on a folder of images. Run it again to resume."""
    plan = shared.validated(
        Plan,
        methods=comma_separated(methods),
        benchmarks=comma_separated(benchmarks),
        params=shared.from_json(params, "params"),
        target=target,
        sign=sign,
        seed=seed,
    )
    order = _Order(plan, folder, labels, boxes, out)
    loading = {"device": device, "precision": precision, "arch": arch, "classes": classes}
    if server is None:
        _show(_run_here(order, read_settings(models=model and [model], **loading)))
        return
    for name in (name for name, value in loading.items() if value is not None):
        raise UserError(f"--{name} is the service's to choose; leave out either it or --server.")
    _show(_run_there(order, server, model))


def _run_here(order: _Order, settings: Settings) -> list[Summary]:
    with (
        Catalog(settings) as catalog,
        local_batch(catalog.get(), order.source, order.labels, order.boxes) as (items, warnings),
    ):
        served = catalog.get()
        record = record_for(Evaluator(served, order.plan), items, warnings, with_digest=True)
        folder = local.resumable_folder(order.out, record)
        shared.warn(warnings)
        if done := folder.done():
            shared.warn([f"{done:,} of {len(items):,} images were done before"], "resuming")
        with _progress() as progress:
            bar = progress.add_task("Evaluating", total=len(items), completed=done)
            try:
                for done in local.run(folder, served, items):
                    progress.update(bar, completed=done)
            except DeviceError as error:
                raise UserError(f"{error}; run the command again to resume.") from error
    outcome = folder.outcome()
    assert outcome is not None
    files.write(order.out / "results.csv", as_csv(folder.rows()))
    shutil.rmtree(folder.path)
    return outcome.summary or []


def _run_there(order: _Order, server: str, model: str | None) -> list[Summary]:
    options = order.plan.model_dump() | {"model": model}
    tables = {"labels": order.labels, "boxes": order.boxes}
    fields = {name: remote.as_field(value) for name, value in options.items() if value is not None}
    fields |= {name: path.read_bytes() for name, path in tables.items() if path}
    upload = remote.Upload.of(order.source, fields)
    with remote.connect(server, order.out) as service, _progress() as progress:
        order.out.mkdir(parents=True, exist_ok=True)
        bar = progress.add_task("Uploading", total=None)
        evaluation = service.submit(upload)
        shared.warn([f"{evaluation}, which goes on if this command is stopped"], "evaluation")
        waiting = None
        for status in service.follow(evaluation):
            counts = status["progress"]
            label = status["status"].capitalize()
            progress.update(bar, description=label, completed=counts["done"], total=counts["total"])
            if status["waiting"] not in (None, waiting):
                shared.warn([status["waiting"]], "waiting")
            waiting = status["waiting"]
        service.download(evaluation, "results.csv", order.out / "results.csv")
        service.forget()
    shared.warn(status["warnings"])
    if status["status"] != "succeeded":
        cause = f"failed: {status['error']}" if status["error"] else "was cancelled."
        raise UserError(f"The evaluation {cause} results.csv has the rows that it got to.")
    return [Summary.model_validate(summary) for summary in status["summary"]]


def _progress() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=shared.console(stderr=True))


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
