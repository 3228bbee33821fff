"""What a finished analysis may offer the gallery, beside its rows."""

from typing import NamedTuple

from gradsight.explain.geometry import PixelBox


class CuePlace(NamedTuple):
    """Where a cue lies on an image, and how clearly it is there."""

    position: int
    cue: str
    box: PixelBox
    strength: float
    favours: int | None  #: The class for which the model relies on it, if it does.


class StoredOverlay(NamedTuple):
    """The bytes of one of the run's files that hold an image's overlay."""

    position: int
    method: str
    file: str
    offset: int
    size: int


Exhibit = CuePlace | StoredOverlay
