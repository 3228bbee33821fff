"""Every error as an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gradsight.app.errors import USER_ERRORS, AbandonedError, BusyError

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, and the cure.")


RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": description,
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    for statuses, description in [
        ("4XX", "The request cannot be used"),
        ("5XX", "Busy, or a fault"),
    ]
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    detail = detail.encode(errors="replace").decode()  # JSON can carry lone surrogates in.
    detail = detail if len(detail) <= 2000 else f"{detail[:1000]} ... {detail[-900:]}"
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    for kind in USER_ERRORS:
        app.add_exception_handler(kind, _user_error)
    for gone in (AbandonedError, ClientDisconnect):
        app.add_exception_handler(gone, _abandoned)
    app.exception_handler(HTTPException)(_routing_error)
    app.exception_handler(RequestValidationError)(_invalid)
    app.add_exception_handler(Exception, _fault)


async def _user_error(request: Request, error: Exception) -> JSONResponse:
    headers = {"Retry-After": str(error.retry_after)} if isinstance(error, BusyError) else None
    return problem(getattr(error, "status", 422), str(error), headers)


async def _abandoned(request: Request, error: Exception) -> JSONResponse:
    return problem(503, "The work was stopped before it finished; try again.", {"Retry-After": "2"})


async def _routing_error(request: Request, error: HTTPException) -> JSONResponse:
    details = {
        404: "There is no such route; /docs lists them all.",
        405: f"This route does not take {request.method}; the Allow header says what it takes.",
    }
    return problem(error.status_code, details.get(error.status_code, error.detail), error.headers)


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    return problem(422, " ".join(f"{e['loc'][-1]}: {e['msg']}." for e in error.errors()))


async def _fault(request: Request, error: Exception) -> JSONResponse:
    return problem(500, f"The server failed with {type(error).__name__}; its log has the details.")
