"""An S3 server on loopback, and an environment in which no client can reach anything else.

Import the fixture: `from support.s3 import s3  # noqa: F401`.
"""

import functools
import itertools
import logging
import os
import socket
import threading

import pytest

_BUCKETS = itertools.count()


class Server:
    """moto's, behind a connection that can be made to drop."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self.drops, self.requests = 0, []
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _answer(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path))
        body = b"".join(self._app(environ, start_response))
        with self._lock:
            is_dropped = self.drops > 0 and method == "GET" and "/" in path.strip("/")
            self.drops -= is_dropped
        if is_dropped:
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body


class Bucket:
    """Attributes:

    name, url: `url` is "s3://NAME".
    endpoint: The server's, for a client that does not read the environment.
    fs: An fsspec file system.
    requests: The method and path of each that the server has had in this test.
    """

    def __init__(self, server):
        import fsspec

        self._server, self.endpoint, self.requests = server, server.endpoint, server.requests
        self.name = f"bucket-{next(_BUCKETS)}"
        self.url, self.fs = f"s3://{self.name}", fsspec.filesystem("s3", use_listings_cache=False)
        self.fs.mkdir(self.name)
        self.drop(0)
        self.requests.clear()

    def drop(self, count):
        """The next `count` reads of an object lose their connection half way through the body."""
        self._server.drops = count

    @property
    def drops_left(self):
        return self._server.drops


_server = functools.cache(Server)


@pytest.fixture
def s3(monkeypatch):
    """An empty bucket. fsspec's "s3://" leads to its server, in child processes too."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "TENSORSTORE_S3")) or name[-6:].lower() == "_proxy":
            monkeypatch.delenv(name)
    # botocore and TensorStore's AWS library read the same names.
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    server = _server()
    # A client that heeded none of that would still get no further than this server.
    for name in (
        "AWS_ENDPOINT_URL",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "http_proxy",
        "https_proxy",
    ):
        monkeypatch.setenv(name, server.endpoint)
    return Bucket(server)
