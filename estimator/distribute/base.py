"""The distribution of one process, which is also the interface that the others implement."""


class Distribution:
    """The workers that take each step together. This class is a single process, with nobody to wait for."""

    rank = 0
    num_replicas = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0
