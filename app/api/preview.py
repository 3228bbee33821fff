"""`/v1/preview`."""

from fastapi import APIRouter, Response

from gradsight.app.api.admission import Admitted
from gradsight.app.api.options import BINARY, Options, described
from gradsight.app.api.uploads import IMAGE, receive_image
from gradsight.app.imaging.draw import png_bytes

router = APIRouter(prefix="/v1", tags=["One image"])


@router.post(
    "/preview",
    response_class=Response,
    responses={200: {"content": {"image/png": {"schema": BINARY}}}},
    openapi_extra=described(Options, IMAGE, "image"),
)
async def preview_image(visit: Admitted) -> Response:
    """The upright sRGB picture as the model's decoder reads it, at the size of its overlays."""
    image, options = await receive_image(visit.request, Options, visit.catalog.settings)
    served = visit.catalog.get(options.model)
    picture = await visit.run(lambda _: png_bytes(served.preview(image)))
    return Response(picture, media_type="image/png")
