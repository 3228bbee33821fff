"""The routes for one image: `/v1/predict`, `/v1/saliency` and `/v1/preview`."""

import base64
import io
import json
import threading
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from gradsight.app.api.admission import Admitted, check_budget
from gradsight.app.api.headers import sha256_header, warnings_header
from gradsight.app.api.options import BINARY, ModelOption, described
from gradsight.app.api.streams import JSON_LINES, streamed
from gradsight.app.api.uploads import IMAGE, receive_image
from gradsight.app.errors import UserError, image_too_large
from gradsight.app.imaging.draw import aligned_npy, npy_bytes, npy_pieces
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.geotiff import georeference_in
from gradsight.app.imaging.png import png_bytes
from gradsight.app.imaging.sources import SingleUseSource
from gradsight.app.imaging.volumes.aligning import aligned_slabs
from gradsight.app.imaging.volumes.sheets import Slices
from gradsight.app.options.analyses import MOST_MASK_BYTES, EraseOptions, PredictOptions, Question
from gradsight.app.options.fields import File, option
from gradsight.app.service.answers import Prediction, Saliency
from gradsight.app.service.band_effects import BandEffect
from gradsight.app.service.erasing import BRIGHTEST_SHARE, RandomPart
from gradsight.app.service.pacing import Advance, Pacing
from gradsight.app.service.predictions import predict
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.app.service.tiles.maps import TiledRequest
from gradsight.explain.geometry import Region, VolumeRegion
from gradsight.explain.methods.base import Sign
from gradsight.models.inputs.voxel_grid import VoxelGrid
from gradsight.models.parts import TaskName

router = APIRouter(prefix="/v1", tags=["One image"])
Format = Literal[
    "json",
    "png",
    "heatmap",
    "npy",
    "npy_aligned",
    "npy_channels",
    "npz",
    "brightest",
    "geotiff",
    "nifti",
    "slices",
    "pyramid",
]
_Form = TypeVar("_Form", bound=ModelOption)
SHA256 = "Of the model's weights."
_PREDICTIONS = (
    "The five likeliest classes, a regression's outputs, a segmentation's classes by area, or the "
    "detections, best first."
)


class _PredictForm(PredictOptions, ModelOption, total=False):
    pass


class _PreviewForm(EraseOptions, ModelOption, total=False):
    pass


class _SaliencyForm(Question, ModelOption, total=False):
    format: Annotated[
        Format,
        option(
            "json",
            "png: the overlay, with a long side of at most 1,024. heatmap: the map alone, as a "
            "gray PNG of that size, in which zero is black, or 128 if it is signed. npy: the raw "
            "(H, W) map on the model's grid. npy_aligned: the raw map at the upright upload's "
            "size, NaN where the model did not look. npy_channels: the signed (C, H, W) "
            "attribution. npz: a NumPy archive of `answer` (the JSON), `map`, the gray `photo`, "
            "and any `channels` and `asked` (the outlined pixels). "
            "brightest: the boxes where the map is highest, as `erase` takes them. geotiff: for a "
            "GeoTIFF, the values of npy_aligned as a GeoTIFF in the same place. nifti: for a scan, "
            "those values as a .nii.gz file that lies on it. slices: for a volume or a clip, the "
            "JSON answer with pictures of all its slices. pyramid: with `tiles`, lines of JSON "
            "with the progress, the answer, and the image and its map in pieces at every scale.",
        ),
    ]
    axis: Annotated[
        int | None,
        option(
            None, "For format=slices: the file's axis to step along. By default, the axial one."
        ),
        Field(ge=0, le=2),
    ]
    share: Annotated[
        float,
        option(BRIGHTEST_SHARE, "For format=brightest: how much of what the model sees to give."),
        Field(gt=0, le=1),
    ]
    without: Annotated[
        Any,
        File(MOST_MASK_BYTES),
        option(None, "For format=brightest: a part to leave out, written as `erase` is."),
    ]


class PredictAnswer(BaseModel):
    model: str
    sha256: str = Field(description=SHA256)
    task: TaskName
    predictions: list[Prediction] = Field(description=_PREDICTIONS)
    vector: list[float | None] | None = Field(
        None, description="An embedding's.", exclude_if=lambda vector: vector is None
    )
    space: str | None = Field(
        None,
        description="A digest of an embedding's preprocessing, which a `reference` has to share.",
        exclude_if=lambda space: space is None,
    )
    mask_png: str | None = Field(
        None,
        description="A segmentation's, in base64: each pixel's class at the upright upload's size, "
        "and 255 where there is none (65535 with over 255 classes).",
        exclude_if=lambda mask: mask is None,
    )
    mask_npz: str | None = Field(
        None,
        description="The same for a volume, on its file's own voxels: a NumPy archive with `mask`.",
        exclude_if=lambda mask: mask is None,
    )
    default_target: int | None = Field(
        None,
        description="A segmenter's: the class of a map with the same `box` and no `target`.",
        exclude_if=lambda target: target is None,
    )
    control: RandomPart | None = Field(None, exclude_if=lambda control: control is None)
    matches: list[int | None] | None = Field(
        None,
        description="For each detection, the place in `match` of the same object, or null.",
        exclude_if=lambda matches: matches is None,
    )
    warnings: list[str]


