"""What a comparison costs beside two evaluations, and whether it gives their numbers.

The photos are `photos` in the data folder. Times are CPU times on one thread, with the two ways
taking turns, and include writing the results and the report.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from gradsight.app import compare, evaluate
from gradsight.models import load_model

NEW, OLD = "timm/mobilenetv3_small_100.lamb_in1k", "timm/resnet18.a1_in1k"


def timed(call, *arguments, **keywords):
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        result = call(*arguments, out=out, **keywords)
        return result, time.process_time() - began


def cost(folder, new, old, benchmark, rounds):
    paired_seconds, separate_seconds = [], []
    for _ in range(rounds):
        paired, seconds = timed(compare, folder, new, old, benchmarks=[benchmark])
        paired_seconds.append(seconds)
        alone = [timed(evaluate, folder, model, benchmarks=[benchmark]) for model in (new, old)]
        separate_seconds.append(sum(seconds for _, seconds in alone))
    rows = [row for row in paired.rows if row.benchmark == benchmark]
    difference = max(
        max(abs(row.score - of_new.score), abs(row.old_score - of_old.score))
        for row, of_new, of_old in zip(rows, *(each.rows for each, _ in alone), strict=True)
        if row.score is not None and row.old_score is not None
    )
    together, apart = statistics.median(paired_seconds), statistics.median(separate_seconds)
    print(
        f"{benchmark}, {len(rows)} images: {together:.1f} s against {apart:.1f} s, "
        f"{together / apart:.2f} times. The scores differ by {difference:.1e} at most."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--benchmarks", nargs="+", default=["robustness", "sparseness"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    new, old, folder = load_model(NEW), load_model(OLD), given.data / "photos"
    compare(folder, new, old, benchmarks=[])  # Either way would pay once for studying the models.
    for benchmark in given.benchmarks:
        cost(folder, new, old, benchmark, given.rounds)


if __name__ == "__main__":
    main()
