"""Questions and answers in JSON, through a store that the evaluator hosts.

Each question has a connection of its own, so the evaluator may be restarted between two of them.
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

from estimator.distribute.cluster import split_address
from estimator.distribute.reminder import Reminder
from estimator.distribute.rendezvous import host_store, reach_store
from estimator.errors import ClusterError

POLL_SECS = 0.01
_QUESTION = "question"
_COLLECTION_SECS = 3

_log = logging.getLogger(__name__)


class Mailbox:
    """The evaluator's end. The port is open for as long as this object lives."""

    def __init__(self, address: str, timeout: float) -> None:
        self._store = host_store(*split_address(address), timeout)

    def has_question(self) -> bool:
        return self._store.check([_QUESTION])

    def answer(self, respond: Callable[[Any], Any]) -> None:
        """Sends back what `respond` makes of the question. If it raises, the asker is told why."""
        key, question = json.loads(self._store.get(_QUESTION))
        self._store.delete_key(_QUESTION)
        try:
            reply = json.dumps({"answer": respond(question)}, default=lambda array: array.tolist())
        except Exception as error:
            self._send(key, json.dumps({"failure": f"{type(error).__name__}: {error}"}))
            raise
        self._send(key, reply)

    def close(self) -> None:
        del self._store

    def _send(self, key: str, reply: str) -> None:
        """Stays until the reply is collected, since the store may close next."""
        self._store.set(key, reply)
        deadline = time.monotonic() + _COLLECTION_SECS
        while self._store.check([key]) and time.monotonic() < deadline:
            time.sleep(POLL_SECS)


def ask(address: str, question: Any, purpose: str, timeout: float) -> Any:
    """Returns the evaluator's answer, and says meanwhile that it is waiting for it to `purpose`."""
    host, port = split_address(address)
    name, deadline = f"the evaluator ({host}:{port})", time.monotonic() + timeout
    store, key = reach_store(host, port, timeout, "the evaluator"), uuid.uuid4().hex
    reply: futures.Future[dict[str, Any] | None] = futures.Future()

    def exchange() -> None:
        with contextlib.suppress(RuntimeError):
            store.set(_QUESTION, json.dumps([key, question]))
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
    threading.Thread(target=exchange, name="mailbox", daemon=True).start()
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
