"""A long answer as lines of JSON: its progress while it is worked out, and then its parts."""

import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from fastapi.responses import StreamingResponse

from gradsight.app.api.admission import AdmittedRequest
from gradsight.app.errors import USER_ERRORS, AbandonedError, describe
from gradsight.app.service.pacing import Advance

log = logging.getLogger("gradsight")

JSON_LINES = "application/x-ndjson"
_PROGRESS_SECONDS = 0.25


async def streamed(
    admitted: AdmittedRequest, work: Callable[[threading.Event, Advance], Iterable[dict[str, Any]]]
) -> StreamingResponse:
    """Answer with `progress` lines, then the lines of `work`, and last `end` or `error`.

    The status waits for the first progress, so a request that cannot be used is refused as usual.
    """
    progress: dict[str, Any] = {}

    def advance(about: str, done: int, total: int) -> None:
        progress.update(about=about, done=done, total=total)

    task = asyncio.create_task(admitted.run(lambda abandoned: work(abandoned, advance)))
    while not (progress or task.done()):
        await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
    if not progress:
        task.result()

    async def lines() -> AsyncIterator[str]:
        while not task.done():
            yield _line({"progress": dict(progress)})
            await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
        try:
            for document in task.result():
                yield _line(document)
        except Exception as error:
            if not isinstance(error, (*USER_ERRORS, AbandonedError)):
                log.error("A streamed answer failed", exc_info=error)
            yield _line({"error": {"detail": describe(error)}})
        else:
            yield _line({"end": True})

    # If the client has left, nobody else takes the error with which the work then ends.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return StreamingResponse(lines(), headers={"X-Accel-Buffering": "no"}, media_type=JSON_LINES)


def _line(document: dict[str, Any]) -> str:
    return json.dumps(document) + "\n"
