"""A real S3 server on 127.0.0.1, which can be stopped, slowed and made to refuse."""

import logging
import socket
import threading
import time
import uuid
from urllib.parse import unquote

KEY, SECRET = "made-up-key-id", "made-up-secret-key"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3Server:
    """moto behind a switchboard. Its objects outlast a `stop`, as a real store's do."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._server = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.reset()

    @property
    def environment(self):
        """The variables with which a client finds this server, and asks nobody else for keys."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def reset(self):
        """Begin again with a new, empty bucket, and with no delay or refusal."""
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.bucket}"
        self._backend.create_bucket(self.bucket, "us-east-1")
        self.requests = []  #: Each one's method and key, which is empty for a listing.
        self.delay = 0.0  #: Seconds before each answer.
        self.refuse = lambda key: False
        self.start()

    def start(self):
        from werkzeug.serving import make_server

        if self._server is None:
            self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
            threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()

    def put(self, key, data):
        self._backend.put_object(self.bucket, key, data)
        return f"{self.url}/{key}"

    def keep_versions(self):
        self._backend.put_bucket_versioning(self.bucket, "Enabled")

    def put_version(self, key, data):
        version = self._backend.put_object(self.bucket, key, data).version_id
        return f"{self.url}/{key}?versionId={version}"

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self._backend.get_object(self.bucket, key).value

    def delete(self, key):
        self._backend.delete_object(self.bucket, key)

    def fetched(self):
        """The keys of the objects that were read, in whole or in part."""
        return [key for method, key in self.requests if method == "GET" and key]

    def _answer(self, request, respond):
        path = unquote(request["RAW_URI"].partition("?")[0])
        key = path.lstrip("/").partition("/")[2]
        self.requests.append((request["REQUEST_METHOD"], key))
        time.sleep(self.delay)
        if self.refuse(key):
            respond("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
            return [] if request["REQUEST_METHOD"] == "HEAD" else [_DENIED]
        return self._app(request, respond)
