from functools import partial

import pytest
import torch
from torch import nn

from gradsight.explain.state import allow_interrupt, evaluating, float32_as, hooked, interruptible


@pytest.mark.parametrize(
    "borrow",
    [evaluating, lambda network: hooked({network: lambda *_: None})],
    ids=["evaluating", "hooked"],
)
def test_no_interrupt_comes_while_the_networks_state_is_changed(borrow):
    """The callback may run other work on the same network, which must not see that state."""
    calls = []
    with interruptible(lambda: calls.append("called")):
        with borrow(nn.ReLU()):
            allow_interrupt()
        assert not calls
        allow_interrupt()
    assert calls == ["called"]


@pytest.mark.parametrize("wider", [torch.backends, torch.backends.cudnn], ids=["all", "cuda"])
@pytest.mark.parametrize(("before", "after"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_a_precision_flag_that_was_inherited_still_is(request, wider, before, after):
    inheriting, explicit = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    for flags, value in [(inheriting, "none"), (explicit, before), (wider, before)]:
        request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
        flags.fp32_precision = value
    with float32_as(after):
        assert inheriting.fp32_precision == after
        assert explicit.fp32_precision == after
    assert inheriting.fp32_precision == before
    assert wider.fp32_precision == before
    wider.fp32_precision = after
    assert inheriting.fp32_precision == after
    assert explicit.fp32_precision == before
