"""torch's TCPStore, a table of keys and values that one task hosts and others reach over the network."""

import datetime
import logging
import socket
import time
from typing import Any

import torch.distributed as dist

from estimator.distribute.network import is_loopback
from estimator.distribute.reminder import Reminder
from estimator.errors import ClusterError

_log = logging.getLogger(__name__)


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
