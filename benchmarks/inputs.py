"""What a map costs on a network with further inputs, beside Captum, and how far the two differ.

The network is a ResNet-18 with seeded weights, whose features are gated by 16 further numbers.
Both sides attribute the image and those numbers. For Grad-CAM, which says nothing of the numbers,
Captum also runs its InputXGradient on them alone.
"""

import argparse
import time
from functools import partial

import measuring
import torch
import torchvision
from captum import attr
from torch import nn

from gradsight.explain import GradCAM, Gradient, IntegratedGradients, Occlusion, accelerate
from gradsight.models import Model

CPU = torch.device("cpu")
STEPS = 8


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = torchvision.models.resnet18(num_classes=64)
        self.gate, self.head = nn.Linear(16, 64), nn.Linear(64, 5)

    def forward(self, images, clinical):
        return self.head(self.tower(images) * self.gate(clinical).tanh())


def contests(network, fast, images, clinical):
    """Yield each method's name, our call and Captum's. Each gives the numbers' attribution."""
    both, window = (images, clinical), images.shape[-1] // 4

    def ours(explainer):
        return lambda: explainer.explain(images, 1, further={"clinical": clinical}).inputs[
            "clinical"
        ]

    def theirs(method, **settings):
        return lambda: method.attribute(both, target=1, **settings)[1]

    def gradcam():
        cam = attr.LayerGradCam(network, network.tower.layer4).attribute(both, 1)
        attr.LayerAttribution.interpolate(cam, images.shape[2:], "bilinear")
        return attr.InputXGradient(partial(network, images)).attribute(clinical, 1)

    yield "gradient", ours(Gradient(fast)), theirs(attr.Saliency(network), abs=False)
    yield "gradcam", ours(GradCAM(fast)), gradcam
    integrated = theirs(attr.IntegratedGradients(network), n_steps=STEPS, internal_batch_size=8)
    yield "integrated_gradients", ours(IntegratedGradients(fast, steps=STEPS)), integrated
    shapes = ((3, window, window), (1,))
    occlusion = theirs(attr.Occlusion(network), sliding_window_shapes=shapes, strides=shapes)
    yield "occlusion", ours(Occlusion(fast, nn.Identity(), window=window)), occlusion


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--images", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's, on a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        measuring.clock = time.process_time
    torch.manual_seed(0)
    network = Gated().eval()
    model = Model(network, input={"size": options.side}, inputs={"clinical": torch.ones(16)})
    fast = accelerate(model.network, torch.randn(3, 3, options.side, options.side), device=CPU)
    print(f"The plan is {fast.plan.name}.\n")
    print("| Method | Images | Gradsight, ms | Captum, ms | Difference |\n" + "|---" * 5 + "|")
    for count in options.images:
        images = torch.randn(count, 3, options.side, options.side, requires_grad=True)
        clinical = torch.randn(count, 16, requires_grad=True)
        for name, ours, theirs in contests(network, fast, images, clinical):
            found, expected = ours(), theirs().detach()
            own, other = measuring.medians([ours, theirs], options.rounds, CPU)
            difference = (found - expected).norm() / expected.norm()
            print(f"| {name} | {count} | {own * 1e3:.0f} | {other * 1e3:.0f} | {difference:.0e} |")


if __name__ == "__main__":
    main()
