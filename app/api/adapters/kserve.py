"""KServe's v1 protocol. Its GET routes are those of `/v1/models`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from pydantic_core import to_json

from gradsight.app.api.adapters.answers import (
    Attribution,
    InstanceResult,
    TopClasses,
    attribution_request,
    explained,
    predicted,
)
from gradsight.app.api.adapters.instances import INSTANCE_SCHEMA, Instance, read_instance, read_json
from gradsight.app.api.admission import Admitted, AdmittedRequest, check_budget
from gradsight.app.api.headers import sha256_header, warnings_header
from gradsight.app.api.multipart import body_chunks
from gradsight.app.api.problems import KServeError, error_responses
from gradsight.app.errors import USER_ERRORS, BusyError, TooLargeError, UserError
from gradsight.app.service.served import ServedModel

router = APIRouter(prefix="/v1/models", tags=["KServe"], responses=error_responses(KServeError))

_KEYS = ("instances", "inputs", "id", "signature_name")
_NO_OPTIONS = "a target goes in each instance, and /v1/saliency has the other options"
_SCHEMA = {
    "type": "object",
    "properties": {"instances": {"type": "array", "items": INSTANCE_SCHEMA}},
    "required": ["instances"],
}
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}


class PredictResponse(BaseModel):
    predictions: list[TopClasses]


class Explanations(PredictResponse):
    explanations: list[Attribution]


@router.post("/{name}:predict", response_model=PredictResponse, openapi_extra=_BODY)
async def kserve_predict(name: str, admitted: Admitted) -> Response:
    """Each instance's five likeliest classes."""
    served = admitted.catalog.get(name)
    answers = await _answers(admitted, served, predicted, passes=1)
    headers = _headers(served, answers)
    return JSONResponse({"predictions": [a.top for a in answers]}, headers=headers)


@router.post("/{name}:explain", response_model=Explanations, openapi_extra=_BODY)
async def kserve_explain(name: str, admitted: Admitted) -> Response:
    """Those, and each instance's signed integrated gradients (15 steps, zero baseline).

    `Gradsight-Target` has the explained classes' indices, comma-separated. One bad instance fails
    the request, and is named by its place from 0.
    """
    served = admitted.catalog.get(name)
    answers = await _answers(admitted, served, explained, attribution_request(served).passes)

    def pieces() -> Iterator[bytes]:
        """An attribution is 3 MB of text, so only one is spelled out at a time."""
        yield b'{"predictions":%s,"explanations":[' % to_json([a.top for a in answers])
        for position, answer in enumerate(answers):
            yield (b"," if position else b"") + answer.attribution_json()
        yield b"]}"

    headers = _headers(served, answers)
    headers["Gradsight-Target"] = ",".join(str(a.target) for a in answers)
    return StreamingResponse(pieces(), headers=headers, media_type="application/json")


async def _answers(
    admitted: AdmittedRequest,
    served: ServedModel,
    answer: Callable[[ServedModel, Instance, threading.Event], InstanceResult],
    passes: int,
) -> list[InstanceResult]:
    """The body is JSON whatever its Content-Type says, since many clients set none."""
    if admitted.request.query_params:
        raise UserError(f"This route takes no query; {_NO_OPTIONS}.")
    most = served.settings.max_image_bytes
    too_large = partial(
        TooLargeError,
        f"The body is larger than {most:,} bytes (GRADSIGHT_MAX_IMAGE_BYTES); split it.",
    )
    body = b"".join([chunk async for chunk in body_chunks(admitted.request, most, too_large)])

    def work(abandoned: threading.Event) -> list[InstanceResult]:
        instances = _instances(body, served)
        check_budget(passes * len(instances), served.settings, "send fewer instances")
        answers = []
        for position, instance in enumerate(instances):
            with _naming(position):
                answers.append(answer(served, instance, abandoned))
        return answers

    return await admitted.run(work)


def _instances(body: bytes, served: ServedModel) -> list[Instance]:
    spec, most = served.model.input, served.settings.max_robustness_images
    document = read_json(body, spec, most)
    given: Any = isinstance(document, dict) and document.get("instances", document.get("inputs"))
    if not isinstance(given, list):
        raise UserError('The body has no list of instances; send {"instances": [{"data": ...}]}.')
    if asked := [key for key, value in document.items() if key not in _KEYS and value != {}]:
        raise UserError(f"Unknown key {asked[0][:100]!r}; {_NO_OPTIONS}.")
    if len(given) > most:
        raise TooLargeError(
            f"There are more than {most} instances (GRADSIGHT_MAX_ROBUSTNESS_IMAGES); send fewer."
        )
    instances = []
    for position, one in enumerate(given):
        with _naming(position):
            instances.append(read_instance(one, spec))
    return instances


@contextmanager
def _naming(position: int) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise
    except USER_ERRORS as error:
        kind = type(error) if isinstance(error, UserError) else UserError
        raise kind(f"Instance {position}: {error}") from error


def _headers(served: ServedModel, answers: list[InstanceResult]) -> dict[str, str]:
    return sha256_header(served.model.sha256) | warnings_header(
        [f"Instance {n}: {w}" for n, a in enumerate(answers) for w in a.warnings]
    )
