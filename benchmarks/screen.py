"""The screen of behaviour and `check`'s gradient test: their cost, and their false alarms.

`cost` counts the screen's passes on ResNet-18, with and without a cut in its gradient, and gives
its CPU time as a multiple of a gradient map's. The other parts run both on networks that are sound.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.explain import Gradient
from gradsight.explain.screen.findings import screen
from gradsight.explain.screen.verification import verify_gradient
from gradsight.models import InputSpec, Model, load_model

RESNET = "timm/resnet18.a1_in1k"
PRETRAINED = [RESNET, "timm/resnet50.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
TIMM = [
    "beit_base_patch16_224",
    "coatnet_nano_rw_224",
    "convnext_atto",
    "convnextv2_atto",
    "deit_tiny_distilled_patch16_224",
    "edgenext_xx_small",
    "efficientformerv2_s0",
    "efficientnet_b0",
    "efficientvit_m0",
    "eva02_tiny_patch14_224",
    "ghostnet_050",
    "levit_128s",
    "mixer_s32_224",
    "mobilevit_xxs",
    "nf_regnet_b0",
    "poolformer_s12",
    "swinv2_cr_tiny_224",
    "tiny_vit_5m_224",
    "vit_tiny_patch16_224",
    "xcit_nano_12_p16_224",
]
TORCHVISION = [
    "alexnet",
    "densenet121",
    "efficientnet_b0",
    "googlenet",
    "mnasnet0_5",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "resnet18",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "swin_t",
]


def serve(model, folder):
    return ServedModel(model, Settings(cache_dir=Path(folder)))


def cost(folder):
    """Passes are counted an image at a time, and a backward pass counts as one."""
    passes = Counter()

    def count(module, args, output):
        if isinstance(module, nn.Linear):
            passes["all"] += len(output)
            if output.requires_grad:  # A hook on the tensor would make the screen test its effect.
                output.grad_fn.register_prehook(lambda into: passes.update(all=len(into[0])))

    def counted(work):
        passes.clear()
        with nn.modules.module.register_module_forward_hook(count):
            work()
        return passes["all"]

    model, again = load_model(RESNET), load_model(RESNET)
    print(f"first start: {counted(lambda: serve(model, folder))} passes")
    print(f"later call: {counted(lambda: serve(model, folder))} passes")
    print(f"later start: {counted(lambda: serve(again, folder))} passes")
    images, network = serve(model, folder).samples(), model.network
    for name in ("sound", "cut"):
        times = Counter()
        for _ in range(3):
            for part, work in (
                ("screen", lambda: screen(network, images)),
                ("gradient", lambda: Gradient(network).explain(images[:1])),
            ):
                began = time.process_time()
                work()
                times[part] += time.process_time() - began
        used, ratio = counted(lambda: screen(network, images)), times["screen"] / times["gradient"]
        print(f"{name} network: {used} passes, in the time of {ratio:.1f} gradient maps")
        network.layer2.register_forward_hook(lambda _, args, output: (output + output.detach()) / 2)


def pretrained():
    yield from ((name, load_model(name)) for name in PRETRAINED)


def seeded():
    for name in TIMM:
        torch.manual_seed(0)
        network = timm.create_model(name, num_classes=10)
        for layer in network.modules():  # Some heads start at zero, and then have no gradient.
            if isinstance(layer, nn.Linear) and not layer.weight.any():
                layer.reset_parameters()
        yield f"timm {name}", Model(network)
    for name in TORCHVISION:
        torch.manual_seed(0)
        options = {"init_weights": True} if name == "googlenet" else {}
        network = torchvision.models.get_model(name, num_classes=10, **options)
        yield f"torchvision {name}", Model(network, input=InputSpec())


def heads():
    base = load_model(RESNET)
    for seed in range(50):
        torch.manual_seed(seed)
        base.network.fc = nn.Linear(512, (1, 2, 3, 5, 10)[seed % 5])
        yield f"head {seed}", Model(base.network, input=base.input)


def alarms(models, folder):
    outcomes = Counter()
    for name, model in models():
        served = serve(model, folder)
        outcome = verify_gradient(model.network, served.samples()).outcome
        outcomes.update([f"gradient {outcome}", "warned" if served.warnings else "not warned"])
        if outcome != "right" or served.warnings:
            print(f"  {name}: gradient {outcome}", *served.warnings, flush=True)
    print(f"{models.__name__}: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    sets = {each.__name__: each for each in (pretrained, seeded, heads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of cost, {', '.join(sets)}. All if left out.")
    with tempfile.TemporaryDirectory() as cache:
        for part in parser.parse_args().parts or ["cost", *sets]:
            cost(cache) if part == "cost" else alarms(sets[part], cache)
