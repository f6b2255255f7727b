"""Runs each of the user's loggers on a thread of its own, so that none can stop or hold up training."""

import copy
import logging
import queue
import threading
import time
import weakref
from typing import Any

from estimator.loggers.base import Logger, Run
from estimator.loggers.uris import without_secrets
from monitors.terminal import printable

PATIENCE_SECS = 10.0
_POLL_SECS = 1.0
_MOST_WAITING = 10_000

_log = logging.getLogger(__name__)
_workers: dict[int, "_Worker"] = {}  # By the logger's `id`, so that its calls never overlap, even with one that hangs.
_this_thread = threading.local()


class Background:
    """One run's calls to one logger."""

    def __init__(self, logger: Logger, run: Run) -> None:
        if id(logger) not in _workers:
            _workers[id(logger)] = _Worker()
            weakref.finalize(logger, _workers.pop, id(logger))
        self.logger = logger
        self.run = run
        self.closed = threading.Event()
        self._worker = _workers[id(logger)]
        self._has_warned = False
        self._worker.put(self, "begin", ())

    def send(self, method: str, *arguments: Any) -> None:
        """Returns at once. The arguments are copied, as training goes on to change them."""
        if getattr(getattr(self.logger, method), "__func__", None) is getattr(Logger, method):
            return
        if self._worker.calls.qsize() < _MOST_WAITING or method == "end":
            self._worker.put(self, method, copy.deepcopy(arguments))
        else:
            self.warn(f"it is {_MOST_WAITING:,} calls behind, so newer ones are dropped")

    def close(self) -> None:
        self._worker.put(self, "close", ())

    def wait(self) -> None:
        """Waits for `close` for as long as the logger makes progress."""
        while not self.closed.wait(0.1):
            if time.monotonic() > self._worker.deadline:
                self.warn("it does not answer, and is not waited for")
                return

    def warn(self, problem: str) -> None:
        """Warns once, since a tracker that is down fails on every call."""
        level = logging.DEBUG if self._has_warned else logging.WARNING
        self._has_warned = True
        problem = printable(without_secrets(problem)).rstrip(".")
        _log.log(level, "The logger %s failed: %s. The run is not affected.", type(self.logger).__name__, problem)


def allow(seconds: float) -> None:
    """Lets a logger say, in the middle of a long call, that it makes progress and needs this much more time."""
    if worker := getattr(_this_thread, "worker", None):
        worker.deadline = time.monotonic() + seconds


class _Worker:
    """Makes a logger's calls in order. Its thread lives while a run is open, and does not keep the process alive."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[tuple[Background, str, tuple[Any, ...]]] = queue.SimpleQueue()
        self.deadline = 0.0  # After it, the logger counts as hanging.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._open: Background | None = None
        self._is_idle = True

    def put(self, sender: Background, method: str, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            if self._is_idle:
                self._is_idle = False
                self.deadline = time.monotonic() + PATIENCE_SECS
            self.calls.put((sender, method, arguments))
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="estimator-logger", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        _this_thread.worker = self
        while True:
            try:
                self._handle(*self.calls.get(timeout=_POLL_SECS))
            except queue.Empty:
                if self._open:
                    self._is_idle = False
                    allow(PATIENCE_SECS)
                    self._call(self._open, "poll")
            with self._lock:
                self._is_idle = self.calls.empty()
                if self._is_idle and not self._open:
                    self._thread = None
                    return

    def _handle(self, sender: Background, method: str, arguments: tuple[Any, ...]) -> None:
        if sender is not self._open:  # Runs that share a logger and overlap take turns.
            if self._open:
                self._call(self._open, "close")
            self._open = sender
            self._call(sender, "begin", sender.run)
        if method != "begin":
            self._call(sender, method, *arguments)
        if method == "close":
            self._open = None
            sender.closed.set()

    def _call(self, sender: Background, method: str, *arguments: Any) -> None:
        try:
            getattr(sender.logger, method)(*arguments)
        except BaseException as error:  # Some trackers' clients call sys.exit.
            sender.warn(f"{method} raised {type(error).__name__}: {error}")
        else:
            allow(PATIENCE_SECS)
