"""Our canned models, subclassed to report TensorFlow's loss and metrics, and to start and update as it did."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator import Context, Objective
from estimator.compat.optimizers import Adam, Clipped
from estimator.errors import ConfigError
from estimator.metrics import Mean
from estimator.optimizers.gradients import SparseRows, add_gradients, clip_by_global_norm

WEIGHT = "__weight__"  # The weight column of every model here. In training it also carries the loss reduction.
AVERAGE_LOSS = "average_loss"


class Reduction:
    """How a batch's weighted losses become one."""

    SUM = "weighted_sum"
    MEAN = "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"
    NONE = "none"


def loss_scale(reduction: str, weights: np.ndarray, outputs: int) -> float:
    """Returns the factor from our training loss, which is the mean over rows and outputs, to TensorFlow's."""
    match reduction:
        case Reduction.SUM:
            return len(weights) * outputs
        case Reduction.SUM_OVER_BATCH_SIZE | "sum_over_batch_size":
            return 1
        case Reduction.MEAN:
            return len(weights) / float(weights.sum() or 1)
        case Reduction.SUM_BY_NONZERO_WEIGHTS:
            return len(weights) / int(np.count_nonzero(weights) or 1)
    raise ConfigError(f"loss_reduction must be one of tf.losses.Reduction other than NONE, not {reduction!r}.")


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What the subclass needs to know.

    Attributes:
        reduction: That of each batch's loss in an evaluation, which reports their mean.
        metrics: tf.estimator's. With `is_contrib`, only those of the same names as ours are reported.
        optimizers: By tower.
        wide_tables: The embeddings that start with a deviation of 1 / sqrt(dimension), and not 1 / sqrt(ids).
    """

    reduction: str
    outputs: int
    metrics: Mapping[str, Any]
    is_contrib: bool
    optimizers: Mapping[str, Clipped]
    wide_tables: list[str]


@functools.cache
def adapted(base: Any) -> Any:
    """Returns the subclass of a canned model. Set `conventions` on its objects."""

    class Engine(base):
        conventions: Conventions
        reading: dict[str, Any] | None = None  # See `inputs.TrainingInput`.
        saved_reading: dict[str, Any] | None = None

        def prepare(self, input_fn: Any) -> None:
            super().prepare(lambda: list(itertools.islice(input_fn(), 1)))  # Columns and classes are all declared.

        def build(self, features: Any, context: Context) -> dict[str, np.ndarray]:
            variables = super().build(features, context)
            for name in self.conventions.wide_tables:
                ids, dimension = variables[name].shape
                variables[name] *= math.sqrt(ids / dimension)
            return variables

        def objective(self, variables: Any, features: Any, labels: Any, context: Context) -> Objective:
            mean = super().objective(variables, features, labels, context)
            if context.training:
                return mean
            weights = features[WEIGHT]
            scale = loss_scale(self.conventions.reduction, weights, self.conventions.outputs)
            return Objective(mean.loss * weights.mean() * scale, weight=1, predictions=mean.predictions)

        def gradients(self, variables: Any, features: Any, labels: Any, context: Context) -> tuple[Objective, Any]:
            objective, gradients = super().gradients(variables, features, labels, context)
            context.log(AVERAGE_LOSS, objective.loss / (features[WEIGHT].mean() or 1))
            for tower, (optimizer, clip_norm) in self.conventions.optimizers.items():
                own = {name: each for name, each in gradients.items() if name.startswith(tower)}
                for name, each in own.items():
                    if isinstance(optimizer, Adam) and isinstance(each, SparseRows):
                        own[name] = add_gradients(np.zeros_like(variables[name]), each)
                gradients |= own if clip_norm is None else clip_by_global_norm(own, clip_norm)
            return objective, gradients

        def default_metrics(self) -> Any:
            theirs = self.conventions.metrics
            if self.conventions.is_contrib:
                return {name: theirs.get(name, ours) for name, ours in super().default_metrics().items()}
            return {AVERAGE_LOSS: Mean(self.loss), **theirs}

        def state_dict(self) -> dict[str, Any]:
            return super().state_dict() | {"reading": self.reading}

        def load_state_dict(self, state: Mapping[str, Any]) -> None:
            super().load_state_dict(state)
            self.saved_reading = state.get("reading")

    Engine.__name__ = Engine.__qualname__ = base.__name__  # For messages, and for checkpoints to name.
    return Engine
