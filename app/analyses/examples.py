"""A few images of a finished run, each in several versions, which the page shows side by side."""

from collections.abc import Iterable
from typing import Self

from PIL import Image
from pydantic import BaseModel, Field, TypeAdapter

from gradsight.app.analyses.pages import data_url
from gradsight.app.runs.folder import RunFolder

EXAMPLES = "examples.json"  #: The last stage writes it. It is not among the files that users get.


class CaptionedPicture(BaseModel):
    caption: str
    answer: str | None = Field(description="The model's, or the true class under a photo.")
    url: str = Field(description="A data: URL.")

    @classmethod
    def of(cls, caption: str, picture: Image.Image, answer: str | None = None) -> Self:
        return cls(caption=caption, answer=answer, url=data_url(picture))


class ImageVersions(BaseModel):
    name: str
    pictures: list[CaptionedPicture]
    finding: str | None = Field(default=None, description="Whose change the pictures show.")


_LIST = TypeAdapter(list[ImageVersions])


def examples_file(examples: Iterable[ImageVersions]) -> dict[str, bytes]:
    return {EXAMPLES: _LIST.dump_json(list(examples))}


def stored_examples(folder: RunFolder) -> list[ImageVersions]:
    """Read a run's examples. One that had nothing to show has no such file."""
    if not any(EXAMPLES in stage.sizes for stage in folder.finished_stages()):
        return []
    return _LIST.validate_json(folder.file(EXAMPLES).read_bytes())
