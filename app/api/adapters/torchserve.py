"""TorchServe's inference API, as its image classifier handler answers it."""

import re
import threading
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from typing_extensions import TypedDict

from gradsight.app.api.adapters.answers import (
    Attribution,
    TopClasses,
    attribution_request,
    explained,
    predicted,
)
from gradsight.app.api.adapters.instances import INSTANCE_SCHEMA, Instance, read_instance, read_json
from gradsight.app.api.admission import Admitted, Models, check_budget
from gradsight.app.api.headers import sha256_header, warnings_header
from gradsight.app.api.options import BINARY, described
from gradsight.app.api.problems import TorchServeError, error_responses
from gradsight.app.api.uploads import receive_image
from gradsight.app.errors import NotFoundError, UserError
from gradsight.app.options.fields import option
from gradsight.app.service.served import ServedModel

router = APIRouter(tags=["TorchServe"], responses=error_responses(TorchServeError))
health = APIRouter(tags=["TorchServe"])

_FILES = {"data": BINARY, "body": {**BINARY, "description": "Another name for `data`."}}
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*["\[{]')  # No image format starts so.
_BASE64_START = re.compile(rb"[\w+/-]{60}")


class Ping(BaseModel):
    status: Literal["Healthy", "Unhealthy"]


class _Fields(TypedDict, total=False):
    target: Annotated[str | None, option(None, "The class to explain; the prediction by default.")]


def _body() -> dict[str, Any]:
    entry = described(_Fields, _FILES, "data")
    entry["requestBody"]["content"]["application/json"] = {"schema": INSTANCE_SCHEMA}
    return entry


@health.head("/ping", include_in_schema=False)
@health.get("/ping", response_model=Ping, responses={500: {"model": Ping}})
async def ping(catalog: Models) -> Response:
    """What /readyz says, with TorchServe's 500 in place of 503."""
    if catalog.fault():
        return JSONResponse({"status": "Unhealthy"}, 500)
    return JSONResponse({"status": "Healthy"})


@router.post("/predictions/{name}", response_model=TopClasses, openapi_extra=_body())
@router.put("/predictions/{name}", response_model=TopClasses, openapi_extra=_body())
async def torchserve_predict(name: str, admitted: Admitted) -> Response:
    """The five likeliest classes."""
    served = admitted.catalog.get(name)
    data, fields = await receive_image(admitted.request, _Fields, served.settings, _FILES)
    answer = await admitted.run(
        lambda gone: predicted(served, _instance(served, data, fields), gone)
    )
    headers = sha256_header(served.model.sha256) | warnings_header(answer.warnings)
    return JSONResponse(answer.top, headers=headers)


@router.post("/explanations/{name}", response_model=Attribution, openapi_extra=_body())
@router.put("/explanations/{name}", response_model=Attribution, openapi_extra=_body())
async def torchserve_explain(name: str, admitted: Admitted) -> Response:
    """Signed integrated gradients (15 steps, zero baseline) of the preprocessed image.

    `Gradsight-Target` has the explained class's index. Fifteen steps are often too few for the
    values to add up, and `Gradsight-Warnings` then says so.
    """
    served = admitted.catalog.get(name)
    check_budget(attribution_request(served).passes, served.settings, "use /v1/saliency")
    data, fields = await receive_image(admitted.request, _Fields, served.settings, _FILES)

    def work(abandoned: threading.Event) -> Response:
        answer = explained(served, _instance(served, data, fields), abandoned)
        headers = {"Gradsight-Target": str(answer.target), **warnings_header(answer.warnings)}
        headers |= sha256_header(served.model.sha256)
        return Response(answer.attribution_json(), headers=headers, media_type="application/json")

    return await admitted.run(work)


@router.api_route("/predictions/{name}/{version}", methods=["POST", "PUT"], include_in_schema=False)
@router.api_route(
    "/explanations/{name}/{version}", methods=["POST", "PUT"], include_in_schema=False
)
async def torchserve_version(name: str, version: str) -> None:
    raise NotFoundError("Models have no versions here; end the path with the model's name.")


def _instance(served: ServedModel, data: bytes, fields: _Fields) -> Instance:
    spec = served.model.input
    if _JSON_START.match(data):
        instance = read_instance(read_json(data, spec, 1), spec)
    elif _BASE64_START.match(data) and data.isascii():
        instance = read_instance(data.decode(), spec)
    else:
        instance = Instance(data)
    if fields["target"] is None:
        return instance
    if instance.target is not None:
        raise UserError("The target is given twice; give it in the JSON or as a field.")
    return Instance(instance.image, fields["target"])
