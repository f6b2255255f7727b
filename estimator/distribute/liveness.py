"""Knows which tasks are alive and how far each has come, so that a wait or a failure can name its cause.

torch.distributed reports only that a connection closed or timed out. So a thread in each task writes a heartbeat to
the cluster's store and reads the others'. Only that thread uses the store, whose calls hang when its host is cut off.
"""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from estimator.distribute.base import Reminder
from estimator.distribute.cluster import Task

HEARTBEAT_SECS = 0.25
_SILENCE_SECS = 3

_log = logging.getLogger(__name__)


class Liveness:
    """One task's view of the others.

    Attributes:
        collectives: How many collective operations this task has entered. A worker that has entered fewer is late.
    """

    def __init__(self, store: Any, tasks: Sequence[Task], rank: int) -> None:
        self.collectives = 0
        self._store = store
        self._tasks = tasks
        self._rank = rank
        self._failure: str | None = None
        self._waiting: tuple[str, Sequence[int] | None, Reminder] | None = None
        self._heartbeats: dict[int, tuple[float, dict[str, Any]]] = {}  # By rank: when it last changed, and to what.
        self._polled = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._heartbeat_loop, name="liveness-heartbeat", daemon=True)
        self._thread.start()
        threading.Thread(target=self._warning_loop, name="liveness-warnings", daemon=True).start()

    def absent(self) -> list[int]:
        return [rank for rank in range(len(self._tasks)) if rank not in self._heartbeats]

    def names(self, ranks: Sequence[int]) -> str:
        return ", ".join(str(self._tasks[rank]) for rank in ranks)

    @contextlib.contextmanager
    def waiting(self, purpose: str, peers: Sequence[int] | None = None) -> Iterator[None]:
        """While the block runs, logs whom it is waiting for: `peers`, or by default the workers that are behind."""
        self._waiting = purpose, peers, Reminder()
        try:
            yield
        finally:
            self._waiting = None

    def reported_failure(self) -> str | None:
        failures = [(when, rank, beat["failure"]) for rank, (when, beat) in self._others() if beat["failure"]]
        return next((failure for _, _, failure in sorted(failures)), None)

    def has_lost(self, peers: Sequence[int], secs: float) -> bool:
        """Tells whether one of `peers`, or the chief, which hosts the store, has sent no heartbeat for `secs`."""
        return any(rank in peers or rank == 0 for rank in self._silent(secs))

    def explain(self, purpose: str, peers: Sequence[int] | None = None) -> str:
        """Returns why an operation failed, after waiting long enough to tell a dead task from a slow one."""
        deadline = time.monotonic() + _SILENCE_SECS + 6 * HEARTBEAT_SECS
        while not (failure := self.reported_failure()) and time.monotonic() < deadline:
            if self._silent():  # Any that died with it fall silent within a beat or so.
                deadline = min(deadline, time.monotonic() + 2 * HEARTBEAT_SECS)
            time.sleep(HEARTBEAT_SECS / 5)
        if failure:
            return failure
        if silent := self._silent():
            fate = "has died or is" if len(silent) == 1 else "have died or are"
            return f"{self.names(silent)} {fate} cut off from {self._tasks[self._rank]}."
        return f"{self.names(self._awaited(peers)) or 'Another task'} is alive, but did not {purpose} in time."

    def stop(self, failure: str | None = None) -> None:
        """Ends the heartbeat. After a `failure`, the others first get time to run into the same one themselves."""
        self._failure = failure
        if failure:
            time.sleep(2 * HEARTBEAT_SECS)
        self._stopped.set()
        self._thread.join(_SILENCE_SECS)

    def _others(self) -> list[tuple[int, tuple[float, dict[str, Any]]]]:
        return [item for item in list(self._heartbeats.items()) if item[0] != self._rank]

    def _silent(self, secs: float = 0) -> list[int]:
        secs = max(secs, _SILENCE_SECS)
        silent = [rank for rank, (when, _) in self._others() if self._polled - when > secs]
        store_is_lost = time.monotonic() - self._polled > secs
        return silent or ([0] if store_is_lost and self._rank else [])

    def _awaited(self, peers: Sequence[int] | None) -> Sequence[int]:
        if suspects := self.absent() or self._silent() or peers:
            return suspects
        workers = [(rank, beat) for rank, (_, beat) in self._others() if self._tasks[rank].type != "ps"]
        newest = max([self.collectives, *(beat["exchanges"] for _, beat in workers)])
        behind = [rank for rank, beat in workers if beat["exchanges"] < newest]
        return behind or [rank for rank, beat in workers if not beat["waiting"]]

    def _heartbeat_loop(self) -> None:
        """Writes and reads heartbeats. The chief stops last, since torch logs stack traces if its store is closed."""
        with contextlib.suppress(RuntimeError):  # The store is gone, which `_silent` infers from `_polled`.
            while not self._stopped.is_set():
                self._write(leaving=False)
                self._read()
                if 0 in self._heartbeats and self._heartbeats[0][1]["leaving"]:
                    break
                self._stopped.wait(HEARTBEAT_SECS / 10 if self.absent() else HEARTBEAT_SECS)
            self._write(leaving=True)
            deadline = time.monotonic() + 3 * HEARTBEAT_SECS
            while self._rank == 0 and time.monotonic() < deadline:
                self._read()
                if all(beat["leaving"] for _, (_, beat) in self._others()):
                    break
                time.sleep(HEARTBEAT_SECS / 10)

    def _write(self, *, leaving: bool) -> None:
        beat = {"exchanges": self.collectives, "waiting": bool(self._waiting), "failure": self._failure}
        self._store.set(f"beat/{self._rank}", json.dumps(beat | {"leaving": leaving, "clock": time.time()}))

    def _read(self) -> None:
        ranks = [
            rank for rank in range(len(self._tasks)) if rank in self._heartbeats or self._store.check([f"beat/{rank}"])
        ]
        beats = self._store.multi_get([f"beat/{rank}" for rank in ranks])
        self._polled = time.monotonic()
        for rank, beat in zip(ranks, map(json.loads, beats), strict=True):
            if rank not in self._heartbeats or self._heartbeats[rank][1] != beat:
                self._heartbeats[rank] = self._polled, beat

    def _warning_loop(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECS):
            if waiting := self._waiting:
                purpose, peers, reminder = waiting
                # Nobody is awaited while all are at work, as in a long backward pass.
                if reminder.is_due() and (awaited := self._awaited(peers)):
                    _log.warning("Waiting for %s to %s.", self.names(awaited), purpose)
