"""A whole audit in this process, for the terminal and for notebooks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel
from torch import Tensor, nn

from gradsight.app.datasets import Item
from gradsight.app.service.audit.auditor import Auditor, Sighting
from gradsight.app.service.audit.conclusion import Audit, conclude
from gradsight.app.service.audit.planning import RANDOMISATION
from gradsight.app.service.evaluation import Row
from gradsight.app.service.results import as_csv
from gradsight.explain import Benchmark, Gradient, Robustness


def run_audit(
    auditor: Auditor,
    items: Sequence[Item],
    warnings: Sequence[str] = (),
    *,
    out: Path | None = None,
    on_progress: Callable[[int], object] = lambda done: None,
) -> Audit:
    """Measure and conclude. `out` gets `results.csv`, `audit.json` and `report.html`."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        rows_file, sightings_file = Path(scratch, "rows"), Path(scratch, "sightings")
        for chunk in auditor.chunks(items):
            _append(rows_file, chunk)
            _append(sightings_file, auditor.sightings(chunk, items))
            on_progress(chunk[-1].position + 1)

        def rows() -> Iterator[Row]:
            return map(Row.model_validate_json, _lines(rows_file))

        def sightings() -> Iterator[Sighting]:
            return map(Sighting.model_validate_json, _lines(sightings_file))

        if out is not None:
            with (out / "results.csv").open("w", encoding="utf-8", newline="") as file:
                file.writelines(as_csv(rows()))
        audit = conclude(auditor, items, rows(), sightings, warnings)
    if out is not None:
        audit.save(out)
    return audit


def expected_seconds(auditor: Auditor, images: int) -> float:
    """From the passes that an image takes, and a moment's timing of this model on its device."""
    served, size = auditor.served, auditor.served.model.input.size
    samples = served.samples()
    count = served.runner.batch_size(samples)
    batch = samples.repeat(count // len(samples) + 1, 1, 1, 1)[:count]
    planned = plain = 0  # Randomised copies run as the plain network does.
    for name, explainer in auditor.explainers.items():
        costs = {n: _usual(b).passes(size, explainer) for n, b in auditor.benchmarks.items()}
        randomised = costs.pop(RANDOMISATION)
        plain += randomised if name in auditor.methods else 0
        planned += explainer.passes(size) + sum(costs.values())
    an_image = served.call(
        lambda: (
            planned * _seconds_a_pass(served.network, batch)
            + plain * _seconds_a_pass(served.runner.original, batch)
        )
    )
    return (images + 1) * an_image  # The report's pictures cost about as much as an image.


def _usual(benchmark: Benchmark) -> Benchmark:
    """Robustness's stated cost has every perturbation drawn again, as few are."""
    return replace(benchmark, threshold=None) if isinstance(benchmark, Robustness) else benchmark


def _seconds_a_pass(network: nn.Module, batch: Tensor) -> float:
    explainer, times = Gradient(network), []
    for _ in range(2):
        began = time.perf_counter()
        explainer.explain(batch)
        times.append(time.perf_counter() - began)
    return min(times) / (2 * len(batch))


def _append(path: Path, documents: Sequence[BaseModel]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(document.model_dump_json() + "\n" for document in documents)


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file
