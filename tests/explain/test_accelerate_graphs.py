"""CUDA graphs and compiling: their logic on any machine, and the real thing on a GPU."""

import inspect
from dataclasses import replace

import pytest
import timm
import torch

from gradsight.explain import Gradient, accelerate, compute_gradients
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.engines import Compiled, Eager
from gradsight.explain.accelerate.graphs import Graphed
from gradsight.explain.accelerate.known_gradients import KnownGradients, RejectedPlanError
from gradsight.explain.accelerate.plans import FOLDED, recipes
from gradsight.explain.state import exact_arithmetic
from support import relative_error
from support.networks import images, seeded
from support.plans import FUSED, SAMPLES, planned, small_resnet
from support.pretend_gpu import Kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class FakeRecorder:
    def __init__(self):
        self.graphs = []

    def warm_up(self, work):
        work()

    def capture(self, work):
        with Kernels() as graph:
            work()
        self.graphs.append(graph)
        return graph


@pytest.fixture(params=[False, True], ids=["plain", "fused"])
def eager(request):
    network = small_resnet().requires_grad_(False)
    return build(FUSED, network, SAMPLES, 8).engine if request.param else Eager(network)


@pytest.fixture
def recorder(monkeypatch):
    fake = FakeRecorder()
    monkeypatch.setattr(inspect.getmodule(Graphed), "CudaRecorder", lambda device: fake)
    return fake


@pytest.fixture
def graphed(eager, recorder):
    return Graphed(eager, SAMPLES, [1, 4])


def assert_same_passes(engine, eager, count):
    x, cotangent = images(count, 3, 32, 32, seed=count), images(count, 6)
    (logits, pull), (true_logits, true_pull) = engine.record(x), eager.record(x)
    assert relative_error(logits, true_logits) < 1e-5
    assert relative_error(engine.logits(x), true_logits) < 1e-5
    for each in (cotangent, cotangent.flip(1)):
        assert relative_error(pull(each), true_pull(each)) < 1e-5


@pytest.mark.parametrize(("count", "graph"), [(1, 0), (3, 2), (4, 2), (5, None)])
def test_a_batch_goes_to_the_next_captured_size(graphed, eager, recorder, count, graph):
    assert_same_passes(graphed, eager, count)
    replayed = [index for index, each in enumerate(recorder.graphs) if each.replays]
    assert replayed == ([] if graph is None else [graph, graph + 1])


def test_a_recording_that_lost_its_activations_runs_forward_again(graphed, eager, recorder):
    cotangent, forward = images(4, 6), recorder.graphs[2]
    logits, pull = graphed.record(SAMPLES)
    kept = logits.clone()
    first = pull(cotangent)
    pull(-cotangent)
    assert forward.replays == 1
    graphed.record(-SAMPLES[:2])[1](cotangent[:2])
    assert torch.equal(pull(cotangent), first)
    assert forward.replays == 3
    assert torch.equal(logits, kept)
    assert relative_error(first, eager.record(SAMPLES)[1](cotangent)) < 1e-5


def test_the_check_catches_a_graph_that_is_wrong_at_one_size(eager, recorder):
    graphed = Graphed(eager, SAMPLES, [1, 4, 6])
    reference = KnownGradients.of(small_resnet(), SAMPLES)
    assert reference.check(graphed, [6]) < 1e-5
    recorder.graphs[-1].calls.clear()
    graphed._captures[6]._gradient.zero_()
    with pytest.raises(RejectedPlanError, match="in a batch of 6"):
        reference.check(graphed, [6])


@pytest.mark.filterwarnings("ignore:::torch")
def test_a_compiled_pass_can_be_pulled_twice_at_any_batch_size():
    with seeded():
        layers = [torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 6), torch.nn.LayerNorm(6)]
    eager = Eager(torch.nn.Sequential(*layers).requires_grad_(False))
    compiled = Compiled(eager, smallest=2, backend="aot_eager")
    for count in (1, 3, 5):
        assert_same_passes(compiled, eager, count)


@needs_gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_each_gpu_recipe_with_a_float32_forward_pass_is_right(graphs):
    network, samples = small_resnet().cuda(), SAMPLES.cuda()
    reference = KnownGradients.in_float64(network, samples)
    for recipe in recipes(samples.device, "auto"):
        if recipe.forward == "float32":
            with exact_arithmetic():
                built = build(replace(recipe, graphs=graphs), network, samples, 64)
                assert reference.check(built.engine, built.sizes) < 0.02


@needs_gpu
def test_real_graphs_serve_interleaved_recordings():
    network, samples = small_resnet().cuda(), SAMPLES.cuda()
    with exact_arithmetic():
        fast = planned(network, replace(FOLDED, graphs=True), samples)
    first, second = (x.clone().requires_grad_() for x in (samples, -samples))
    for logits in [fast(first), fast(second)]:
        logits[:, 0].sum().backward()
    for x in (first, second):
        assert relative_error(x.grad, compute_gradients(network, x.detach(), 0)) < 1e-3


@needs_gpu
@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_on_a_gpu_auto_takes_graphs_and_agrees_with_the_cpu(name):
    with seeded():
        network = timm.create_model(name, num_classes=5).eval()
    x = images(7, 3, 160, 160)
    fast = accelerate(network, x[:4], device="cuda")
    assert "CUDA graphs" in fast.plan.name
    assert relative_error(Gradient(fast)(x, 1), Gradient(network)(x, 1)) < 0.02
    assert next(network.parameters()).is_cpu
