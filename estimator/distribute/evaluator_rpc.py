"""The chief's requests to the evaluator and its replies, as JSON in a TCPStore that the evaluator hosts.

Each request opens a new connection, so the evaluator may be restarted between two of them.
"""

import contextlib
import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

from estimator.distribute.base import Reminder
from estimator.distribute.cluster import split_address
from estimator.distribute.rendezvous import connect_store, host_store
from estimator.errors import ClusterError

POLL_SECS = 0.01
_REQUEST = "request"
_REPLY_READ_SECS = 3

_log = logging.getLogger(__name__)


class Listener:
    """The evaluator's end. The port is open for as long as this object lives."""

    def __init__(self, address: str, timeout: float) -> None:
        self._store = host_store(*split_address(address), timeout)

    def has_request(self) -> bool:
        return self._store.check([_REQUEST])

    def answer(self, respond: Callable[[Any], Any]) -> None:
        """Replies with `respond(request)`. If that raises, the error is sent to the caller and raised here too."""
        key, request = json.loads(self._store.get(_REQUEST))
        self._store.delete_key(_REQUEST)
        try:
            reply = json.dumps({"answer": respond(request)}, default=lambda array: array.tolist())
        except Exception as error:
            self._send(key, json.dumps({"failure": f"{type(error).__name__}: {error}"}))
            raise
        self._send(key, reply)

    def close(self) -> None:
        del self._store

    def _send(self, key: str, reply: str) -> None:
        """Waits briefly for the caller to read the reply, since the store may be closed right afterwards."""
        self._store.set(key, reply)
        deadline = time.monotonic() + _REPLY_READ_SECS
        while self._store.check([key]) and time.monotonic() < deadline:
            time.sleep(POLL_SECS)


def ask(address: str, request: Any, purpose: str, timeout: float) -> Any:
    """Sends `request` and returns the reply. `purpose` completes the warning "Waiting for the evaluator to ..."."""
    host, port = split_address(address)
    name = f"the evaluator ({host}:{port})"
    deadline = time.monotonic() + timeout
    store = connect_store(host, port, timeout, "the evaluator")
    key = uuid.uuid4().hex
    reply: futures.Future[dict[str, Any] | None] = futures.Future()

    def exchange() -> None:
        with contextlib.suppress(RuntimeError):
            store.set(_REQUEST, json.dumps([key, request]))
            while not store.check([key]):
                if time.monotonic() > deadline:
                    return
                time.sleep(POLL_SECS)
            content = store.get(key)
            with contextlib.suppress(RuntimeError):
                store.delete_key(key)
            return reply.set_result(json.loads(content))
        reply.set_result(None)

    # In a thread, because a store's calls hang when its host is cut off.
    threading.Thread(target=exchange, name="evaluator-request", daemon=True).start()
    reminder = Reminder()
    while not futures.wait([reply], POLL_SECS).done:
        if time.monotonic() >= deadline:
            raise ClusterError(f"{name} did not {purpose} within {timeout:g} s. It is slow, or cut off.")
        if reminder.is_due():
            _log.warning("Waiting for %s to %s.", name, purpose)
    if (content := reply.result()) is None:
        raise ClusterError(f"{name} has died or is cut off.")
    if "failure" in content:
        raise ClusterError(f"{name} failed: {content['failure']}")
    return content["answer"]
