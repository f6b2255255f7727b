"""How a Step's work is shared among processes. torch is imported only when there is more than one."""

from typing import TYPE_CHECKING

from estimator.distribute.base import Distribution, require_torch
from estimator.distribute.cluster import Cluster


def connect(cluster: Cluster) -> Distribution:
    """Returns this process's share of the cluster, once all its tasks have met."""
    if len(cluster.members) < 2:
        return Distribution()
    require_torch()
    from estimator.distribute.data_parallel import DataParallel
    from estimator.distribute.group import Group

    return DataParallel(Group.of(cluster))
