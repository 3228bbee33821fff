"""Browsing an evaluation: its images, their thumbnails, its confusion table and its results."""

import threading
from collections.abc import Callable
from typing import Annotated, Any, Self

from fastapi import APIRouter, Path, Query, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, model_validator

from gradsight.app.analyses.discover.overview import Findings, findings
from gradsight.app.analyses.discover.record import RECORD
from gradsight.app.api.admission import Admitted, check_budget
from gradsight.app.api.options import BINARY
from gradsight.app.api.ownership import OwnJobs
from gradsight.app.api.results import result_file_of, stored_item
from gradsight.app.datasets import Item
from gradsight.app.datasets.input_values import data_url
from gradsight.app.errors import NotFoundError, UserError
from gradsight.app.gallery.conclusion import Conclusion, conclusion_of
from gradsight.app.gallery.confusion import ConfusionTable, confusion_table
from gradsight.app.gallery.index import opened_index
from gradsight.app.gallery.listing import MOST, GalleryListing, ListedImage, Selection
from gradsight.app.gallery.thumbnails import box_thumbnail, map_thumbnail, photo_thumbnail
from gradsight.app.imaging.budget import decoding
from gradsight.app.options.analyses import Question
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.explain.geometry import PixelBox
from gradsight.models.tasks.base import Task

router = APIRouter(prefix="/v1/evaluations/{evaluation_id}", tags=["Evaluations"])

_EDGE = r"-?[0-9]{1,9}(\.[0-9]{1,20})?"


class PagedSelection(Selection):
    offset: int = Field(0, ge=0, lt=MOST)
    limit: int = Field(60, ge=1, le=500)
    locate: int | None = Field(None, ge=0, lt=MOST, description="An image's position.")


class ImagePage(BaseModel):
    total: int = Field(description="Images that pass the filters, on all pages.")
    images: list[ListedImage]
    numbers: list[str] = Field(description="Which of `probability` and `value` any image has.")
    located: int | None = Field(
        description="The offset of the image `locate`, if that passes the filters."
    )


class ThumbnailOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: str | None = Field(
        None, description="Gives this method's map: one of the evaluation's, or else `auto`."
    )
    box: str | None = Field(
        None,
        pattern=f"^{_EDGE}(,{_EDGE}){{3}}$",
        description="Outlines left,top,right,bottom, in the upright image's pixels.",
    )
    crop: bool = Field(False, description="Gives only the square around `box`.")

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.method is not None and self.box) or (self.crop and not self.box):
            raise UserError("give either a method or a box, and crop only with a box")
        return self


class _Csv(Response):
    media_type = "text/csv"


@router.get("/images")
def list_images(
    evaluation_id: str, own: OwnJobs, asked: Annotated[PagedSelection, Query()]
) -> ImagePage:
    """A page of the images that have been measured, each with its classes and its rows."""
    with own.opened(evaluation_id) as folder, opened_index(folder) as index:
        listing = GalleryListing(index, asked)
        images = list(listing.images(asked.offset, asked.limit))
        located = None if asked.locate is None else listing.offset_of(asked.locate)
        return ImagePage(
            total=listing.count(), images=images, numbers=listing.numbers(), located=located
        )


@router.get("/images.csv", response_class=_Csv)
def list_images_as_csv(
    evaluation_id: str, own: OwnJobs, asked: Annotated[Selection, Query()]
) -> Response:
    """All of the images that pass the filters, for a spreadsheet."""
    with own.opened(evaluation_id) as folder, opened_index(folder) as index:
        return _Csv("".join(GalleryListing(index, asked).csv()))


@router.get("/images/{position}/inputs")
def image_inputs(
    evaluation_id: str, position: Annotated[int, Path(ge=0)], own: OwnJobs
) -> dict[str, Any]:
    """An image's further inputs, as the field `inputs` of `/v1/saliency` takes them."""
    with own.opened(evaluation_id) as folder:
        item = stored_item(folder, position, own.jobs.settings.allowed_urls)
        values = dict(item.inputs)
        for name, view in item.views.items():
            try:
                with view.open() as file:
                    values[name] = data_url(file.read())
            except OSError as error:
                raise NotFoundError(f"Its {name} cannot be fetched: {error.strerror}.") from None
        return values


@router.get("/confusion")
def count_by_class(evaluation_id: str, own: OwnJobs) -> ConfusionTable:
    """How many images of each true class got each prediction."""
    with own.opened(evaluation_id) as folder, opened_index(folder) as index:
        return confusion_table(index)


@router.get("/cues")
def list_cues(evaluation_id: str, own: OwnJobs) -> Findings:
    """A discovery's findings in short, once it has succeeded."""
    with own.opened(evaluation_id) as folder:
        result_file_of(folder, RECORD)
        return findings(folder)


@router.get("/conclusion")
def show_conclusion(evaluation_id: str, own: OwnJobs) -> Conclusion:
    """What an audit, a what-if, a comparison or a repair came to, once it has succeeded."""
    served = {each.identity.sha256: each.name for each in own.jobs.catalog}
    with own.opened(evaluation_id) as folder:
        return conclusion_of(folder, lambda name: result_file_of(folder, name).read_bytes(), served)


@router.get(
    "/images/{position}/thumbnail",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {"schema": BINARY}}}},
)
async def draw_thumbnail(
    evaluation_id: str,
    position: Annotated[int, Path(ge=0)],
    own: OwnJobs,
    admitted: Admitted,
    asked: Annotated[ThumbnailOptions, Query()],
) -> Response:
    """The upright image, 320 pixels long at most. A map that is not stored needs its model."""

    def draw(abandoned: threading.Event) -> bytes:
        with own.opened(evaluation_id) as folder:
            item = stored_item(folder, position, own.jobs.settings.allowed_urls)

            def explain(item: Item, question_for: Callable[[Task], Question]) -> Image.Image:
                served = own.jobs.served_model(folder)
                return _overlay(served, item, question_for(served.model.task_handler), abandoned)

            if asked.method is not None:
                return map_thumbnail(folder, item, position, asked.method, explain)
            with decoding(own.jobs.settings.max_decoding_bytes):
                if asked.box is None:
                    return photo_thumbnail(folder, item, position)
                box = PixelBox(*map(float, asked.box.split(",")))
                return box_thumbnail(folder, item, box, crop=asked.crop)

    # No browser or proxy may keep it, since the next to ask may hold another key.
    headers = {"Cache-Control": "no-store"}
    return Response(await admitted.run(draw), headers=headers, media_type="image/jpeg")


def _overlay(
    served: ServedModel, item: Item, question: Question, abandoned: threading.Event
) -> Image.Image:
    request = SaliencyRequest(served, question)
    request.inputs = ImageInputs.of_item(served, item)
    check_budget(request.passes, served.settings, "run the images as a batch of maps")
    return request.answer(item.source, abandoned).overlay
