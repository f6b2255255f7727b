"""Remote procedure calls from workers to parameter servers, over the Group's `send` and `recv`."""

import concurrent.futures as futures
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from estimator.distribute.liveness import HEARTBEAT_SECS

if TYPE_CHECKING:
    from estimator.distribute.group import Group

_PURPOSES = {"look_up": "send rows", "apply": "update its rows", "read": "send its part of a table"}


class Servers:
    """A worker's client for the `ps` tasks. `interrupt` is called with any signal that one of them has received."""

    def __init__(self, group: "Group", interrupt: Callable[[int], None]) -> None:
        self.group = group
        self._interrupt = interrupt
        self._ranks = range(group.num_workers, len(group.tasks))

    def __len__(self) -> int:
        return len(self._ranks)

    def ask_each(self, request: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Sends `request` to each server in `arguments`, so that they work concurrently, and returns the replies."""
        for server, own in arguments.items():
            with self.group.waiting("take a request", [self._ranks[server]]):
                self.group.send((request, own), self._ranks[server])
        replies = []
        for server in arguments:
            with self.group.waiting(_PURPOSES.get(request, "answer"), [self._ranks[server]]):
                reply, signum = self.group.recv(self._ranks[server])
            if signum:
                self._interrupt(signum)
            replies.append(reply)
        return replies

    def ask(self, server: int, request: str, *arguments: Any) -> Any:
        return self.ask_each(request, {server: arguments})[0]

    def ask_all(self, request: str, *arguments: Any) -> list[Any]:
        return self.ask_each(request, dict.fromkeys(range(len(self)), arguments))


class Server:
    """Handles a request named "x" with its method `on_x`, until every worker has sent "end".

    Each worker has a thread, as an evaluation may give it more batches than the others. There are no locks: only the
    chief changes anything, and only while the other workers wait for it.

    Attributes:
        signum: A signal to pass on with every reply, so that the workers save and stop.
    """

    def __init__(self, group: "Group") -> None:
        self.group = group
        self.signum: int | None = None
        self._answered = 0

    def interrupt(self, signum: int) -> None:
        self.signum = self.signum or signum

    def on_end(self) -> None:
        """A worker has no more requests."""

    def run(self) -> None:
        """Waits for as long as the workers are alive, since they may have much to do that needs no table."""
        group = self.group
        with futures.ThreadPoolExecutor(group.num_workers, "ps") as pool:
            serving = {pool.submit(self._serve_worker, rank): rank for rank in range(group.num_workers)}
            try:
                while serving:
                    self._watch(serving)
            finally:
                group.disconnect(list(serving.values()))

    def _watch(self, serving: dict[futures.Future[None], int]) -> None:
        """Checks on the workers until a request is answered, which restarts the timer of the "Waiting for" warning."""
        answered = self._answered
        with self.group.waiting("ask for rows", list(serving.values())):
            while serving and answered == self._answered:
                for future in futures.wait(serving, HEARTBEAT_SECS, futures.FIRST_EXCEPTION).done:
                    future.result()
                    del serving[future]
                self.group.require_alive(list(serving.values()))

    def _serve_worker(self, rank: int) -> None:
        request = None
        while request != "end":
            request, arguments = self.group.recv(rank, wait_forever=True)
            self.group.send((getattr(self, f"on_{request}")(*arguments), self.signum), rank)
            self._answered += 1
