"""Tiny models under the Hub ids of the docs' examples. A folder comes before a Hub id."""

import timm
import transformers
from torch import nn

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_classifier(folder):
    """A timm model with ImageNet's classes, as the Hub stores it."""
    network = timm.create_model("test_resnet")
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)


def save_detector(folder):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=4, num_labels=2, **sizes
    )
    network = transformers.DetrForObjectDetection(config)
    network.class_labels_classifier.bias.data[0] = 5
    network.save_pretrained(folder)
    size = {"shortest_edge": 64, "longest_edge": 96}
    transformers.DetrImageProcessor(size=size).save_pretrained(folder)


def save_embedder(folder):
    config = transformers.Dinov2Config(image_size=56, **TINY)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(folder)


def save_stand_ins():
    for name in ("resnet18", "resnet50"):
        save_classifier(f"timm/{name}.a1_in1k")
    save_detector("facebook/detr-resnet-50")
    save_embedder("facebook/dinov2-small")
