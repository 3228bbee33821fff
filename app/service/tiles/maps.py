"""The passes over an image's tiles, and the map that is put together from them."""

import copy
import math
import re
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.draw import Canvas
from gradsight.app.imaging.pyramid import Piece, TiledCanvas, pyramid
from gradsight.app.imaging.reader import Prepared
from gradsight.app.imaging.sources import Source
from gradsight.app.imaging.tiling import Tile, Tiling
from gradsight.app.options.analyses import Question, tiled_file_limit
from gradsight.app.service.answers import Saliency
from gradsight.app.service.pacing import Pacing
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.app.service.tiles.questions import (
    MeanClasses,
    MeanOverPixels,
    TiledQuestion,
    TileQuestion,
)
from gradsight.app.service.tiles.support import tile_input
from gradsight.explain import Batch, Explanation, Occlusion, Target
from gradsight.explain.geometry import PixelBox, Region
from gradsight.explain.methods.bands import band_drops
from gradsight.explain.methods.base import ALL_ZERO, Remarks
from gradsight.explain.methods.superpixels import Surrogate
from gradsight.models import QuestionError
from gradsight.models.tasks.base import Answer, ResolvedQuestion
from gradsight.models.tasks.segmentation import Segmentation

#: What a tiled map is taken to cost, in its method's maps, before its image's size is known.
USUAL_TILES = 400
# Against the limit, a tile's pass counts by its area. The smallest tiles cost more than that says.
_PIXELS_A_PASS, _FEWEST_PIXELS = 224 * 224, 64 * 64
_MOST_TILES_FOR_BANDS = 64
_MAP_BYTES_A_PIXEL = 4


class TiledRequest:
    """A question that has been checked against its model, for an image of any size."""

    def __init__(self, served: ServedModel, question: Question) -> None:
        self.spec = tile_input(served.model)
        self.request = SaliencyRequest(served, question)
        most_bytes = tiled_file_limit(served.reader.max_bytes)
        self.reader = replace(served.reader, spec=self.spec, max_bytes=most_bytes)
        self.passes = self.request.explainer.passes(self.spec.size)  #: For one tile.
        #: The most passes that a map may take, and the words that say where that limit is from.
        self.limit = served.settings.max_map_passes, "GRADSIGHT_MAX_MAP_PASSES"
        served.check(explainer := self.request.explainer)
        if isinstance(explainer, Occlusion | Surrogate):
            # A probability hardly falls in a tile that the model is sure of. So the tiles that
            # hold the whole of a finding would look empty beside those that hold a part of it.
            explainer.activation_fn = nn.Identity()

    def answer(
        self, image: ImageSource | Source, pacing: Pacing, ask: ResolvedQuestion | None = None
    ) -> Saliency:
        """Give an image's map. `ask` replaces the request's own question, for this image."""
        with self._opened(image) as picture:
            return self._explain(picture, pacing, ask)

    def with_pieces(self, image: Source, pacing: Pacing) -> tuple[Saliency, list[Piece]]:
        """Give the map, and the pieces in which to zoom into it, with the coarsest first."""
        with self._opened(image) as picture:
            found = self._explain(picture, pacing)
            pacing.advance("drawing", 0, 1)
            tile_pixels, is_signed = math.prod(self.spec.size), found.sign == "signed"
            pieces = list(pyramid(picture.image, found.map, tile_pixels, signed=is_signed))
            return found, sorted(pieces, key=lambda piece: -piece.factor)

    @contextmanager
    def _opened(self, image: ImageSource | Source) -> Iterator[Picture]:
        """Decode an image, once there is room for it and its map beside other tiled ones."""
        with decoding(self.reader.max_decoding_bytes, _MAP_BYTES_A_PIXEL, lasting=True):
            picture = self.reader.picture(image, self.request.erasure)
            try:
                yield picture
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the unfinished map.
                raise
            finally:
                picture.image.close()  # The block gives its memory back as it ends.

    def _explain(
        self, picture: Picture, pacing: Pacing, ask: ResolvedQuestion | None = None
    ) -> Saliency:
        """Survey the tiles to settle the question, and then explain and blend them."""
        if picture.preprocessed is not None:
            raise UserError("tiles cuts up images, and this is a network's input; give the image.")
        tiling = Tiling(picture.image.size, self.spec.size[::-1])
        self._check_cost(tiling)
        tiles, question = tiling.tiles(), self._question(picture, ask or self.request.ask)
        passes = _Passes(self, picture, question, pacing)
        covering = replace(tiling, overlapping=False)
        passes.survey(tiles if question.needs_every_tile else covering.tiles())
        answer = question.settle()
        asked = [(tile, part) for tile in tiles if (part := question.of(tile))]
        whole = passes.explain(asked)
        drops = passes.band_drops(asked) if self.request.band_passes else []

        region, tile_size = Region.of((0, 0), picture.image.size), list(tiling.tile)
        prepared = replace(
            passes.prepared(tiles[0]),
            size=picture.image.size,
            region=region,
            canvas=TiledCanvas.like(Canvas.of(picture.image, region), tile_size),
        )
        about = {"count": len(tiles), "size": tile_size, **question.details(*whole.strongest)}
        doubts = [*self.request.warnings, *_padding_warnings(tiling)]
        settled, explanation = _Settled(asked[0][1].target, answer), whole.explanation(about)
        found = self.request.saliency(prepared, settled, explanation, 0, doubts, drops)
        return replace(found, legend=f"{found.legend} {question.meaning}")

    def _question(self, picture: Picture, ask: ResolvedQuestion) -> TiledQuestion:
        served, size = self.request.served, picture.image.size
        if isinstance(task := served.model.task_handler, Segmentation):
            return MeanOverPixels(task, ask, PixelBox(0, 0, *size))
        return MeanClasses(served.classifier, ask, math.prod(size))

    def _check_cost(self, tiling: Tiling) -> None:
        weight = max(math.prod(tiling.tile), _FEWEST_PIXELS) / _PIXELS_A_PASS
        passes, (most, setting) = round(len(tiling) * (self.passes + 1) * weight), self.limit
        if passes > most:
            raise TooLargeError(
                f"{len(tiling):,} tiles by this method would take as long as {passes:,} model "
                f"passes at 224 pixels, and the limit is {most:,} ({setting}); use a method of "
                "fewer passes, such as auto, or crop the image."
            )


