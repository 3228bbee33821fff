"""DeepLIFT against Captum where Captum is right, and against completeness where it is not."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from captum import attr
from torch import nn

from gradsight import explain as gs
from support import relative_error
from support.families import awake
from support.networks import Function, images, linear, tiny_cnn

X, TARGETS = images(3, 3, 16, 16), [0, 3, 1]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")


def captums(network, inputs, baseline):
    inputs = inputs.clone().requires_grad_()
    return attr.DeepLift(network).attribute(inputs, baseline.expand_as(inputs), TARGETS).detach()


def gap(network, inputs, attributions, baseline):
    with torch.no_grad():
        change = (network(inputs) - network(baseline.expand_as(inputs)))[range(3), TARGETS]
    return float(((attributions.sum((1, 2, 3)) - change) / change).abs().max())


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid])
@pytest.mark.parametrize(
    ("baseline", "pool_at"), [(torch.zeros(1, 3, 16, 16), 3), (images(1, 3, 16, 16, seed=7), 1)]
)
def test_it_equals_captum_on_layers_that_run_once(activation, baseline, pool_at):
    """Captum is incomplete for a pool next to an activation, except from a flat baseline."""
    network = tiny_cnn(activation=activation).double()
    network.insert(pool_at, nn.MaxPool2d(2))
    inputs, baseline = X.double(), baseline.double()
    found = gs.DeepLift(network, baseline=baseline).explain(inputs, TARGETS).attributions
    expected = captums(network, inputs, baseline)
    assert gap(network, inputs, expected, baseline) < 1e-6
    assert relative_error(found, expected) < 1e-6


SHARED = nn.ReLU(inplace=True)


@pytest.mark.parametrize(
    "activation",
    [lambda: SHARED, lambda: Function(F.relu), lambda: Function(torch.Tensor.relu_)],
    ids=["reused", "function", "in place"],
)
def test_any_form_of_an_activation_gives_what_captum_gives_for_separate_layers(activation):
    baseline = images(1, 3, 16, 16, seed=7)
    found = gs.DeepLift(tiny_cnn(activation=activation), baseline=baseline).explain(X, TARGETS)
    assert relative_error(found.attributions, captums(tiny_cnn(), X, baseline)) < 1e-5


@pytest.mark.parametrize("baseline", ["zero", "blur", "noise", [0.5, -1.0, 0.0]])
def test_it_is_complete_on_the_stock_resnet(baseline):
    network, inputs = awake(torchvision.models.resnet18), images(3, 3, 48, 48)
    explainer = gs.DeepLift(network, baseline=baseline)
    result = explainer.explain(inputs, TARGETS)
    start = explainer.probe(gs.Batch(explainer.runner, inputs)).baselines
    assert gap(network, inputs, result.attributions, start) < 1e-3
    assert max(remarks.details["completeness_gap"] for remarks in result.remarks) < 1e-3


def test_on_a_linear_network_it_is_the_step_times_the_weights():
    network, weights = linear(3, 16, 16)
    found = gs.DeepLift(network, baseline=0.5).explain(X, 2).attributions
    torch.testing.assert_close(found, (X - 0.5) * weights[2])


def test_a_switch_that_no_rule_sees_is_reported_through_the_gap():
    network = tiny_cnn(activation=lambda: Function(lambda x: x * (x > 0.2)))
    result = gs.DeepLift(network).explain(X, TARGETS)
    worst = max(result.remarks, key=lambda remarks: remarks.details["completeness_gap"])
    expected = gap(network, X, result.attributions, torch.zeros(()))
    assert worst.details["completeness_gap"] == pytest.approx(expected, rel=1e-3)
    assert "rules do not cover" in worst.warnings[0]


@pytest.mark.parametrize("on_baseline", [False, True])
def test_a_network_that_branches_on_the_image_is_refused(on_baseline):
    branch = Function(lambda x: x.tanh() if bool(x.any()) != on_baseline else x)
    with pytest.raises(gs.NotApplicableError, match="other operations on the baseline"):
        gs.DeepLift(nn.Sequential(branch, tiny_cnn())).explain(X)


def test_several_baselines_are_refused():
    with pytest.raises(gs.SettingError, match="one image"):
        gs.DeepLift(tiny_cnn(), baseline=X)(X)
