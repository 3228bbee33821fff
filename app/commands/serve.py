"""`gradsight serve`."""

import logging
import math
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import uvicorn

from gradsight.app.api.factory import app_for
from gradsight.app.api.middleware.timeouts import timing_out
from gradsight.app.api.own_key import keys_for, own_key
from gradsight.app.commands import printing, shared
from gradsight.app.commands.flags import ServeFlags
from gradsight.app.errors import UserError
from gradsight.app.logs import log_after_loading
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import Settings, read_settings

log = logging.getLogger("gradsight")


def run(flags: ServeFlags) -> None:
    settings = read_settings(
        models=flags.models or None,
        host=flags.host,
        port=flags.port,
        data_dir=flags.data_dir,
        no_auth=flags.no_auth or None,
        **shared.loading_settings(flags),
    )
    # The port and the models come first, so that a failure of either is one line and no log.
    with _bound(settings.host, settings.port) as listener:
        with log_after_loading(settings.log_format):
            with printing.console(stderr=True).status("Loading"):
                catalog = Catalog(settings)
            with _naming_the_address(settings.host, settings.port):
                listener.listen()  # Two servers that load at once can both bind; one can listen.
        keys = keys_for(settings)
        for served in catalog:
            for line in (f"ready on {catalog.thread.device}", *served.model.notes):
                log.info("%s: %s", served.name, line)
        port = listener.getsockname()[1]
        log.info("Serving on %s (Ctrl-C stops it)", _url(settings.host, port))
        if sys.stdout.isatty():  # The link holds a key, and others may read a log.
            print(f"Open {_page_link(settings, port)}", flush=True)
        config = uvicorn.Config(
            app_for(settings, lambda: catalog, lambda: keys),
            http=timing_out(settings.client_timeout_seconds),
            ws="none",
            log_config=None,
            timeout_keep_alive=math.ceil(settings.client_timeout_seconds),
            timeout_graceful_shutdown=20,
        )
        uvicorn.Server(config).run([listener])


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _page_link(settings: Settings, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    link = f"{_url(host, port)}/"
    if settings.api_keys is None and not settings.no_auth:
        with suppress(UserError):  # Maps are served even if the data folder cannot be used.
            link += "#/?" + urlencode({"key": own_key(settings).first_secret})
    return link


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, proto=socket.IPPROTO_TCP) as listener:
        # A restart should not wait for old connections to time out. Windows does not make it wait,
        # and there SO_REUSEADDR would let a second server take over a port that is in use.
        option = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
        with _naming_the_address(host, port):
            listener.bind((host, port))
        yield listener


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}); change --host or --port."
        ) from None
