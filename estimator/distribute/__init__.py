"""Distributed training. torch.distributed is imported only when a cluster has more than one process."""

from estimator.distribute.base import Distribution, require_torch
from estimator.distribute.cluster import Cluster
from estimator.distribute.virtual import VirtualWorkers


def connect(cluster: Cluster) -> Distribution:
    """Waits for all the cluster's tasks to join, and returns this process's Distribution."""
    processes = _join(cluster)
    return VirtualWorkers(processes, cluster.virtual_workers) if cluster.virtual_workers else processes


def _join(cluster: Cluster) -> Distribution:
    if len(cluster.members) < 2:
        return Distribution()
    require_torch()
    from estimator.distribute.data_parallel import DataParallel
    from estimator.distribute.group import Group

    return DataParallel(Group.of(cluster))
