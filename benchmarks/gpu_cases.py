"""What `gpu_check.py` checks. Each case takes a `Bench` and yields the rows of its table."""

import copy
import gc
import io
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import service
import torch
from contests import Contests
from fastapi.testclient import TestClient
from measuring import medians
from PIL import Image
from torch import nn

from gradsight import explain
from gradsight.app import create_app
from gradsight.app.samples import SAMPLES
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.known_gradients import TOLERANCE, KnownGradients, relative_errors
from gradsight.explain.accelerate.plans import FOLDED, recipes
from gradsight.explain.methods.fill import blurred
from gradsight.explain.state import exact_arithmetic
from gradsight.models import load_model

# How many times as fast as Captum, in the order of `Contests`: one map, a batch, and robustness.
SPEED_TARGETS = {"resnet": (5, 2, 4), "vit": (10, 7, 10)}
HTTP_TARGET = 8
FEW_PASSES = {"steps": 4, "samples": 4, "masks": 16, "stages": 2, "num_perturbations": 2}


@dataclass(frozen=True)
class Row:
    what: str
    found: str
    passed: bool | None  #: None for a figure that has no limit or target.


@dataclass(frozen=True)
class Bench:
    device: torch.device
    models: dict[str, str]  #: The "resnet" and the "vit", as for `gradsight serve`.
    scratch: Path
    #: Each size that has a CUDA graph, one that is padded, and two that are past the graphs.
    batch_sizes: tuple[int, ...] = (1, 3, 4, 10, 16, 32, 33, 64)
    other_plans: int = 40  #: More than torch has streams.
    clients: int = 32
    judges_speed: bool = True  #: A rehearsal's times mean nothing.

    def verdict(self, speed, target):
        return speed >= target if target and self.judges_speed else None

    def loaded(self, kind):
        """A model, and the sample pictures as its inputs."""
        model = load_model(self.models[kind])
        pictures = (Image.open(path).convert("RGB") for path in SAMPLES.values())
        return model, torch.stack([model.preprocess(picture)[0] for picture in pictures])


def within(what, errors, limit=TOLERANCE):
    """The limits of a plan: on the median image, and two and a half times that on the worst."""
    median, worst = float(errors.quantile(0.5)), float(errors.max())
    passed = median <= limit and worst <= 2.5 * limit
    return Row(what, f"{median:.3%} off, and at most {worst:.3%}", passed)


def every_recipe(bench):
    """Calibration drops a broken plan and carries on, so each one is built here on its own."""
    model, images = bench.loaded("resnet")
    network, images = model.network.to(bench.device), images.to(bench.device)
    reference = KnownGradients.in_float64(network, images)
    for recipe in recipes(bench.device, "fast"):
        for graphs in (False, True):
            with exact_arithmetic():
                built = build(variant := replace(recipe, graphs=graphs), network, images, 5)
                row = within(variant.name, reference.errors(built.engine, len(images)))
            # A 16-bit forward pass is expected to be far off on a ReLU network.
            yield row if recipe.forward == "float32" else replace(row, passed=None)


def chosen_plan(bench, kind):
    """Its gradients on pictures that calibration did not see, and then its speed."""
    model, images = bench.loaded(kind)
    start = time.perf_counter()
    cache = {"cache_dir": bench.scratch, "weights_id": f"{model.arch} {model.sha256}"}
    fast = explain.accelerate(model.network, images, device=bench.device, **cache)
    took = time.perf_counter() - start
    yield Row("The plan", f"{fast.plan.name}, in {took:.0f} s", "CUDA graphs" in fast.plan.name)

    unseen = torch.cat([images.flip(3), images.flip(2)]).to(bench.device)
    wide, leaf = copy.deepcopy(model.network).to(bench.device).double(), unseen.double()
    best = wide(leaf.requires_grad_()).max(1)
    (true,) = torch.autograd.grad(best.values.sum(), leaf)
    for size in bench.batch_sizes:
        rows = torch.arange(max(size, len(unseen))) % len(unseen)
        found = [
            explain.compute_gradients(fast, unseen[part], best.indices[part])
            for part in rows.split(size)
        ]
        yield within(f"Batches of {size}", relative_errors(torch.cat(found), true[rows]))
    del wide, leaf, best
    yield from against_captum(bench, Contests(model.network, fast, unseen), SPEED_TARGETS[kind])


def against_captum(bench, contests, targets):
    targets, device = iter(targets), contests.images.device
    for contest in contests:
        sides, target = [contest.ours, contest.peers["Captum"]], next(targets, None)
        results = [side() for side in sides]  # This also warms them up.
        ours, peer = medians(sides, contest.rounds, device)
        found = f"{peer / ours:.1f}x Captum, {1000 * ours:.1f} against {1000 * peer:.1f} ms"
        found += f", {contest.error(*results)}"
        wanted = f", to be {target}x" if target else ""
        yield Row(contest.work + wanted, found, bench.verdict(peer / ours, target))


