"""MindSpore's two ResNet-50 definitions, the model zoo's and mindcv's.

Their weights have torchvision's shapes, but their strided layers pad as TensorFlow's "same" does,
with the odd pixel after. Loaded into torchvision's network they give nearly the same logits and a
gradient that is 60% different.
"""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.networks.architectures.request import BuildRequest


@dataclass(frozen=True)
class ResNetVariant:
    shortcut: str
    head: str
    eps: float
    same_convolutions: bool
    relu_layer_in_stem: bool


VARIANTS = {
    "resnet50-zoo": ResNetVariant("down_sample_layer", "end_point", 1e-4, True, False),
    "resnet50-mindcv": ResNetVariant("down_sample", "classifier", 1e-5, False, True),
}


def build(request: BuildRequest) -> tuple[nn.Module, InputSpec]:
    if request.name not in VARIANTS:
        known = " or ".join(f"mindspore:{name}" for name in VARIANTS)
        raise ModelError(f"There is no mindspore:{request.name}. Use {known}, or a net.py.")
    if request.options:
        raise ModelError(f"mindspore:{request.name} takes no [arch_args]. Remove them.")
    spec = InputSpec(channels=request.channels, crop_fraction=0.875)
    return ResNet50(VARIANTS[request.name], request.classes, request.channels), spec


class ResNet50(nn.Module):
    def __init__(self, variant: ResNetVariant, classes: int, channels: int) -> None:
        super().__init__()
        self.variant = variant
        self.conv1 = _convolution(variant, channels, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64, variant.eps)
        # MindSpore's guided methods treat a ReLU layer and the ReLU function differently, so each
        # variant keeps its own form.
        self.relu = nn.ReLU() if variant.relu_layer_in_stem else F.relu
        self.layer1 = _stage(variant, 64, 64, blocks=3, stride=1)
        self.layer2 = _stage(variant, 256, 128, blocks=4, stride=2)
        self.layer3 = _stage(variant, 512, 256, blocks=6, stride=2)
        self.layer4 = _stage(variant, 1024, 512, blocks=3, stride=2)
        self.add_module(variant.head, nn.Linear(2048, classes))

    def forward(self, images: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(images)))
        x = F.max_pool2d(_pad_same(x, 3, 2, -math.inf), 3, 2)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = getattr(self, self.variant.head)(x.mean((2, 3)))
        return logits


class Bottleneck(nn.Module):
    def __init__(self, variant: ResNetVariant, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1 = _convolution(variant, inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width, variant.eps)
        self.conv2 = _convolution(variant, width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width, variant.eps)
        self.conv3 = _convolution(variant, width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs, variant.eps)
        self.relu = nn.ReLU()
        self.shortcut_name = variant.shortcut if inputs != outputs else None
        if self.shortcut_name:
            projection = _convolution(variant, inputs, outputs, 1, stride)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs, variant.eps))
            self.add_module(self.shortcut_name, shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        if self.shortcut_name:
            x = getattr(self, self.shortcut_name)(x)
        output: Tensor = self.relu(x + y)
        return output


class SameConv2d(nn.Conv2d):
    """`padding="same"` with a stride, which torch does not offer."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_pad_same(x, self.kernel_size[0], self.stride[0], 0.0))


def _stage(
    variant: ResNetVariant, inputs: int, width: int, blocks: int, stride: int
) -> nn.Sequential:
    rest = (Bottleneck(variant, 4 * width, width, 1) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(variant, inputs, width, stride), *rest)


def _convolution(
    variant: ResNetVariant, inputs: int, outputs: int, kernel: int, stride: int = 1
) -> nn.Conv2d:
    if variant.same_convolutions and stride > 1 and kernel > 1:
        return SameConv2d(inputs, outputs, kernel, stride, bias=False)
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def _pad_same(x: Tensor, kernel: int, stride: int, value: float) -> Tensor:
    padding: list[int] = []
    for length in (x.shape[-1], x.shape[-2]):
        total = max((math.ceil(length / stride) - 1) * stride + kernel - length, 0)
        padding += (total // 2, total - total // 2)
    return F.pad(x, padding, value=value)
