"""The tasks of a cluster, joined through torch.distributed. Values travel as safetensors bytes, never as pickles."""

import atexit
import contextlib
import datetime
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from estimator.distribute.cluster import Cluster, split_address
from estimator.distribute.liveness import Liveness
from estimator.distribute.rendezvous import interface_towards, join_store
from estimator.errors import ClusterError, ConfigError
from estimator.run.checkpoints import format

_UNUSED_TAG = 1
_TEN_YEARS = 3650 * 86400


class Group:
    """The workers, by rank, and after them the parameter servers. Collectives are among the workers alone.

    A process has one Group, which lasts from `fit` to `fit` unless one fails.
    """

    _current: ClassVar["Group | None"] = None

    @classmethod
    def of(cls, cluster: Cluster) -> "Group":
        if cls._current is None:
            cls._current = cls(cluster)
            atexit.register(cls._current.close)
        elif cls._current.tasks != cluster.members:
            raise ConfigError("This process has already joined another cluster. Start one process for each.")
        return cls._current

    def __init__(self, cluster: Cluster) -> None:
        self.tasks = cluster.members
        self.num_workers = len(cluster.workers)
        self.rank = self.tasks.index(cluster.task)
        self._timeout = cluster.timeout_secs
        self._has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
        self._was_interrupted = False
        self._background: Any = None
        if dist.is_initialized():
            raise ConfigError("torch.distributed is already set up. Leave init_process_group to the Estimator.")
        host, port = split_address(cluster.rendezvous_address)
        deadline = time.monotonic() + self._timeout
        self._store, admit = join_store(host, port, self._timeout, self.tasks, self.rank)
        self._liveness = Liveness(self._store.clone(), self.tasks, self.rank)
        with self.together():
            self._wait_for_all(deadline, admit)
            if interface := interface_towards(host, port):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            timeout = datetime.timedelta(seconds=self._timeout)
            # NCCL connects only when a tensor on a GPU is first sent.
            backend = "cpu:gloo,cuda:nccl" if self._has_nccl else "gloo"
            with self.waiting("connect"):
                # A clone, so that a reference to the process group (DDP keeps one) does not hold the store's port open.
                store = self._store.clone()
                size = len(self.tasks)
                dist.init_process_group(backend, store=store, rank=self.rank, world_size=size, timeout=timeout)
                has_servers = self.num_workers < len(self.tasks)
                self.workers: Any = dist.new_group(list(range(self.num_workers)), timeout) if has_servers else None

    def sum(self, array: np.ndarray | torch.Tensor, purpose: str) -> None:
        """Adds up the workers' arrays in place. All get the same bits, in every run."""
        with self.waiting(purpose):
            dist.all_reduce(torch.as_tensor(array), group=self.workers)

    def background_gather(self) -> Callable[[Any, str], list[Any]]:
        """Returns a `gather` with its own connections, for one thread beside training. All tasks must ask together."""
        if self._background is None:
            with self.waiting("connect"):
                self._background = dist.new_group(timeout=datetime.timedelta(seconds=self._timeout), backend="gloo")

        def gather(value: Any, purpose: str) -> list[Any]:
            try:
                return gather_values(value, self._background)
            except (RuntimeError, ValueError) as error:
                raise ClusterError(self._liveness.explain(purpose)) from error

        return gather

    def send(self, value: Any, peer: int) -> None:
        """Like `recv`, this belongs inside `waiting`. Threads may use both at once, for different peers."""
        message = encode(value)
        dist.send(torch.tensor([len(message)]), peer)
        dist.send(message, peer)

    def recv(self, peer: int, *, wait_forever: bool = False) -> Any:
        """With `wait_forever` there is no timeout: poll `require_alive` meanwhile, and cancel with `disconnect`."""
        size = torch.tensor([0])
        _recv_into(size, peer, datetime.timedelta(seconds=_TEN_YEARS if wait_forever else self._timeout))
        message = torch.empty(int(size), dtype=torch.uint8)
        dist.recv(message, peer)
        return decode(message)

    def require_alive(self, peers: Sequence[int]) -> None:
        if peers and self._liveness.has_lost(peers, self._timeout):
            raise ClusterError(self._liveness.explain("answer", peers))

    def disconnect(self, peers: Sequence[int]) -> None:
        """Makes every `recv` from `peers` raise. gloo cannot cancel one, but closes its connections on a timeout."""
        for peer in peers:
            with contextlib.suppress(RuntimeError):
                _recv_into(torch.tensor([0]), peer, datetime.timedelta(milliseconds=1), tag=_UNUSED_TAG)

    @contextlib.contextmanager
    def waiting(self, purpose: str, peers: Sequence[int] | None = None) -> Iterator[None]:
        """Wraps an exchange with all workers, or with `peers`, so that a delay or a failure names the task at fault."""
        if peers is None:
            self._liveness.collectives += 1
        with self._liveness.waiting(purpose, peers):
            try:
                yield
            except RuntimeError as error:
                if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                    raise
                raise ClusterError(self._liveness.explain(purpose, peers)) from error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except ClusterError as error:
            self.close(error.cause)
            raise
        except Exception as error:
            self.close(f"{self.tasks[self.rank]} failed: {type(error).__name__}: {error}")
            raise
        except BaseException:  # A second Ctrl-C or sys.exit may come in mid-step, with a collective under way.
            self._was_interrupted = True
            raise

    def close(self, failure: str | None = None) -> None:
        """Leaves the cluster, which breaks any exchange that the others are waiting in."""
        if self._store is None:
            return
        self._liveness.stop(failure)
        if dist.is_initialized():
            if failure:  # Destroying the group closes no connection while anything still refers to it.
                self.disconnect([rank for rank in range(len(self.tasks)) if rank != self.rank])
            if self._has_nccl and (failure or self._was_interrupted):
                # Destroying would wait for NCCL's pending collectives, which the other workers may never enter.
                dist.distributed_c10d._abort_process_group()  # noqa: SLF001
            else:
                dist.destroy_process_group()
        Group._current = None
        self.workers = None
        self._background = None
        self._store = None

    def _wait_for_all(self, deadline: float, admit: Callable[[], None]) -> None:
        with self._liveness.waiting("join"):
            while absent := self._liveness.absent():
                admit()
                if failure := self._liveness.reported_failure():
                    raise ClusterError(failure)
                if time.monotonic() > deadline:
                    raise ClusterError(f"{self._liveness.names(absent)} did not join within {self._timeout:g} s.")
                time.sleep(0.02)


def _recv_into(into: torch.Tensor, peer: int, timeout: datetime.timedelta, tag: int = 0) -> None:
    work = dist.irecv(into, peer, tag=tag)
    assert work is not None
    work.wait(timeout)


def gather_values(value: Any, group: Any) -> list[Any]:
    """Returns the value of every member of one of torch's process groups, by rank."""
    message = encode(value)
    rank = dist.get_rank(group)
    members = dist.get_world_size(group)
    sizes = torch.zeros(members, dtype=torch.int64)
    sizes[rank] = len(message)
    dist.all_reduce(sizes, group=group)
    slots = torch.zeros(members, -(-int(sizes.max()) // 8) * 8, dtype=torch.uint8)  # 8-byte aligned.
    slots[rank, : len(message)] = message
    dist.all_gather(list(slots), slots[rank].clone(), group=group)
    return [decode(slot[:size]) for slot, size in zip(slots, sizes.tolist(), strict=True)]


def encode(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(format.CheckpointFile.of([value], "message").to_bytes()), dtype=torch.uint8)


def decode(message: torch.Tensor) -> Any:
    return format.view_part(message.numpy().data).state()[0]
