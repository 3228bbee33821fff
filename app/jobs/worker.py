"""What this process does for the workflow's steps, with the models that it has."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from gradsight.app.errors import AbandonedError, BusyError
from gradsight.app.jobs.errors import DeviceError
from gradsight.app.jobs.fitting import fitted
from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.measuring import Measurer, describe
from gradsight.app.jobs.records import Outcome
from gradsight.app.jobs.spans import cut
from gradsight.app.jobs.store import Store
from gradsight.app.service.identity import ModelRecord
from gradsight.app.service.served import ServedModel

log = logging.getLogger("gradsight")

_T = TypeVar("_T")
_RETRY_SECONDS = 2
_DEVICE_PATIENCE_SECONDS = 30  # Another program may have filled its memory for a moment.


class HandBack(BaseException):
    """Leaves a workflow pending for another worker. DBOS records an `Exception` as its end."""


class Worker:
    def __init__(self, store: Store, models: Iterable[ServedModel], *, polite: bool) -> None:
        self.store = store
        self.models = {ModelRecord.of(served.model).identity: served for served in models}
        self.stopping = threading.Event()
        self.fault: str | None = None
        self._polite = polite
        self._measurers: dict[str, Measurer] = {}
        self._lock = threading.Lock()

    def share_out(self, evaluation: str, start: int, stop: int) -> list[tuple[int, int]]:
        """This worker's chunk of a span, followed by the parts that it leaves to others."""

        def share(measurer: Measurer) -> list[tuple[int, int]]:
            parts = cut(measurer.folder.missing(range(start, stop)), measurer.chunk_size())
            return [(part.start, part.stop) for part in parts]

        return self._attempt(evaluation, share) or []

    def measure(self, evaluation: str, start: int, stop: int) -> None:
        def measure(measurer: Measurer) -> None:
            for gap in measurer.folder.missing(range(start, stop)):
                measurer.measure(gap, measurer.folder.items(gap))

        self._attempt(evaluation, measure)

    def finish(self, evaluation: str) -> None:
        self._attempt(evaluation, Measurer.finish)

    def _attempt(self, evaluation: str, work: Callable[[Measurer], _T]) -> _T | None:
        """None if the evaluation has ended. Trouble with the disk is waited out."""
        folder, give_up_at = self.store.folder(evaluation), None
        while not self.stopping.is_set():
            try:
                return self._or_fail(folder, work) if folder.unfinished else None
            except AbandonedError:
                self.stopping.wait(0.1)
            except BusyError:  # The device's thread has closed.
                break
            except DeviceError as error:
                log.warning("Waiting for the device, for %s: %s", evaluation, error)
                give_up_at = give_up_at or time.monotonic() + _DEVICE_PATIENCE_SECONDS
                if time.monotonic() >= give_up_at:
                    self.fault = f"{error}; restart this process."
                    self.stopping.set()
                self.stopping.wait(_RETRY_SECONDS)
            except OSError as error:
                log.warning("Waiting for the data folder, for %s: %s", evaluation, error)
                self.stopping.wait(_RETRY_SECONDS)
        raise HandBack

    def _or_fail(self, folder: EvaluationFolder, work: Callable[[Measurer], _T]) -> _T | None:
        try:
            return work(self._measurer(folder))
        except Exception as error:
            passing = isinstance(error, AbandonedError | BusyError | DeviceError | OSError)
            if passing and not isinstance(error, FileNotFoundError):
                raise
            if folder.unfinished:
                log.exception("The evaluation %s failed", folder.id)
                folder.end(Outcome(status="failed", error=describe(error)))
            return None

    def _measurer(self, folder: EvaluationFolder) -> Measurer:
        with self._lock:
            if folder.id not in self._measurers:
                self._measurers = {k: m for k, m in self._measurers.items() if m.folder.unfinished}
                served = fitted(
                    self.models[folder.record.model.identity], folder, polite=self._polite
                )
                self._measurers[folder.id] = Measurer(folder, served, self.stopping)
            return self._measurers[folder.id]
