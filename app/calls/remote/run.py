"""One evaluation on a server: submitted once, followed to its end, and fetched."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from gradsight.app.calls.backend import RunRequest
from gradsight.app.calls.remote.service import Service, UnreachableError
from gradsight.app.calls.remote.upload import Upload
from gradsight.app.errors import ConflictError, NotFoundError, UserError
from gradsight.app.runs import files
from gradsight.app.runs.changes import FileWatch
from gradsight.app.runs.output import BOOKKEEPING, RESULTS, OutputFolder
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.summary import Summary
from gradsight.app.service.identity import digest
from gradsight.models.remarks import Remark, texts

log = logging.getLogger("gradsight")

_ROUTE = "v1/evaluations"
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 0.5
_RECEIPT, _OLDER_RECEIPT = "receipt.json", ".submitted.json"


class _Receipt(BaseModel):
    """What is stored so that a repeated request finds the first one's evaluation."""

    request: str
    key: str
    id: str | None = None


@dataclass
class RemoteRun:
    """`status` is the latest that the server gave. It is also the `Results` of one that succeeded.

    Its receipt and its downloads lie in a folder that no other process uses meanwhile.
    """

    status: dict[str, Any]
    _service: Service
    _folder: Path
    _request: str
    _remarks: Sequence[Remark]  #: Those of the upload.

    @classmethod
    @contextmanager
    def submitted(
        cls, service: Service, upload: Upload, identity: str, request: RunRequest
    ) -> Iterator[Self]:
        """Submit an evaluation, unless a file in `out` is in the way of its results.

        Until the block ends well, the same request finds it again by a receipt in `keep_in`, with
        no new upload. It is a new one if the model's `identity` or a plugin has changed meanwhile.
        """
        out, keep_in = request.out, request.keep_in
        older = keep_in / _OLDER_RECEIPT if keep_in else None
        as_begun = _with_methods_begun(upload, older, service) if older else None
        upload = as_begun or upload
        watch = FileWatch([item for _, item in upload.files])
        signature = digest([identity, upload.signature()])
        checked: tuple[str, ...] = ()
        if out and not request.urls:
            kind = ANALYSES[request.analysis].cls if request.analysis in ANALYSES else None
            checked = (RESULTS, *kind.files, *kind.optional_files) if kind else (RESULTS,)
            out.check(checked, signature)
        with _own_folder(keep_in, digest([service.url, signature])[:16]) as folder:
            receipt = folder / _RECEIPT
            try:
                status = _earlier_status(service, receipt)
                if status is None or request.urls:  # Only the server can tell if those changed.
                    status = _post(service, upload, receipt)
            finally:
                if watch.changed():  # What was sent may not be what a repeated request has.
                    receipt.unlink(missing_ok=True)
            if request.urls:
                signature = digest([signature, status["images_digest"]])
            run = cls(status, service, folder, signature, upload.remarks)
            try:
                if out:  # Only the server knows the files of its plugins' analyses.
                    names = (RESULTS, *status["files"])
                    out.check([name for name in names if name not in checked], signature)
            except UserError:
                run.delete()
                raise
            yield run
            receipt.unlink(missing_ok=True)
            if older and as_begun:
                older.unlink(missing_ok=True)

    def wait(self, on_status: Callable[[dict[str, Any]], object] = lambda status: None) -> None:
        """Return once the evaluation has ended, in whatever way."""
        pause, waiting = _FIRST_POLL_SECONDS, None
        while True:
            self.status = self._service.get(self._route)
            on_status(self.status)
            if self.status["waiting"] not in (None, waiting):
                log.warning("The evaluation is waiting. %s", self.status["waiting"])
            if self.status["status"] not in ("queued", "running"):
                return
            time.sleep(pause)
            pause, waiting = min(2 * pause, _POLL_SECONDS), self.status["waiting"]

    def summary(self) -> list[Summary]:
        return [Summary.model_validate(summary) for summary in self.status["summary"]]

    def save_results(self, out: OutputFolder) -> None:
        """Write its rows and files for the user. If it has not succeeded, the rows, and raise."""
        succeeded = self.status["status"] == "succeeded"
        if not succeeded and (out.path / RESULTS).exists():
            self.check_success()  # A part of the rows must not replace an earlier run's.
        contents = {RESULTS: files.for_excel(files.blocks(self.file(RESULTS)))}
        for path in map(self.file, self.status["files"] if succeeded else ()):
            contents[path.name] = files.blocks(path)
        out.save(self.status["analysis"], self._request, contents)
        self.check_success(f" {RESULTS} has the rows that it got to.")

    def check_success(self, advice: str = "") -> None:
        if self.status["status"] != "succeeded":
            self._forget()
            cause = f"failed: {error}" if (error := self.status["error"]) else "was cancelled."
            raise UserError(f"The evaluation {cause}{advice}")

    def rows(self) -> Iterator[bytes]:
        with self.file("results.jsonl").open("rb") as file:
            yield from file

    def file(self, name: str) -> Path:
        path = self._folder / "downloads" / Path(name).name
        path.parent.mkdir(exist_ok=True)
        try:
            self._service.download(f"{self._route}/{name}", path)
        except ConflictError:  # Its files are damaged, so a repeated request has to start afresh.
            self._forget()
            raise
        return path

    def warnings(self) -> list[str]:
        return [*texts(self._remarks, "warning"), *self.status["warnings"]]

    def notes(self) -> list[str]:
        return [*texts(self._remarks, "note"), *self.status["notes"]]

    def sha256(self) -> str:
        return str(self.status["sha256"])

    def delete(self) -> None:
        self._service.delete(self._route)
        self._forget()

    @property
    def _route(self) -> str:
        return f"{_ROUTE}/{self.status['id']}"

    def _forget(self) -> None:
        (self._folder / _RECEIPT).unlink(missing_ok=True)


