"""The audit's speed, in CPU time once the model is loaded.

python benchmarks/audit.py full FOLDER [MODEL]      the default audit of the first 32 images
python benchmarks/audit.py quick FOLDER [MODEL]     a quick audit of the same
python benchmarks/audit.py shared FOLDER [MODEL]    four images, with and without shared passes
"""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from gradsight.app.analyses.audit import AuditAnalysis
from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.analyses.scorer import ScoreRow
from gradsight.app.datasets import Item, list_folder
from gradsight.app.options.analyses import AuditOptions
from gradsight.app.options.checking import checked
from gradsight.app.runs.local import run_locally
from gradsight.app.runs.progress import Progress
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import read_settings
from gradsight.explain import Batch, Randomisation

AUDITED_IMAGES, TIMED_IMAGES = 32, 4


@dataclass(frozen=True)
class Timed:
    record: AuditRecord
    rows: list[ScoreRow]
    images: float  #: Seconds for the images.
    once: float  #: Seconds for the randomised copies and the report.

    def seconds_for(self, count: int) -> float:
        return self.once + self.images / len(self.record.images) * count


def timed(served: ServedModel, items: Sequence[Item], *, quick: bool = False) -> Timed:
    analysis, marks = AuditAnalysis.plan(served, checked(AuditOptions, {"quick": quick}), items), []

    def mark(progress: Progress) -> None:
        if progress.stages.running:
            marks.append(time.process_time())

    batch = Batch(served.runner, served.samples()[:1])
    served.call(lambda: list(Randomisation(stages=1).copies(batch)))  # Displaces any kept copies.
    began = time.process_time()
    served.call(lambda: list(Randomisation().copies(batch)))
    started = time.process_time()
    with run_locally(analysis, items, on_progress=mark) as run:
        images = marks[0] - started
        once = time.process_time() - began - images
        return Timed(analysis.conclusion(run.stage_input()).record, [*run.rows()], images, once)


@contextmanager
def separate_passes() -> Iterator[None]:
    """Every map has passes of its own."""
    with (
        patch("gradsight.explain.benchmarks.base._worth_making_ahead", return_value=[]),
        patch("gradsight.explain.benchmarks.splicing.Splicer._reuse", return_value=True),
    ):
        yield


@contextmanager
def plain_stages() -> Iterator[None]:
    """The randomised copies are plain networks, which reuse no layer's output."""
    with patch("gradsight.explain.benchmarks.splicing.Splicer.of", return_value=None):
        yield


def whole(served: ServedModel, items: Sequence[Item], *, quick: bool = False) -> None:
    run = timed(served, items[:AUDITED_IMAGES], quick=quick)
    for name, finding in run.record.verdicts.items():
        images = [gate.images for gate in finding.gates.values()]
        means = {each: round(score.mean or 0, 4) for each, score in finding.scores.items()}
        print(f"{name}: {finding.verdict}, with gates on {images} images. {means}")
    print(f"{run.images + run.once:.0f} s, of which {run.once:.0f} s for the stages and the report")


def shared(served: ServedModel, items: Sequence[Item]) -> None:
    usual = timed(served, items[:TIMED_IMAGES])
    print(f"as it runs: {usual.images / TIMED_IMAGES:.1f} s an image, and {usual.once:.1f} s once")
    for mode in (separate_passes, plain_stages):
        with mode():
            run = timed(served, items[:TIMED_IMAGES])
        pairs = list(zip(usual.rows, run.rows, strict=True))
        assert all(a.error == b.error for a, b in pairs)
        change = max(abs(a.score - b.score) for a, b in pairs if not a.error)
        print(
            f"{mode.__name__}: {run.images / TIMED_IMAGES:.1f} s an image, and {run.once:.1f} s "
            f"once; 32 images take {run.seconds_for(32) / usual.seconds_for(32):.2f} times as "
            f"long; a score changes by at most {change:.1e}"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["full" | "shared" | "quick" as part, folder, *model]:
            settings = read_settings(models=model or ["timm/resnet18.a1_in1k"])
            with Catalog(settings) as catalog:
                print(f"{catalog.get().name}, {catalog.get().network.plan.name}")
                items = list_folder(Path(folder)).images
                parts = {"full": whole, "quick": partial(whole, quick=True), "shared": shared}
                parts[part](catalog.get(), items)
        case _:
            sys.exit(__doc__)
