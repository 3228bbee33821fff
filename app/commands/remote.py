"""The client behind `gradsight evaluate --server`."""

import json
import os
import tarfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from pydantic import BaseModel, ValidationError

from gradsight.app.commands import shared
from gradsight.app.datasets import Item, read_folder
from gradsight.app.errors import NotFoundError, UserError
from gradsight.app.jobs import files
from gradsight.app.service.identity import digest

_BLOCK = 2**20
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 600


class Receipt(BaseModel):
    """What a second run needs to find the first one's evaluation."""

    request: str
    key: str
    id: str | None = None


@dataclass(frozen=True)
class Upload:
    """A multipart body that is read from disk as it is sent. A folder goes as a tar archive."""

    source: Path
    items: Sequence[Item]
    fields: Mapping[str, bytes]

    @classmethod
    def of(cls, source: Path, fields: Mapping[str, bytes]) -> "Upload":
        return cls(source, [] if source.is_file() else read_folder(source), fields)

    def signature(self) -> str:
        paths = [item.path for item in self.items if not item.error] or [self.source]
        stamps = [(str(p.absolute()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
        return digest([stamps, {name: value.hex() for name, value in self.fields.items()}])

    def body(self, boundary: str) -> Iterator[bytes]:
        opening = f'--{boundary}\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
        for name, value in self.fields.items():
            yield (opening % name).encode() + value + b"\r\n"
        yield (opening % "archive").encode()
        yield from _tar(self.items) if self.items else _blocks(self.source)
        yield f"\r\n--{boundary}--\r\n".encode()


class Remote:
    """Statuses stay plain JSON, since the service may be of a later release."""

    def __init__(self, client: httpx2.Client, out: Path) -> None:
        self._client, self._receipt = client, out / ".submitted.json"
        self._reached = False

    def submit(self, upload: Upload) -> str:
        """The evaluation's id. After an interruption that is the same one, with no new upload."""
        request = digest([str(self._client.base_url), upload.signature()])
        receipt = Receipt(request=request, key=uuid.uuid4().hex)
        with suppress(FileNotFoundError, ValidationError, NotFoundError):
            earlier = Receipt.model_validate_json(self._receipt.read_bytes())
            if earlier.request == request:
                receipt = earlier
                if earlier.id and self._status(earlier.id):
                    return earlier.id
        files.write(self._receipt, [receipt.model_dump_json()])
        self._patiently(lambda: self._client.get("v1/evaluations", params={"limit": 1}))
        boundary = uuid.uuid4().hex
        headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Idempotency-Key": receipt.key,
        }
        answer = self._patiently(
            lambda: self._client.post(
                "v1/evaluations", content=upload.body(boundary), headers=headers
            )
        )
        receipt.id = evaluation = str(answer.json()["id"])
        files.write(self._receipt, [receipt.model_dump_json()])
        return evaluation

    def follow(self, evaluation: str) -> Iterator[dict[str, Any]]:
        """Its status, again and again, up to the last."""
        while (status := self._status(evaluation))["status"] in ("queued", "running"):
            yield status
            time.sleep(_POLL_SECONDS)
        yield status

    def download(self, evaluation: str, name: str, to: Path) -> None:
        def fetch() -> httpx2.Response:
            with self._client.stream("GET", f"v1/evaluations/{evaluation}/{name}") as answer:
                if answer.is_success:
                    files.write(to, answer.iter_text())
                else:
                    answer.read()
                return answer

        self._patiently(fetch)

    def forget(self) -> None:
        self._receipt.unlink(missing_ok=True)

    def _status(self, evaluation: str) -> dict[str, Any]:
        answer = self._patiently(partial(self._client.get, f"v1/evaluations/{evaluation}"))
        return dict(answer.json())

    def _patiently(self, send: Callable[[], httpx2.Response]) -> httpx2.Response:
        """A service that has answered once is waited for while it restarts."""
        deadline = None
        while True:
            try:
                answer = send()
            except httpx2.TransportError as error:
                trouble = f"Cannot reach {self._client.base_url.host} ({error}); check --server."
            else:
                if answer.is_success:
                    self._reached = True
                    return answer
                trouble = _detail(answer)
                if answer.status_code not in (429, 502, 503, 504):
                    raise (NotFoundError if answer.status_code == 404 else UserError)(trouble)
            if not self._reached or (deadline and time.monotonic() > deadline):
                raise UserError(trouble)
            if deadline is None:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                shared.warn([trouble], "retrying")
            time.sleep(2)


@contextmanager
def connect(server: str, out: Path) -> Iterator[Remote]:
    if not server.startswith(("http://", "https://")):
        raise UserError("--server must be a URL, such as http://localhost:8000.")
    timeout = httpx2.Timeout(3600, connect=10)  # An upload is answered only once it is unpacked.
    with httpx2.Client(base_url=server, headers=_authorization(), timeout=timeout) as client:
        yield Remote(client, out)


def _authorization() -> dict[str, str]:
    """The secret is no flag, since other users of the machine can read a command line."""
    secret = os.environ.get("GRADSIGHT_API_KEY", "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UserError("GRADSIGHT_API_KEY holds characters that no key has; copy it again.")
    return {"Authorization": f"Bearer {secret}"} if secret else {}


def as_field(value: Any) -> bytes:
    if isinstance(value, list):
        return ",".join(value).encode()
    return (json.dumps(value) if isinstance(value, dict) else str(value)).encode()


def _detail(answer: httpx2.Response) -> str:
    if answer.status_code == 401:
        return "The server needs an API key that it knows; set GRADSIGHT_API_KEY to your secret."
    try:
        return str(answer.json()["detail"])
    except (ValueError, KeyError, TypeError):
        return f"The server answered {answer.status_code}; check that --server is Gradsight's URL."


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _BLOCK), b"")


def _tar(items: Sequence[Item]) -> Iterator[bytes]:
    """A file that cannot be read is sent empty, so that it fails its own rows."""
    for item in items:
        entry = tarfile.TarInfo(item.name)
        if item.error is None and os.access(item.path, os.R_OK):
            entry.size = item.path.stat().st_size
        yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if entry.size:
            yield from _blocks(item.path)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