@dataclass(frozen=True)
class _Settled:
    """A question whose answer is that of the whole image, whatever one tile's logits are."""

    target: Target
    of_image: Answer

    def answer(self, logits: Tensor, weights: Tensor) -> Answer:
        return self.of_image


class _Passes:
    """Runs the model on one picture's tiles. Each batch is its own turn on the device."""

    def __init__(
        self, tiled: TiledRequest, picture: Picture, question: TiledQuestion, pacing: Pacing
    ) -> None:
        self._explainer, self._served = tiled.request.explainer, tiled.request.served
        self._reader = tiled.reader
        self._picture, self._question, self._pacing = picture, question, pacing
        self._task = self._served.model.task_handler
        self._batch_size = self._served.runner.batch_size(torch.empty(0, 0, *tiled.spec.size))

    def prepared(self, tile: Tile) -> Prepared:
        return self._reader.preprocessed(tile.cut_from(self._picture))

    def survey(self, tiles: Sequence[Tile]) -> None:
        """Show the question what the model says of each tile."""

        def show(some: Sequence[Tile], inputs: Sequence[Prepared]) -> None:
            subject = self._task.subject(self._question.asked, inputs[0].frame)
            runner = subject.runner(self._served.runner)
            images = runner.place(torch.stack([each.tensor for each in inputs]))
            outputs = self._task.outputs(runner, images)
            for tile, output, prepared in zip(some, outputs, inputs, strict=True):
                self._question.add(tile, output, prepared.frame)

        for part in self._parts("predicting tiles", len(tiles), self._batch_size):
            inputs = [self.prepared(tile) for tile in tiles[part]]
            self._pacing.on_device(partial(show, tiles[part], inputs))

    def explain(self, asked: Sequence[tuple[Tile, TileQuestion]]) -> "_WholeMap":
        whole = _WholeMap(np.zeros(self._picture.image.size[::-1], np.float32))
        size = self._batch_size if self._task.shares_batches else 1
        for part in self._parts("explaining tiles", len(asked), size):
            tiles, questions = zip(*asked[part], strict=True)
            inputs = [self.prepared(tile) for tile in tiles]
            # The survey's rounding may have found one pixel of the target, and this pass none.
            with suppress(QuestionError):
                found = self._pacing.on_device(partial(self._explained, questions[0], inputs))
                whole.add(tiles, found, inputs[0].region.flipped_axes)
        if not whole.tiles:
            raise QuestionError("Hardly a pixel is predicted as the target; give a box.")
        return whole

    def band_drops(self, asked: Sequence[tuple[Tile, TileQuestion]]) -> list[float]:
        """Estimate how far the explained number falls without each band, from a few tiles."""
        count = min(len(asked), _MOST_TILES_FOR_BANDS)
        chosen = [asked[n] for n in np.random.default_rng(0).choice(len(asked), count, False)]

        def measure(question: TileQuestion, prepared: Prepared) -> list[float]:
            batch = self._batch(question, [prepared])
            weights = question.target.given_weights(batch.logits().shape[1]).to(batch.inputs)
            return band_drops(batch.runner, batch.inputs[0], weights)

        drops, shares = [], 0.0
        for part in self._parts("measuring bands", count, 1):
            [(tile, question)] = chosen[part]
            with suppress(QuestionError):
                drops.append(
                    self._pacing.on_device(partial(measure, question, self.prepared(tile)))
                )
                shares += question.share
        return [float(total) / shares for total in np.sum(drops, 0)] if drops else []

    def _explained(self, question: TileQuestion, inputs: Sequence[Prepared]) -> Explanation:
        batch, explainer = self._batch(question, inputs), copy.copy(self._explainer)
        explainer.runner, targets = batch.runner, [question.target] * len(inputs)
        sign = explainer.sign_for(targets, batch.logits(explainer.probe(batch)))
        found = explainer.explain_batch(batch, targets, sign)
        maps, logits, weights = found.maps.float().cpu(), found.logits.cpu(), found.weights.cpu()
        return Explanation(maps, None, logits.float(), weights.float(), sign, found.remarks)

    def _batch(self, question: TileQuestion, inputs: Sequence[Prepared]) -> Batch:
        runner = self._task.subject(question.question, inputs[0].frame).runner(self._served.runner)
        return Batch(runner, torch.stack([each.tensor for each in inputs]))

    def _parts(self, about: str, total: int, size: int) -> Iterator[slice]:
        for start in range(0, total, size):
            self._pacing.advance(about, start, total)
            yield slice(start, start + size)
        self._pacing.advance(about, total, total)


