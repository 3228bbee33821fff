"""A network together with all that is needed to show it a picture and name its answer."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from gradsight.explain.backend.further import Further, further_of
from gradsight.explain.geometry import Region
from gradsight.models.errors import LabelError, ModelError, QuestionError, some
from gradsight.models.inputs.further import FurtherInput, check_names
from gradsight.models.inputs.normalisation import in_unit_scale
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import InputSpec, TransformedInput
from gradsight.models.inputs.stated import (
    ESSENTIAL_KEYS,
    Guess,
    StatedInput,
    adjusted,
    guess_of,
    input_keys,
    unstated,
)
from gradsight.models.inputs.timm_config import is_timm, stem_channels, timm_input
from gradsight.models.inputs.transforms import Transform, observe
from gradsight.models.labels import Labels, fold
from gradsight.models.labels.files import as_labels
from gradsight.models.outputs.further import check_arguments, stated_defaults, with_defaults
from gradsight.models.outputs.padding import takes_pixel_mask, without_masked_padding
from gradsight.models.outputs.stride import runs_on, with_needed_stride
from gradsight.models.outputs.trial import NetworkOptions, Reading
from gradsight.models.parts import Activation, Returns, TaskName
from gradsight.models.remarks import Remark, texts
from gradsight.models.saved.writing import save
from gradsight.models.tasks import Task, task_named
from gradsight.models.tasks.configured import as_trained, configured_labels, problem_type_of
from gradsight.models.tasks.detectors import torchvision_in
from gradsight.models.tasks.question_network import QuestionNetwork, ask

_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,126}[A-Za-z0-9_-])?")
_UNNAMED = "model"
_APPROXIMATE_COLOURS = Remark.note(
    "The transform changes colours by more than a mean and a std, so the input's mean and std are "
    "estimates. They only colour the pictures of the input, and the fill that erases."
)
_UNMASKED_PADDING = Remark.warning(
    "The input is padded, and the network is given no pixel_mask, so it attends to the padding "
    'too. If it was trained with a mask, state resize="fit", which leaves the padding out.'
)


class Model:
    """An image model. `load_model` makes one from files; this makes one from a module.

    `labels` is the names or a file of them. The preprocessing is either `transform`, your own
    function from a PIL image to a tensor, or `input`: an `InputSpec`, or a dict of its keys. `task`
    is classification (the default), regression, embedding, segmentation or detection. `activation`,
    `output`, `returns`, `channels_last` and `threshold` are as in a manifest.

    `inputs` names the further arguments of `forward`, each with its default for one image: a
    number, a list, a tensor, or "image" for a second view. `network` is given those defaults.

    A classifier's `network` maps normalised (N, C, H, W) images to (N, K) logits. It is the given
    module, neither copied, moved nor put in evaluation mode, or a thin wrapper with the same layers
    if that takes or returns something else. For another task, `ask` gives the network to explain.

    Example:
        model = Model(network.eval(), ["cat", "dog"], transform=validation_transform)
        tensor, region = model.preprocess(Image.open("cat.jpg"))
        print(model.labels[model.network(tensor[None]).argmax()])
    """

    def __init__(
        self,
        network: nn.Module,
        labels: str | Path | Sequence[str] | None = None,
        *,
        name: str = _UNNAMED,
        input: StatedInput | None = None,  # noqa: A002
        transform: Transform | None = None,
        activation: Activation | None = None,
        source: str = "memory",
        arch: str | None = None,
        notes: Sequence[str] = (),
        output: str | int | None = None,
        returns: Returns | None = None,
        channels_last: bool | None = None,
        arch_args: Mapping[str, Any] | None = None,
        task: TaskName | None = None,
        threshold: float | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(network, nn.Module):
            raise ModelError(
                f"A Model is made from a torch.nn.Module, not a {type(network).__name__}. "
                "For a file or a Hub id, call load_model."
            )
        check_arguments(network, {} if inputs is None else inputs)
        self.name: str = checked_name(name)
        self.source: str = source
        self.arch: str | None = arch
        #: The texts with which `load_model` made a classifier of an image-text model.
        self.prompts: Sequence[str] | None = None
        self.arch_args: dict[str, Any] = dict(arch_args or {})
        self.notes: tuple[Remark, ...] = tuple(
            note if isinstance(note, Remark) else Remark.note(note) for note in notes
        )
        task, activation, doubts = as_trained(problem_type_of(network), task, activation)
        handler = task_named(task)
        spec, doubtful, input_notes = _input(
            network, handler, input, transform, Reading(bool(channels_last))
        )
        self._bound_network = network
        #: The further arguments of `forward`, by name.
        self.inputs: dict[str, FurtherInput] = {}
        if inputs:
            self._bound_network, self.inputs = with_defaults(network, inputs, spec, channels_last)
        if inputs and spec.varies:  # The network could not be run for its stride until now.
            reading = Reading(bool(channels_last))
            spec, stride_notes = with_needed_stride(self._bound_network, spec, reading)
            input_notes += stride_notes
        self.input: InputSpec = spec
        self._unknown_input = [] if _is_stock(network) else doubtful
        if spec.guessed and not any(isinstance(note, Guess) for note in self.notes):
            self.notes += (guess_of(doubtful or ESSENTIAL_KEYS),)
        given = None if labels is None else as_labels(labels)
        if given and source == "memory":  # `load_model` checks for itself, as a manifest allows.
            refuse_reordered(given, configured_labels(network), "correct its config.id2label")
        stated = NetworkOptions(
            spec, given, output, returns, channels_last, activation, task, threshold
        )
        self._given_network, self._stated = network, stated
        self.task_handler: Task = handler(self._bound_network, stated)
        self.task: TaskName = handler.name
        remarks = (*self.notes, *doubts, *input_notes, *self.task_handler.notes)
        self.notes = tuple(dict.fromkeys(remarks))
        self.network: nn.Module = self.task_handler.network
        self.activation: Activation | None = self.task_handler.activation
        self.labels: Labels = self.task_handler.labels

    def __repr__(self) -> str:
        kind = f"{len(self.labels)} classes" if self.task == "classification" else self.task
        return f"<Model {self.name}: {kind}, from {self.source}>"

    @property
    def default_inputs(self) -> Further:
        """Each further input's default, as a tensor with one row."""
        return further_of(self.network)

    def preprocess(self, image: Image.Image | NDArray[Any]) -> tuple[torch.Tensor, Region]:
        """The network's (C, H, W) input for an upright image, and the region it shows."""
        self.require_input()
        return preprocess(image, self.input)

    def require_input(self) -> None:
        """Raise unless there is some ground for `input`. Work on tensors needs none."""
        if self._unknown_input:
            raise ModelError(
                "The network does not say how its images are prepared. Give Model the "
                f"{', '.join(self._unknown_input)} that it was trained with, as in "
                'input=InputSpec(size=224, mean=0.5, std=0.5, resize="squash"); or give it your '
                "own function as transform=."
            )

    def save(self, folder: str | Path) -> Path:
        """Write a folder that `load_model` and the commands load with none of your code.

        It holds the network as it is now, the preprocessing, the labels and the task, with outputs
        that each load checks. It replaces an earlier save, but no other file. Gives its manifest.

        In the saved manifest, `name`, `threshold`, `color_management` and `value_range` may be
        edited, and the labels renamed. Batch norm and dropout of other classes than torch's own
        stay in evaluation mode when the loaded network is trained.

        Example:
            Model(network, ["cat", "dog"], transform=validation_transform).save("pets")
        """
        self.require_input()
        keys = self.manifest_keys()
        labels = None if "labels" in self.task_handler.unused_keys else self.labels
        doubts = texts((note for note in self.notes if not isinstance(note, Guess)), "warning")
        return save(
            Path(folder).expanduser(), self._given_network, self.input, labels, keys, doubts
        )

    def manifest_keys(self) -> dict[str, Any]:
        """Give the keys of a manifest that say how the network is called. None is left out."""
        return {
            "name": None if self.name == _UNNAMED else self.name,
            "task": self.task,
            "activation": self.activation,
            "threshold": self.task_handler.threshold,
            "output": self._stated.output,
            "returns": self._stated.returns,
            "channels_last": self._takes_channels_last(),
            "inputs": stated_defaults(self.network, self.inputs) or None,
        }

    def with_network(self, network: nn.Module) -> "Model":
        """Give the same model on another module of this architecture, such as a retrained copy."""
        stated: dict[str, Any] = vars(self._stated) | {"input": self.input}
        about: dict[str, Any] = {"name": self.name, "arch": self.arch, "arch_args": self.arch_args}
        inputs = stated_defaults(self.network, self.inputs)
        return Model(network, notes=self.notes, inputs=inputs, **about, **stated)

    def _takes_channels_last(self) -> bool:
        shape = (1, self.input.channels, *self.input.trial_size)
        if self._stated.channels_last is not None:
            return self._stated.channels_last
        return not runs_on(self._bound_network, Reading(), shape)

    def ask(
        self, image: torch.Tensor, *, inputs: Mapping[str, Any] | None = None, **question: Any
    ) -> QuestionNetwork:
        """One question about a preprocessed (C, H, W) image, as a network of one output.

        The keywords are the task's: `target`, `box` (in the tensor's pixels), `detection`,
        `reference` (a preprocessed image, or a vector) or `text`. It is for any task but
        classification. `inputs` has this image's numbers for each of the model's further inputs.
        """
        check_names(inputs or {}, self.inputs)
        if missing := [name for name in self.inputs if name not in (inputs or {})]:
            raise QuestionError(f"The model also takes {some(missing)}; give that in inputs.")
        further = {
            name: torch.tensor(self.inputs[name].checked(name, value))[None]
            for name, value in (inputs or {}).items()
        }
        return ask(self.task_handler, image, further, **question)

    @cached_property
    def sha256(self) -> str:
        """A digest of the weights' names, shapes and values, as they were when first asked for.

        It does not depend on the file's format, the device or the memory layout.
        """
        digest = hashlib.sha256()
        for part in weights_as_bytes(self.network):
            digest.update(part)
        return digest.hexdigest()


