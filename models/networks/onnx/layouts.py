"""Which layers of a graph give an image's grid, and where its channels are.

Shapes alone cannot tell that for 32 channels of 32 by 32 cells, or for a detector's table of boxes.
"""

from torch import Tensor, nn

from gradsight.models.networks.onnx.operators import Operation


class Layouts:
    """Follows the channels' axis from each convolution through the nodes after it."""

    def __init__(self) -> None:
        self._by_layer: dict[nn.Module, int | None] = {}
        self._grids: set[tuple[int, ...]] = set()
        self._has_tokens = False

    def follow(
        self, operation: Operation, layer: nn.Module, before: int | None, result: Tensor
    ) -> int | None:
        """Give the axis of the channels in a node's result, from that in its first live input."""
        kind, axis = operation.node.op_type, before
        if result.ndim not in (4, 5):
            axis = None
        elif kind.startswith("Conv") or kind.endswith("Pool"):
            axis = 1
            self._grids.add(result.shape[2:])
        elif kind == "Transpose" and before is not None:
            axis = list(operation.attribute("perm", range(result.ndim)[::-1])).index(before)
        elif kind == "Reshape":  # A convolution's grid may come back, as after a shuffle.
            axis = 1 if result.shape[2:] in self._grids else None
        self._has_tokens |= isinstance(layer, nn.Linear) and result.ndim > 2
        self._by_layer[layer] = axis
        return axis

    def mark_layers(self) -> None:
        """Give each layer the `grid_layout` that class activation maps read."""
        for layer, axis in self._by_layer.items():
            if axis == 3:
                vars(layer)["grid_layout"] = "channels_last"
            elif axis != 1 and not self._has_tokens:
                vars(layer)["grid_layout"] = "none"
