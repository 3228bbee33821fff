"""`/metrics`, for Prometheus. Nothing that a client chooses becomes a label."""

import threading
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from gradsight.app.api.admission import Admission
from gradsight.app.errors import UnavailableError
from gradsight.app.jobs.store import Store
from gradsight.app.service.catalog import Catalog

router = APIRouter(tags=["Operation"])

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_STATUSES = ("queued", "running", "succeeded", "failed", "cancelled")


class Metrics:
    """Each application has a registry of its own, since a process may hold several."""

    def __init__(self, catalog: Catalog, admission: Admission, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "gradsight_requests",
            "Requests that have ended.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._latency = Histogram(
            "gradsight_request_duration_seconds",
            "From a request's headers to the end of its successful answer.",
            ["method", "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        catalog.thread.on_batch = Histogram(
            "gradsight_batch_size",
            "Predictions or quick maps that shared one pass.",
            buckets=_SIZES,
            registry=registry,
        ).observe
        gauge = partial(Gauge, namespace="gradsight", registry=registry)
        ready = gauge("ready", "1 while /readyz answers 200.")
        ready.set_function(lambda: catalog.fault() is None)
        admitted = gauge("requests_in_progress", "Admitted requests, of GRADSIGHT_MAX_QUEUE.")
        admitted.set_function(lambda: catalog.settings.max_queue - admission.free)
        waiting = gauge("queue_depth", "Tasks that wait for the device.")
        waiting.set_function(lambda: catalog.thread.depth)
        registry.register(_Evaluations(store))
        ProcessCollector(registry=registry)

    def count_request(self, method: str, route: str | None, status: int, seconds: float) -> None:
        labels = (method if method in HTTPMethod.__members__ else "other", route or "other")
        self._requests.labels(*labels, status).inc()
        if status < 400:  # Quick refusals would make an overloaded server look fast.
            self._latency.labels(*labels).observe(seconds)


class _Evaluations(Collector):
    """Those of the whole data folder, whichever process runs them. Ended ones are read once."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._ended: dict[str, str] = {}

    def collect(self) -> Iterator[Metric]:
        try:
            with self._lock:
                statuses, images = self._count()
        except (OSError, UnavailableError):
            return  # Absent is truer than zero, and the other metrics still matter.
        by_status = GaugeMetricFamily("gradsight_evaluations", "Stored jobs.", labels=["status"])
        for status in _STATUSES:
            by_status.add_metric([status], statuses[status])
        yield by_status
        yield GaugeMetricFamily(
            "gradsight_evaluation_images_pending", "Images that jobs have yet to score.", images
        )

    def _count(self) -> tuple[Tally[str], int]:
        ids = set(self._store.ids())
        self._ended = {name: status for name, status in self._ended.items() if name in ids}
        unfinished, images = Tally[str](), 0
        for folder in map(self._store.folder, ids - self._ended.keys()):
            with suppress(FileNotFoundError, ValueError):  # Just deleted, or damaged.
                if outcome := folder.outcome():
                    self._ended[folder.id] = outcome.status
                else:
                    images += folder.record.total - folder.done()
                    unfinished["running" if folder.start() else "queued"] += 1
        return unfinished + Tally(self._ended.values()), images


@router.get("/metrics", response_class=PlainTextResponse)
def read_metrics(request: Request) -> Response:
    """Prometheus's text format."""
    text = generate_latest(request.app.state.metrics.registry)
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")
