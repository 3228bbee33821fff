"""Models that set their own task and preprocessing, against their libraries' own pipelines."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.image_transforms import get_size_with_aspect_ratio

from gradsight import app
from gradsight.app.samples import SAMPLES
from gradsight.models import InputSpec, Model, ModelError, load_model
from gradsight.models.inputs.layout import layout_of
from support.tasks import UNet, seeded

PHOTO = Image.open(SAMPLES["cat"]).convert("RGB").resize((150, 97))
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def saved(folder, kind, config, processor):
    network = seeded(lambda: kind(config))
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor(PHOTO, return_tensors="pt")["pixel_values"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(40, 5000), st.integers(40, 5000))
def test_fit_gives_detrs_sizes_and_limit_never_enlarges(width, height):
    fit = layout_of(InputSpec((800, 1333), resize="fit"), width, height).resized[::-1]
    assert fit == get_size_with_aspect_ratio((height, width), 800, 1333)
    limit = layout_of(InputSpec((800, 1333), resize="limit"), width, height).resized[::-1]
    assert limit == min(fit, (height, width), key=min)


def test_a_classifiers_size_cannot_vary():
    with pytest.raises(ModelError, match="Make it crop, squash or pad"):
        Model(UNet(), input=InputSpec(resize="fit"))


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
def test_a_hub_detector_equals_its_processors_detections(family, tmp_path):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 8], depths=[1, 1, 1], out_features=["stage3"]
    )
    depth = {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, d_model=32, num_queries=6, init_std=0.3,
        id2label={0: "N/A", 1: "cat", 2: "N/A"}, **depth,
    )  # fmt: skip
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size={"shortest_edge": 64, "longest_edge": 120}
    )
    kind = getattr(transformers, f"{family}ForObjectDetection")
    network, pixels = saved(tmp_path, kind, config, processor)
    (tmp_path / "model.toml").write_text('checkpoint = "."\nthreshold = 0.001')
    model = load_model(tmp_path / "model.toml")
    assert model.task == "detection"
    assert not model.input.guessed
    image = model.preprocess(PHOTO)[0][None].requires_grad_()
    assert (image - pixels).abs().max() < 0.02

    (own,) = processor.post_process_object_detection(network(image), 0.001, [(97, 150)])
    order = own["scores"].argsort(descending=True)[:6]
    found = app.explain(PHOTO, model, detection=1, method="gradient")
    assert [each.index for each in found.predictions] == own["labels"][order].tolist()
    boxes = own["boxes"][order].detach().numpy().clip(0, [150, 97, 150, 97])
    np.testing.assert_allclose([each.box for each in found.predictions], boxes, atol=0.01)
    (gradient,) = torch.autograd.grad(own["scores"][order[1]], image)
    assert np.abs(found.channels - gradient[0].numpy()).max() <= 1e-4 * gradient.abs().max()

    # A layer of tokens is found once, at one size, and read at any other.
    layer = network.model.encoder.layers[0]
    layer.register_forward_hook(lambda _, __, output: tokens.append(output))
    for photo, grid in ((PHOTO, (4, 7)), (PHOTO.resize((70, 97)), (6, 4))):
        tokens, params = [], {"layer": "model.encoder.layers.0"}
        (own,) = processor.post_process_object_detection(
            network(model.preprocess(photo)[0][None]), 0
        )
        (slopes,) = torch.autograd.grad(own["scores"].max(), tokens[0])
        cells = (slopes * tokens[0]).sum(2).detach().view(1, 1, *grid)
        cam = app.explain(photo, model, method="hirescam", params=params, sign="signed").map
        np.testing.assert_allclose(
            cam, F.interpolate(cells, cam.shape, mode="bilinear")[0, 0], atol=1e-5
        )
        auto = app.explain(photo, model, method="auto")
        assert auto.details["completeness_gap"] < 0.01


def test_a_hub_segmenter_equals_its_processors_mask(tmp_path):
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
        patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=8, num_labels=4, initializer_range=0.5,
    )  # fmt: skip
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    network, _ = saved(tmp_path, transformers.SegformerForSemanticSegmentation, config, processor)
    model, photo = load_model(tmp_path), PHOTO.resize((64, 64))
    assert model.task == "segmentation"
    assert not model.input.guessed
    output = network(**processor(photo, return_tensors="pt"))
    (mask,) = processor.post_process_semantic_segmentation(output, [(64, 64)])
    assert len(mask.unique()) > 1
    assert (app.predict(photo, model).mask != mask.numpy()).mean() < 0.001
    auto = app.explain(photo, model, method="auto")
    assert auto.method == "libragrad"
    assert auto.warnings == []


def test_hub_backbones_give_their_usual_vectors(tmp_path):
    vision = {"image_size": 32, "patch_size": 8, "intermediate_size": 16, **SMALL}
    text = {"intermediate_size": 16, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1, **SMALL}
    cases = {
        "dino": (
            (transformers.Dinov2Model, transformers.Dinov2Config(**vision), None),
            lambda network, pixels: network(pixels).pooler_output,
        ),
        "clip": (
            (
                transformers.CLIPModel,
                transformers.CLIPConfig(text_config=text, vision_config=vision),
                None,
            ),
            lambda network, pixels: network.visual_projection(network.vision_model(pixels)[1]),
        ),
        "dino-with-no-pooler": (
            (
                partial(transformers.ViTModel, add_pooling_layer=False),
                transformers.ViTConfig(**vision),
                None,
            ),
            lambda network, pixels: network(pixels).last_hidden_state[:, 0],
        ),
        "with-no-class-token": (
            (transformers.IJepaModel, transformers.IJepaConfig(**vision), None),
            lambda network, pixels: network(pixels).last_hidden_state.mean(1),
        ),
        "encoder": (
            (
                transformers.CLIPVisionModelWithProjection,
                transformers.CLIPVisionConfig(**vision),
                None,
            ),
            lambda network, pixels: network(pixels).image_embeds,
        ),
        "classifier": (
            (transformers.ViTForImageClassification, transformers.ViTConfig(**vision), "embedding"),
            lambda network, pixels: network.vit(pixels).last_hidden_state[:, 0],
        ),
    }
    for name, ((kind, config, task), vector) in cases.items():
        network, _ = saved(tmp_path / name, kind, config, transformers.BitImageProcessor(**SQUARE))
        model = load_model(tmp_path / name, task=task)
        wanted = vector(network, model.preprocess(PHOTO)[0][None])[0].detach()
        np.testing.assert_allclose(app.predict(PHOTO, model).vector, wanted, atol=1e-5)
        found = app.explain(PHOTO, model, method="auto", reference=PHOTO.rotate(90))
        assert found.details["completeness_gap"] < 0.01


def test_a_hub_regressor_is_read_as_one(tmp_path):
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, num_labels=1, problem_type="regression", **SMALL
    )
    kind, processor = (
        transformers.ViTForImageClassification,
        transformers.BitImageProcessor(**SQUARE),
    )
    network, pixels = saved(tmp_path, kind, config, processor)
    (found,) = app.predict(pixels[0], load_model(tmp_path))
    assert found.value == pytest.approx(network(pixels).logits.item())
    assert found.probability is None


@pytest.mark.parametrize(("classes", "task"), [(0, None), (5, "embedding")])
def test_a_timm_folder_gives_its_features(classes, task, tmp_path):
    network = seeded(lambda: timm.create_model("test_resnet", num_classes=classes))
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    model = load_model(tmp_path, task=task)
    features = network.forward_features(model.preprocess(PHOTO)[0][None])
    wanted = network.forward_head(features, pre_logits=True)[0].detach()
    np.testing.assert_allclose(app.predict(PHOTO, model).vector, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "task"),
    [
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True}, "segmentation"),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {}, "detection"),
        ("ssdlite320_mobilenet_v3_large", {}, "detection"),
    ],
)
def test_a_torchvision_checkpoint_needs_only_its_name(name, options, task, tmp_path):
    build = torchvision.models.get_model
    network = seeded(lambda: build(name, num_classes=3, weights_backbone=None, **options))
    torch.save(network.state_dict(), tmp_path / "best.pt")
    model = load_model(tmp_path / "best.pt", arch=f"torchvision:{name}")
    assert model.task == task
    assert len(model.labels) == 3
    assert model.input.varies
    image = torch.rand(1, 3, 40, 56)
    with torch.no_grad():
        torch.testing.assert_close(model.network.wrapped(image), network(image))