class _WholeMap:
    """Takes in the tiles' maps and remarks, and keeps nothing for each tile."""

    def __init__(self, values: NDArray[np.float32]) -> None:
        self._values = values
        self._last: Explanation | None = None
        self._details: dict[str, Any] = {}
        self.tiles = 0
        # Warnings that differ only in their numbers are of one kind, for which the first stands.
        self._warnings: dict[str, str] = {}
        self._counts = Counter[str]()
        self._highest = -math.inf
        self.strongest: tuple[Tile, Tensor]  #: The tile with the highest number, and its logits.

    def add(self, tiles: Sequence[Tile], found: Explanation, flipped_axes: tuple[int, ...]) -> None:
        self._last, self.tiles = found, self.tiles + len(tiles)
        maps = found.maps.numpy()[:, 0]
        numbers = (found.logits.numpy() * found.weights.numpy()).sum(1)
        for row, tile in enumerate(tiles):
            tile.blend_into(self._values, np.flip(maps[row], flipped_axes))
            self._note(found.remarks[row])
            if not numbers[row] <= self._highest:
                self._highest, self.strongest = numbers[row], (tile, found.logits[row])

    def explanation(self, about_tiles: dict[str, Any]) -> Explanation:
        """Give the whole map as the explanation of one image."""
        assert self._last is not None
        warnings = [
            f"on {self._counts[kind]:,} of {self.tiles:,} tiles, {warning}"
            for kind, warning in self._warnings.items()
        ]
        if not self._values.any():
            warnings.append(ALL_ZERO)
        remarks = Remarks(self._details | {"tiles": about_tiles}, warnings)
        maps = torch.from_numpy(self._values)[None, None]
        return replace(self._last, maps=maps, remarks=[remarks])

    def _note(self, remarks: Remarks) -> None:
        for name, value in remarks.details.items():
            known = self._details.get(name, value)
            self._details[name] = max(known, value) if isinstance(value, float) else known
        for warning in remarks.warnings:
            if warning != ALL_ZERO:  # A tile without any evidence is no fault.
                kind = re.sub(r"[\d.,]+", "", warning)
                self._warnings.setdefault(kind, warning)
                self._counts[kind] += 1


def _padding_warnings(tiling: Tiling) -> list[str]:
    if all(whole >= side for whole, side in zip(tiling.picture, tiling.tile, strict=True)):
        return []
    width, height = tiling.tile
    return [
        f"The image does not fill a tile of {width} by {height} pixels, so it was padded; leave "
        "out tiles to have it resized as the model expects."
    ]
