"""Turns the signals that ask a process to end into a flag, which the loop reads between steps.

A DataLoader's worker processes must live through such a signal too, so that the run can finish its step and save.
torchrun, systemd, Slurm and a terminal's Ctrl-C signal all of a job's processes, and torch raises in the main process
as soon as a worker dies. So workers start with those signals blocked. A signal mask, unlike a handler, is inherited
through fork and exec, holds while the worker is still importing, and is not replaced by torch.

A loader may be hidden inside a generator or a monitor, and torch has no hook that runs before a worker starts. That is
why multiprocessing itself is wrapped, for the length of a `fit`. Other processes start as they always do.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import connection, parent_process
from multiprocessing.process import BaseProcess
from typing import Any

from estimator.data.loader_pass import idle_workers
from estimator.data.loaders import torch_generators
from estimator.errors import Interrupted

DEFERRED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]

_WORKER_TARGET = "_worker_loop"  # In torch's DataLoader and in torchdata's StatefulDataLoader.
_EXIT_SECS = 1

_shielded: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


@contextlib.contextmanager
def deferred(notify: Callable[[int], None]) -> Iterator[None]:
    """Defers signals: calls `notify` on each, and raises when the block ends. A second Ctrl-C raises at once.

    Off the main thread Python delivers no signals, and this does nothing.
    """
    received: list[int] = []

    def handle(signum: int, frame: object) -> None:
        if signum == signal.SIGINT and signum in received:
            raise KeyboardInterrupt
        received.append(signum)
        notify(signum)

    with contextlib.ExitStack() as stack:
        for signum in DEFERRED:
            # None is a handler that we could not restore.
            if _is_main_thread() and signal.getsignal(signum) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, signum, signal.signal(signum, handle))
        stack.enter_context(sparing_loader_workers())
        yield
    if received:
        raise_for(received[0])


@contextlib.contextmanager
def after(seconds: float | None, notify: Callable[[int], None]) -> Iterator[None]:
    """Calls `notify` as for SIGUSR1 if the block lasts so long."""
    with contextlib.ExitStack() as stack:
        if seconds is not None:
            signum = getattr(signal, "SIGUSR1", signal.SIGTERM)
            timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), notify, [signum])
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
        yield


def raise_for(signum: int) -> None:
    raise KeyboardInterrupt if signum == signal.SIGINT else Interrupted(signum)


@contextlib.contextmanager
def sparing_loader_workers() -> Iterator[None]:
    """Makes the DataLoader workers that start in this block outlive a deferred signal. Windows has no signal masks."""
    if not hasattr(signal, "pthread_sigmask") or not _is_main_thread():
        yield
        return
    from multiprocessing import resource_tracker

    idle_workers.clear()  # They may have been started without the mask.
    start_process = BaseProcess.start

    def start(process: Any) -> None:
        if getattr(vars(process).get("_target"), "__name__", None) == _WORKER_TARGET:
            _start_worker(process, start_process)
        else:
            start_process(process)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(BaseProcess, "start", start))
        # multiprocessing's own helper process withstands only SIGINT and SIGTERM.
        stack.enter_context(_replaced(resource_tracker, "_IGNORED_SIGNALS", tuple(DEFERRED)))
        if torch_data := sys.modules.get("torch.utils.data"):
            loader_type = torch_data.DataLoader
            stack.enter_context(_replaced(loader_type, "__iter__", _replacing_old_workers(loader_type.__iter__)))
        yield


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _start_worker(process: Any, start: Callable[[Any], None]) -> None:
    """Starts `process` with the signals blocked. Its `terminate` can then not use SIGTERM, and gets a pipe instead."""
    from multiprocessing import forkserver, get_start_method, resource_tracker

    receiver, sender = connection.Pipe(duplex=False)
    vars(process)["_target"] = functools.partial(_run_worker, receiver, vars(process)["_target"])
    with receiver, contextlib.ExitStack() as stack:
        if (getattr(process, "_start_method", None) or get_start_method()) != "fork":
            resource_tracker.ensure_running()  # Starting it later would undo the mask.
            stack.enter_context(_replaced(forkserver, "connect_to_new_process", _fork_server().connect_to_new_process))
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, DEFERRED))
        start(process)
    popen = vars(process)["_popen"]
    popen.terminate = functools.partial(_terminate, weakref.proxy(popen), sender)
    _shielded.add(process)


@functools.cache
def _fork_server() -> Any:
    """The workers get a fork server of their own, since it passes its signal mask on to every process that it makes."""
    from multiprocessing import forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)  # noqa: SLF001
    return server


def _terminate(popen: Any, sender: connection.Connection) -> None:
    with contextlib.suppress(OSError):  # It has already exited.
        sender.send_bytes(b"")
    if popen.wait(_EXIT_SECS) is None:
        popen.kill()


def _run_worker(receiver: connection.Connection, target: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Runs in the worker, which exits when the main process terminates it or dies."""

    def watch() -> None:
        parent = parent_process()
        assert parent is not None
        connection.wait([receiver, parent.sentinel])
        os._exit(0)  # torch would report any other status as a crash.

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
    # A program that the dataset runs, such as curl or ffmpeg, inherits the mask too.
    with _replaced(subprocess.Popen, "terminate", subprocess.Popen.kill):
        target(*args, **kwargs)


def _replacing_old_workers(iterate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps `DataLoader.__iter__`, so that it replaces any persistent workers that were started without the mask."""

    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Any:
        if not all(worker in _shielded for worker in getattr(vars(loader).get("_iterator"), "_workers", ())):
            generators = [sys.modules["torch"].default_generator, *torch_generators(loader)]
            states = [generator.get_state() for generator in generators]
            loader._iterator = loader._get_iterator()  # noqa: SLF001
            for generator, state in zip(generators, states, strict=True):  # So that the epoch is shuffled as before.
                generator.set_state(state)
        return iterate(loader)

    return __iter__


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
