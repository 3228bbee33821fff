"""Class activation maps. A is a layer's (N, C, h, w) output, and G the score's gradient there."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gradsight.explain.axes import at_size, spatial_axes
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import AT_INPUT, Probe
from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.survey import find_layer, full_name, survey
from gradsight.explain.methods.base import METHODS, Explainer, Remarks, Sign
from gradsight.explain.methods.relu_rules import ThroughRule
from gradsight.explain.screen.findings import ScreenFinding
from gradsight.explain.settings import setting


def layer_name(network: nn.Module, layer: Any) -> Any:
    """A `layer` setting as a name. It may be the module, as in Captum and pytorch-grad-cam."""
    runner = Runner.of(network)
    if isinstance(layer, nn.Module):
        named = runner.original.named_modules()
        return next((name for name, module in named if name and module is layer), layer)
    return full_name(runner, layer) if layer and isinstance(layer, str) else layer


@dataclass(eq=False)
class Cam(Explainer):
    """A coarse map from one layer, resized linearly to the input.

    With no `layer`, it is the last one with a spatial grid that the whole gradient passes through.

    It is found by one run on noise. On a ViT that reads its class token, that is the last block's
    first norm. `layer` is a dotted name, "" for the input, or in Python the module itself. A module
    that runs more than once is read at its last call.
    """

    layer: str | None = setting(None, 'A dotted layer name; "" is the input. Found if left out.')

    default_sign: ClassVar[Sign] = "positive"
    per_channel = False

    def __post_init__(self) -> None:
        self.layer = layer_name(self.network, self.layer)
        super().__post_init__()

    def probe(self, batch: Batch) -> Probe:
        return AT_INPUT if self.layer == "" else find_layer(batch.runner, batch.inputs, self.layer)

    def is_misled_by(self, finding: ScreenFinding) -> bool:
        # A layer's gradient is recorded through `no_grad` blocks, but the input's is not.
        spared = finding.kind == "no_grad" and self.layer != "" and not self.per_channel
        return not spared and super().is_misled_by(finding)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        name = getattr(self.probe(batch), "name", "")
        early = self.layer is None and survey(batch.runner, batch.inputs).early
        warning = (
            f"the network branches after {name!r}, so the map is from that early layer and may "
            "say little about the class; set layer to see one branch"
        )
        return [Remarks({"layer": name}, [warning] if early else []) for _ in range(len(batch))]


class GradientCam(Cam):
    """The base of the CAMs that take their weights from the gradient at the layer."""

    @abstractmethod
    def weigh(self, activations: Tensor, gradients: Tensor) -> Tensor:
        """The weights by which A is summed over its channels."""

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        probe = self.probe(batch)
        gradients, activations = batch.gradient(weights, probe), batch.activation(probe)
        return (self.weigh(activations, gradients) * activations).sum(1, keepdim=True)

    def passes(self, size: Sequence[int]) -> int:
        return 2


@METHODS.register("gradcam")
class GradCAM(GradientCam):
    """The regions whose late features raise the score.

    `ReLU(Σₖ mean(Gₖ) · Aₖ)`.

    >>> maps = GradCAM(network)(images, targets=3)
    """

    paper = "Selvaraju et al. 2016, arXiv:1610.02391"

    def weigh(self, activations: Tensor, gradients: Tensor) -> Tensor:
        return gradients.mean(spatial_axes(gradients), keepdim=True)


@METHODS.register("gradcam_plus_plus")
class GradCAMPlusPlus(GradientCam):
    """Grad-CAM from positive gradients only, which covers several objects of a class better.

    A channel's weight is `Σ ReLU(G) · G² / (2G² + ΣA · G³)`, as for the score's exponential.

    >>> maps = GradCAMPlusPlus(network)(images, targets=3)
    """

    paper = "Chattopadhyay et al. 2017, arXiv:1710.11063"

    def weigh(self, activations: Tensor, gradients: Tensor) -> Tensor:
        # G² is cancelled, since it underflows where G itself does not.
        divisor = 2 + activations.sum(spatial_axes(activations), keepdim=True) * gradients
        terms = torch.where(divisor == 0, 0, gradients.relu() / divisor)
        return terms.sum(spatial_axes(terms), keepdim=True)


@METHODS.register("hirescam")
class HiResCAM(GradientCam):
    """Grad-CAM without averaging the gradient, so each cell shows its own contribution.

    `ReLU(Σₖ Gₖ · Aₖ)`. It equals Grad-CAM at a layer that feeds global average pooling.

    >>> maps = HiResCAM(network, layer="layer2")(images)
    """

    paper = "Draelos and Carin 2020, arXiv:2011.08891"

    def weigh(self, activations: Tensor, gradients: Tensor) -> Tensor:
        return gradients


@METHODS.register("layercam")
class LayerCAM(GradientCam):
    """A CAM from each cell's positive gradients, which also works at early, finer layers.

    `ReLU(Σₖ ReLU(Gₖ) · Aₖ)`.

    >>> maps = LayerCAM(network, layer="layer1")(images)
    """

    paper = "Jiang et al. 2021, doi:10.1109/TIP.2021.3089943"

    def weigh(self, activations: Tensor, gradients: Tensor) -> Tensor:
        return gradients.relu()


@METHODS.register("guided_gradcam")
class GuidedGradCAM(GradCAM):
    """Guided backpropagation's fine detail, inside Grad-CAM's regions.

    The product of the two.

    >>> maps = GuidedGradCAM(network)(images, targets=3)
    """

    default_sign = "absolute"
    per_channel = True
    is_slope = True

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        regions = at_size(super().attribute(batch, weights).relu(), batch.inputs.shape[2:])
        return regions * batch.gradient(weights, ThroughRule(guided=True))

    def passes(self, size: Sequence[int]) -> int:
        return 4
