"""`gradsight serve`."""

import logging
import socket
from pathlib import Path
from typing import Annotated

import typer
import uvicorn

from gradsight.app.api.factory import app_for
from gradsight.app.commands import shared
from gradsight.app.errors import UserError
from gradsight.app.service.catalog import Catalog
from gradsight.app.settings import read_settings

log = logging.getLogger("gradsight")


def serve(
    models: Annotated[list[str] | None, typer.Argument(help=shared.MODEL_FORMS)] = None,
    host: Annotated[str | None, typer.Option(help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    data_dir: Annotated[Path | None, typer.Option(help="Where evaluations are kept.")] = None,
    arch: shared.Arch = None,
    classes: shared.Classes = None,
) -> None:
    """Serve one or more models over HTTP."""
    settings = read_settings(
        models=models or None,
        host=host,
        port=port,
        device=device,
        precision=precision,
        data_dir=data_dir,
        arch=arch,
        classes=classes,
    )
    # The port and the models come first, so that a failure of either is one line and no log.
    with _bound(settings.host, settings.port) as listener:
        with shared.console(stderr=True).status("Loading"):
            catalog = Catalog(settings)
        logging.basicConfig(format="%(levelname)s:     %(message)s")
        log.setLevel(logging.INFO)
        for served in catalog:
            for line in (f"ready on {catalog.thread.device}", *served.model.notes):
                log.info("%s: %s", served.name, line)
        shown = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving on http://%s:%d", shown, listener.getsockname()[1])
        config = uvicorn.Config(app_for(lambda: catalog), timeout_graceful_shutdown=20)
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}); change --host or --port."
        ) from None
    return listener