def methods_and_benchmarks(bench):
    """On the GPU against the CPU, in float32. The network is small, so that the CPU is quick."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
        images, large = torch.randn(2, 3, 32, 32), torch.randn(3, 1024, 1024)
    networks = network.eval(), copy.deepcopy(network).to(bench.device)
    context = {"activation_fn": nn.Softmax(-1), "num_labels": 4, "tiles": -images}

    def made(registration, **given):
        known = registration.schema()["properties"]
        cheap = {name: value for name, value in FEW_PASSES.items() if name in known}
        return registration.create(cheap, **context, **given)

    for name in explain.METHODS:
        true, found = (
            made(explain.METHODS[name], network=n).explain(images).maps for n in networks
        )
        yield within(name, relative_errors(found, true))
    for name in explain.BENCHMARKS:
        benchmark = made(explain.BENCHMARKS[name])
        given = {"mask": images[:, :1] > 0} if benchmark.needs_masks else {}
        target = None if name == "class_sensitivity" else int(network(images)[0].argmin())
        true, found = (
            benchmark.evaluate(explain.Gradient(n), images, target, **given) for n in networks
        )
        apart = np.abs(found - true).max()
        yield Row(name, f"{apart:.1e} apart", bool(apart <= 0.01))
    found = blurred(large.to(bench.device)).cpu()
    yield within("A blurred baseline of 1,024 px", relative_errors(found, blurred(large)), 1e-4)


def graphs_after_other_plans(bench):
    """A transformer's graphs, whose matrix products use the workspace that could be freed."""
    model, images = bench.loaded("vit")
    network, images = model.network.to(bench.device), images.to(bench.device)
    other = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, 8)).to(bench.device)
    reference, graphs = KnownGradients.of(network, images), replace(FOLDED, graphs=True)
    with exact_arithmetic():
        kept = build(graphs, network, images, 5).engine
        for _ in range(bench.other_plans):
            build(graphs, other, images, 1)
        gc.collect()
        torch.cuda.empty_cache()
        # A graph that still used freed memory would fault, read these NaNs or write over them.
        size = int(min(2**26, torch.cuda.mem_get_info(bench.device)[0] / 256))
        bait = [torch.full((size,), torch.nan, device=bench.device) for _ in range(8)]
        for count in (1, 4):
            what = f"A graph of {count}, after {bench.other_plans} other plans were destroyed"
            yield within(what, reference.errors(kept, count), 0.005)
    untouched = all(each.isnan().all() for each in bait)
    yield Row("Memory that was allocated since", "untouched" if untouched else "changed", untouched)


def out_of_memory(bench):
    model, images = bench.loaded("resnet")
    device, gradient = bench.device, explain.Gradient(model.network.to(bench.device))
    images = images[torch.arange(max(bench.batch_sizes)) % len(images)]
    idle = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    true, usual = gradient(images), gradient.runner.batch_size(images)
    needed = torch.cuda.max_memory_allocated(device) - idle

    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(device) + needed / 3
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(device)[1], device)
    try:
        found = gradient(images)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    shortages = torch.cuda.memory_stats(device)["num_ooms"]
    short = gradient.runner.batch_size(images)
    what = f"ran out {shortages} times, and batches went from {usual} to {short}"
    yield Row("With a third of the memory", what, shortages > 0 and short < usual)
    yield within("Its maps", relative_errors(found, true))

    for _ in range(32):  # Batches double after every eight that fit.
        gradient(images[:1])
    grown = gradient.runner.batch_size(images)
    yield Row("With the memory back", f"batches of {grown}", grown == usual)


def concurrent_requests(bench):
    """Requests that arrive together share batches, graphs and their buffers."""
    questions = [
        {"method": "gradient"},
        {"method": "gradient", "target": 1},
        {"method": "gradcam"},
        {"method": "smoothgrad", "params": '{"samples": 3}'},
    ]
    requests = [(path.read_bytes(), each) for path in SAMPLES.values() for each in questions]
    folders = {"cache_dir": bench.scratch, "data_dir": bench.scratch / "data"}
    app = create_app(bench.models["resnet"], device=str(bench.device), **folders)
    with TestClient(app) as client, ThreadPoolExecutor(bench.clients) as pool:

        def ask(request):
            photo, question = request
            answer = client.post("/v1/saliency", params=question | {"format": "npy"}, content=photo)
            return torch.from_numpy(np.load(io.BytesIO(answer.raise_for_status().content)))

        alone, repeats = torch.stack([*map(ask, requests)]), max(1, bench.clients // 4)
        together = torch.stack([*pool.map(ask, requests * repeats)])
        errors = relative_errors(together, alone.repeat(repeats, 1, 1))
        yield within(
            f"{len(together)} maps for {bench.clients} clients, against each alone", errors
        )
        ready = client.get("/readyz")
        yield Row("/readyz afterwards", str(ready.status_code), ready.is_success)


def http_throughput(bench):
    speed, details = service.throughput(
        bench.models["resnet"], rounds=2, GRADSIGHT_CACHE_DIR=str(bench.scratch)
    )
    yield Row(
        f"Requests a second, to be {HTTP_TARGET}x", details, bench.verdict(speed, HTTP_TARGET)
    )


CASES = {
    "Every recipe on the ResNet, against float64": every_recipe,
    "Methods and benchmarks, against the CPU": methods_and_benchmarks,
    "Graph replay": graphs_after_other_plans,
    "Out of memory": out_of_memory,
    "The ResNet's plan, against float64 and Captum": lambda bench: chosen_plan(bench, "resnet"),
    "Concurrent requests": concurrent_requests,
    "The ViT's plan, against float64 and Captum": lambda bench: chosen_plan(bench, "vit"),
    "HTTP, against a plain Captum route": http_throughput,
}
