"""Finding that a network takes only sides that are multiples of its stride, as a U-Net does."""

from dataclasses import replace

import torch
from torch import nn

from gradsight.explain.screen.differences import seeded
from gradsight.explain.state import evaluating
from gradsight.models.inputs.spec import InputSpec, TransformedInput
from gradsight.models.outputs.trial import Reading, any_weight
from gradsight.models.remarks import Remark

_STRIDES = (2, 4, 8, 14, 16, 32, 64, 128)


def with_needed_stride(
    network: nn.Module, spec: InputSpec, reading: Reading
) -> tuple[InputSpec, list[Remark]]:
    """Give a spec of varying size the network's stride, if the network fails without it."""

    def takes_multiples_of(stride: int) -> bool:
        side = replace(spec, stride=stride).trial_size[0]
        return runs_on(network, reading, (1, spec.channels, side + stride, side + 3 * stride))

    strides = [spec.stride, *(each for each in _STRIDES if each > spec.stride)]
    stride = next(filter(takes_multiples_of, strides), spec.stride)
    if stride == spec.stride:
        return spec, []
    if isinstance(spec, TransformedInput):  # It pads as its author chose, or not at all.
        return replace(spec, stride=stride), []
    note = (
        f"The network takes only sides that are multiples of {stride}, so others are padded. If "
        f'they were resized in training, state stride={stride} and stride_by="resize".'
    )
    return replace(spec, stride=stride), [Remark.note(note)]


def runs_on(network: nn.Module, reading: Reading, shape: tuple[int, ...]) -> bool:
    weight = any_weight(network)
    try:
        with evaluating(network), seeded(weight), torch.no_grad():
            reading.call(network, torch.randn(shape).to(weight))
    except Exception:  # The user's code may raise any type.
        return False
    return True
