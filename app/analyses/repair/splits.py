"""Dividing images into those that train, choose and judge, so that no copy of one crosses over."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from gradsight.app.errors import UserError

FEWEST_TO_TRAIN, FEWEST_HELD_OUT = 10, 5
MOST_TO_CHOOSE, MOST_TO_JUDGE = 256, 1000
_HELD_OUT_SHARE = 0.15  # For each of the two, or up to a quarter of a small class.
_ENOUGH_OF_A_CLASS = 10
_SMALLEST_CLASS = 4  # Smaller classes are divided as if they were one.
_THUMBNAIL = (12, 12)
_NEIGHBOUR = 20  # An image's copies are far nearer to it than this nearest neighbour is.
_COPY_DISTANCE = 0.3  # As a share of that neighbour's.
_ROWS_AT_A_TIME = 256


class ImageFacts(BaseModel):
    """What a repair has to know of each image before it trains on any."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    sha256: str
    thumbnail: bytes
    classes: tuple[int, ...]  #: Its labels, or with none what the model says of it.

    @classmethod
    def of(
        cls, sha256: str, inputs: Tensor, logits: Tensor, truths: tuple[int, ...], independent: bool
    ) -> Self:
        """Take them from an image's (C, H, W) input on the CPU, and its (K,) logits."""
        gray = Image.fromarray(inputs.numpy().mean(0, np.float32))
        cells = np.asarray(gray.resize(_THUMBNAIL, Image.Resampling.BILINEAR))
        cells = (cells - cells.min()) / (np.ptp(cells) or 1)
        return cls(
            sha256=sha256,
            thumbnail=(255 * cells).round().astype(np.uint8).tobytes(),
            classes=truths or answered_classes(logits, independent),
        )


def answered_classes(logits: Tensor, independent: bool) -> tuple[int, ...]:
    said = (logits > 0).nonzero() if independent else logits.argmax()
    return tuple(said.flatten().tolist())


@dataclass(frozen=True)
class Splits:
    """Images' positions, in an order that follows from their content and the seed."""

    train: list[int]
    choose: list[int]  #: These choose the strength and when to stop, and train nothing.
    judge: list[int]  #: These take no part, and are left for the final figures.

    @classmethod
    def of(cls, facts: Mapping[int, ImageFacts], seed: int, holdout: Collection[int] = ()) -> Self:
        """Divide each class alike. A `holdout` is the judge, and its copies are not used."""

        def rank(position: int) -> bytes:
            return hashlib.sha256(f"{seed} {facts[position].sha256}".encode()).digest()

        held = {position for position in holdout if position in facts}
        ranked = sorted(facts, key=rank)
        groups = _copies({position: facts[position] for position in ranked})
        usable = [group for group in groups if held.isdisjoint(group)]
        share = min(_HELD_OUT_SHARE, MOST_TO_JUDGE / max(len(usable), 1))
        train, choose = list[int](), list[int]()
        # Only equal files count once, since a holdout may show a photo with a mark and without.
        judge = list({facts[n].sha256: n for n in sorted(held, reverse=True)}.values())
        for stratum in _by_class(usable, facts):
            least = min(len(stratum) // 4, _ENOUGH_OF_A_CLASS)
            count = max(round(share * len(stratum)), least)
            judged = 0 if holdout else count
            chosen = min(count, max(round(MOST_TO_CHOOSE * len(stratum) / len(usable)), 1))
            # Further copies of an image that is held out would only count it again.
            judge += [group[0] for group in stratum[:judged]]
            choose += [group[0] for group in stratum[judged : judged + chosen]]
            train += [position for group in stratum[judged + chosen :] for position in group]
        if len(train) < FEWEST_TO_TRAIN or min(len(choose), len(judge)) < FEWEST_HELD_OUT:
            unlike = " that are not in the holdout" if holdout else ""
            advice = "give more" if usable or not holdout else "the holdout needs other images"
            raise UserError(
                f"A repair needs {FEWEST_TO_TRAIN} images to train on, {FEWEST_HELD_OUT} to choose "
                f"by and {FEWEST_HELD_OUT} to judge by. These {len(usable):,} different images"
                f"{unlike} leave {len(train)}, {len(choose)} and {len(judge)}; {advice}."
            )
        return cls(*(sorted(part, key=rank) for part in (train, choose, judge)))


def _by_class(groups: list[list[int]], facts: Mapping[int, ImageFacts]) -> list[list[list[int]]]:
    by_class = defaultdict(list)
    for group in groups:
        by_class[facts[group[0]].classes[:1]].append(group)
    large = [each for each in by_class.values() if len(each) >= _SMALLEST_CLASS]
    rest = [g for g in groups if len(by_class[facts[g[0]].classes[:1]]) < _SMALLEST_CLASS]
    return [*large, rest] if rest else large


def _copies(facts: Mapping[int, ImageFacts]) -> list[list[int]]:
    """Group equal files, and copies that were resized, turned, recompressed or lightly edited."""
    joined = scipy.cluster.hierarchy.DisjointSet(facts)
    first: dict[str, int] = {}
    for position, each in facts.items():
        joined.merge(first.setdefault(each.sha256, position), position)
    distinct = list(first.values())
    thumbnails = b"".join(facts[position].thumbnail for position in distinct)
    for one, other in _alike(np.frombuffer(thumbnails, np.uint8).reshape(-1, *_THUMBNAIL)):
        joined.merge(distinct[one], distinct[other])
    groups = defaultdict(list)
    for position in facts:
        groups[joined[position]].append(position)
    return list(groups.values())


def _alike(thumbnails: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Pair the thumbnails that are far nearer to each other than to their other neighbours.

    Each is tried mirrored and in quarter turns, as in a folder that was augmented beforehand.
    No fixed distance would do, since radiographs differ less than a photo does from its copy.
    """
    cells = thumbnails.astype(np.float32)
    cells -= cells.mean((1, 2), keepdims=True)
    cells /= np.linalg.norm(cells, axis=(1, 2), keepdims=True).clip(min=1)
    turned = [np.rot90(each, n, (1, 2)) for each in (cells, cells[..., ::-1]) for n in range(4)]
    plain, *others = (each.reshape(-1, np.prod(_THUMBNAIL)) for each in turned)
    neighbour = min(_NEIGHBOUR, len(plain) // 2)
    for start in range(0, len(plain), _ROWS_AT_A_TIME):
        rows = plain[start : start + _ROWS_AT_A_TIME]
        likeness = reduce(np.maximum, (rows @ each.T for each in (plain, *others)))
        distances = np.sqrt((1 - likeness).clip(min=1e-5))
        usual = np.partition(distances, neighbour)[:, neighbour, None]
        for row, column in np.argwhere(distances < _COPY_DISTANCE * usual).tolist():
            yield start + row, column
