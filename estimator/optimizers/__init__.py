"""Optimizers for NumPy models. Each holds settings only; `bind` returns the Updater that holds the state."""

from estimator.optimizers.base import Optimizer
from estimator.optimizers.gradients import SparseRows, clip_by_global_norm, global_norm
from estimator.optimizers.rules import SGD, Adagrad, Adam, AdamW, ByPrefix, Ftrl, RMSProp

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ByPrefix",
    "Ftrl",
    "Optimizer",
    "RMSProp",
    "SparseRows",
    "clip_by_global_norm",
    "global_norm",
]
