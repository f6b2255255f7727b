"""A worker's local rank, which decides the GPU that it takes.

Take it modulo the number of visible GPUs: a scheduler may show each task only its own, numbered from 0, as Slurm does
with --gpus-per-task.
"""

from estimator.distribute.cluster import Cluster, is_loopback, split_address, whole_variable


def local_rank(cluster: Cluster) -> int | None:
    """Returns this process's number among the workers of its machine, or None if it is not known to have any peers."""
    if (rank := whole_variable("LOCAL_RANK")) is not None:
        return rank
    if len(cluster.workers) < 2 or cluster.rank is None:
        return None
    if not all(task.address for task in cluster.workers):  # WORLD_SIZE and RANK, set by a job script.
        return whole_variable("SLURM_LOCALID")
    hosts = [split_address(task.address)[0].lower() for task in cluster.workers]
    hosts = ["localhost" if is_loopback(host) else host for host in hosts]
    host = hosts[cluster.rank]
    return hosts[: cluster.rank].count(host) if hosts.count(host) > 1 else None
