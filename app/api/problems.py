"""Every error as an RFC 9457 problem document, or as KServe's or TorchServe's clients expect it."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from gradsight.app.api.routing import allowed_methods, own_path
from gradsight.app.errors import (
    USER_ERRORS,
    AbandonedError,
    BusyError,
    KeyTakenError,
    TooSlowError,
    UnauthorizedError,
)
from gradsight.models.stores import StoreError

MEDIA_TYPE = "application/problem+json"
_KSERVE = re.compile(r"/v1/models/.+:(predict|explain)", re.DOTALL)
_TORCHSERVE = re.compile(r"/(predictions|explanations)/.*", re.DOTALL)
_TORCHSERVE_TYPES = {
    400: "BadRequestException",
    401: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, and what to do.")


class KServeError(BaseModel):
    error: str


class TorchServeError(BaseModel):
    code: int
    type: str
    message: str


def error_responses(
    body: type[BaseModel], media_type: str = "application/json"
) -> dict[int | str, dict[str, Any]]:
    """The errors' part of a route's OpenAPI entry."""
    content = {media_type: {"schema": body.model_json_schema()}}
    return {
        "4XX": {"description": "The request cannot be used", "content": content},
        "5XX": {"description": "Busy, or a fault", "content": content},
    }


RESPONSES = error_responses(Problem, MEDIA_TYPE)


def problem(
    scope: Scope, status: int, detail: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    detail = detail.encode(errors="replace").decode()  # JSON can carry lone surrogates in.
    detail = detail if len(detail) <= 2000 else f"{detail[:1000]} ... {detail[-900:]}"
    code = 400 if status in (415, 422) else status  # The other two protocols have neither.
    if _KSERVE.fullmatch(own_path(scope)):
        return JSONResponse(KServeError(error=detail).model_dump(), code, headers)
    if _TORCHSERVE.fullmatch(own_path(scope)):
        kind = _TORCHSERVE_TYPES.get(code, HTTPStatus(code).phrase.replace(" ", ""))
        error = TorchServeError(code=code, type=kind, message=detail)
        return JSONResponse(error.model_dump(), code, headers)
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def refusal(scope: Scope, error: Exception) -> JSONResponse:
    """The answer to one of `USER_ERRORS`."""
    headers = {}
    if isinstance(error, BusyError):
        headers["Retry-After"] = str(error.retry_after)
    elif isinstance(error, UnauthorizedError):
        headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, TooSlowError):
        headers["Connection"] = "close"
    elif isinstance(error, KeyTakenError):
        headers["Location"] = f"{Request(scope).url.path}/{error.evaluation}"
    # Clients repeat a request that gets 502 or 503, which a store's wrong key does not deserve.
    status = 424 if isinstance(error, StoreError) else getattr(error, "status", 422)
    return problem(scope, status, str(error), headers)


def install(app: FastAPI) -> None:
    for kind in USER_ERRORS:
        app.add_exception_handler(kind, _user_error)
    for gone in (AbandonedError, ClientDisconnect):
        app.add_exception_handler(gone, _abandoned)
    app.exception_handler(HTTPException)(_routing_error)
    app.exception_handler(RequestValidationError)(_invalid)


async def _user_error(request: Request, error: Exception) -> JSONResponse:
    return refusal(request.scope, error)


async def _abandoned(request: Request, error: Exception) -> JSONResponse:
    return refusal(request.scope, BusyError("The work was stopped before it finished; try again."))


async def _routing_error(request: Request, error: HTTPException) -> JSONResponse:
    details = {
        404: "There is no such route; /docs lists them all.",
        405: f"This route does not take {request.method}; the Allow header says what it takes.",
    }
    detail = details.get(error.status_code, error.detail)
    headers = dict(error.headers or {})
    if error.status_code == 405 and (allowed := allowed_methods(request.scope)):
        headers["Allow"] = ", ".join(allowed)
    return problem(request.scope, error.status_code, detail, headers)


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    detail = " ".join(f"{e['loc'][-1]}: {e['msg']}." for e in error.errors())
    return problem(request.scope, 422, detail)