class Size(BaseModel):
    width: int
    height: int


class SaliencyAnswer(BaseModel):
    model: str
    sha256: str = Field(description=SHA256)
    task: TaskName
    method: str = Field(description="For `auto`, the method that it picked.")
    params: dict[str, Any]
    seed: int
    sign: Sign
    legend: str = Field(description="How to read the overlay's colours.")
    predictions: list[Prediction] = Field(description=_PREDICTIONS)
    target: Prediction = Field(description="With `weights`, the class of the largest weight.")
    versus: Prediction | None
    image: Size
    region: VolumeRegion | Region = Field(
        description="What the model saw, in the upright upload's pixels."
    )
    details: dict[str, Any] = Field(description="What the method reports, such as its layer.")
    warnings: list[str]
    bands: list[BandEffect] | None = Field(
        None, description="How much each mattered.", exclude_if=lambda bands: bands is None
    )
    georeferenced: bool = Field(
        False, description="Whether format=geotiff applies.", exclude_if=lambda given: not given
    )
    has_nifti: bool = Field(
        False, description="Whether format=nifti applies.", exclude_if=lambda given: not given
    )
    volume: VoxelGrid | None = Field(
        None,
        description="A scan's or a clip's voxels. `image` and `region` are of that volume, once "
        "its `axes` are put in order and `flipped` as the model takes them.",
        exclude_if=lambda volume: volume is None,
    )
    slices: Slices | None = Field(None, exclude_if=lambda slices: slices is None)
    overlay_png: str = Field(description="Base64.")
    inputs: dict[str, Any] | None = Field(
        None,
        description="Each further input's signed attribution, in the shape of its value. One of "
        "over 4,096 numbers is their sum, and format=npz has it whole.",
        exclude_if=lambda inputs: inputs is None,
    )
    input_values: dict[str, Any] | None = Field(
        None, description="The values that they had.", exclude_if=lambda values: values is None
    )


async def _received(admitted: Admitted, form: type[_Form]) -> tuple[bytes, _Form, ServedModel]:
    """Take an upload within the largest limit of any model, and then check its own model's."""
    image, options = await receive_image(
        admitted.request, form, admitted.catalog.upload_settings, on_tiles=admitted.count_as_tiled
    )
    served = admitted.catalog.get(options["model"])
    if len(image) > served.settings.max_image_bytes and not options.get("tiles"):
        raise image_too_large(served.settings.max_image_bytes)
    return image, options, served


@router.post("/predict", openapi_extra=described(_PredictForm, IMAGE, "image"))
async def predict_classes(admitted: Admitted) -> PredictAnswer:
    """What the model says of the image."""
    image, options, served = await _received(admitted, _PredictForm)

    def answer(abandoned: threading.Event) -> PredictAnswer:
        predictions = predict(served, image, options, abandoned)
        return PredictAnswer.model_validate(predictions.to_dict())

    return await admitted.run(answer)


@router.post(
    "/saliency",
    response_model=SaliencyAnswer,
    responses={
        200: {
            "content": {
                kind: {"schema": BINARY}
                for kind in (
                    "image/png",
                    "image/tiff",
                    "application/gzip",
                    JSON_LINES,
                    "application/octet-stream",
                )
            }
        }
    },
    openapi_extra=described(_SaliencyForm, IMAGE, "image"),
)
async def explain_image(admitted: Admitted) -> Response:
    """A saliency map.

    Formats other than json have the headers `Gradsight-Sha256`, `Gradsight-Prediction` and
    `Gradsight-Target` (indices), `Gradsight-Probability`, `Gradsight-Value`, `Gradsight-Region`
    and `Gradsight-Box` (JSON), `Gradsight-Sign`, `Gradsight-Method`, `Gradsight-Layer` and
    `Gradsight-Warnings` (a JSON list).
    """
    settings = admitted.catalog.settings
    image, options, served = await _received(admitted, _SaliencyForm)
    # No other format shows them.
    options["skip_bands"] |= options["format"] not in ("json", "npz", "pyramid")
    if options["tiles"]:
        with io.BytesIO(image) as upload:
            image = b""  # It may take a gigabyte, and the work goes on long after it is decoded.
            return await _explain_in_tiles(admitted, served, upload, options)
    if options["format"] == "pyramid":
        raise UserError("format=pyramid is for a map in tiles; add tiles=true, or use format=json.")

    def answer(abandoned: threading.Event) -> Response:
        asked = SaliencyRequest(served, options)
        check_budget(
            asked.passes + asked.band_passes,
            settings,
            "lower the method's parameters, or use gradsight explain",
        )
        if options["format"] == "npy_channels" and not asked.explainer.per_channel:
            raise UserError(
                f"{options['method']} gives no values for each channel here; add "
                "method=gradient, or use format=npy."
            )
        return _response(asked.answer(image, abandoned), options)

    return await admitted.run(answer)


