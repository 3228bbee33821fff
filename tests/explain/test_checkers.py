import pytest
import torch
from torch import nn

from gradsight.explain import (
    GradientMismatchError,
    NNGradChecker,
    OperationGradChecker,
    ScalarGradChecker,
    check_gradient,
    check_jacobian,
)
from support.networks import fingerprint, images, recorded_network, tiny_cnn

X = images(2, 3)


class Wrong(nn.Module):
    """The identity, with a planted derivative."""

    def __init__(self, derivative):
        super().__init__()
        self.derivative = derivative

    def forward(self, x):
        return x + 0

    def bprop(self, x, out, dout):
        return (self.derivative(dout),)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x**3, 50 * X),
        (lambda x: (x.float() * 300).sin(), X),
        (torch.relu, torch.tensor([0.0, 1e-4, -1e-5, 1.0])),
        (nn.MaxPool2d(2), torch.ones(1, 1, 2, 2)),
        (lambda x, net=recorded_network("mlp"): net(x), X),  # noqa: B008
        (recorded_network("cnn"), images(1, 3, 24, 24)),
    ],
)
def test_right_derivatives_pass(fn, x):
    checker = OperationGradChecker(fn, (x,), sampling_times=40)
    assert checker.assert_match() is None
    assert checker.assert_match_jacobian() is None


def test_a_right_network_passes_and_is_left_alone():
    network = tiny_cnn().train()
    before = fingerprint(network)
    NNGradChecker(network, (images(2, 3, 6, 6),), sampling_times=8).assert_match()
    assert fingerprint(network) == before


def test_one_percent_off_is_caught():
    wrong = Wrong(lambda g: 1.01 * g)
    with pytest.raises(GradientMismatchError, match=r"input 0\[0, 0\] is 1.01, but .* give 1 "):
        check_gradient(wrong, X)
    check_gradient(wrong, X, max_error=0.02)
    with pytest.raises(GradientMismatchError, match=r"0\.weight"):
        NNGradChecker(nn.Sequential(nn.Linear(3, 2), wrong), (X,)).assert_match()


def test_a_gradient_where_there_should_be_none_is_caught():
    with pytest.raises(GradientMismatchError):
        check_gradient(lambda x: x - x.detach(), X)


def test_only_the_jacobian_sees_swapped_outputs():
    swapped = Wrong(lambda g: g.flip(0))
    check_gradient(swapped, X)
    check_jacobian(swapped, X, reduce_output=True)
    with pytest.raises(GradientMismatchError):
        check_jacobian(swapped, X)


def test_selectors():
    def fn(x, index, y):
        return x[index], Wrong(torch.neg)(y)

    args = (X, torch.tensor([1]), X)
    check_gradient(fn, *args, input_selector=[0])
    check_gradient(fn, *args, output_selector=[0])
    with pytest.raises(GradientMismatchError, match="input 2"):
        check_gradient(fn, *args, input_selector=[2], output_selector=[1])
    with pytest.raises(ValueError, match="input_selector"):
        check_gradient(fn, *args, input_selector=[3])
    with pytest.raises(ValueError, match="nothing to differentiate"):
        check_gradient(fn, *args, input_selector=[1])


def test_sampling_bounds_the_work():
    calls = []
    check_gradient(lambda x: calls.append(1) or x * x, images(50, 50), sampling_times=5)
    assert len(calls) == 1 + 2 * 5


def test_numbers():
    check_gradient(lambda a, b: a * b * b, 2, 1.5, grad_checker_class=ScalarGradChecker)
    with pytest.raises(GradientMismatchError):
        ScalarGradChecker(Wrong(torch.neg), (2.0,)).assert_match()


def test_tensors_in_a_list_and_numpy_arrays_are_checked():
    x = torch.tensor([1.0, 2.0])
    check_gradient(lambda a, parts: (a * torch.stack(parts), None), x.numpy(), [x, x])
    with pytest.raises(GradientMismatchError, match="input 1"):
        check_gradient(lambda a, parts: a * parts[0].detach(), x, [x])
