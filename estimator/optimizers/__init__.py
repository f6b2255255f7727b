"""Optimizers for NumPy models. Each holds settings only; `bind` returns the BoundOptimizer that holds the state."""

from estimator.optimizers.base import Optimizer
from estimator.optimizers.gradients import SparseRows, clip_by_global_norm, global_norm
from estimator.optimizers.rules import SGD, Adagrad, Adam, AdamW, ByPrefix, Ftrl, RMSProp

__all__ = [  # noqa: RUF022  They are by subject.
    "SGD", "Adagrad", "Adam", "AdamW", "Ftrl", "RMSProp", "ByPrefix",
    "Optimizer", "SparseRows", "clip_by_global_norm", "global_norm",  # For an optimizer or a Step of your own.
]  # fmt: skip