async def _explain_in_tiles(
    admitted: Admitted, served: ServedModel, upload: io.BytesIO, options: _SaliencyForm
) -> Response:
    admitted.count_as_tiled()
    if options["format"] in ("npy_channels", "nifti", "slices"):
        raise UserError(f"A map in tiles has no format {options['format']}; use format=npy.")
    if options["format"] == "geotiff" and not georeference_in(upload.getvalue()):
        raise UserError("The image is no GeoTIFF, so its map has no place; use format=npy.")

    image = SingleUseSource(upload)

    def request() -> TiledRequest:
        tiled = TiledRequest(served, options)
        tiled.limit = min(
            tiled.limit,
            (10 * served.settings.max_passes, "ten times GRADSIGHT_MAX_PASSES, for one request"),
        )
        return tiled

    def answer(abandoned: threading.Event) -> Response:
        return _response(request().answer(image, Pacing.of_request(served, abandoned)), options)

    def lines(abandoned: threading.Event, advance: Advance) -> Iterator[dict[str, Any]]:
        result, pieces = request().with_pieces(image, Pacing.of_request(served, abandoned, advance))
        first = {"answer": _document(result, options).model_dump(mode="json")}
        return chain([first], ({"piece": piece.to_dict()} for piece in pieces))

    if options["format"] == "pyramid":
        return await streamed(admitted, lines)
    return await admitted.run(answer)


def _document(result: Saliency, options: _SaliencyForm) -> SaliencyAnswer:
    return SaliencyAnswer(
        **result.about(),
        georeferenced=bool(result.georeference),
        has_nifti=result.has_nifti,
        slices=result.slices(options["axis"]) if options["format"] == "slices" else None,
        overlay_png=base64.b64encode(png_bytes(result.overlay)).decode(),
    )


def _response(result: Saliency, options: _SaliencyForm) -> Response:
    form = options["format"]
    if form in ("json", "slices"):
        document = _document(result, options)
        return Response(document.model_dump_json(), media_type="application/json")
    headers = _headers(result)
    if form == "brightest":
        return JSONResponse(result.brightest(options["share"], options["without"]), headers=headers)
    if form in ("png", "heatmap"):
        picture = result.overlay if form == "png" else result.heatmap
        return Response(png_bytes(picture), headers=headers, media_type="image/png")
    if form == "geotiff":
        return Response(result.to_geotiff(), headers=headers, media_type="image/tiff")
    binary = "application/octet-stream"
    if form == "nifti":
        pieces = result.nifti_pieces()
        return StreamingResponse(pieces, headers=headers, media_type="application/gzip")
    if form == "npy_aligned" or (form == "npy" and options["tiles"]):
        if grid := result.volume:
            pieces = npy_pieces(aligned_slabs(result.map, result.region, grid), grid.shape)
        else:
            pieces = aligned_npy(result.map, result.region, result.size)
        return StreamingResponse(pieces, headers=headers, media_type=binary)
    if form == "npz":
        return Response(result.to_npz(), headers=headers, media_type=binary)
    values = result.map if form == "npy" or result.channels is None else result.channels
    return Response(npy_bytes(values), headers=headers, media_type=binary)


def _headers(result: Saliency) -> dict[str, str]:
    headers = sha256_header(result.sha256) | {
        "Gradsight-Target": str(result.target.index),
        "Gradsight-Region": json.dumps(asdict(result.region)),
        "Gradsight-Sign": result.sign,
        "Gradsight-Method": quote(result.method),
    }
    prediction = next(iter(result.predictions), None)
    # Where the model gives NaN, there is no prediction.
    if prediction and prediction.probability is not None:
        headers["Gradsight-Prediction"] = str(prediction.index)
        headers["Gradsight-Probability"] = str(prediction.probability)
    if result.target.value is not None:
        headers["Gradsight-Value"] = str(result.target.value)
    if result.target.box is not None:
        headers["Gradsight-Box"] = json.dumps(result.target.box)
    if layer := result.details.get("layer"):
        headers["Gradsight-Layer"] = quote(str(layer))
    return headers | warnings_header(result.warnings)


@router.post(
    "/preview",
    response_class=Response,
    responses={200: {"content": {"image/png": {"schema": BINARY}}}},
    openapi_extra=described(_PreviewForm, IMAGE, "image"),
)
async def preview_image(admitted: Admitted) -> Response:
    """The upright sRGB picture as the model's decoder reads it, at the size of its overlays.

    A volume gives its middle slice.

    The header `Gradsight-Image` has the upright upload's own `width` and `height`, and
    `Gradsight-Region` the part of it that the model sees, both as JSON.
    """
    image, options, served = await _received(admitted, _PreviewForm)

    def answer(_: threading.Event) -> Response:
        picture, prepared = served.reader.preview(
            image, Erasure.of(options["erase"], options["fill"])
        )
        (width, height), region = prepared.size, prepared.region
        headers = sha256_header(served.model.sha256)
        headers["Gradsight-Image"] = json.dumps({"width": width, "height": height})
        headers["Gradsight-Region"] = json.dumps(asdict(region))
        return Response(png_bytes(picture, is_map=False), headers=headers, media_type="image/png")

    return await admitted.run(answer)
