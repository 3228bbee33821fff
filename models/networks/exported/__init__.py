"""A model from a `torch.export` program. Loading one unpickles it, so it must be trusted."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.export import ExportedProgram

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS
from gradsight.models.networks.exported import graphs
from gradsight.models.networks.exported.network import ExportedNetwork
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark


def load(path: Path, size: tuple[int, ...] | None) -> ModelParts:
    """Load the program at `path`. `size` is the image size that the manifest gives, if any."""
    with (
        as_model_error(
            f"torch {torch.__version__} cannot load {path}",
            "Export it again on the CPU with torch.export.save, under this version of torch.",
        ),
        _quiet(),
        path.open("rb") as file,
    ):
        program = torch.export.load(file)
    if operation := graphs.training_operation(program):
        raise ModelError(
            f"{path} was exported in training mode ({operation} is active), so its answers would "
            "be random or depend on the batch. Call network.eval() and export it again."
        )
    batch, channels, *sides = _input_shape(program, path)
    size = size or tuple(map(_example, sides))
    pairs = zip(size, sides, strict=False)
    if len(size) != len(sides) or any(isinstance(side, int) and n != side for n, side in pairs):
        raise ModelError(
            f"{path} was exported for images of {' by '.join(map(str, sides))}, not {size}. "
            "Leave the size out of the manifest, or export it again."
        )
    spec = InputSpec(size, _example(channels), guessed=True)
    notes: list[Remark] = [Remark.note(f"Read {path.name} as a torch.export program.")]
    with as_model_error(f"Cannot run {path}", "Export it again on the CPU, in float32."):
        network = ExportedNetwork(program, graphs.with_layers(program))
        if isinstance(batch, int) and not _frees_batch(program, network, batch, spec):
            network = ExportedNetwork(program, graphs.plain(program), chunk=batch)
            note = (
                f"The program only runs {batch} at a time, which is slow and hides its layers. "
                "Export it with a dynamic batch size."
            )
            notes.append(Remark.note(note))
    has_size = all(isinstance(side, int) for side in sides)
    unknown = tuple(key for key in ESSENTIAL_KEYS if key != "size" or not has_size)
    return ModelParts(network, spec, notes=notes, unknown_input=unknown)


def _input_shape(program: ExportedProgram, path: Path) -> tuple[int | torch.SymInt, ...]:
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    match inputs:
        case [torch.Tensor() as images] if images.ndim in (4, 5) and images.is_floating_point():
            return tuple(images.shape)
    raise ModelError(
        f"{path} does not take one batch of images. "
        "Export a network whose only argument is a float (N, C, H, W) or (N, C, D, H, W) tensor."
    )


def _example(side: int | torch.SymInt) -> int:
    """A fixed side, or the one that a dynamic side had when it was exported."""
    return side if isinstance(side, int) else int(side.node.hint or 224)


@torch.no_grad()
def _frees_batch(
    program: ExportedProgram, network: ExportedNetwork, batch: int, spec: InputSpec
) -> bool:
    """Rewrite `network` for any batch size, and tell whether its logits are still right."""
    images = torch.randn(2 if batch == 3 else 3, spec.channels, *spec.size)
    expected = ExportedNetwork(program, graphs.plain(program), chunk=batch)(images)
    graphs.free_batch(network.graph, batch)
    try:
        for count in (len(images), 1):
            torch.testing.assert_close(
                network(images[:count]).reshape(count, -1),
                expected[:count],
                rtol=0,
                atol=1e-4 * float(expected.abs().max()),
            )
    except (AssertionError, RuntimeError, IndexError):
        return False
    return True


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch's traceback for an unreadable file, and its warnings about its internals."""
    log = logging.getLogger("torch.export")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
