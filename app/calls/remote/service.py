"""Requests to a Gradsight server, which are repeated while it is busy or restarting."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

from gradsight.app.errors import ConflictError, NotFoundError, TooLargeError, UserError
from gradsight.app.hosts import is_loopback
from gradsight.app.runs import files

log = logging.getLogger("gradsight")

PATIENCE_SECONDS = 600.0
_USUAL_PAUSE, _SHORTEST_PAUSE = 2.0, 0.1


class UnreachableError(UserError):
    """The service gives no answer, or none to this key, so asking about other images is no use."""


_ERRORS = {
    401: UnreachableError,
    403: UnreachableError,
    404: NotFoundError,
    409: ConflictError,
    413: TooLargeError,
    424: UnreachableError,
}
_MAY_PASS = (429, 502, 503, 504)


class Service:
    """Answers stay plain JSON, since the service may be of a later release.

    A request is repeated for `patience` seconds at most.
    """

    def __init__(self, client: httpx2.Client, patience: float = PATIENCE_SECONDS) -> None:
        self._client, self._patience = client, patience
        self.url = str(client.base_url)
        self.is_local = is_loopback(client.base_url.host)
        self._reached = False

    def get(self, route: str) -> dict[str, Any]:
        return dict(self._patiently(partial(self._client.get, route)).json())

    def card(self, model: str | None) -> dict[str, Any]:
        """The name may be left out where the service has only one model."""
        if model is None:
            model, *others = served = self.get("v1/models")["models"]
            if others:
                raise UserError(
                    f"The server has several models; set the model to one of {', '.join(served)}."
                )
        return self.get(f"v1/models/{quote(model, safe='')}")

    def post(self, route: str, parts: Sequence[Any], key: str | None = None) -> httpx2.Response:
        """Send a form. With an idempotency `key`, the answer is about what the first try made."""
        headers = {"Idempotency-Key": key} if key else {}
        tries = 0

        def send() -> httpx2.Response:
            nonlocal tries
            tries += 1
            answer = self._client.post(route, files=parts, headers=headers)
            if not (key and tries > 1 and answer.status_code == 422):
                return answer
            # An earlier try may have arrived, and the model have been replaced since.
            if location := answer.headers.get("Location"):
                return self._client.get(f"{route}/{location.rpartition('/')[2]}")
            headers["Idempotency-Key"] = uuid.uuid4().hex  # A proxy may have dropped the header.
            return self._client.post(route, files=parts, headers=headers)

        return self._patiently(send)

    def download(self, route: str, to: Path) -> None:
        def fetch() -> httpx2.Response:
            with self._client.stream("GET", route) as answer:
                if answer.is_success:
                    files.write(to, answer.iter_bytes())
                else:
                    answer.read()
                return answer

        self._patiently(fetch)

    def delete(self, route: str) -> None:
        with suppress(NotFoundError):  # An earlier try may have arrived without its answer.
            self._patiently(partial(self._client.delete, route))

    def _patiently(self, send: Callable[[], httpx2.Response]) -> httpx2.Response:
        """An address that has never answered may be wrong, so only any other is waited for."""
        deadline = None
        while True:
            pause = _USUAL_PAUSE
            try:
                answer = send()
            except httpx2.TransportError as error:
                trouble = f"Cannot reach {self._client.base_url.host} ({error}); check the URL."
            else:
                if answer.is_success:
                    self._reached = True
                    return answer
                trouble = _detail(answer)
                if answer.status_code not in _MAY_PASS:
                    raise _ERRORS.get(answer.status_code, UserError)(trouble)
                self._reached = True
                pause = max(_SHORTEST_PAUSE, _retry_after(answer))
            is_first, now = deadline is None, time.monotonic()
            deadline = now + self._patience if deadline is None else deadline
            if not self._reached or now + pause > deadline:
                raise UnreachableError(trouble)
            if is_first:
                log.warning("%s Retrying for up to %g s.", trouble, self._patience)
            time.sleep(pause)


@contextmanager
def connect(
    url: str, key: str | None = None, patience: float = PATIENCE_SECONDS
) -> Iterator[Service]:
    """The key is `GRADSIGHT_API_KEY` unless given. It is no flag, since others can read those."""
    if not url.startswith(("http://", "https://")):
        raise UserError("The server must be a URL, such as http://localhost:8000.")
    secret = (os.environ.get("GRADSIGHT_API_KEY", "") if key is None else key).strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UserError("The API key holds characters that no key has; copy it again.")
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    timeout = httpx2.Timeout(3600, connect=10)  # An upload is answered only once it is unpacked.
    with httpx2.Client(base_url=url, headers=headers, timeout=timeout) as client:
        yield Service(client, patience)


def _retry_after(answer: httpx2.Response) -> float:
    """The header holds a number of seconds or a date (RFC 9110, section 10.2.3)."""
    text = answer.headers.get("Retry-After", "")
    try:
        return float(text) if text.isdecimal() else _timestamp(text) - time.time()
    except ValueError:
        return _USUAL_PAUSE


def _timestamp(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


def _detail(answer: httpx2.Response) -> str:
    try:
        detail = str(answer.json()["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"The server answered {answer.status_code}; check that the URL is Gradsight's."
    if answer.status_code == 401:
        return f"{detail} To send a key, set GRADSIGHT_API_KEY or give it to Client."
    return detail
