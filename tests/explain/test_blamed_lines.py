"""The warning of a cut gradient names the line that cuts it."""

import functools
from pathlib import Path

import pytest
import torch

from gradsight import explain as gs
from support.networks import Function, images, tiny_cnn

X = images(1, 3, 16, 16)
NETWORK = tiny_cnn()


def passed_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@passed_on
def detached(x):
    return NETWORK(x.detach())  # detached


def in_a_block(x):
    with torch.no_grad():  # in_a_block
        return NETWORK(x)


@torch.no_grad()  # decorated
def decorated(x):
    return NETWORK(x)


@torch.inference_mode()  # inferred
def inferred(x):
    return NETWORK(x)


def rounded(x):
    return NETWORK(x.round())  # rounded


@pytest.mark.parametrize("cut", [detached, in_a_block, decorated, inferred, rounded])
def test_the_line_is_the_one_that_cuts(cut):
    lines = Path(__file__).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {cut.__name__}"))
    network = Function(lambda x: cut(x).clone() + 0.1 * NETWORK(x))
    network.layers = NETWORK
    (warning,) = gs.Gradient(network).explain(X).remarks[0].warnings
    assert f"test_blamed_lines.py:{number}" in warning
