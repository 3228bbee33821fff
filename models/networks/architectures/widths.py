"""Give a torchvision network's layers the numbers of channels that a checkpoint's have.

torchvision has no option for much of what fine-tuning changes: one of two heads, the number of
keypoints, the stem. A layer's channels are all in its weights, so following them guesses nothing.
Widths that do not fit each other fail in the first trial pass.
"""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

# The rows of these layers are laid out by anchor and by class, which no weight records.
_PREDICTORS = ("rpn.", "roi_heads.box_predictor.", "head.")


def follow_all(network: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Fit a detector or a segmenter. `saved` has the file's tensors by the network's names."""
    for name, layer in network.named_modules():
        weight = saved.get(f"{name}.weight")
        if weight is None or not isinstance(own := getattr(layer, "weight", None), Tensor):
            continue
        if weight.shape == own.shape or (weight.ndim, weight.shape[2:]) != (
            own.ndim,
            own.shape[2:],
        ):
            continue
        is_predictor = name.startswith(_PREDICTORS) and weight.ndim > 1 and layer.bias is not None
        if not is_predictor or len(weight) == len(own):
            _resize(layer, weight)


def follow_stem(network: nn.Module, saved: Collection[str]) -> None:
    """Give a new first convolution a bias, as `nn.Conv2d` has by default, if one was saved."""
    name, stem = next(each for each in network.named_modules() if isinstance(each[1], nn.Conv2d))
    if stem.in_channels != 3 and f"{name}.bias" in saved:
        stem.bias = nn.Parameter(stem.weight.new_zeros(stem.out_channels))


def _resize(layer: nn.Module, weight: Tensor) -> None:
    """Make room for the weight, and for the layer's tensors that have a value for each output."""
    outputs = len(weight)
    if isinstance(layer, nn.ConvTranspose2d):
        layer.in_channels, outputs = weight.shape[:2]
        layer.out_channels = outputs
    elif isinstance(layer, nn.Conv2d):
        if layer.groups > 1 and layer.groups == layer.in_channels:  # It is depthwise.
            layer.groups = outputs
        layer.in_channels, layer.out_channels = weight.shape[1] * layer.groups, outputs
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    elif isinstance(layer, nn.BatchNorm2d):
        layer.num_features = outputs
    else:
        return
    for name, tensor in layer.state_dict(keep_vars=True).items():
        if tensor.ndim:
            tensor.data = tensor.new_zeros(weight.shape if name == "weight" else (outputs,))
