"""The device that a TorchEstimator trains on, and what NCCL requires of the workers' devices."""

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any

import torch

from estimator.distribute import Distribution
from estimator.distribute.cluster import Cluster
from estimator.distribute.gpus import local_rank
from estimator.errors import ConfigError

# Torch's generator for MPS is private, so this stands in for it.
_MPS_GENERATOR = types.SimpleNamespace(
    manual_seed=torch.mps.manual_seed, get_state=torch.mps.get_rng_state, set_state=torch.mps.set_rng_state
)


def choose_device(given: str | torch.device | None, cluster: Cluster) -> torch.device:
    """Resolves the `device` argument. A worker's own GPU also becomes the process's current device."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    default = "cuda" if count else "cpu"
    apple = ["mps", "mps:0"] if torch.backends.mps.is_available() else []
    known = dict.fromkeys(["cpu", default, *(f"cuda:{index}" for index in range(count)), *apple])
    name = default if given is None else str(given)
    if name not in known:
        raise ConfigError(f"There is no device {name!r} to train on. This process has: {', '.join(known)}.")
    if name == "cpu":
        return torch.device(name)
    if name in apple:
        if len(cluster.workers) > 1:
            raise ConfigError("Torch cannot average gradients over workers on 'mps'. Use one worker, or device='cpu'.")
        return torch.device("mps", 0)
    if name == "cuda" and (rank := local_rank(cluster)) is not None:
        if rank >= count > 1 and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise ConfigError(
                f"There is no device 'cuda:{rank}' for local rank {rank}, since this machine has {count} GPUs. "
                "Start at most one worker for each GPU, or use device='cpu'."
            )
        torch.cuda.set_device(rank % count)  # Or `.cuda()` in every worker's script would mean the first.
    torch.cuda.init()  # Its generators exist only from here on.
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def generators_of(device: torch.device) -> list[Any]:
    """Returns the global random generators that a device has beside the CPU's."""
    if device.type == "cuda":
        return [torch.cuda.default_generators[device.index]]
    return [_MPS_GENERATOR] if device.type == "mps" else []


@contextlib.contextmanager
def limiting_memory(device: torch.device, fraction: float) -> Iterator[None]:
    """On MPS the limit outlasts the block, as torch cannot tell what it was before."""
    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            before = torch.cuda.get_per_process_memory_fraction(device)
            undo.callback(torch.cuda.set_per_process_memory_fraction, before, device)
            torch.cuda.set_per_process_memory_fraction(fraction, device)
        elif device.type == "mps":
            torch.mps.set_per_process_memory_fraction(fraction)
        yield


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda"


def check_devices(device: torch.device, distribution: Distribution) -> None:
    """Refuses workers that share a GPU, which NCCL fails on, or of which only some have one, which would hang."""
    if distribution.num_replicas == 1:
        return
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus = distribution.gather(own, "start")
    if any(gpus) and not all(gpus):
        raise ConfigError(
            f"The worker of rank {gpus.index(None)} is on the CPU, while others are on a GPU. "
            "Give each worker a GPU, or give all of them device='cpu'."
        )
    for rank, gpu in enumerate(gpus):
        if gpu and (first := gpus.index(gpu)) != rank:
            raise ConfigError(
                f"The workers of ranks {first} and {rank} are on the same GPU ({gpu}), but NCCL needs one for each. "
                "Start at most one worker for each GPU, and leave the index out of `device`. Or use device='cpu'."
            )
