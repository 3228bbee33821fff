"""A program that loads a model with Keras, and writes it as ONNX with its outputs on noise.

Its arguments are the model, the folder to write to, and the sides of one image.
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor, nn

# Outside training these return their input, but still draw random numbers, which ONNX cannot hold.
_AUGMENTATIONS = ("Rand", "AugMix", "CutMix", "MixUp")


class _Traceable(nn.Module):
    """Holds each of a Keras model's layers as a child, so that the export keeps their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._call = model.call
        self.layers = nn.ModuleList(map(_under_its_name, _layers_in(model)))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(keras.tree.flatten(self._call(images, training=False)))


def _layers_in(model: Any) -> list[Any]:
    layers = model.layers if isinstance(model, keras.Model) else []
    return [each for layer in layers for each in (layer, *_layers_in(layer))]


def _under_its_name(layer: Any) -> nn.Module:
    holder, name = nn.Module(), layer.name.replace(".", "_")
    holder.add_module(f"{name}_" if hasattr(holder, name) else name, layer)
    return holder


def _unchanged(images: Tensor, **options: Any) -> Tensor:
    return images


def _output_names(model: Any, count: int) -> list[str]:
    names = list(getattr(model, "output_names", None) or [])
    return names if len(set(names)) == count else [f"output_{n}" for n in range(count)]


def trace(source: str, folder: Path, shape: list[int]) -> None:
    model = keras.saving.load_model(source, compile=False, safe_mode=True)
    network = _Traceable(model)
    # One image is of levels up to 255, which a model that rescales them needs to show anything.
    images = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    images[1] *= 255
    with torch.no_grad():
        outputs = keras.tree.flatten(model(images, training=False))
        np.savez(folder / "reference.npz", images.numpy(), *(each.numpy() for each in outputs))
        for layer in _layers_in(model):
            if type(layer).__name__.startswith(_AUGMENTATIONS):
                layer.forward = _unchanged
        torch.onnx.export(
            network,
            (images[:1],),
            folder / "model.onnx",
            output_names=_output_names(model, len(outputs)),
            opset_version=20,
            dynamo=False,
        )


if __name__ == "__main__":
    try:
        trace(sys.argv[1], Path(sys.argv[2]), [int(side) for side in sys.argv[3:]])
    except Exception as error:
        while error.__context__ is not None:  # Keras wraps the cause in the whole configuration.
            error = error.__context__  # type: ignore[assignment]
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")
