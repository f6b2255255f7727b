"""How a Step's work is shared among processes. torch is imported only when there is more than one."""

from typing import TYPE_CHECKING

from estimator.distribute.base import Distribution, require_torch
from estimator.distribute.cluster import Cluster

if TYPE_CHECKING:
    from estimator.run_config import RunConfig


def connect(config: "RunConfig") -> Distribution:
    """Returns this process's share of `config`'s cluster, once all its tasks have met."""
    if len(Cluster.of(config).members) < 2:
        return Distribution()
    require_torch()
    from estimator.distribute.data_parallel import DataParallel
    from estimator.distribute.group import Group

    return DataParallel(Group.of(config))
