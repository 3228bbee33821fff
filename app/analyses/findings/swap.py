"""The change that puts an image's subject in the surroundings of another class's image."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Literal, Self, get_args

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field, PrivateAttr

from gradsight.app.analyses.findings.change import Arms, Change, Scene, UnsuitableImageError
from gradsight.app.analyses.findings.pictures import (
    Edges,
    edges_of,
    pixels_of,
    resized,
    with_pixels,
)
from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import fetch_soon, file_digest
from gradsight.app.errors import UserError
from gradsight.explain.cues.properties import Pixels
from gradsight.explain.cues.subject import Mask, SubjectMask, find_subject
from gradsight.explain.cues.swapping import (
    BORDER_BLEND,
    OUTLINE_BLEND,
    in_surroundings,
    inside_border,
    without_subject,
)
from gradsight.explain.geometry import scaled

#: Where a subject's mask comes from, from the best source to the last resort.
Regions = Literal["masks", "boxes", "found", "border"]

_DONORS, _MOST_DONORS = 48, 128  # There are more only so that each class has two.
_MOST_CANDIDATES = 2000  # Each of them is read for its digest.
_MOST_DETAIL = 2  # A larger picture is scaled down to this many pixels for each of the input's.
_MASK_SIDE = 256
_MOST_REMEMBERED = 4096  # Masks that were found, of 4 kB each.
_LARGEST_GIVEN = 0.85  # A larger subject leaves no surroundings to speak of.
_LEAST_BORDER_SEEN = 0.2  # As a share of the model's input.
_LEAST_COVERED = 0.5  # Regions that a smaller share of the images have cannot speak for a folder.


class OneClassError(UserError):
    """The donors are not of two classes with two images each."""


@dataclass(frozen=True)
class _Donor:
    name: str
    seed: int  #: Copies of a file have the same.
    group: int
    groups: frozenset[int]
    subject: Mask
    surroundings: Pixels


class Swap(Change):
    """Give each image the surroundings of an image of another class.

    The control gives it those of another image of its own class. So it has the same seam and the
    same kind of fill, and differs only in the class that the surroundings come from.
    """

    kind: Literal["swap"] = "swap"
    regions: Regions = Field(
        default="masks", description="If most images lack them, the next best are used."
    )
    _donors: list[_Donor] = PrivateAttr(default_factory=list)
    _found: dict[int, SubjectMask] = PrivateAttr(default_factory=dict)  #: By the scene's seed.

    @property
    def wording(self) -> Wording:
        if self.regions == "border":
            return Wording(
                "the image's border", "with another class's border", "with its own class's"
            )
        return Wording("the background", "on another class's background", "on its own class's")

    @property
    def least_share(self) -> float:
        """Every model moves a little with so large a change, and a band may hold some subject."""
        return 0.25 if self.regions == "border" else 0.15

    def donors(self, items: Sequence[Item], seed: int) -> list[int]:
        """Take images from each class in turn, by their content and the seed."""
        draws = np.random.default_rng(seed % 2**64)
        positions = candidates(len(items), draws)
        fetch_soon([items[n] for n in sorted(positions)])
        by_content = {digest: n for n in sorted(positions) if (digest := file_digest(items[n]))}
        positions = [by_content[digest] for digest in sorted(by_content)]
        draws.shuffle(positions)
        by_class = defaultdict(list)
        for position in positions:
            by_class[items[position].truth].append(position)
        largest = sorted(by_class.values(), key=len, reverse=True)[: _MOST_DONORS // 2]
        in_turn = [n for n in chain.from_iterable(zip_longest(*largest)) if n is not None]
        return in_turn[: max(_DONORS, 2 * len(largest))]

    def with_donors(self, donors: Iterable[Scene]) -> Self:
        """Settle on the best regions that most donors have, and take their surroundings."""
        scenes = [_at_working_size(scene) for scene in donors if scene.group is not None]
        if not can_swap(scene.group for scene in scenes):
            raise OneClassError(
                "A swap compares another class's surroundings with an image's own class's, so it "
                "cannot be made with one class only, or one image a class; give two classes at "
                "least two images each."
            )
        sources: tuple[Regions, ...] = get_args(Regions)
        for regions in sources[sources.index(self.regions) :]:
            swap = self.model_copy(update={"regions": regions})
            swap._donors = []
            swap._donors = [donor for scene in scenes if (donor := swap._donor(scene))]
            if swap._has_enough(len(scenes)):
                break
        return swap

    def arms(self, scene: Scene) -> Arms:
        scene = _at_working_size(scene)
        subject = inside_border() if self.regions == "border" else self.subject(scene)
        groups, part = _groups(scene), self._part(scene)
        own = [d for d in self._donors if d.group == scene.group and d.seed != scene.seed]
        others = [donor for donor in self._donors if not donor.groups & groups]
        if not own:
            raise UnsuitableImageError("No other image of its class can lend it surroundings.")
        if not others:
            raise UnsuitableImageError("No image of another class can lend it surroundings.")
        # One draw picks both, so that the trials that share a control also share a `source`.
        draw = int(scene.draws().integers(len(others)))
        donor = others[draw]
        grounds = own[draw % len(own)].surroundings, donor.surroundings
        host = pixels_of(scene.picture, scene.spec, part)
        blend = BORDER_BLEND if self.regions == "border" else OUTLINE_BLEND
        same, changed = (
            with_pixels(scene.picture, scene.spec, pixels, part[:2])
            for pixels in in_surroundings(host, subject, grounds, blend)
        )
        return Arms(same, changed, toward=donor.group, source=donor.name)

    def subject(self, scene: Scene) -> Mask:
        """Give the part of a picture that is kept, or raise `UnsuitableImageError`."""
        if self.regions == "border":
            left, top, right, bottom = _bordered(scene, grid := (_MASK_SIDE, _MASK_SIDE))
            cover, inside = Image.new("1", grid), Image.fromarray(inside_border())
            cover.paste(inside.resize((right - left, bottom - top)), (left, top))
            return np.asarray(cover.convert("L")) > 0
        if self.regions != "found":
            return _given_subject(scene, outlined=self.regions == "masks")
        found = self._found.get(scene.seed) or find_subject(_at_working_size(scene).picture.image)
        if len(self._found) < _MOST_REMEMBERED:
            self._found[scene.seed] = found
        if found.doubt:
            raise UnsuitableImageError(f"Its mask is doubtful, since {found.doubt}.")
        return found.mask

    def _part(self, scene: Scene) -> Edges:
        """Give the part of a picture that takes part."""
        size = scene.picture.image.size
        return _bordered(scene, size) if self.regions == "border" else (0, 0, *size)

    def _donor(self, scene: Scene) -> _Donor | None:
        assert scene.group is not None
        try:
            subject = self.subject(scene)
        except UnsuitableImageError:
            return None
        pixels = pixels_of(scene.picture, scene.spec, self._part(scene))
        if self.regions != "border":  # Every host covers the middle, so that needs no fill.
            pixels = without_subject(pixels, subject)
        return _Donor(scene.item.name, scene.seed, scene.group, _groups(scene), subject, pixels)

    def _has_enough(self, offered: int) -> bool:
        if len(self._donors) < _LEAST_COVERED * offered:
            return False
        return can_swap(donor.group for donor in self._donors)


def candidates(count: int, draws: np.random.Generator) -> list[int]:
    """Draw the positions of the images among which donors are looked for."""
    return [int(position) for position in draws.permutation(count)[:_MOST_CANDIDATES]]


def can_swap(groups: Iterable[int | None]) -> bool:
    """Tell whether images of these classes can give each other both a swap and its control."""
    return sum(count > 1 for count in Counter(groups).values()) > 1


def _groups(scene: Scene) -> frozenset[int]:
    return frozenset(
        scene.item.truths if scene.group is None else (scene.group, *scene.item.truths)
    )


def _at_working_size(scene: Scene) -> Scene:
    """Scale down a picture that has far more pixels than the model sees. Its frame is kept."""
    scale = min(1, _MOST_DETAIL / min(scene.frame.pixel))
    width, height = (max(1, round(scale * side)) for side in scene.frame.picture)
    return replace(scene, picture=resized(scene.picture, (width, height)))


def _bordered(scene: Scene, size: tuple[int, int]) -> Edges:
    """Find the part whose border is swapped, on a copy of the picture that has this size.

    It is the whole picture, unless the model's crop leaves out nearly all of that border.
    """
    width, height = scene.frame.picture

    def seen_on(grid: tuple[int, int]) -> Edges:
        return edges_of(scaled(scene.frame.seen, (grid[0] / width, grid[1] / height)), grid)

    inside = inside_border()
    left, top, right, bottom = seen_on((inside.shape[1], inside.shape[0]))
    border_share = 1 - inside[top:bottom, left:right].mean()
    return (0, 0, *size) if border_share >= _LEAST_BORDER_SEEN else seen_on(size)


def _given_subject(scene: Scene, *, outlined: bool) -> Mask:
    item, (width, height) = scene.item, scene.frame.picture
    if not (item.mask if outlined else item.boxes):
        raise UnsuitableImageError(f"It has no {'mask' if outlined else 'box'}.")
    grid = (_MASK_SIDE, _MASK_SIDE)
    if outlined and item.mask:
        cover = Image.fromarray(item.mask.pixels()).convert("L").resize(grid, Image.Resampling.BOX)
    else:
        cover = Image.new("L", grid)
        for box in item.boxes_on((width, height)):
            ImageDraw.Draw(cover).rectangle(scaled(box, (grid[0] / width, grid[1] / height)), 255)
    subject = np.asarray(cover) > 0
    if not 0 < subject.mean() <= _LARGEST_GIVEN:
        raise UnsuitableImageError("Its subject fills the picture, or none of it.")
    return subject
