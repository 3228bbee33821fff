"""Networks as people really fine-tune and save them, against the live network's own output."""

import json
from unittest import mock

import pytest
import timm
import torch
import transformers as T
from safetensors.torch import save_file
from torch import nn
from torchvision.models import detection, get_model
from torchvision.models.detection import ssdlite

from gradsight.models import ModelError, load_model
from gradsight.models.loading import Description

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
SMALL = {"min_size": 64, "max_size": 64}
FEW = SMALL | {"rpn_post_nms_top_n_test": 4, "box_score_thresh": 0.0}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"patch_size": 8}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def given_network(model):
    return getattr(model.network, "wrapped", model.network)


def reloaded(network, name, folder, *, whole=False, **arguments):
    torch.save(network.eval() if whole else network.eval().state_dict(), folder / "best.pt")
    lines = ['checkpoint = "best.pt"', f'arch = "torchvision:{name}"', "[arch_args]"]
    lines += [f"{key} = {value}" for key, value in arguments.items()]
    if not name.startswith(("ssd", "faster", "mask", "keypoint")):
        lines += ["[input]", "size = 64", "resize = 'squash'"]
    (folder / "m.toml").write_text("\n".join(lines))
    return load_model(folder / "m.toml")


def assert_same_output(model, network, images=IMAGES):
    with torch.no_grad():
        torch.testing.assert_close(given_network(model)(images), network(images))


def test_a_segmenters_auxiliary_head_may_keep_its_classes(tmp_path):
    name = "deeplabv3_mobilenet_v3_large"
    network = get_model(name, weights_backbone=None, aux_loss=True)
    network.classifier[4] = nn.Conv2d(256, 3, 1)
    network.backbone["0"][0] = nn.Conv2d(1, 16, 3, 2, 1)
    model = reloaded(network, name, tmp_path)
    assert (len(model.labels), model.input.channels) == (3, 1)
    assert_same_output(model, network, IMAGES[:, :1])


def test_a_new_stem_may_have_a_bias(tmp_path):
    network = get_model("resnet18", num_classes=2)
    network.conv1 = nn.Conv2d(1, 64, 7, 2, 3)
    assert_same_output(reloaded(network, "resnet18", tmp_path), network, IMAGES[:, :1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("maskrcnn_resnet50_fpn", {}), ("keypointrcnn_resnet50_fpn", {"num_keypoints": 5})],
)
def test_an_rcnns_second_head_has_its_own_outputs(name, options, tmp_path):
    network = get_model(name, weights_backbone=None, num_classes=7, **FEW, **options)
    network.roi_heads.box_predictor = detection.faster_rcnn.FastRCNNPredictor(1024, 2)
    model = reloaded(network, name, tmp_path, **FEW)
    assert len(model.labels) == 2
    assert_same_output(model, network)


@pytest.mark.slow
def test_ssdlite_on_a_pretrained_backbone_has_a_full_tail(tmp_path):
    backbone = ssdlite.mobilenet_v3_large
    with mock.patch.object(ssdlite, "mobilenet_v3_large", lambda weights, **rest: backbone(**rest)):
        network = ssdlite.ssdlite320_mobilenet_v3_large(num_classes=3)
    assert_same_output(reloaded(network, "ssdlite320_mobilenet_v3_large", tmp_path), network)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_frozen_batch_norms_load(whole, tmp_path):
    name, backbone = "fasterrcnn_mobilenet_v3_large_fpn", detection.faster_rcnn.mobilenet_v3_large
    with mock.patch.object(
        detection.faster_rcnn, "mobilenet_v3_large", lambda weights, **rest: backbone(**rest)
    ):
        network = get_model(name, num_classes=3, **FEW)
    assert_same_output(reloaded(network, name, tmp_path, whole=whole, **FEW), network)


@pytest.mark.slow
def test_a_gray_detector_needs_its_mean(tmp_path):
    name, gray = "fasterrcnn_mobilenet_v3_large_fpn", {"image_mean": [0.4], "image_std": [0.2]}
    network = get_model(name, weights_backbone=None, num_classes=3, **FEW, **gray)
    network.backbone.body["0"][0] = nn.Conv2d(1, 16, 3, 2, 1, bias=False)
    with pytest.raises(ModelError, match=r"image_mean = \[0.5\]"):
        reloaded(network, name, tmp_path, **FEW)
    assert_same_output(reloaded(network, name, tmp_path, **FEW, **gray), network, IMAGES[:, :1])


