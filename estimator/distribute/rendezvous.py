"""torch's TCPStore, a table of keys and values that one task hosts and others reach over the network."""

import contextlib
import datetime
import logging
import os
import socket
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from estimator.distribute.cluster import Task
from estimator.distribute.network import is_loopback
from estimator.distribute.reminder import Reminder
from estimator.errors import ClusterError

_log = logging.getLogger(__name__)


def meet(host: str, port: int, timeout: float, tasks: Sequence[Task], rank: int) -> Any:
    """Returns a cluster's store. It holds nothing of an earlier attempt, whose addresses and beats would mislead."""
    chief, joins = str(tasks[0]), f"joins/{rank}"
    is_launchers = os.environ.get("MASTER_PORT") == str(port)  # Unless `master` names another.
    if is_launchers and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # It outlives every attempt.
        prefix = f"estimator/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = dist.PrefixStore(prefix, reach_store(host, port, timeout, "the launcher"))
        return dist.PrefixStore(str(store.add(joins, 1)), store)
    if rank == 0:
        return host_store(host, port, timeout)
    deadline, reminder = time.monotonic() + timeout, Reminder()
    while True:
        store = reach_store(host, port, timeout, chief)
        with contextlib.suppress(RuntimeError):  # It has just closed.
            if store.add(joins, 1) == 1:
                return store
        problem = f"{chief} has met {tasks[rank]} before"
        if time.monotonic() > deadline:
            raise ClusterError(f"{problem}. Either two tasks have that index, or this one was restarted alone.")
        if reminder.is_due():
            _log.warning("Waiting for a restart of all the tasks, since %s.", problem)
        time.sleep(0.25)


def host_store(host: str, port: int, timeout: float) -> Any:
    """Listens on every interface, since `host` may be a name that only others can resolve, unless it is loopback."""
    try:
        descriptor = None
        if is_loopback(host):
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            port, descriptor = listener.getsockname()[1], listener.detach()
        limit = datetime.timedelta(seconds=timeout)
        return dist.TCPStore(host, port, None, True, limit, wait_for_workers=False, master_listen_fd=descriptor)
    except (OSError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot listen at {host}:{port}: {error}. It must be a free port of this task's own machine."
        ) from error


def reach_store(host: str, port: int, timeout: float, owner: str) -> Any:
    """Connects once `owner` listens."""
    _wait_for_port(host, port, timeout, owner)
    try:
        return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=timeout))
    except RuntimeError as error:
        raise ClusterError(f"Cannot meet {owner} at {host}:{port}: {error}.") from error


def _wait_for_port(host: str, port: int, timeout: float, owner: str) -> None:
    """The store's own client would wait in silence, and deaf to Ctrl-C."""
    deadline, reminder = time.monotonic() + timeout, Reminder()
    while True:
        try:
            return socket.create_connection((host, port), timeout=1).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ClusterError(f"{owner} did not open {host}:{port} within {timeout:g} s ({error}).") from None
            if reminder.is_due():
                _log.warning("Waiting for %s to open %s:%d.", owner, host, port)
            time.sleep(0.05)
