"""A change to an upright picture, with its matched control."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.datasets import Item
from gradsight.app.imaging.decode import Picture
from gradsight.explain.geometry import Frame
from gradsight.models import InputSpec


class UnsuitableImageError(Exception):
    """The change cannot be made fairly to this image, which is left out. The message says why."""


@dataclass(frozen=True)
class Scene:
    """An image that is about to be changed."""

    item: Item
    picture: Picture
    spec: InputSpec
    frame: Frame  #: `frame.seen` is the part of the picture that the model is given.
    seed: int  #: From `content_seed`.
    #: Its true class. With no label it is the predicted one if the change has donors, else None.
    group: int | None = None
    draw: int = 0  #: Each number gives another of the ways in which a change can fall on it.

    def draws(self) -> np.random.Generator:
        return np.random.default_rng(self.seed + self.draw)


@dataclass(frozen=True)
class Arms:
    """Two versions of a picture that differ only in what is being tested."""

    control: Picture
    changed: Picture
    toward: int | None = None  #: As in `Observation`.
    source: str | None = None  #: As in `Observation`.


class Change(BaseModel):
    """A change. Its fields are all that it takes to apply it in any folder and on any model."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )

    kind: str  #: Each subclass makes this a `Literal` of its own.

    @property
    @abstractmethod
    def wording(self) -> Wording:
        """How sentences name it."""

    @property
    def least_share(self) -> float | None:
        """The value for `weigh`, if the usual least effect does not suit this change."""
        return None

    def check(self, spec: InputSpec) -> None:
        """Raise `UserError` if it cannot be made to any image of a model with this input."""

    @abstractmethod
    def arms(self, scene: Scene) -> Arms:
        """Make the change and its control, or raise `UnsuitableImageError`. Any thread may."""

    def varied_arms(self, scene: Scene) -> Arms:
        """Do as `arms` does, but stray from what was tested, so that training covers more."""
        return self.arms(scene)

    def either_arm(self, scene: Scene) -> Picture:
        """Draw a version in which what the change concerns says nothing about the class."""
        # This generator is apart from the scene's own, which decides how the change falls.
        first, second = np.random.default_rng([scene.seed, scene.draw]).integers(2, size=2)
        try:
            arms = self._mixed_arms(scene, is_varied=bool(first))
        except UnsuitableImageError:
            return scene.picture
        return arms.control if second else arms.changed

    def _mixed_arms(self, scene: Scene, *, is_varied: bool) -> Arms:
        return self.varied_arms(scene) if is_varied else self.arms(scene)

    def donors(self, items: Sequence[Item], seed: int) -> list[int]:
        """Choose the positions of a bounded number of images that lend something to the others."""
        return []

    def with_donors(self, donors: Iterable[Scene]) -> Self:
        """Give the change as it is once it has taken what it needs from its donors.

        They come one at a time, since each holds a picture at its full size.
        """
        return self

    def stored(self) -> dict[str, Any]:
        """Give the value of a finding's `change`."""
        return self.model_dump(mode="json")


def content_seed(seed: int, sha256: str) -> int:
    """Combine a run's seed with an image's digest, so that its name and place do not matter."""
    return (seed % 2**64) << 64 | int(sha256[:16], 16)
