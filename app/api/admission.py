"""Letting synchronous work in: how much at once, how costly, and only while its client waits."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Annotated, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

from gradsight.app.api.middleware.access import Caller
from gradsight.app.errors import BacklogError, BusyError, UserError
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import Settings

_T = TypeVar("_T")
MOST_UPLOADS = 16
MOST_TILED = 4  #: Requests with `tiles`, each of which may hold a gigabyte.


class Admission:
    """Counts requests from before their body is read, so that a refusal costs nothing."""

    def __init__(self, most: int) -> None:
        self.free = most
        self.threads = CapacityLimiter(most)
        self.uploads = Counter[str]()  #: Evaluations on their way in, by their key's name.
        self.tiled: set[AdmittedRequest] = set()


class AdmittedRequest:
    """One admitted request."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.catalog: Catalog = request.app.state.catalog

    def count_as_tiled(self) -> None:
        """Take one of the few places for a request with `tiles`, until it has been answered."""
        tiled = self.request.app.state.admission.tiled
        if self not in tiled and len(tiled) >= MOST_TILED:
            raise BusyError(f"{MOST_TILED} images are being explained in tiles; try again soon.")
        tiled.add(self)

    async def run(self, work: Callable[[threading.Event], _T]) -> _T:
        """Do blocking work off the event loop. Its event is set if the client goes away."""
        abandoned = threading.Event()

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            abandoned.set()

        watcher = asyncio.create_task(watch())
        try:
            threads = self.request.app.state.admission.threads
            return await to_thread.run_sync(work, abandoned, limiter=threads)
        finally:
            abandoned.set()
            watcher.cancel()


async def _admit(request: Request) -> AsyncIterator[AdmittedRequest]:
    admission: Admission = request.app.state.admission
    if not admission.free:
        raise BusyError("Too many requests are waiting (GRADSIGHT_MAX_QUEUE); try again soon.")
    admission.free -= 1
    admitted = AdmittedRequest(request)
    try:
        yield admitted
    finally:
        admission.free += 1
        admission.tiled.discard(admitted)


async def _admit_upload(request: Request, caller: Caller) -> AsyncIterator[AdmittedRequest]:
    """An evaluation's upload may take hours, so it takes no place from the requests."""
    uploads = request.app.state.admission.uploads
    if uploads[caller] >= MOST_UPLOADS:
        raise BacklogError(f"You are uploading {MOST_UPLOADS} evaluations; wait for one of them.")
    uploads[caller] += 1
    try:
        yield AdmittedRequest(request)
    finally:
        uploads[caller] -= 1


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


Admitted = Annotated[AdmittedRequest, Depends(_admit)]
Uploading = Annotated[AdmittedRequest, Depends(_admit_upload)]
Models = Annotated[Catalog, Depends(_catalog)]


def check_budget(passes: int, settings: Settings, advice: str) -> None:
    if passes > settings.max_passes:
        raise UserError(
            f"This would take up to {passes:,} model passes, and a synchronous request may take "
            f"{settings.max_passes:,} (GRADSIGHT_MAX_PASSES); {advice}."
        )
