"""`gradsight worker`."""

import logging
import os
import signal
import threading
from contextlib import ExitStack

from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import WorkerFlags
from gradsight.app.errors import UserError
from gradsight.app.jobs.health import answering_probes
from gradsight.app.jobs.service import Jobs
from gradsight.app.logs import log_after_loading
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.reloading import Reloader
from gradsight.app.settings import read_settings

log = logging.getLogger("gradsight")

_EXIT_SECONDS = 5


def run(flags: WorkerFlags) -> None:
    settings = read_settings(
        models=flags.models or None,
        data_dir=flags.data_dir,
        **shared.loading_settings(flags),
    )
    if settings.database_url is None:
        raise UserError(
            "A worker needs GRADSIGHT_DATABASE_URL, the Postgres that the server uses too. On one "
            "device, `gradsight serve` runs evaluations by itself."
        )
    with ExitStack() as stack:
        with log_after_loading(settings.log_format):
            with printing.console(stderr=True).status("Loading"):
                catalog = stack.enter_context(Catalog(settings))
            jobs = Jobs(catalog, serving=False)
            jobs.check()
            if port := settings.worker_health_port:
                stack.enter_context(answering_probes(settings.host, port, catalog.fault))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with jobs, Reloader(catalog):
                names = ", ".join(served.name for served in catalog)
                log.info("Taking work for %s on %s", names, catalog.thread.device)
                jobs.worker.stopping.wait()
        except KeyboardInterrupt:
            log.info("Stopped")
    _exit_soon(1 if jobs.worker.fault else 0)
    if jobs.worker.fault:
        raise UserError(jobs.worker.fault)


def _exit_soon(code: int) -> None:
    """Python waits for DBOS's threads, which wait without end for a database that is down."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
