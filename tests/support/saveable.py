"""Networks of many kinds, with seeded weights, to be saved and loaded without this file."""

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm

SIDE = 64
SQUASH = {"size": SIDE, "mean": 0.5, "std": 0.25, "resize": "squash"}


class Plain(nn.Module):
    """It fixes the batch size with `len`, reuses a layer, and holds a constant and a spare head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.again, self.drop = nn.Conv2d(8, 8, 3, 2, 1), nn.Dropout(0.5)
        self.fc, self.spare = nn.Linear(32, 3), nn.Linear(32, 3)
        self.gain = torch.tensor([1.0, 2.0, 0.5])

    def forward(self, x):
        x = self.again(F.gelu(self.again(self.stem(x))))
        return self.fc(self.drop(F.adaptive_avg_pool2d(x, 2).view(len(x), -1))) * self.gain


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 16, 16), nn.Parameter(torch.randn(1, 1, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(x), -1, -1), tokens], 1)
        return self.fc(self.encoder(tokens)[:, 0])


class TwoHeads(Plain):
    """It takes (N, H, W, C), freezes its stem, ties two layers and ends in a softmax."""

    def __init__(self):
        super().__init__()
        self.spare.weight = self.fc.weight

    def forward(self, x):
        x = x.permute(0, 3, 1, 2)
        with torch.no_grad():
            x = self.stem(x)
        features = F.adaptive_avg_pool2d(self.again(x), 2).flatten(1)
        return {"age": self.spare(features), "species": self.fc(features).softmax(1)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.deep = nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 4, 8, 8)
        self.out = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skip = self.top(x).relu()
        return self.out(torch.cat([skip, F.interpolate(self.deep(skip).relu(), scale_factor=8)], 1))


def reparametrised():
    network = Plain()
    weight_norm(network.again)
    prune.l1_unstructured(network.fc, "weight", 0.3)
    return network


def of_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


def of_torchvision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=3, **options)


def of_transformers(kind, config, **options):
    def build():
        import transformers

        if "backbone_config" in options:
            options["backbone_config"] = transformers.ResNetConfig(**SMALL_RESNET)
        return getattr(transformers, kind)(getattr(transformers, config)(num_labels=3, **options))

    return build


SMALL_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
SMALL_VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIDE,
}
SMALL_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
TOKENS = {"img_size": SIDE, "depth": 2}
DETECTOR = {"weights_backbone": None, "min_size": SIDE, "max_size": SIDE}
FIT = {"input": {**SQUASH, "size": (SIDE, 2 * SIDE), "resize": "fit"}}
UNSCALED = {"input": {**SQUASH, "mean": 0, "std": 1}}

#: For each name, a function that builds the network, and the keywords of `Model`.
QUICK = {
    "plain": (Plain, {}),
    "attending": (Attending, {}),
    "two heads": (TwoHeads, {"output": "species"}),
    "multi-label in DataParallel": (lambda: nn.DataParallel(Plain()), {"activation": "sigmoid"}),
    "reparametrised regression": (reparametrised, {"task": "regression"}),
    "U-Net of any size": (UNet, {"task": "segmentation", **FIT}),
}
LIBRARIES = {
    "timm resnet18": (of_timm("resnet18"), {}),
    "timm efficientnet": (of_timm("test_efficientnet"), {}),
    "timm tf_mobilenetv3": (of_timm("tf_mobilenetv3_small_minimal_100"), {}),
    "timm convnext": (of_timm("test_convnext"), {}),
    "timm nfnet": (of_timm("test_nfnet"), {}),
    "timm vit": (of_timm("vit_tiny_patch16_224", **TOKENS), {}),
    "timm distilled deit": (of_timm("deit_tiny_distilled_patch16_224", **TOKENS), {}),
    "timm eva": (of_timm("eva02_tiny_patch14_224", patch_size=16, **TOKENS), {}),
    "timm swin": (
        of_timm("swin_tiny_patch4_window7_224", img_size=SIDE, depths=(2, 2), window_size=4),
        {},
    ),
    "timm mixer": (of_timm("mixer_s32_224", img_size=SIDE), {}),
    "timm embedding": (
        lambda: timm.create_model("test_resnet", num_classes=0),
        {"task": "embedding"},
    ),
    "torchvision squeezenet": (of_torchvision("squeezenet1_1"), {}),
    "torchvision shufflenet": (of_torchvision("shufflenet_v2_x0_5"), {}),
    "torchvision densenet": (lambda: torchvision.models.DenseNet(8, (2, 2), 8, num_classes=3), {}),
    "torchvision vit": (
        lambda: torchvision.models.VisionTransformer(SIDE, 16, 2, 2, 16, 16, num_classes=3),
        {},
    ),
    "torchvision lraspp": (
        of_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
        {"task": "segmentation"},
    ),
    "torchvision faster r-cnn": (
        of_torchvision("fasterrcnn_mobilenet_v3_large_320_fpn", **DETECTOR),
        {"task": "detection", **UNSCALED},
    ),
    "torchvision ssdlite": (
        of_torchvision("ssdlite320_mobilenet_v3_large", weights_backbone=None),
        {"task": "detection", **UNSCALED},
    ),
    "transformers resnet": (
        of_transformers("ResNetForImageClassification", "ResNetConfig", **SMALL_RESNET),
        {},
    ),
    "transformers vit": (
        of_transformers("ViTForImageClassification", "ViTConfig", **SMALL_VIT),
        {},
    ),
    "transformers dinov2": (
        of_transformers("Dinov2Model", "Dinov2Config", patch_size=16, **SMALL_VIT),
        {"task": "embedding"},
    ),
    "transformers segformer": (
        of_transformers("SegformerForSemanticSegmentation", "SegformerConfig", depths=[1] * 4),
        {"task": "segmentation"},
    ),
    "transformers yolos": (
        of_transformers(
            "YolosForObjectDetection", "YolosConfig", **{**SMALL_VIT, "image_size": [SIDE, SIDE]}
        ),
        {"task": "detection", "threshold": 0.1},
    ),
    "transformers detr of any size": (
        of_transformers("DetrForObjectDetection", "DetrConfig", backbone_config=None, **SMALL_DETR),
        {"task": "detection", "threshold": 0.1, **FIT},
    ),
}


def seeded(build):
    """Build the network, without the zeros by which some layers begin switched off."""
    torch.manual_seed(0)
    network = build().eval()
    for name, weight in network.named_parameters():
        if weight.ndim == 2 and not weight.any():
            nn.init.normal_(weight, std=0.1)
        elif name.endswith(("bn2.weight", "bn3.weight")):
            nn.init.ones_(weight)
    return network
