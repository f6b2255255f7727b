"""Lets one worker read a whole parameter while the others wait for it, as when a monitor runs on the chief alone.

A collective would need all of them to ask at once. Instead each worker has a thread for each of the others, which
answers requests for its slices. No lock is needed: slices change only between two collectives, so never while any
worker is in a monitor.
"""

import contextlib
import datetime
import threading
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from estimator.backends.torch import dtensors
from estimator.distribute.group import Group

# Tags. The Group's own messages have 0 and 1.
_REQUEST = 2
_REPLY = 3
_DONE = -1
_FOR_EVER = datetime.timedelta(days=3650)
_GRACE_SECS = 5


class Peers:
    """Serves the slices of `parameters`, which all workers list in the same order."""

    def __init__(self, group: Group, parameters: Sequence[torch.Tensor]) -> None:
        self._group = group
        self._parameters = parameters
        self._others = [rank for rank in range(group.num_workers) if rank != group.rank]

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        """Returns a copy on the CPU."""
        number = next(number for number, each in enumerate(self._parameters) if each is parameter)
        whole = torch.empty(parameter.shape, dtype=parameter.dtype)
        axis = dtensors.axis_of(parameter)
        whole[dtensors.own_region(parameter)] = dtensors.local(parameter)
        for peer in self._others:
            target = whole[dtensors.region(whole.shape, axis, peer, self._group.num_workers)]
            if target.numel():
                with self._group.waiting("send a slice", [peer]):
                    dist.send(torch.tensor([number]), peer, tag=_REQUEST)
                    received = target.new_empty(target.shape)
                    dist.recv(received, peer, tag=_REPLY)
                target.copy_(received)
        return whole

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """It ends once all workers have left the block, or the cluster has failed."""
        threads = [threading.Thread(target=self._serve, args=(peer,), daemon=True) for peer in self._others]
        for thread in threads:
            thread.start()
        patience: float | None = _GRACE_SECS
        try:
            yield
            patience = None
        finally:
            if dist.is_initialized():
                for peer in self._others:
                    with contextlib.suppress(RuntimeError):  # It has gone already.
                        dist.send(torch.tensor([_DONE]), peer, tag=_REQUEST)
            for thread in threads:
                thread.join(patience)

    def _serve(self, peer: int) -> None:
        request = torch.tensor([_DONE])
        with contextlib.suppress(RuntimeError, ValueError):  # The training thread reports a lost worker.
            while work := dist.irecv(request, peer, tag=_REQUEST):
                work.wait(_FOR_EVER)
                if request.item() == _DONE:
                    return
                dist.send(dtensors.local(self._parameters[int(request)]).cpu().contiguous(), peer, tag=_REPLY)
