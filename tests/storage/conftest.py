"""Two stores: moto's S3 server on loopback, and one in memory that can be made to fail."""

import collections
import logging
import os
import threading
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from estimator.storage import store


class Gate:
    """Stands before moto. `answer(request, forward)` may give a response of its own, and otherwise returns None."""

    answer = None

    def __init__(self):
        self._moto = pytest.importorskip("moto.server").create_backend_app("s3")

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ, populate_request=False)
        response = Gate.answer and Gate.answer(request, lambda: Response.from_app(self._moto, environ, buffered=True))
        return (response or self._moto)(environ, start_response)


@pytest.fixture
def intercept(monkeypatch):
    """Sets the Gate's `answer`, and takes the pauses out of retries."""
    monkeypatch.setattr(store, "PAUSES_SECS", (0,) * len(store.PAUSES_SECS))
    return lambda answer: monkeypatch.setattr(Gate, "answer", answer)


@pytest.fixture(scope="module")
def s3():
    serving, s3fs = pytest.importorskip("werkzeug.serving"), pytest.importorskip("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        server = serving.make_server("127.0.0.1", 0, Gate(), threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def flaky(monkeypatch):
    """Serves `flaky://`, with no rename. `fault(verb, key)` may raise, and `changes` notes what was done."""

    class Flaky(MemoryFileSystem):
        protocol, cachable = "flaky", False
        store, pseudo_dirs, changes = {}, [""], []
        attempts = collections.Counter()  # noqa: RUF012
        _busy = False

        @staticmethod
        def fault(verb, key):
            pass

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

        def mv(self, *arguments, **options):
            raise AssertionError("An object store has no rename.")

    def watched(verb, key_at):
        def method(self, *arguments, **options):
            original = getattr(MemoryFileSystem, verb)
            if self._busy:  # One of these methods is calling another.
                return original(self, *arguments, **options)
            Flaky.attempts[verb, arguments[key_at]] += 1
            Flaky.fault(verb, arguments[key_at])
            self._busy = True
            result = original(self, *arguments, **options)
            if verb not in ("cat_file", "ls", "info"):
                Flaky.changes.append((verb, arguments[key_at]))
            return result

        return method

    for verb in ("cat_file", "ls", "info", "pipe_file", "rm_file", "put_file", "cp_file"):
        setattr(Flaky, verb, watched(verb, key_at=int(verb in ("put_file", "cp_file"))))
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(store, "PAUSES_SECS", (0,) * len(store.PAUSES_SECS))
    return Flaky
