"""How tasks find each other: through a TCPStore (torch's key-value store) that one of them hosts."""

import contextlib
import datetime
import logging
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from estimator.distribute.base import Reminder
from estimator.distribute.cluster import Task, is_loopback
from estimator.errors import ClusterError

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.

_log = logging.getLogger(__name__)


def join_store(
    host: str, port: int, timeout: float, tasks: Sequence[Task], rank: int
) -> tuple[Any, Callable[[], None]]:
    """Returns the cluster's store, never one that holds the stale addresses and heartbeats of an earlier attempt.

    Also returns a function that lets in the tasks that have arrived. Keep calling it until all have joined.
    """
    chief = str(tasks[0])
    joins = f"joins/{rank}"
    is_launcher_port = os.environ.get("MASTER_PORT") == str(port)  # Unless `master` names another.
    if is_launcher_port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore("estimator", connect_store(host, port, timeout, "the launcher"))
        try:
            return _open_attempt(store) if rank == 0 else (_join_attempt(store, chief, timeout), _admit_nobody)
        except dist.DistError as error:
            raise ClusterError(f"The launcher at {host}:{port} has died or is cut off: {error}") from error
    if rank == 0:
        return host_store(host, port, timeout), _admit_nobody
    deadline = time.monotonic() + timeout
    reminder = Reminder()
    while True:
        store = connect_store(host, port, timeout, chief)
        with contextlib.suppress(RuntimeError):  # The store of an earlier attempt has just closed.
            if store.add(joins, 1) == 1:
                return store, _admit_nobody
        problem = f"{chief} has met {tasks[rank]} before"
        if time.monotonic() > deadline:
            raise ClusterError(f"{problem}. Either two tasks have that index, or this one was restarted alone.")
        if reminder.is_due():
            _log.warning("Waiting for a restart of all the tasks, since %s.", problem)
        time.sleep(0.25)


def _open_attempt(store: Any) -> tuple[Any, Callable[[], None]]:
    """Gives the chief a fresh prefix in a launcher's store, which survives restarts.

    The launcher's restart count cannot serve: a node that restarts only because another did does not count it. So each
    task draws a number on arrival, and the chief announces its prefix along with the last number that it has seen. An
    announcement that covers a task's number was made after that task arrived, and so not by a chief that is dead.
    """
    attempt = store.add("attempts", 1)

    def admit() -> None:
        with contextlib.suppress(RuntimeError):  # If the store is gone, the wait for the others times out.
            store.set("announcement", f"{attempt} {store.add('arrivals', 0)}")

    return dist.PrefixStore(str(attempt), store), admit


def _join_attempt(store: Any, chief: str, timeout: float) -> Any:
    arrival = store.add("arrivals", 1)
    deadline = time.monotonic() + timeout
    reminder = Reminder()
    while time.monotonic() < deadline:
        if store.check(["announcement"]):
            attempt, last_seen = map(int, store.get("announcement").split())
            if last_seen >= arrival:
                return dist.PrefixStore(str(attempt), store)
        if reminder.is_due():
            _log.warning("Waiting for %s to join.", chief)
        time.sleep(0.02)
    raise ClusterError(f"{chief} did not join within {timeout:g} s.")


def _admit_nobody() -> None:
    """Only the chief has tasks to let in, and only to a launcher's store."""


def host_store(host: str, port: int, timeout: float) -> Any:
    """Listens on every interface, since `host` may be a name that only others can resolve, unless it is loopback."""
    try:
        descriptor = None
        if is_loopback(host):
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            port = listener.getsockname()[1]
            descriptor = listener.detach()
        limit = datetime.timedelta(seconds=timeout)
        return dist.TCPStore(host, port, None, True, limit, wait_for_workers=False, master_listen_fd=descriptor)
    except (OSError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot listen at {host}:{port}: {error}. It must be a free port of this task's own machine."
        ) from error


def connect_store(host: str, port: int, timeout: float, owner: str) -> Any:
    """Connects once `owner` listens. It polls the port first, as TCPStore would wait silently and ignore Ctrl-C."""
    deadline = time.monotonic() + timeout
    reminder = Reminder()
    while True:
        try:
            socket.create_connection((host, port), timeout=1).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise ClusterError(f"{owner} did not open {host}:{port} within {timeout:g} s ({error}).") from None
            if reminder.is_due():
                _log.warning("Waiting for %s to open %s:%d.", owner, host, port)
            time.sleep(0.05)
    try:
        return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=timeout))
    except RuntimeError as error:
        raise ClusterError(f"Cannot meet {owner} at {host}:{port}: {error}.") from error


def interface_towards(host: str, port: int) -> str | None:
    """Returns the interface that leads to `host`, or None to leave the choice to gloo.

    By default gloo uses the one that the hostname resolves to. That is often loopback, unreachable from outside.
    """
    if is_loopback(host):
        return socket.if_indextoname(1)
    if sys.platform != "linux":
        return None
    import fcntl

    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # This only looks up the route, and sends nothing.
        ours = probe.getsockname()[0]
        if is_loopback(ours):  # `host` is our own name, and /etc/hosts sends it to loopback.
            return None
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == ours:
                    return name
    return None
