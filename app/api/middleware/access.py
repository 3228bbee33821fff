"""Who may call: the holder of a key or, on a server with none, whoever is not a foreign web page.

A browser sends a key only when our own page adds it. With no key, any site that the user visits
could post here (its Origin gives it away), or point its own name at this machine (its Host does).
Any account of the machine can reach loopback too, so evaluations are kept to the server's own.
"""

import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated
from urllib.parse import urlsplit

from anyio import to_thread
from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gradsight.app.api.accounts import is_own_connection
from gradsight.app.api.own_key import own_key
from gradsight.app.api.problems import refusal
from gradsight.app.api.routing import own_path
from gradsight.app.errors import ForbiddenError, UnauthorizedError, UserError
from gradsight.app.hosts import as_address, is_loopback
from gradsight.app.keys import DEFAULT_NAME, Keys
from gradsight.app.settings import Settings

HEALTH_ROUTES = ("/healthz", "/readyz", "/ping")
_PAGES = ("/", "/docs", "/openapi.json")  # Like their static files, they hold nobody's data.
_EVALUATIONS = "/v1/evaluations"


class Access:
    """Middleware, so that a new route is closed until it is named here."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._names = {settings.host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (path := own_path(scope)) not in HEALTH_ROUTES:
            try:
                if (keys := scope["app"].state.keys) is None:
                    self._refuse_the_foreign(scope)
                    if path.startswith(_EVALUATIONS) and not self._settings.no_auth:
                        await to_thread.run_sync(self._refuse_other_accounts, scope)
                    scope["caller"] = DEFAULT_NAME
                elif not (path in _PAGES or path.startswith("/static/")):
                    scope["caller"] = _key_holder(keys, Headers(scope=scope))
            except (UnauthorizedError, ForbiddenError) as error:
                app = refusal(scope, error)
        await app(scope, receive, send)

    def _refuse_the_foreign(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        reached = (scope.get("server") or ("localhost",))[0]
        if as_address(reached) and not is_loopback(reached) and not self._settings.no_auth:
            # Another ASGI server has bound the port, and our own `host` says nothing of that.
            raise ForbiddenError(
                "This server has no API key, so it answers only on loopback; start it with "
                "GRADSIGHT_API_KEYS, or with GRADSIGHT_NO_AUTH=true."
            )
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._is_ours(_name_in(f"//{host}"), reached):
            raise ForbiddenError(
                f"This server has no API key, so it does not answer as {host[:100]!r}; add that "
                "name to GRADSIGHT_ALLOWED_HOSTS, or set GRADSIGHT_API_KEYS."
            )
        if origin is not None and not self._is_own_page(origin.lower(), (host or "").lower()):
            raise ForbiddenError(
                f"This server has no API key, so it does not answer pages from {origin[:100]!r}; "
                "use its own page, or add a proxy's name to GRADSIGHT_ALLOWED_HOSTS."
            )

    def _refuse_other_accounts(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # With this header the client's address is whatever the sender wrote, and proves nothing.
        if (client := scope.get("client")) and "x-forwarded-for" not in headers:
            is_in_process = as_address(client[0]) is None  # As Starlette's TestClient is.
            if is_in_process or is_own_connection(client, scope["server"]):
                return
        with suppress(UserError):  # A key that cannot be read lets nobody in.
            if own_key(self._settings).name_of(_bearer_token(headers)):
                return
        raise UnauthorizedError(
            "Evaluations are private to the account that runs this server, and this request is "
            "not known to come from it. Open the link that the server printed, or send the secret "
            "in its data folder's api-key as Authorization: Bearer SECRET."
        )

    def _is_ours(self, name: str, reached: str) -> bool:
        """An address is safe, since nobody can point it elsewhere; ports get forwarded to us."""
        return (
            is_loopback(name)
            or name == reached
            or name in self._names
            or (self._settings.no_auth and as_address(name) is not None)
            or any(fnmatchcase(name, allowed) for allowed in self._settings.allowed_hosts)
        )

    def _is_own_page(self, origin: str, host: str) -> bool:
        """A proxy may rewrite the Host, and then the page's Origin is the proxy's name."""
        same = origin in (f"http://{host}", f"https://{host}")
        return same or _name_in(origin) in set(self._settings.allowed_hosts) - {"*"}


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _key_holder(keys: Keys, headers: Headers) -> str:
    if not (token := _bearer_token(headers)):
        raise UnauthorizedError("This server needs an API key; send Authorization: Bearer SECRET.")
    if (name := keys.name_of(token)) is None:
        raise UnauthorizedError(
            "The API key is unknown; send the part of name:secret after the colon."
        )
    return name


def _name_in(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return ""


async def _caller(request: Request) -> str:
    name: str = request.scope["caller"]
    return name


Caller = Annotated[str, Depends(_caller)]
"""The name of the request's key."""
