"""Turns the signals that ask a process to end into a flag, which the loop reads between steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from estimator.distribute import loader_workers
from estimator.errors import Interrupted

DEFERRED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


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
        for signum in DEFERRED if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(signum) not in (signal.SIG_IGN, None):  # None is a handler that we could not restore.
                stack.callback(signal.signal, signum, signal.signal(signum, handle))
        stack.enter_context(sparing_loader_workers())
        yield
    if received:
        raise_for(received[0])


def sparing_loader_workers() -> contextlib.AbstractContextManager[None]:
    """DataLoader workers that start in this block outlive a deferred signal to the whole process group."""
    return loader_workers.shielded(DEFERRED)


def raise_for(signum: int) -> None:
    raise KeyboardInterrupt if signum == signal.SIGINT else Interrupted(signum)