@contextmanager
def _own_folder(keep_in: Path | None, request: str) -> Iterator[Path]:
    """Give the request's folder, which lasts for as long as it has a receipt.

    While another process has it, this one gets a temporary folder, and so an evaluation of its
    own, which the other cannot delete.
    """
    with ExitStack() as stack:
        folder = None
        if keep_in:
            folder = keep_in / BOOKKEEPING / f"submitted-{request}"
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder.with_suffix(".lock"), timeout=0))
            except Timeout:
                folder = None
            else:
                _mention_others(folder)
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="gradsight-")))
        folder.mkdir(mode=0o700, exist_ok=True)
        try:
            yield folder
        finally:
            is_kept = (folder / _RECEIPT).exists()
            shutil.rmtree(folder / "downloads" if is_kept else folder, ignore_errors=True)


def _mention_others(own: Path) -> None:
    for path in sorted(own.parent.glob(f"submitted-*/{_RECEIPT}")):
        if path.parent != own and (other := _read(path)) and other.id:
            log.warning(
                "%sThe evaluation %s, of another model or of other images or options, is not yet "
                "fetched; repeat its request, or delete %s.",
                *("" if own.exists() else "Starting afresh. ", other.id, path.parent),
            )


def _with_methods_begun(upload: Upload, older: Path, service: Service) -> Upload | None:
    """Keep the methods of an evaluation that an earlier release's receipt leads to.

    That receipt cannot show that the images are still the same, so they are sent again.
    """
    if "methods" in upload.fields or not (receipt := _read(older)) or not receipt.id:
        return None
    with suppress(NotFoundError, ConflictError):
        begun = service.get(f"{_ROUTE}/{receipt.id}")
        if (
            begun["methods"] == ["gradient"]
            and begun["analysis"].encode() == upload.fields["analysis"]
        ):
            log.warning(
                "Going on with gradient, as %s began; delete %s for auto.", receipt.id, older
            )
            params = upload.fields.get("params", b"").replace(b'{"auto":', b'{"gradient":', 1)
            return replace(
                upload, fields={**upload.fields, "methods": b"gradient", "params": params}
            )
    return None


def _earlier_status(service: Service, path: Path) -> dict[str, Any] | None:
    """Get the status of the receipt's evaluation, if there is one that can still be used."""
    if not (receipt := _read(path)) or not receipt.id:
        return None
    try:
        if not (status := service.get(f"{_ROUTE}/{receipt.id}")).get("changed_plugins"):
            return status
        why = "is of other plugin code"
    except (NotFoundError, ConflictError):
        why = "is gone or damaged"
    log.warning("Starting afresh, since the earlier evaluation %s %s.", receipt.id, why)
    path.unlink()
    return None


def _post(service: Service, upload: Upload, path: Path) -> dict[str, Any]:
    """Upload under the receipt's key, since an earlier try may have arrived without its answer."""
    earlier = _read(path)
    receipt = earlier or _Receipt(request=path.parent.name, key=uuid.uuid4().hex)
    files.write(path, [receipt.model_dump_json()])
    try:
        status = dict(service.post(_ROUTE, upload.parts(), receipt.key).json())
    except UnreachableError:
        raise
    except UserError:
        path.unlink()
        if not earlier:
            raise
        return _post(service, upload, path)  # The earlier try may have sent other contents.
    receipt.id = status["id"]
    files.write(path, [receipt.model_dump_json()])
    return status


def _read(path: Path) -> _Receipt | None:
    with suppress(OSError, ValidationError):
        return _Receipt.model_validate_json(path.read_bytes())
    return None
