"""The usage examples in the public docstrings run, and give what they say."""

import doctest
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import explain as gs
from support.networks import images, seeded

REGISTERED = {registry[name].cls for registry in (gs.METHODS, gs.BENCHMARKS) for name in registry}
DOCUMENTED = [each for each in map(vars(gs).get, gs.__all__) if each in tuple(REGISTERED)]
DOCUMENTED += [gs.CustomExplainer, gs.GradOperation, gs.accelerate, gs.compute_gradients]


def ten_class_network():
    with seeded():
        layers = OrderedDict(
            layer1=nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU()),
            layer2=nn.Sequential(nn.Conv2d(8, 8, 3, stride=2), nn.ReLU()),
            head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
        )
    return nn.Sequential(layers)


@pytest.mark.filterwarnings("ignore::gradsight.explain.ExplanationWarning")
@pytest.mark.parametrize("documented", DOCUMENTED, ids=lambda each: each.__name__)
def test_its_example_runs(documented):
    names = vars(gs) | {"nn": nn, "network": ten_class_network(), "images": images(2, 3, 32, 32)}
    names["masks"] = torch.ones(2, 1, 32, 32)
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, "example", None, 0)

    result = doctest.DocTestRunner().run(example, clear_globs=False)

    assert result.attempted > 0
    assert result.failed == 0
    if "maps" in example.globs:
        assert example.globs["maps"].shape == (2, 1, 32, 32)
    if "scores" in example.globs:
        assert np.shape(example.globs["scores"]) == (2,)
