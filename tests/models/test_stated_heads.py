"""A folder's head means what transformers takes it to mean, and no embedding includes it."""

import pytest
import timm
import torch
import transformers

from gradsight.app import predict
from gradsight.models import InputSpec, Model, ModelError, load_model
from support import ROOT

CAT = ROOT / "app" / "samples" / "cat.jpg"
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def timm_wrapper(kind="ForImageClassification", **stated):
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3, **stated)
    config.pretrained_cfg = timm.get_pretrained_cfg("test_resnet").to_dict()
    return getattr(transformers, f"TimmWrapper{kind}")(config).eval()


def classifier(family, **stated):
    sizes = SIZES if family == "ViT" else {"vision_config": SIZES}
    config = getattr(transformers, f"{family}Config")(num_labels=3, **sizes, **stated)
    return getattr(transformers, f"{family}ForImageClassification")(config).eval()


def saved(network, folder):
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("problem_type", "task", "activation"),
    [
        ("regression", "regression", None),
        ("multi_label_classification", "classification", "sigmoid"),
        ("single_label_classification", "classification", "softmax"),
    ],
)
def test_a_timm_model_keeps_its_problem_type(problem_type, task, activation, tmp_path):
    timm_wrapper(problem_type=problem_type).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert model.task == task
    assert model.activation == activation


def test_a_timm_backbone_that_transformers_saved_is_an_embedding(tmp_path):
    (network := timm_wrapper("Model")).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    image = torch.randn(3, *model.input.size)
    wanted = network(image[None]).pooler_output[0]
    assert predict(image, model).vector == pytest.approx(wanted.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "problem_type"), [("CLIP", None), ("Siglip", None), ("ViT", "regression")]
)
def test_an_embedding_is_what_the_head_reads(family, problem_type, tmp_path):
    network, image = classifier(family, problem_type=problem_type), torch.randn(3, 32, 32)
    model = load_model(saved(network, tmp_path), task="embedding")
    logits = network.classifier(torch.tensor(predict(image, model).vector))
    torch.testing.assert_close(logits, network(image[None]).logits[0])


def test_a_module_that_gives_logits_is_no_embedding_unless_that_is_stated():
    options = {"input": InputSpec(size=(32, 32)), "task": "embedding"}
    with pytest.raises(ModelError, match='output = "logits"'):
        Model(classifier("ViT"), **options)
    assert Model(classifier("ViT"), output="logits", **options).task_handler.length == 3


def test_a_segmenter_is_no_embedding(tmp_path):
    config = transformers.SegformerConfig(architectures=["SegformerForSemanticSegmentation"])
    config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match="no one vector"):
        load_model(tmp_path, task="embedding")
