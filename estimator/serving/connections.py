"""Limits on connections, which uvicorn leaves to a proxy: how many are open, and how long a client may take."""

import asyncio
import os
import socket
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1000


class Server(uvicorn.Server):
    """asyncio accepts a whole backlog at once, before `Connection` can drop any, and so would run out of files.

    It is therefore told of a short backlog, and the kernel afterwards of a long one.
    """

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        backlog = self.config.backlog
        self.config.backlog = _capacity() // 8 + 1
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(backlog)


class Connection(H11Protocol):
    """A client has `timeout` seconds to send a request, from its first byte, and as long to read the answer."""

    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = timeout

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > _capacity():  # Silent clients must not lock out the health check.
            waiting = [each for each in self.connections if isinstance(each, Connection) and not each.is_answering]
            oldest = min(waiting, key=lambda each: each.waiting_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._timer.cancel()
            self._start_timer()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()  # After a reset, uvicorn's timer would keep the buffers for minutes.
        super().connection_lost(exc)

    @property
    def _is_idle(self) -> bool:
        return self.timeout_keep_alive_task is not None

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete

    def _start_timer(self) -> None:
        self.waiting_since = time.monotonic()
        self._timer = self.loop.call_later(self._timeout, self._drop_if_late)

    def _drop_if_late(self) -> None:
        if self.transport.get_write_buffer_size() or not (self._is_idle or self.is_answering):
            self.transport.abort()


def _capacity() -> int:
    """Leaves half of the files that the process may open for loading an export, and for a burst of connections."""
    files = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else -1
    return min(MAX_CONNECTIONS, files // 2) if files > 0 else MAX_CONNECTIONS
