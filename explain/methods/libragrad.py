"""LibraGrad, summed over a network's blocks."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.replay.passes import Pass
from gradsight.explain.accelerate.ruled import pass_under_rules
from gradsight.explain.axes import at_size
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.layers.blocks import find_blocks
from gradsight.explain.layers.layer import Layer
from gradsight.explain.layers.outputs import capturing
from gradsight.explain.layers.sinks import filled_from_neighbours, find_sinks, sink_vectors
from gradsight.explain.layers.survey import find_layer, survey
from gradsight.explain.methods.base import METHODS, Explainer, Remarks
from gradsight.explain.methods.cam import layer_name
from gradsight.explain.methods.completeness import gaps, refuse_torchscript, remarks_on
from gradsight.explain.methods.views import VIEWS
from gradsight.explain.rules.libra import LibraRules
from gradsight.explain.screen.findings import ScreenFinding
from gradsight.explain.settings import setting

_ROUNDING = 1e-3  # A batch's gap up to this size needs no closer look.


@METHODS.register("libragrad")
@dataclass(eq=False, kw_only=True)
class LibraGrad(Explainer):
    """The regions that add to the score, by backward rules that hold on transformers too.

    `Σ A · G` over channels and blocks, where A is a block's output and G the gradient there with
    attention weights, gates and norms' denominators held constant. Under those rules, the input and
    the network's biases account for the whole score; `completeness_gap` is the share they miss.

    An activation passes back its slope from zero, and a product of two branches, as in SwiGLU, half
    of the gradient to each. A block is the innermost layer that has a branch inside and carries all
    of the gradient. Class, distillation and register tokens are left out, and so are blocks whose
    tokens have been sorted or pruned.

    The first four `views` are the image and three shifts of it by half a cell, and the others are
    their mirror images.

    >>> maps = LibraGrad(network, views=2)(images)
    """

    layer: str | None = setting(
        None,
        'The first layer that is summed, before all later blocks; "" is the input alone. '
        "Found if left out.",
    )
    views: int = setting(
        1, "Shifted and mirrored copies to average over, for a finer map.", low=1, high=len(VIEWS)
    )
    fill_sinks: bool = setting(True, "Give sink tokens the values of their neighbours.")

    paper = "Mehri et al. 2025, arXiv:2411.16760"
    default_sign = "positive"
    per_channel = False

    def __post_init__(self) -> None:
        self.layer = layer_name(self.network, self.layer)
        super().__post_init__()

    def probe(self, batch: Batch) -> "BlockRelevance":
        layers = self._layers(batch)
        key = (BlockRelevance, layers, self.fill_sinks)
        return batch.shared(key, lambda: BlockRelevance(layers, self.fill_sinks))

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        probe = self.probe(batch)
        total = batch.gradient(weights, probe)
        seen = torch.ones_like(total[:1])
        for view in VIEWS[1 : self.views]:
            batch.release()
            cell = probe.cell(batch.inputs)
            runner = batch.runner.moved(*view.pixels(cell), mirrored=view.mirrored)
            copies = Batch(runner, view.apply(batch.inputs, cell), batch.keys)
            maps = view.undo(copies.gradient(weights, self.probe(copies)), cell)
            share = view.weights(maps, cell)
            total, seen = total + share * maps, seen + share
        return total / seen

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        probe = self.probe(batch)
        found = probe.gaps[_key(weights)]
        # The biases' share is known only for the batch as a whole, so a miss is anyone's.
        if len(batch) > 1 and (probe.unruled or not all(gap <= _ROUNDING for gap in found)):
            batch.release()
            found = [self._gap_alone(batch, row, weights) for row in range(len(batch))]
        remarks = [remarks_on(gap, probe.unruled) for gap in found]
        for entry in remarks:
            entry.details["layer"] = probe.layers[0].name if probe.layers else ""
            entry.warnings += self._layer_warnings(batch, probe)
        return remarks

    def is_misled_by(self, finding: ScreenFinding) -> bool:
        # The blocks' gradients are recorded through `no_grad` blocks, but the input's is not.
        spared = finding.kind == "no_grad" and self.layer != ""
        return not spared and super().is_misled_by(finding)

    def passes(self, size: Sequence[int]) -> int:
        return 2 * self.views

    def _layers(self, batch: Batch) -> tuple[Layer, ...]:
        """The first layer to sum, and then the blocks that may come after it."""
        refuse_torchscript(batch.runner.original)
        if self.layer == "":
            return ()
        if self.layer is None:
            return tuple(summed_blocks(batch.runner, batch.inputs))
        blocks = find_blocks(batch.runner, batch.inputs)
        names = [block.name for block in blocks]
        if self.layer in names:
            return tuple(blocks[names.index(self.layer) :])
        return find_layer(batch.runner, batch.inputs, self.layer), *blocks

    def _layer_warnings(self, batch: Batch, probe: "BlockRelevance") -> list[str]:
        if self.layer is not None:
            return []
        if probe.layers and not survey(batch.runner, batch.inputs).early:
            return []
        source = "early layers" if probe.layers else "the input"
        return [
            "no late layer with a grid carries all of this network's gradient, so the map is from "
            f"{source} and may say little about the class; set layer to see one branch"
        ]

    def _gap_alone(self, batch: Batch, row: int, weights: Tensor) -> float:
        alone, weights = Batch(batch.runner, batch.inputs[row : row + 1]), weights[row : row + 1]
        probe = self.probe(alone)
        alone.gradient(weights, probe)
        return probe.gaps[_key(weights)][0]


def summed_blocks(runner: Runner, like: Tensor) -> list[Layer]:
    """The default layers: the blocks on the last grid, but none of the network's first quarter.

    Earlier blocks, and those of a convolutional network's finer stages, add little but noise. But
    a detector or a segmenter may answer from any stage, so a convolutional one keeps them all.
    Only late blocks tell what two images share from what merely stands out, so a comparison starts
    halfway.
    """
    blocks = find_blocks(runner, like)
    if runner.traits.located and not any(block.grid.of_tokens for block in blocks):
        return blocks[len(blocks) // 4 :]
    sizes = [block.grid.sides for block in blocks]
    early = math.ceil(len(blocks) / 2) if runner.traits.compares else len(blocks) // 4
    return blocks[max(min(early, len(blocks) - 1), sizes.index(sizes[-1])) :] if blocks else []


class _Output(NamedTuple):
    logits: Tensor
    summed: list[tuple[int, Tensor]]  #: Each summed layer's position among all, and its output.
    unruled: list[str]


@dataclass(eq=False)
class BlockRelevance:
    """One batch's probe, whose "gradient" is the (N, 1, H, W) map. Using it fills in its findings.

    The map sums `layers[0]` and those of the others that finish after it. With no layers, it is the
    input times its gradient.
    """

    layers: tuple[Layer, ...]
    fill_sinks: bool
    unruled: list[str] = field(default_factory=list)
    #: By the weights explained: the whole batch's miss, as a share of each image's score.
    gaps: dict[tuple[float, ...], list[float]] = field(default_factory=dict)

    one_pass = True

    def cell(self, like: Tensor) -> tuple[float, float]:
        """The height and width, in pixels, of a cell of the last layer."""
        if not self.layers:
            # The usual patch, whose edges show in a map of the pixels.
            return min(16, like.shape[-2]), min(16, like.shape[-1])
        *_, height, width = self.layers[-1].grid.cell
        return height, width

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        vectors = sink_vectors(runner, inputs, self.layers) if self.fill_sinks else {}
        names = [layer.name for layer in self.layers]
        done = pass_under_rules(runner, inputs, names, (LibraRules, self.layers), self._run)
        self.unruled = done.output.unruled
        outputs = {self.layers[position]: output for position, output in done.output.summed}
        summed = list(outputs)
        read = {layer: layer.grid.at(inputs, outputs[layer]).read for layer in summed}
        grids = {layer: read[layer](outputs[layer]) for layer in summed}
        sinks = find_sinks(grids, vectors)

        def relevance(weights: Tensor) -> Tensor:
            at_input, of_offsets, *at_layers = done.pull([shaped.gradient(weights)])
            pixels, scores = inputs * at_input, (weights * shaped.logits).sum(1)
            miss = pixels.sum() + of_offsets - scores.sum()
            self.gaps[_key(weights)] = gaps(miss, scores, pixels)
            total = torch.zeros_like(pixels[:, :1]) if summed else pixels.sum(1, keepdim=True)
            for layer, gradient in zip(summed, at_layers, strict=True):
                cells = (grids[layer] * read[layer](gradient)).sum(1, keepdim=True)
                cells = filled_from_neighbours(cells, sinks[layer]) if layer in sinks else cells
                # Spread over its pixels, a cell keeps its sum, so that each block counts the same.
                share = math.prod(cells.shape[2:]) / math.prod(inputs.shape[2:]) / len(summed)
                total += at_size(cells * share, inputs.shape[2:])
            return total

        shaped = Recording.of(runner, done.output, len(inputs), lambda cotangent: cotangent)
        return Recording(shaped.logits, relevance)

    def _run(self, network: nn.Module, inputs: Tensor) -> Pass:
        """A pass with gradients at the input, the constants' scale and the summed layers."""
        rules = LibraRules(inputs)
        frozen = any(layer.through_no_grad for layer in self.layers)
        tracking = ThroughNoGrad() if frozen else nullcontext()
        with capturing(network, self.layers) as outputs, tracking:
            tape = rules.record(network, inputs)
        summed = self._summed(list(outputs))
        finished = [(self.layers.index(layer), outputs[layer].detach()) for layer in summed]
        sources = [rules.offsets, *(outputs[layer] for layer in summed)]
        output = _Output(tape.logits, finished, rules.unruled)
        return Pass(output, [tape.logits], lambda ends: tape.gradients(sources, ends[0]))

    def _summed(self, finished: list[Layer]) -> list[Layer]:
        if self.layers and self.layers[0] not in finished:
            raise NotApplicableError(f"layer {self.layers[0].name!r} does not run on this input")
        return finished[finished.index(self.layers[0]) :] if self.layers else []


def _key(weights: Tensor) -> tuple[float, ...]:
    return tuple(weights.flatten().tolist())