def _input(
    network: nn.Module,
    task: type[Task],
    stated: StatedInput | None,
    transform: Transform | None,
    reading: Reading,
) -> tuple[InputSpec, list[str], list[Remark]]:
    """Settle the preprocessing. Give it, the keys of it that are a guess, and notes on it."""
    spec: InputSpec
    doubtful: list[str] = []
    notes: list[Remark] = []
    if transform is not None:
        spec = _observed(transform, input_keys(stated or {}), network, reading)
    elif isinstance(stated, TransformedInput):
        spec = stated
    else:
        usual = stated if isinstance(stated, InputSpec) else _usual(network, task)
        keys = input_keys(stated or {})
        doubtful = unstated(keys) if usual.guessed else []
        spec, notes = in_unit_scale(adjusted(replace(usual, guessed=bool(doubtful)), keys))
    if not spec.keeps_colours:
        notes.append(_APPROXIMATE_COLOURS)
    if spec.varies and torchvision_in(network) is None:
        spec, stride_notes = with_needed_stride(network, spec, reading)
        notes += stride_notes
    is_padded = spec.resize == "pad" or spec.stride > 1
    if is_padded and takes_pixel_mask(network):
        notes.append(_UNMASKED_PADDING)
    return spec, doubtful, notes


def _observed(
    transform: Transform, keys: Mapping[str, Any], network: nn.Module, reading: Reading
) -> TransformedInput:
    """Observe the transform on colour pictures, or on gray ones if the network needs those."""
    transform = without_masked_padding(transform, network)
    spec = observe(transform, keys)
    may_need_gray = "channels" not in keys and spec.channels != 1 and stem_channels(network) == 1
    if may_need_gray and not runs_on(network, reading, (2, spec.channels, *spec.trial_size)):
        return observe(transform, {**keys, "channels": 1})
    return spec


