"""How a Step's work is shared among processes."""

from estimator.distribute.base import Distribution

__all__ = ["Distribution"]
