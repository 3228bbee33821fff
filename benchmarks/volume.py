"""The time of a volume's or a clip's map, against a hand-written pass and against Captum.

The networks have seeded weights. Each map is also compared with Captum's, and so is its memory.
"""

import argparse
import time
from functools import partial

import measuring
import torch
import torch.nn.functional as F
from captum import attr
from seeded import scan_classifier
from torch import nn
from torchvision.models import video

from gradsight import explain

CPU = torch.device("cpu")
TARGET, STEPS = 1, 6
MOST_OF_HAND_WRITTEN = 1.2


#: Each network with its input's shape, and Grad-CAM's layer if that has no tokens.
NETWORKS = {
    "scan": (scan_classifier, (1, 64, 64, 64), "14"),
    "r3d_18": (video.r3d_18, (3, 16, 112, 112), "layer4"),
    "mvit": (video.mvit_v2_s, (3, 16, 224, 224), None),
}


def by_hand(network, x):
    source = x.clone().requires_grad_()
    return torch.autograd.grad(network(source)[0, TARGET], source)[0]


def contests(network, fast, x, layer):
    """Yield each method's name, and functions that give its values by Gradsight and by Captum."""

    def attributions(method):
        return lambda: method.explain(x, TARGET).attributions

    saliency = partial(attr.Saliency(network).attribute, target=TARGET, abs=False)
    gradient = attributions(explain.Gradient(fast))
    yield "gradient", gradient, lambda: saliency(x.clone().requires_grad_())
    if layer:
        cam = partial(attr.LayerGradCam(network, network.get_submodule(layer)).attribute, x, TARGET)
        ours = partial(explain.GradCAM(fast, sign="signed"), x, TARGET)
        yield "gradcam", ours, lambda: F.interpolate(cam().detach(), x.shape[2:], mode="trilinear")
    # Captum would otherwise put all of a large clip's steps in one batch.
    integrate = attr.IntegratedGradients(network).attribute
    at_a_time = 1 if x.numel() > 10**6 else None
    yield (
        f"integrated, {STEPS} steps",
        attributions(explain.IntegratedGradients(fast, steps=STEPS)),
        partial(integrate, x, target=TARGET, n_steps=STEPS, internal_batch_size=at_a_time),
    )
    window = [side // 2 for side in x.shape[2:]]
    shape = (x.shape[1], *window)
    yield (
        "occlusion, 8 windows",
        partial(explain.Occlusion(fast, nn.Identity(), window=window), x, TARGET),
        lambda: attr.Occlusion(network).attribute(x, shape, shape, target=TARGET)[:, :1],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["scan", "r3d_18"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine.")
    parser.add_argument("--plain", action="store_true", help="Without `accelerate`.")
    options = parser.parse_args()
    if options.cpu_time:
        measuring.clock = time.process_time
    worst = 0.0
    print("network  method                 seconds  of Captum's   MB  Captum's MB  difference")
    for name in options.networks:
        build, shape, layer = NETWORKS[name]
        torch.manual_seed(0)
        network, x = build().eval(), torch.randn(1, *shape)
        fast = network if options.plain else explain.accelerate(network, x, device="cpu")
        print(f"{name}: {'as it is' if options.plain else fast.plan.name}")
        for method, ours, theirs in contests(network, fast, x, layer):
            if method.startswith("grad"):
                ours()  # The first call screens or surveys the network.
            (own, own_memory), (other, other_memory) = (
                measuring.with_peak_megabytes(work, CPU) for work in (ours, theirs)
            )
            works = [ours, theirs]
            if method == "gradient":
                works.append(partial(by_hand, network, x))
            rounds = options.rounds if method.startswith("grad") else 1
            seconds, peer, *hand = measuring.medians(works, rounds, CPU)
            print(
                f"{name:8} {method:22} {seconds:7.2f} {seconds / peer:12.2f} {own_memory:4.0f} "
                f"{other_memory:12.0f} {float((own - other).norm() / other.norm()):11.1e}",
                flush=True,
            )
            if hand:
                worst = max(worst, seconds / hand[0])
    print(f"A gradient map takes at most {worst:.2f} times a hand-written pass.")
    raise SystemExit(int(worst > MOST_OF_HAND_WRITTEN))


if __name__ == "__main__":
    main()