def _usual(network: nn.Module, task: type[Task]) -> InputSpec:
    """Guess the preprocessing. timm's configuration is of published weights, maybe not of these."""
    spec = (
        timm_input(network) if is_timm(network) else InputSpec(channels=stem_channels(network) or 3)
    )
    return task.usual_input(network, replace(spec, guessed=True))


def _is_stock(network: nn.Module) -> bool:
    """Tell whether the network is from a library that has a usual preprocessing."""
    return is_timm(network) or type(network).__module__.startswith("torchvision.models.")


def refuse_reordered(given: Labels, own: Labels | None, remedy: str) -> None:
    """Raise if a name is given to another class than the model's own labels give it to."""
    if own is None or len(own) != len(given):
        return
    pairs = [(fold(old), fold(new)) for old, new in zip(own, given, strict=True)]
    moved = {old for old, _ in pairs} - {old for old, new in pairs if old == new}
    for index, (_, new) in enumerate(pairs):
        if new in moved:
            raise LabelError(
                f"The labels given are in another order than the model's own "
                f"({some(map(repr, own))}): its class {index} is {own[index]!r}, not "
                f"{given[index]!r}. Leave them out; or, if its own are wrong, {remedy}."
            )


def weights_as_bytes(network: nn.Module) -> Iterator[bytes | memoryview]:
    """The weights' names, shapes and values, in parts for a digest."""
    for name, value in sorted(network.state_dict().items()):
        if isinstance(value, torch.Tensor) and not name.endswith("num_batches_tracked"):
            yield f"{name} {value.dtype} {list(value.shape)}\n".encode()
            flat = value.detach().cpu().flatten().contiguous()
            yield flat.view(torch.uint8).numpy().data if len(flat) else b""


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ModelError(
            f"{name!r} cannot name a model in a URL. Use up to 128 ASCII letters, digits, "
            "dots, hyphens and underscores, as in 'pets-v2'."
        )
    return name