def yolos(*names):
    config = T.YolosConfig(
        **VIT, image_size=[64, 64], num_detection_tokens=5, id2label=dict(enumerate(names))
    )
    return T.YolosForObjectDetection(config)


def segformer(kind, classes):
    config = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8]}
    config |= {"patch_sizes": [7], "strides": [4], "num_attention_heads": [1], "mlp_ratios": [2]}
    return kind(T.SegformerConfig(**config, decoder_hidden_size=8, num_labels=classes))


def vit(kind=T.ViTForImageClassification, **config):
    return kind(T.ViTConfig(**VIT, image_size=64, **config))


def adapted(base, tuned, saved, folder):
    """Save `base` and an adapter in PEFT's form, and make `tuned` what the two stand for."""
    base.save_pretrained(folder / "base")
    T.ViTImageProcessor(size=64).save_pretrained(folder / "base")
    tuned.base_model.load_state_dict(base.base_model.state_dict(), strict=False)
    if type(base) is type(tuned):
        kept = {k: t for k, t in base.state_dict().items() if k.partition(".")[0] not in saved}
        tuned.load_state_dict(kept, strict=False)
    name, layer = next(each for each in tuned.named_modules() if isinstance(each[1], nn.Linear))
    down, up = torch.randn(2, layer.in_features), torch.randn(layer.out_features, 2)
    layer.weight.data += up @ down
    tensors = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    tensors |= {k: t for k, t in tuned.eval().state_dict().items() if k.partition(".")[0] in saved}
    prefixed = {f"base_model.model.{key}": value for key, value in tensors.items()}
    save_file(prefixed, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "modules_to_save": saved}
    config["base_model_name_or_path"] = str(folder / "base")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return load_model(folder)


SEGMENTER, CLASSIFIER = T.SegformerForSemanticSegmentation, T.SegformerForImageClassification
CLASS_HEAD = ["class_labels_classifier"]
ADAPTED = {
    "as many classes": (
        lambda: (yolos("a", "b"), yolos("c", "d"), CLASS_HEAD),
        ["class 0", "class 1"],
    ),
    "more classes": (lambda: (yolos("a"), yolos("c", "d"), CLASS_HEAD), ["class 0", "class 1"]),
    "boxes alone": (lambda: (yolos("a", "b"), yolos("a", "b"), ["bbox_predictor"]), ["a", "b"]),
    "segmenter": (
        lambda: (segformer(SEGMENTER, 9), segformer(SEGMENTER, 2), ["decode_head"]),
        ["class 0", "class 1"],
    ),
    "segmenter on a classifier": (
        lambda: (segformer(CLASSIFIER, 9), segformer(SEGMENTER, 2), ["decode_head"]),
        ["class 0", "class 1"],
    ),
    "backbone": (lambda: (vit(T.ViTModel), vit(T.ViTModel), []), ["similarity"]),
}


@pytest.mark.parametrize(("make", "labels"), ADAPTED.values(), ids=ADAPTED)
def test_an_adapter_gives_the_tuned_networks_output(make, labels, tmp_path):
    base, tuned, saved = make()
    model = adapted(base, tuned, saved, tmp_path)
    assert list(model.labels) == labels
    torch.testing.assert_close(given_network(model)(IMAGES)[0], tuned(IMAGES)[0])


def test_a_new_head_on_a_multi_label_base_keeps_the_sigmoid(tmp_path):
    base = vit(problem_type="multi_label_classification", num_labels=4)
    assert adapted(base, vit(num_labels=3), ["classifier"], tmp_path).activation == "sigmoid"


def test_a_new_head_of_an_unknown_loss_is_warned_of_until_that_is_stated(tmp_path):
    model = adapted(vit(), vit(num_labels=3), ["classifier"], tmp_path)
    assert [note.level for note in model.notes if "record its loss" in note] == ["warning"]
    model = load_model(tmp_path, task="classification")
    assert model.activation == "softmax"
    assert "record its loss" not in " ".join(model.notes)
    (tmp_path / "tags.toml").write_text('checkpoint = "."\nactivation = "sigmoid"')
    assert load_model(tmp_path / "tags.toml").activation == "sigmoid"


