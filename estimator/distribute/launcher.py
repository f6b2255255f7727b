"""Runs one command as several workers on this machine, with the part of torchrun that starts and ends processes.

The rest of torchrun would listen on every interface, exit with 1 whatever happened, and give a save 30 s.
"""

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from estimator.distribute import signals
from estimator.distribute.base import require_torch
from estimator.errors import EstimatorError
from estimator.storage import scratch

_LAUNCHER_PID = "ESTIMATOR_LAUNCHER_PID"
_HOST = "127.0.0.1"
_GRACE_SECS = 10  # For the others to learn of a failure and report it.


def launch(arguments: Sequence[str], count: int) -> int:
    """Runs Python with `arguments` in `count` workers, passes signals on to them, and returns the job's exit status."""
    require_torch()
    from estimator.distribute.rendezvous import host_store

    store = host_store(_HOST, 0, _GRACE_SECS)
    common = shared_environment(count) | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    common |= {"MASTER_ADDR": _HOST, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environments = {rank: common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}
    with _started(arguments, environments) as workers:
        received = _supervise(workers)
        statuses = [worker.poll() for worker in workers]
    if received and any(status is None or status < 0 for status in statuses):  # Signalled before training began.
        return 128 + received[0]
    return _exit_status(statuses)


def end_with_launcher() -> None:
    """Kills this process when its launcher dies. An orphan would train on and keep model_dir locked."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    if launcher := os.environ.pop(_LAUNCHER_PID, None):
        threading.Thread(target=watch, args=(int(launcher),), name="launcher-watch", daemon=True).start()


def shared_environment(count: int) -> dict[str, str]:
    """Returns the variables with which `count` child processes share the cores, and can `end_with_launcher`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", max(1, cores // count))
    return {"OMP_NUM_THREADS": str(threads), _LAUNCHER_PID: str(os.getpid())}


@contextlib.contextmanager
def _started(arguments: Sequence[str], envs: dict[int, dict[str, str]]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Starts the workers, each in a session of its own, and kills any that outlast the block."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    handlers = {signum: signal.getsignal(signum) for signum in (*signals.DEFERRED, signal.SIGQUIT)}

    def restore_handlers() -> None:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)

    with contextlib.ExitStack() as stack:
        stack.callback(restore_handlers)
        logs = DefaultLogsSpecs(str(stack.enter_context(scratch.folder("workers"))))
        context = start_processes("worker", sys.executable, dict.fromkeys(envs, tuple(arguments)), envs, logs)
        stack.callback(context.close, signal.SIGKILL)
        restore_handlers()  # start_processes installs its own handlers, even under nohup.
        yield [handler.proc for handler in context.subprocess_handlers.values()]  # type: ignore[attr-defined]


def _supervise(workers: Sequence[subprocess.Popen[bytes]]) -> list[int]:
    """Waits for the workers, at most a grace period after one fails. Forwards signals, and returns those received."""
    received: list[int] = []
    deadline = math.inf

    def forward(signum: int, frame: object) -> None:
        nonlocal deadline
        if signum == signal.SIGINT and signum in received:  # A second Ctrl-C waits for no save.
            deadline = time.monotonic() + 1
        received.append(signum)
        for worker in workers:
            worker.send_signal(signum)

    for signum in signals.DEFERRED:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, forward)
    while None in (statuses := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECS)
        time.sleep(0.05)
    return received


def _exit_status(statuses: Sequence[int | None]) -> int:
    """Returns the highest status: a worker that merely saw another fail exits with 1, so any other says more."""
    for rank, status in enumerate(statuses):
        if status and status < 0:
            raise EstimatorError(
                f"worker {rank} was killed by {signal.Signals(-status).name}. Run the same command again to continue."
            )
    return max(status or 0 for status in statuses)
