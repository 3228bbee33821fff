"""Gradsight against its fastest peer, in turns, as the tables of docs/performance.md.

python benchmarks/library.py                       everything, in about 6 minutes on two cores
python benchmarks/library.py resnet18 --only lime  one row
python benchmarks/library.py vit convnext          the gradient on two of the families
python benchmarks/library.py OWNER/NAME            any model that `gradsight serve` takes
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import measuring
import peers
import torch
from contests import Contest, Contests
from PIL import Image
from seeded import seeded_model

from gradsight.app.samples import SAMPLES
from gradsight.explain import accelerate
from gradsight.explain.accelerate.plan_cache import device_name
from gradsight.explain.backend.devices import pick_device
from gradsight.models import Model, load_model

#: These get every row. The others get the gradient's.
RESNETS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
#: A name with no owner is an architecture of timm, and gets seeded weights.
FAMILIES = {
    "regnet": "regnety_008",
    "efficientnet": "efficientnet_b0",
    "mobilenet": "timm/mobilenetv3_small_100.lamb_in1k",
    "vit": "vit_small_patch16_224",
    "convnext": "convnext_tiny",
    "swin": "swin_tiny_patch4_window7_224",
}
GRADIENT_ROWS = ("single", "batch")


def rows(model: Model) -> dict[str, Callable[[Contests], Contest]]:
    return {
        "single": Contests.one_at_a_time,
        "batch": Contests.batch,
        "bare": Contests.bare,
        "integrated_gradients": Contests.integrated_gradients,
        "robustness": Contests.robustness,
        "smoothgrad": Contests.smoothgrad,
        "gradcam": Contests.gradcam,
        "other_gradcams": peers.other_gradcams,
        "overlay": partial(peers.photo_to_overlay, model=model),
        "deletion": peers.deletion,
        "occlusion": peers.occlusion,
        "rise": peers.rise,
        "kernel_shap": peers.kernel_shap,
        "lime": peers.lime,
        "xrai": peers.xrai,
        "scorecam": peers.scorecam,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=[*RESNETS, *FAMILIES])
    parser.add_argument("--only", nargs="+", choices=list(rows(None)), help="these rows alone")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", choices=["auto", "exact", "fast"])
    parser.add_argument("--rounds", type=int, help="for every row, in place of its own number")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's, on a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        measuring.clock = time.process_time
    device, start = pick_device(options.device), time.perf_counter()
    print(f"{device_name(device)}; torch {torch.__version__}.\n")
    print("| Network | Work | Fastest peer | Ours, ms | Peer, ms | Speed | Error |")
    print("|---" * 7 + "|")
    plans = [compare(name, device, options) for name in options.models]
    print("\n| Network | Plan | Chosen in | Peers' batch |\n|---|---|---|---|", *plans, sep="\n")
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")


def compare(name: str, device: torch.device, options: argparse.Namespace) -> str:
    """Print one network's rows, and give its line of the table of plans."""
    source = (RESNETS | FAMILIES).get(name, name)
    if name in FAMILIES and "/" not in source:
        with tempfile.TemporaryDirectory() as scratch:
            model = load_model(seeded_model(Path(scratch, source), source, 224, {}))
        label = f"`{source}`, seeded"
    else:
        model, label = load_model(source), f"`{source}`"
    images = torch.stack([model.preprocess(Image.open(path))[0] for path in SAMPLES.values()])
    start = measuring.clock()
    fast = accelerate(model.network, images, device=device, precision=options.precision)
    took = measuring.clock() - start
    contests, makers = Contests(model.network, fast, images.to(device)), rows(model)
    for number, row in enumerate(options.only or (makers if name in RESNETS else GRADIENT_ROWS)):
        cells = measure(makers[row](contests), device, options.rounds)
        print("|", "" if number else label, "|", " | ".join(cells), "|", flush=True)
    return f"| {label} | {fast.plan.name} | {took:.0f} s | {contests.peer_batch} |"


def measure(contest: Contest, device: torch.device, rounds: int | None) -> list[str]:
    results = {}

    def kept(name: str, work: measuring.Work) -> None:
        results[name] = work()

    (contest.warm_up or contest.ours)()
    sides = [partial(kept, *side) for side in {"ours": contest.ours, **contest.peers}.items()]
    rounds = rounds or contest.rounds * (5 if device.type == "cuda" else 1)
    ours, *others = measuring.medians(sides, rounds, device)
    fastest, peer = min(zip(others, contest.peers, strict=True))
    error = contest.error(results["ours"], results[next(iter(contest.peers))])
    times = [f"{1000 * each:,.0f}" for each in (ours, fastest)]
    return [contest.work, peer, *times, f"{fastest / ours:.2f}x", error]


if __name__ == "__main__":
    main()
