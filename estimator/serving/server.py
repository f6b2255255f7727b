"""TensorFlow Serving's REST API, on Starlette and uvicorn."""

import asyncio
import contextlib
import functools
import gzip
import io
import json
import logging
import re
import socket
import threading
import zlib
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from estimator.errors import ConfigError, DataError, needs_extra
from estimator.serving.json_tensors import MAX_BYTES
from estimator.serving.versions import Answering, Versions

with needs_extra("serve"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response
    from starlette.routing import Route

    from estimator.serving.connections import Connection, Server

_POLL_SECS = 1.0
_IDLE_SECS = 620  # Proxies reuse a connection for up to ten minutes, and answer 502 if it closes as they send.
_MAX_HELD_BYTES = 128 << 20  # Of all the requests under way.
_SMALL_BYTES = 64 << 10  # Such a request is always let in, or a few stalled uploads would stop the service.
_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>/metadata|:predict|:classify|:regress)?",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


def serve(versions: Versions, name: str, host: str, port: int, timeout: float) -> None:
    """Answers until a signal comes, and then finishes the requests under way."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    address = f"[{host}]" if ":" in host else host
    _log.info("Listening on http://%s:%d/v1/models/%s", address, listener.getsockname()[1], name)
    config = uvicorn.Config(
        _Api(versions, name, timeout).app,
        http=functools.partial(Connection, timeout=timeout),  # type: ignore[arg-type]
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_IDLE_SECS,
        timeout_graceful_shutdown=30,
    )
    Server(config).run([listener])


class _Api:
    """Predictions take turns in one thread, which leaves the event loop free to answer health checks.

    A single record takes less time than handing it to that thread would, so the loop answers it if it is its turn.
    """

    def __init__(self, versions: Versions, name: str, timeout: float) -> None:
        self._versions = versions
        self._name = name
        self._timeout = timeout
        self._held_bytes = 0
        self._predicting = ThreadPoolExecutor(1, thread_name_prefix="predict")
        self._turn = threading.Lock()
        self.app = Starlette(
            routes=[Route("/{path:path}", self._handle, methods=["GET", "POST"])],
            exception_handlers={HTTPException: _error_response},
            lifespan=self._watching,
        )

    async def _handle(self, request: Request) -> Response:
        path = _PATH.fullmatch(request.scope["path"])
        action = ((path and path["action"]) or "").lower()
        if not path or action.startswith(":") != (request.method == "POST"):
            raise HTTPException(400, f"Malformed request: {request.method} {request.scope['path']:.200}")
        if path["label"]:
            raise HTTPException(400, f"Unrecognized servable version label: {path['label']}. Use /versions/N.")
        wanted = None if path["version"] is None else int(path["version"])
        if not action:
            return _json_response({"model_version_status": self._statuses(path["name"], wanted)})
        version, servable = self._versions.current
        if path["name"] != self._name or wanted not in (None, version):
            asked = f"Latest({path['name']})" if wanted is None else f"Specific({path['name']}, {wanted})"
            raise HTTPException(
                404, f"Servable not found for request: {asked}. This serves {self._name}, version {version}."
            )
        if action == "/metadata":
            spec = {"name": self._name, "signature_name": "", "version": str(version)}
            return _json_response(
                {"model_spec": spec, "metadata": {"signature_def": {"signature_def": servable.metadata}}}
            )
        body = bytearray()
        try:
            await self._read(request, body)
            is_plain = action == ":predict" and "content-encoding" not in request.headers
            if is_plain and (response := self._answer_at_once(servable, body)):
                return response
            return await self._answer_in_time(request, servable, action[1:], body)
        finally:
            self._held_bytes -= len(body)
            body.clear()  # A cancelled job stays in the thread's queue until its turn.

    async def _read(self, request: Request, body: bytearray) -> None:
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            async for chunk in request.stream():
                body += chunk
                self._held_bytes += len(chunk)
                _check_size(len(body))
                if self._held_bytes > _MAX_HELD_BYTES and len(body) > _SMALL_BYTES:
                    raise HTTPException(
                        503, f"The requests under way fill the limit of {_MAX_HELD_BYTES >> 20} MiB. Try again later."
                    )
        except ClientDisconnect:
            raise HTTPException(400, "The request ended early.") from None

    def _answer_at_once(self, servable: Answering, body: bytearray) -> Response | None:
        if not self._turn.acquire(blocking=False):
            return None
        try:
            answer = servable.answer_at_once(body)
            return None if answer is None else _json_response(answer)
        except Exception as error:
            return _failure(error, "predict")
        finally:
            self._turn.release()

    def _answer_in_turn(
        self, servable: Answering, method: str, body: bytearray, encoding: str, abandoned: threading.Event
    ) -> Response:
        content = _inflated(body, encoding)
        try:
            with self._turn:
                answer = servable.answer(method, content, abandoned)
            return _json_response(answer)
        except CancelledError:
            raise
        except Exception as error:
            return _failure(error, method)

    async def _answer_in_time(self, request: Request, servable: Answering, method: str, body: bytearray) -> Response:
        """Gives the work up when the time is over or the client has left."""
        abandoned = threading.Event()
        encoding = request.headers.get("content-encoding", "").lower()
        job = self._predicting.submit(self._answer_in_turn, servable, method, body, encoding, abandoned)
        answer: asyncio.Future[Any] = asyncio.wrap_future(job)
        disconnect: asyncio.Future[Any] = asyncio.ensure_future(
            request.receive()
        )  # After the body, no other message can come.
        try:
            await asyncio.wait([answer, disconnect], timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            raise HTTPException(
                504,
                f"There was no answer in {self._timeout:g} s. Send fewer examples, or raise the server's --timeout.",
            )
        finally:
            abandoned.set()
            answer.cancel()
            disconnect.cancel()

    def _statuses(self, name: str, wanted: int | None) -> list[dict[str, Any]]:
        if name != self._name:
            raise HTTPException(404, f"Could not find any versions of model {name}. This serves {self._name}.")
        current = self._versions.current[0]
        ended = self._versions.ended
        states = [(current, "AVAILABLE", ""), *((v, "END", ended[v]) for v in reversed(ended) if v != current)]
        found = [
            {"version": str(version), "state": state}
            | {"status": {"error_code": "DATA_LOSS" if problem else "OK", "error_message": problem}}
            for version, state, problem in states
            if wanted in (None, version)
        ]
        if not found:
            raise HTTPException(404, f"Could not find version {wanted} of model {name}")
        return found

    @contextlib.asynccontextmanager
    async def _watching(self, app: Starlette) -> AsyncIterator[None]:
        async def watch() -> None:
            while True:
                await asyncio.sleep(_POLL_SECS)
                try:
                    await asyncio.to_thread(self._versions.refresh)
                except Exception as error:  # Such as an outage of the store.
                    _log.warning("Cannot look for a newer export: %s", error)

        task = asyncio.create_task(watch())
        yield
        task.cancel()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"The request is larger than the limit of {MAX_BYTES >> 20} MiB. Send several.")


def _inflated(body: bytearray, encoding: str) -> bytes | bytearray:
    if encoding in ("br", "compress", "deflate", "zstd"):
        raise HTTPException(415, f"The server cannot read the Content-Encoding {encoding}. Use gzip, or none.")
    if encoding not in ("gzip", "x-gzip"):
        return body
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The request is not valid gzip: {error}.") from None
    _check_size(len(content))
    return content


def _failure(error: Exception, method: str) -> Response:
    if isinstance(error, DataError):
        return _json_response({"error": str(error)}, 400)
    _log.error("A %s request failed.", method, exc_info=error)
    return _json_response({"error": f"The model failed with {type(error).__name__}. The server's log says why."}, 500)


async def _error_response(request: Request, error: Any) -> Response:
    return _json_response({"error": error.detail}, error.status_code)


def _json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # Starlette's own refuses NaN.