def test_an_adapters_own_configuration_says_multi_label(tmp_path):
    vit(problem_type="multi_label_classification").config.save_pretrained(tmp_path)
    assert adapted(vit(), vit(), [], tmp_path).activation == "sigmoid"


@pytest.mark.parametrize("kind", [T.ViTMAEModel, T.ViTMAEForPreTraining])
def test_a_masked_autoencoder_sees_every_patch_in_order(kind, tmp_path):
    decoder = {f"decoder_{key}": value for key, value in VIT.items() if key != "patch_size"}
    network = kind(T.ViTMAEConfig(**VIT, **decoder, image_size=64)).eval()
    network.save_pretrained(tmp_path)
    T.ViTImageProcessor(size=64).save_pretrained(tmp_path)
    network.config.mask_ratio = 0.0
    model, wanted = load_model(tmp_path), network.base_model(IMAGES).last_hidden_state[:, 0]
    torch.testing.assert_close(model.network(IMAGES), wanted)
    assert given_network(model)(IMAGES).ids_restore.tolist() == [list(range(64))]


def test_naflex_is_refused_for_its_patches(tmp_path):
    text = {key: value for key, value in VIT.items() if key != "patch_size"} | {"vocab_size": 9}
    T.Siglip2Model(T.Siglip2Config(text_config=text, vision_config=VIT)).save_pretrained(tmp_path)
    T.Siglip2ImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="NaFlex model, which takes a list of patches"):
        load_model(tmp_path)


SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX, ARCH = "model.safetensors.index.json", "timm:test_resnet"


@pytest.fixture
def sharded(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    state = network.state_dict()
    places = {key: SHARDS[place % 2] for place, key in enumerate(state)}
    for shard in SHARDS:
        save_file({key: state[key] for key in state if places[key] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    return network


@pytest.mark.parametrize("way", ["", INDEX, *SHARDS])
def test_shards_load_by_any_of_their_names(sharded, way, tmp_path):
    assert_same_output(load_model(tmp_path / way, arch=ARCH), sharded)
    assert tmp_path / SHARDS[1] in Description(tmp_path / way).files()


def test_shards_need_no_index(sharded, tmp_path):
    (tmp_path / INDEX).unlink()
    assert_same_output(load_model(tmp_path, arch=ARCH), sharded)


def test_a_missing_shard_is_named(sharded, tmp_path):
    (tmp_path / SHARDS[1]).unlink()
    with pytest.raises(ModelError, match=f"lacks shards .{SHARDS[1]}"):
        load_model(tmp_path, arch=ARCH)


def test_an_index_stays_in_its_folder(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ModelError, match="outside its folder"):
        load_model(tmp_path, arch=ARCH)


def test_a_shard_of_a_transformers_folder_stands_for_it(tmp_path):
    (network := vit().eval()).save_pretrained(tmp_path, max_shard_size="10kB")
    T.ViTImageProcessor(size=64).save_pretrained(tmp_path)
    model = load_model(min(tmp_path.glob("model-*")))
    torch.testing.assert_close(model.network(IMAGES), network(IMAGES).logits)


@pytest.mark.parametrize(
    ("files", "given", "reason"),
    [
        ([".metadata", "__0_0.distcp"], "", "dcp_to_torch"),
        ([".metadata", "__0_0.distcp"], "__0_0.distcp", "dcp_to_torch"),
        (["fsdp_0/.metadata", "fsdp_0/__0_0.distcp"], "", "dcp_to_torch .*fsdp_0"),
        (["zero_to_fp32.py", "latest"], "", "DeepSpeed"),
        (["saved_model.pb"], "", "TensorFlow SavedModel"),
        (["best.pt", "last.pt"], "", r"inside it \(best.pt, last.pt\)"),
        (["notes.txt"], "", "holds no weights"),
    ],
)
def test_another_folder_gets_its_own_reason(files, given, reason, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"PK\x03\x04")
    with pytest.raises(ModelError, match=reason):
        load_model(tmp_path / given, arch=ARCH)
