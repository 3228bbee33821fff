"""Putting the application together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from anyio import to_thread
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from gradsight.app.api import problems
from gradsight.app.api.adapters import kserve, torchserve
from gradsight.app.api.admission import Admission
from gradsight.app.api.middleware.access import Access
from gradsight.app.api.middleware.drain_body import DrainRefusedBody
from gradsight.app.api.middleware.request_log import RequestLog
from gradsight.app.api.own_key import keys_for
from gradsight.app.api.routes import (
    catalog,
    evaluations,
    gallery,
    metrics,
    page,
    robustness,
    saliency,
)
from gradsight.app.jobs.service import Jobs
from gradsight.app.keys import Keys
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.factory import ModelSource
from gradsight.app.service.reloading import Reloader
from gradsight.app.settings import Settings, read_settings

_OPEN = (catalog.health, torchserve.health, page.router)
_GUARDED = (
    saliency.router,
    robustness.router,
    gallery.router,  # First, or the route of an evaluation's files would take images.csv.
    evaluations.router,
    catalog.router,
    metrics.router,
    kserve.router,
    torchserve.router,
)

_ABOUT = """
Options go in the form or in the query, and an empty one counts as left out. Every answer has an
`X-Request-ID`, under which the log has it.

An answer whose body has no room for them has these headers:

- `Gradsight-Sha256`: the hash of the model's weights.
- `Gradsight-Prediction`, `Gradsight-Probability`: the likeliest class's index and probability,
  unless the model gave NaN.
- `Gradsight-Target`, `Gradsight-Value`: the explained class's index, and the explained number.
- `Gradsight-Method`, `Gradsight-Layer`, `Gradsight-Sign`: how the map was made. The first two are
  percent-encoded.
- `Gradsight-Region`, `Gradsight-Box`: what the model saw, and any box that was asked about, as JSON
  in the upright upload's pixels.
- `Gradsight-Warnings`: a JSON list, cut at 3 kB, if there are any.

An error is an RFC 9457 problem document, whose `detail` names the cause and what to do:

- 401: there is no key, or an unknown one.
- 403: a server with no key got a foreign `Host` or `Origin`, or a URL is not allowed.
- 404: the route, the model or the evaluation is unknown, or the evaluation is another name's.
- 408: the body stalls or trickles.
- 409: the evaluation is not in the state to do that, or its files are damaged.
- 413: the request is past a limit on bytes, pixels or images.
- 415: the image's format is not read.
- 422: a file is damaged, an option cannot be used, or the work takes too many passes.
- 424: the store behind a URL is down, or refuses the server's key.
- 429, 503: a queue is full, or the device or the database is down. Wait for `Retry-After` seconds.
- 507: the data folder's disk is full.

KServe's and TorchServe's routes give their own errors, with 400 in place of 415 and 422.
"""


def create_app(*models: ModelSource, **settings: Any) -> FastAPI:
    """The service for these models, which are loaded when it starts.

    The keywords are settings, such as `device="cpu"`, and override `GRADSIGHT_*` variables.
    """
    resolved = read_settings(**settings)
    return app_for(resolved, lambda: Catalog(resolved, models), lambda: keys_for(resolved))


def app_for(
    settings: Settings, open_catalog: Callable[[], Catalog], open_keys: Callable[[], Keys | None]
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        state = app.state
        with await to_thread.run_sync(open_catalog) as state.catalog:
            state.keys = open_keys()
            state.admission = Admission(settings.max_queue)
            with Jobs(state.catalog, serving=True) as state.jobs, Reloader(state.catalog):
                state.metrics = metrics.Metrics(state.catalog, state.admission, state.jobs.store)
                yield

    app = FastAPI(
        title="Gradsight",
        summary="Saliency maps for image models, and measures of whether to trust them.",
        description=_ABOUT,
        version=version("gradsight"),
        lifespan=lifespan,
        responses=problems.RESPONSES,
        docs_url=None,  # FastAPI's own loads its script from the internet. `page` has ours.
        redoc_url=None,
        redirect_slashes=False,  # Behind a proxy, it would send an upload on to plain HTTP.
    )
    problems.install(app)
    app.add_middleware(Access, settings)
    app.add_middleware(RequestLog)  # Each middleware wraps the one added before it.
    app.add_middleware(DrainRefusedBody, settings.client_timeout_seconds)
    # This only tells the OpenAPI document. It is `Access` that asks for the key.
    bearer = [Depends(HTTPBearer(auto_error=False))] if settings.asks_for_a_key else []
    for router in _GUARDED:
        app.include_router(router, dependencies=bearer)
    for router in _OPEN:
        app.include_router(router)
    return app
