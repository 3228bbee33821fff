"""A worker's answers to the probes of whatever starts and restarts it."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gradsight.app.errors import UserError


@contextmanager
def answering_probes(host: str, port: int, fault: Callable[[], str | None]) -> Iterator[None]:
    """Answer `/healthz` with 200, and `/readyz` too unless there is a `fault`."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path not in ("/healthz", "/readyz"):
                self.send_error(HTTPStatus.NOT_FOUND)
            elif self.path == "/readyz" and (cause := fault()):
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=cause)
            else:
                self.send_response(HTTPStatus.OK)
                self.end_headers()

        def log_message(self, *line: object) -> None:
            """Keep the probes, which come every few seconds, out of the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}); change "
            "GRADSIGHT_WORKER_HEALTH_PORT."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="gradsight probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
