"""tf.train."""

from typing import Any

from estimator import VocabInfo, list_variables, load_variable
from estimator.compat import hooks, optimizers, parsing
from estimator.compat.model import latest_checkpoint
from estimator.compat.optimizers import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    ProximalAdagradOptimizer,
    ProximalGradientDescentOptimizer,
    RMSPropOptimizer,
    cosine_decay,
    exponential_decay,
    inverse_time_decay,
    piecewise_constant,
    polynomial_decay,
)
from estimator.compat.unsupported import missing_from

globals().update(hooks.STANDARD | parsing.MESSAGES)
piecewise_constant_decay = piecewise_constant


def get_global_step(graph: Any = None) -> Any:
    """Returns what stands for the global step in a schedule, or in a hook's fetches."""
    return optimizers.GLOBAL_STEP


get_or_create_global_step = get_global_step

__getattr__ = missing_from("tf.train")
