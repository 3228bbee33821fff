"""Putting the application together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from anyio import to_thread
from fastapi import FastAPI

from gradsight.app.api import discovery, evaluations, problems, robustness, saliency
from gradsight.app.api.admission import Admission
from gradsight.app.jobs.service import Jobs
from gradsight.app.service.catalog import Catalog, ModelSource
from gradsight.app.settings import read_settings


def create_app(*models: ModelSource, **settings: Any) -> FastAPI:
    """The service for these models, which are loaded when it starts.

    The keywords are settings, such as `device="cpu"`, and go before `GRADSIGHT_*` variables.
    """
    resolved = read_settings(**settings)
    return app_for(lambda: Catalog(resolved, models))


def app_for(open_catalog: Callable[[], Catalog]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with await to_thread.run_sync(open_catalog) as catalog:
            app.state.catalog = catalog
            app.state.admission = Admission(catalog.settings.max_queue)
            with Jobs(catalog, serving=True) as app.state.jobs:
                yield

    app = FastAPI(
        title="Gradsight",
        summary="Saliency maps for image classifiers, and measures of whether to trust them.",
        version=version("gradsight"),
        lifespan=lifespan,
        responses=problems.RESPONSES,
        redoc_url=None,
    )
    problems.install(app)
    for module in (saliency, robustness, evaluations, discovery):
        app.include_router(module.router)
    return app
