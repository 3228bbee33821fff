"""Finding a network's last layer and later stages, and training them."""

import threading

import pytest
import scipy
import torch
import torch.nn.functional as F
from torch import nn

from gradsight.explain.errors import NotApplicableError
from gradsight.explain.training.fitting import FeatureBlock, Fitter
from gradsight.explain.training.last_layer import LastLayer
from gradsight.explain.training.objective import Objective
from gradsight.explain.training.trainee import Trainee
from gradsight.models import InputSpec, Model
from support.families import FAMILIES, SIDE, awake
from support.networks import images, seeded

CPU = torch.device("cpu")
SAMPLES = images(4, 3, 8, 8)


class Headed(nn.Module):
    """Its head is registered first, and a layer that it never uses last."""

    def __init__(self, head, finish):
        super().__init__()
        self.head, self.body, self.unused = head, nn.Conv2d(3, 6, 3), nn.Linear(6, 3)
        self.finish = finish

    def forward(self, x):
        return self.finish(self.head, self.body(x).tanh())


def pooled(x):
    return x.mean((2, 3))


def headed(name):
    with seeded():
        matrix = nn.ParameterDict({"weight": torch.randn(6, 3)})
        heads = {
            "linear": (nn.Linear(6, 3), lambda head, x: head(pooled(x))),
            "no bias": (nn.Linear(6, 3, False), lambda head, x: head(pooled(x))),
            "temperature": (nn.Linear(6, 3), lambda head, x: head(pooled(x)) / 0.3),
            "convolution": (nn.Conv2d(6, 3, 3), lambda head, x: pooled(head(x))),
            "transposed": (matrix, lambda head, x: pooled(x) @ head.weight),
            "one logit": (nn.Linear(6, 1), lambda head, x: head(pooled(x)).squeeze()),
            "softmax": (nn.Linear(6, 3), lambda head, x: head(pooled(x)).softmax(1)),
            "dict": (nn.Linear(6, 3), lambda head, x: {"logits": head(pooled(x))}),
            "cosine": (matrix, lambda head, x: pooled(x) @ F.normalize(head.weight, dim=0)),
            "maximum": (nn.Conv2d(6, 3, 1), lambda head, x: head(x).amax((2, 3))),
        }
        return Headed(*heads[name]).eval()


def wrapped(network):
    return Model(network, input=InputSpec(8, mean=0, std=1), task="classification").network


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "no bias",
        "temperature",
        "convolution",
        "transposed",
        "one logit",
        "softmax",
        "dict",
    ],
)
def test_features_foretell_what_an_update_of_the_last_layer_does(name):
    own, unseen = headed(name), images(5, 3, 8, 8, seed=3)
    layer = LastLayer.find(Trainee(wrapped(own), SAMPLES[:1], CPU), SAMPLES)
    features, outputs = layer.measure(unseen[:, None])
    update = images(*layer.rows().shape, seed=4)

    own.load_state_dict(layer.updated(update), strict=False)

    assert layer.weight == "head.weight"
    expected = wrapped(own)(unseen).reshape(outputs.shape)
    torch.testing.assert_close(outputs + features @ update.T, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["cosine", "maximum"])
def test_a_head_that_is_not_linear_is_left_to_gradient_descent(name):
    trainee = Trainee(headed(name), SAMPLES[:1], CPU)

    assert LastLayer.find(trainee, SAMPLES) is None
    assert {name.partition(".")[0] for name in trainee.last_parameters(0)} == {"head"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head", "late", "early"),
    [
        ("torchvision resnet", "fc.weight", "layer4.0.conv2", "layer3.1.conv2"),
        ("timm deit", "head", "blocks.3.mlp", "blocks.1.mlp"),
        ("transformers swin", "classifier.weight", "layers.1.blocks.1", "layers.0.blocks.1"),
    ],
)
def test_stages_of_real_families(family, head, late, early):
    samples = images(2, 3, SIDE, SIDE)
    trainee = Trainee(awake(FAMILIES[family]), samples[:1], CPU)
    later = trainee.last_parameters(0.25)

    assert LastLayer.find(trainee, samples).weight.startswith(head)
    assert any(late in name for name in later)
    assert not any(early in name for name in later)


