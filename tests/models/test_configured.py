"""A transformers network in memory means what its configuration says."""

import pytest
import transformers
from torch import nn

from gradsight.models import LabelError, Model
from support.tasks import SPEC

NAMES = {0: "benign", 1: "malignant"}


def vit(**config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.ViTConfig(num_attention_heads=2, **sizes, **config)
    return transformers.ViTForImageClassification(config).eval()


@pytest.fixture(params=[lambda network: network, nn.Sequential], ids=["bare", "wrapped"])
def model(request):
    return lambda network, *labels, **k: Model(request.param(network), *labels, input=SPEC, **k)


def test_a_regression_is_one_unless_the_task_is_stated(model):
    network = vit(problem_type="regression")
    assert model(network).task == "regression"
    assert "trained for regression" in model(network, task="classification").notes[0]


def test_several_labels_at_once_get_a_sigmoid(model):
    assert model(vit(problem_type="multi_label_classification")).activation == "sigmoid"


def test_its_labels_serve_and_cannot_be_swapped(model):
    assert list(model(vit(id2label=NAMES)).labels) == ["benign", "malignant"]
    with pytest.raises(LabelError, match="another order"):
        model(vit(id2label=NAMES), ["malignant", "benign"])


def test_a_new_head_drops_the_labels(model):
    network = vit(id2label=NAMES)
    network.classifier = nn.Linear(8, 3)
    assert list(model(network).labels) == ["class 0", "class 1", "class 2"]
