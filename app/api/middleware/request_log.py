"""Around every request: its id, its line in the log, its metrics, and an answer to any fault."""

import asyncio
import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradsight.app.api.middleware.access import HEALTH_ROUTES
from gradsight.app.api.problems import problem, refusal
from gradsight.app.api.routing import own_path
from gradsight.app.errors import BusyError
from gradsight.app.hosts import as_address
from gradsight.app.logs import REQUEST_ID

log = logging.getLogger("gradsight.requests")

_USABLE_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
_CLIENT_LEFT = 499  # As in nginx. It is never sent.
_POLLED = (*HEALTH_ROUTES, "/metrics")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        token = REQUEST_ID.set(exchange.redacted(exchange.id))
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            if not exchange.answered:
                stopping = BusyError("The server stopped before the work finished; try again.")
                await refusal(scope, stopping)(scope, receive, exchange.send)
            raise
        except Exception as error:
            log.exception("The request failed")
            if exchange.answered:
                raise  # The server then breaks the connection, so that no answer looks whole.
            detail = (
                f"The server failed with {type(error).__name__}; its log has the details under the "
                f"request id {exchange.id}."
            )
            await problem(scope, 500, detail)(scope, receive, exchange.send)
        finally:
            exchange.report()
            REQUEST_ID.reset(token)


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._path, self._began = own_path(scope), time.perf_counter()
        self._status: int | None = None
        given = Headers(scope=scope).get("x-request-id", "")
        self.id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        self.answered = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._status = self._status or _CLIENT_LEFT
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.answered, self._status = True, self._status or message["status"]
            headers = MutableHeaders(scope=message)
            headers["X-Request-ID"], headers["X-Content-Type-Options"] = self.id, "nosniff"
        await self._send(message)

    def redacted(self, text: str) -> str:
        keys = self._scope["app"].state.keys
        return text if keys is None else keys.redact(text)

    def report(self) -> None:
        """The query and the headers stay out of the log, since they may hold a secret."""
        scope, seconds = self._scope, time.perf_counter() - self._began
        status, method = self._status or _CLIENT_LEFT, scope["method"]
        route = getattr(scope.get("route"), "path_format", None)
        scope["app"].state.metrics.count_request(method, route, status, seconds)
        client = (scope.get("client") or ("",))[0]  # A trusted proxy may have passed on any text.
        fields = {
            "method": self.redacted(method)[:20],
            "path": quote(self.redacted(self._path)[:300], "/:[]", errors="replace"),
            "status": status,
            "duration_ms": round(1000 * seconds, 1),
            "key": scope.get("caller") if scope["app"].state.keys else None,
            "client": self.redacted(client)[:64] if as_address(client) else None,
        }
        level = logging.DEBUG if self._path in _POLLED and status == 200 else logging.INFO
        line = "%(method)s %(path)s %(status)d in %(duration_ms).0f ms"
        log.log(level, line, fields, extra={"fields": fields})