def test_an_exported_graph_has_a_last_layer():
    batch = {0: torch.export.Dim("batch")}
    graph = torch.export.export(headed("linear"), (SAMPLES,), dynamic_shapes=(batch,)).module()

    layer = LastLayer.find(Trainee(graph, SAMPLES[:1], CPU), SAMPLES)

    assert layer.names == ["head.weight", "head.bias"]


def test_the_state_has_the_own_networks_keys_types_and_untied_tensors():
    own = headed("softmax").bfloat16().requires_grad_(False)
    own.unused.weight = own.head.weight

    state = Trainee(wrapped(own), SAMPLES[:1], CPU).state_dict()

    torch.testing.assert_close(state, dict(own.state_dict()), atol=0, rtol=0)
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state)
    assert not any(parameter.requires_grad for parameter in own.parameters())


def test_what_cannot_be_trained_is_refused_with_its_reason():
    locked = headed("linear")
    locked.lock = threading.Lock()
    with pytest.raises(NotApplicableError, match="cannot be copied"):
        Trainee(locked, SAMPLES[:1], CPU)
    with pytest.raises(NotApplicableError, match="No gradient reaches any parameter"):
        Trainee(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), SAMPLES[:1], CPU)


def test_a_fit_is_the_minimum_that_scipy_finds():
    layer = LastLayer.find(Trainee(headed("no bias"), SAMPLES[:1], CPU), SAMPLES)
    features, outputs = layer.measure(images(30, 3, 3, 8, 8))
    classes = torch.arange(30) % 3
    block = FeatureBlock(features, outputs, F.one_hot(classes).float())
    objective = Objective(independent=False, taught=torch.ones(3, dtype=torch.bool))
    fit = next(Fitter(layer, objective, lambda: [block, block]).fits(list))
    variances = features[:, 1].repeat(2, 1).var(0).double()

    def loss(values):
        update = torch.as_tensor(values).double().view(3, 6)
        logits = outputs.double() + features.double() @ update.T
        fitting = F.cross_entropy(logits.flatten(0, 1), classes.repeat_interleave(3))
        moves = logits[:, 2:] - logits[:, :2]
        effects = 2 * moves.var(2).mean() + 10 * 2 * moves.mean(0).var(1).mean()
        size = (update.square() * (variances + variances.mean() / 4)).sum()
        return float(fitting + fit.strength * effects + fit.restraint * size)

    best = scipy.optimize.minimize(loss, [0.0] * 18)

    assert loss(fit.update) == pytest.approx(best.fun, abs=2e-4)
    assert best.fun < loss([0.0] * 18) - 2e-3


def test_labels_leave_the_probabilities_of_kept_classes_alone():
    objective = Objective(independent=False, taught=torch.tensor([True, True, False]))
    original = torch.tensor([[0.5, 0.2, 0.3]] * 2).log()

    targets = objective.targets(torch.tensor([[0.0, 1, 0], [0, 0, 1]]), original)

    torch.testing.assert_close(targets, torch.tensor([[0, 0.7, 0.3], [0.5, 0.2, 0.3]]))


def test_an_update_that_teaches_no_class_cancels_the_effect_on_held_out_images():
    layer = LastLayer.find(Trainee(headed("linear"), SAMPLES[:1], CPU), SAMPLES)
    objective = Objective(independent=True, taught=torch.zeros(3, dtype=torch.bool))

    def block(seed):
        views = images(40, 1, 3, 8, 8, seed=seed).repeat(1, 3, 1, 1, 1)
        views[:, 2, 0] += 1
        features, outputs = layer.measure(views)
        return FeatureBlock(features, outputs, outputs[:, 0].sigmoid())

    training, held_out = block(1), block(2)
    *_, fit = Fitter(layer, objective, lambda: [training]).fits(lambda: [held_out])

    before, after = (held_out.logits(n * fit.update).diff(dim=1)[:, 1].mean(0) for n in (0, 1))
    assert after.norm() < 0.1 * before.norm()
