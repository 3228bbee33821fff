"""ONNX and Keras files against the networks that they were made from.

python benchmarks/formats.py                  eight architectures by both exporters, and Keras
python benchmarks/formats.py resnet18 keras   some of them

Each ONNX file is exported for one image, with seeded weights, and then given a batch of three.
Times are CPU seconds; a load counts that of Keras's own process too.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from gradsight.explain import Auto, Gradient
from gradsight.models import load_model

ARCHITECTURES = (
    "resnet18",
    "mobilenetv3_small_100",
    "efficientnet_b0",
    "poolformer_s12",
    "regnety_002",
    "convnext_atto",
    "vit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
)
INPUT = {"mean": 0, "std": 1, "resize": "squash"}
TARGETS = [0, 1, 2]


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def seconds_a_map(network: nn.Module, images: Tensor) -> float:
    explainer, times = Gradient(network), []
    for _ in range(2):
        start = time.process_time()
        explainer(images, TARGETS)
        times.append(time.process_time() - start)
    return min(times) / len(images)


def loaded(path: Path) -> tuple[nn.Module, float]:
    start = cpu_seconds()
    return load_model(path, input=INPUT).network, cpu_seconds() - start


@torch.no_grad()
def seeded(name: str, images: Tensor) -> nn.Module:
    """Build the architecture, with batch norms that keep the images' signal alive."""
    network = timm.create_model(name, num_classes=10)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    network(images)
    return network.eval()


def compare_exports(name: str, images: Tensor, folder: Path) -> None:
    original = seeded(name, images)
    results: dict[str, Callable[[nn.Module], Tensor]] = {
        "logits": lambda network: network(images).detach(),
        "gradient": lambda network: Gradient(network)(images, TARGETS),
        "auto": lambda network: Auto(network)(images[:1], TARGETS[:1]),
    }
    expected = {key: result(original) for key, result in results.items()}
    own_time = seconds_a_map(original, images)
    for dynamo in (False, True):
        path = folder / f"{name}-{dynamo}.onnx"
        torch.onnx.export(original, (images[:1],), path, dynamo=dynamo, verbose=False)
        network, load = loaded(path)
        errors = [
            f"{key} {(result(network) - expected[key]).norm() / expected[key].norm():.0e}"
            for key, result in results.items()
        ]
        ratio = seconds_a_map(network, images) / own_time
        exporter = "dynamo" if dynamo else "TorchScript"
        print(
            name, exporter, *errors, f"load {load:.1f} s", f"map {ratio:.2f}x", sep="  ", flush=True
        )


def compare_keras(images: Tensor, folder: Path) -> None:
    os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=str(folder))
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None, classes=10, classifier_activation=None)
    model.save(folder / "resnet50.keras")
    network, load = loaded(folder / "resnet50.keras")
    with torch.no_grad():
        expected = model(images.permute(0, 2, 3, 1))
        error = (network(images) - expected).norm() / expected.norm()
    ratio = seconds_a_map(network, images) / seconds_a_map(seeded("resnet50", images), images)
    print(f"Keras's ResNet-50  logits {error:.0e}  load {load:.1f} s  map {ratio:.2f}x timm's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ARCHITECTURES, "keras"])
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            torch.manual_seed(0)
            images = torch.randn(3, 3, 224, 224)
            if name == "keras":
                compare_keras(images, Path(folder))
            else:
                compare_exports(name, images, Path(folder))


if __name__ == "__main__":
    main()
