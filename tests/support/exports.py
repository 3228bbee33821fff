"""Exporting to ONNX, and small networks of eight architectures to export."""

import warnings

import timm
import torch
from torch import nn
from torchvision import models

_TIMM = {
    "resnet": ("resnet10t", {"channels": (8, 8, 16, 16)}),
    "mobilenet": ("mobilenetv3_small_050", {}),
    "efficientnet": ("test_efficientnet", {}),
    "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8,) * 4, "ls_init_value": 1}),
    "vit": ("vit_tiny_patch16_224", {"img_size": 64, "depth": 4, "embed_dim": 24}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 64, "window_size": 4, "depths": (2, 1), "num_heads": (2, 2), "embed_dim": 8},
    ),
}
ARCHITECTURES = [*_TIMM, "densenet", "torchvision_vit"]


def small(name):
    """A network of five classes for images of 64 pixels, whose batch norms keep a signal alive."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        if name in _TIMM:
            network = timm.create_model(_TIMM[name][0], num_classes=5, **_TIMM[name][1])
        elif name == "densenet":
            network = models.DenseNet(4, (2, 2), 8, num_classes=5)
        else:
            network = models.VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=5)
            nn.init.normal_(network.heads.head.weight)
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
                nn.init.ones_(layer.weight)  # timm starts a block's last one at zero.
        network(torch.randn(8, 3, 64, 64))
    return network.eval()


def exported(network, path, shape=(1, 3, 64, 64), *, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        example = (torch.rand(shape),)
        torch.onnx.export(network, example, path, dynamo=dynamo, verbose=False, **options)
    return path
