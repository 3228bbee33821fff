"""One image's values of its model's further inputs, as the network takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from gradsight.app.datasets import Item
from gradsight.app.datasets.input_values import shown_values, values_in, view_in, without_array_file
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import checked_tensor
from gradsight.app.imaging.draw import Canvas
from gradsight.app.imaging.sources import Source
from gradsight.app.imaging.volumes.canvas import VolumeCanvas
from gradsight.app.service.served import ServedModel
from gradsight.explain import Runner
from gradsight.models.inputs.further import check_names, plain_numbers


@dataclass(frozen=True)
class ImageInputs:
    """It has a value for every input of the model, and so none for most models."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  #: Each has one row.
    values: dict[str, Any] = field(default_factory=dict)  #: The same, as an answer shows them.
    warnings: list[str] = field(default_factory=list)
    #: Those of the views that were given as images, if they are to be drawn.
    canvases: dict[str, Canvas | VolumeCanvas] = field(default_factory=dict)

    @classmethod
    def asked(cls, served: ServedModel, option: bytes | None) -> Self:
        """Read a question's `inputs`."""
        if (given := {} if option is None else values_in(option)) is None:
            raise UserError('For one image, inputs is JSON from name to value, as {"age": 61}.')
        check_names(given, served.model.inputs)
        return cls._of(served, given, {})

    @classmethod
    def of_item(cls, served: ServedModel, item: Item, *, to_draw: bool = False) -> Self:
        """Take those of an item's values that are this model's. It may have another's too."""
        return cls._of(served, item.inputs, item.views, to_draw=to_draw)

    def runner(self, served: ServedModel) -> Runner:
        return served.runner.given(self.tensors)

    @classmethod
    def _of(
        cls,
        served: ServedModel,
        given: Mapping[str, Any],
        views: Mapping[str, Source],
        *,
        to_draw: bool = False,
    ) -> Self:
        found = cls()
        for name, about in served.model.inputs.items():
            if name not in given:
                found.tensors[name] = served.model.default_inputs[name]
                found.values[name] = about.default
                default = "" if about.is_view else f" ({str(about.default)[:60]})"
                found.warnings.append(f"no {name} was given, so it is the model's default{default}")
            elif about.is_view and (view := views.get(name) or view_in(name, given[name])):
                found._take_view(served, name, view, to_draw=to_draw)
                found.values[name] = given[name]
            else:
                numbers = about.checked(name, without_array_file(name, given[name]))
                found.tensors[name] = torch.from_numpy(numbers[None])
                found.values[name] = plain_numbers(numbers)
                if about.is_view:
                    doubts = checked_tensor(numbers, served.model.input)
                    found.warnings.extend(f"{name}: {doubt}" for doubt in doubts)
        found.values.update(shown_values(found.values))
        return found

    def _take_view(
        self, served: ServedModel, name: str, view: Source | bytes, *, to_draw: bool
    ) -> None:
        try:
            prepared = served.reader.prepare(view, to_draw=to_draw)
        except UserError as error:
            raise type(error)(f"The input {name}: {error}") from error
        self.tensors[name] = prepared.tensor[None]
        self.warnings.extend(f"{name}: {warning}" for warning in prepared.warnings)
        if prepared.canvas is not None:
            self.canvases[name] = prepared.canvas
