"""Maps that share their passes are those that separate passes on plain copies give."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from gradsight import explain as gs
from gradsight.explain.accelerate.known_gradients import relative_errors
from gradsight.explain.accelerate.plans import Recipe
from gradsight.explain.backend.runner import Runner
from gradsight.explain.benchmarks.cascade import cascade, with_randomised_weights
from gradsight.explain.benchmarks.randomisation import randomised_maps
from gradsight.explain.targets import Target
from support.families import FAMILIES, SIDE, awake
from support.networks import Counted, fingerprint, images, seeded, tiny_cnn
from support.plans import FUSED, HALF, MIXED, SAMPLES, needs_type, planned, small_resnet
from support.tasks import TASKS, scene

pytestmark = pytest.mark.filterwarnings("ignore:the attributions miss")
X = SAMPLES[:2]
SAMPLING = {
    "integrated_gradients": lambda network: gs.IntegratedGradients(network, steps=3),
    "gradient_shap": lambda network: gs.GradientShap(network, samples=3),
    "smoothgrad": lambda network: gs.SmoothGrad(network, samples=3),
    "vargrad": lambda network: gs.VarGrad(network, samples=3),
}
integrated = SAMPLING["integrated_gradients"]


def explained(explainer, x, *benchmarks):
    batch = gs.Batch(explainer.runner, x)
    return gs.ExplainedBatch.run(explainer, batch, [Target(0)] * len(x), benchmarks=benchmarks)


def assert_stages_are_plain_copies(make, network, x=X, tolerance=1e-4):
    """The oracle is a new explainer on the plain network, which is given each stage's weights."""
    benchmark, plain = gs.Randomisation(), Runner.of(network).original
    shared = explained(make(network), x, benchmark)
    assert len(shared.ahead) > 1
    assert relative_errors(shared.maps, make(plain)(x, 0)).max() < tolerance
    for stage, copies in benchmark.copies(shared.batch):
        with with_randomised_weights(stage, plain):
            wanted = make(copy.deepcopy(plain))(x, 0)
        assert relative_errors(randomised_maps(shared, stage, copies), wanted).max() < tolerance


def reusing(network, x=X):
    return [bool(stage.runner.reused_layers) for stage in cascade(Runner.of(network), x, 4, 0)]


def multiply_adds(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() // 2


class Chain(nn.Module):
    """Eight layers of equal cost, with `between` after each."""

    def __init__(self, between=torch.tanh):
        super().__init__()
        with seeded():
            self.layers = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(8))
        self.between = between

    def forward(self, x):
        for layer in self.layers:
            x = self.between(layer(x))
        return x.mean((2, 3))


@pytest.mark.parametrize("method", SAMPLING)
def test_each_sampling_method(method):
    network = small_resnet()
    before = fingerprint(network)
    assert_stages_are_plain_copies(SAMPLING[method], network)
    assert fingerprint(network) == before


def test_no_layer_runs_forward_twice():
    """Of eight layers, the stages have 2, 4, 6 and 8 of their own. Six backward passes remain."""
    explainer, benchmarks = integrated(Chain()), (gs.Randomisation(), gs.ClassSensitivity())
    batch = gs.Batch(explainer.runner, X[:1])
    targets, a_layer = [Target(int(batch.logits().argmax()))], 32 * 32 * 3 * 3 * 9
    list(benchmarks[0].copies(batch))
    spent = multiply_adds(
        lambda: gs.ExplainedBatch.run(explainer, batch, targets, benchmarks=benchmarks)
    )
    assert spent == explainer.steps * a_layer * (8 + 2 + 4 + 6 + 8 + 6 * 8)


@pytest.mark.parametrize("make", [gs.Gradient, gs.GuidedBackprop, gs.GradCAM, integrated])
def test_the_least_likely_class_takes_no_forward_pass(make):
    network = Counted(tiny_cnn())
    explainer = make(network)
    explainer(X)  # Any study of the layers happens here.
    network.forwards = 0
    predicted = explainer(X)
    alone, network.forwards = network.forwards, 0
    scores = gs.ClassSensitivity().evaluate(explainer, X)
    assert network.forwards <= alone
    least = explainer(X, network(X).argmin(1))
    for score, a, b in zip(scores, predicted, least, strict=True):
        correlation = torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]
        assert score == pytest.approx((1 - float(correlation)) / 2, abs=1e-5)


@pytest.mark.parametrize("recipe", [FUSED, Recipe(folded=True), Recipe()], ids=lambda r: r.name)
def test_the_copies_take_the_networks_optimisations(recipe):
    network = planned(small_resnet(), recipe)
    assert_stages_are_plain_copies(integrated, network, tolerance=1e-3)
    assert all(reusing(network)[:3])
    last = cascade(network.runner, X, 4, 0)[-1].runner
    assert (last.network is not last.original) == recipe.folded


def test_a_bfloat16_backward_pass_stays_within_its_plans_error():
    needs_type("bfloat16")
    network = planned(small_resnet(), MIXED)
    assert_stages_are_plain_copies(integrated, network, tolerance=0.02)
    assert all(reusing(network)[:3])


def test_a_plan_that_needs_its_engine_leaves_the_copies_plain():
    assert not any(reusing(planned(small_resnet(), HALF)))


@pytest.mark.parametrize(
    "family", ["timm vit", "timm resnet", "torchvision swin", "transformers vit"]
)
def test_families(family):
    network, x = awake(FAMILIES[family]), images(1, 3, SIDE, SIDE)
    assert_stages_are_plain_copies(integrated, network, x)
    assert reusing(network, x)[0]


@pytest.mark.parametrize("task", TASKS)
def test_tasks(task):
    build, question = TASKS[task]
    model, benchmark = build(), gs.Randomisation()
    x = model.preprocess(scene(0))[0][None]
    if "reference" in question:
        question = {"reference": x.flip(3)}
    explainer = integrated(model.ask(x, **question).network)
    shared, alone = (explained(explainer, x, *each) for each in ([benchmark], []))
    (found,), (wanted,) = (benchmark.scores([each])[0] for each in (shared, alone))
    assert found.details["similarity"] == pytest.approx(wanted.details["similarity"], abs=1e-4)


def test_a_network_that_writes_to_a_layers_output_is_not_spliced():
    network = Chain(lambda x: x.mul_(1.001).tanh())
    assert_stages_are_plain_copies(integrated, network)
    assert not any(reusing(network))


def test_a_trained_layer_is_not_reused_after_a_random_one():
    network = Chain()
    network.layers.append(network.layers[0])
    assert_stages_are_plain_copies(integrated, network)
    assert reusing(network)[0]


def test_the_networks_own_hook_applies_once():
    network = Chain()
    network.layers[0].register_forward_hook(lambda layer, args, output: output + 1)
    assert_stages_are_plain_copies(integrated, network)
    assert reusing(network)[0]


def test_a_subclass_keeps_its_own_attribute():
    class Blind(gs.IntegratedGradients):
        def attribute(self, batch, weights):
            return batch.inputs

    assert gs.Randomisation().evaluate(Blind(Chain()), X).tolist() == [0, 0]
