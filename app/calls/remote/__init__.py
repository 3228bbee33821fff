"""A model on a server, behind `Client` and the commands' `--server`.

service  requests, with the key, the errors and the retries
upload   a batch of images as a request's form
run      one evaluation, from its upload to its files
backend  the calls' view of these
"""

from gradsight.app.calls.remote.backend import RemoteBackend
from gradsight.app.calls.remote.service import PATIENCE_SECONDS, Service, UnreachableError, connect

__all__ = ["PATIENCE_SECONDS", "RemoteBackend", "Service", "UnreachableError", "connect"]
