"""What plans cost and change, in CPU time.

    python benchmarks/plans.py rounding FOLDER [MODEL]    each method's error, beside its limit
    python benchmarks/plans.py calls FOLDER [MODEL]       `explain` on a model, also in training
    python benchmarks/plans.py sizes FOLDER [MODEL]       the plan's gain at each batch size

The photos of FOLDER take no part in choosing a plan.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import measuring
import torch
from torch import Tensor

from gradsight import app
from gradsight.app.service.factory import build_served
from gradsight.app.settings import read_settings
from gradsight.explain import RISE, Explainer, Faithfulness, GradCAM, Gradient, Runner, SmoothGrad
from gradsight.models import load_model

MAP_PHOTOS, SCORE_PHOTOS, RISE_MASKS = 3, 8, 240
BATCH_SIZES = (1, 2, 3, 5, 8)


def distances(first: Tensor, second: Tensor) -> Tensor:
    distance: Tensor = (first - second).flatten(1).norm(dim=1)
    return distance


def rounding(photos: list[Path], name: str) -> None:
    served = build_served(name, read_settings(), calibrate=True)
    fast, plain, activation = served.network, served.runner.original, served.activation
    images = torch.stack([served.reader.prepare(path).tensor for path in photos[:SCORE_PHOTOS]])
    print(fast)
    samplers: dict[str, Callable[..., Explainer]] = {
        "smoothgrad": SmoothGrad,
        "rise": lambda network, seed: RISE(network, activation, masks=RISE_MASKS, seed=seed),
    }
    for method, make in samplers.items():
        cases = (fast, 0), (plain, 0), (fast, 1)
        own, true, other = (make(network, seed=n)(images[:MAP_PHOTOS]) for network, n in cases)
        shares = distances(own, true) / distances(own, other)
        print(
            f"{method}: rounding is at most {shares.max():.2f} of its own noise; the limit is 0.5"
        )
    maps = GradCAM(plain)(images)
    for metric in ("DeletionAUC", "SymmetricRelevanceGain"):
        benchmark = Faithfulness(len(served.labels), activation, metric, steps=8)
        scores = [benchmark.evaluate(GradCAM(each), images, None, maps) for each in (fast, plain)]
        shifts = scores[0] - scores[1]
        print(
            f"{metric}: the mean moves by {shifts.mean():+.4f}, a score by {abs(shifts).max():.4f}"
        )


def calls(photos: list[Path], name: str) -> None:
    model = load_model(name)

    def milliseconds(*, after_a_step: bool = False) -> float:
        if after_a_step:
            with torch.no_grad():
                next(model.network.parameters()).add_(1e-6)
        began = time.process_time()
        app.explain(photos[0], model)
        return 1000 * (time.process_time() - began)

    def report(what: str, times: list[float]) -> None:
        print(f"{what}: {statistics.median(times):.0f} ms, and at most {max(times):.0f}")

    report("the first 50 calls", [milliseconds() for _ in range(50)])
    report("the next 10, of which the first measures", [milliseconds() for _ in range(10)])
    report("after each of 10 steps", [milliseconds(after_a_step=True) for _ in range(10)])
    report("60 more calls on the last weights", [milliseconds() for _ in range(60)])


def sizes(photos: list[Path], name: str) -> None:
    measuring.clock = time.process_time
    served = build_served(name, read_settings(), calibrate=True)
    networks = served.network, served.runner.original
    images = torch.stack([served.reader.prepare(p).tensor for p in photos[: max(BATCH_SIZES)]])
    print(served.network)
    kinds = {
        "gradient": [Gradient(network) for network in networks],
        "logits": [Runner.of(network).logits for network in networks],
    }
    for kind, sides in kinds.items():
        gains = []
        for size in BATCH_SIZES:
            works = [partial(side, images[:size]) for side in sides]
            works[0]()  # This records the plan's pass for a new size.
            own, plain = measuring.medians(works, 3, images.device)
            gains.append(f"{plain / own:.2f}x on {size}")
        print(f"{kind}: {', '.join(gains)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rounding" | "calls" | "sizes" as part, folder, *model]:
            paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".csv")
            name = model[0] if model else "timm/resnet18.a1_in1k"
            {"rounding": rounding, "calls": calls, "sizes": sizes}[part](paths, name)
        case _:
            sys.exit(__doc__)
