"""tf.train's optimizers and schedules, as ours. A rule is written here only where TensorFlow's differs or is extra."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator import optimizers, schedules
from estimator.compat.tensors import Source
from estimator.compat.unsupported import refuse, refuse_given
from estimator.errors import ConfigError
from estimator.optimizers import Optimizer
from estimator.optimizers.base import Chunk

GLOBAL_STEP = Source("global_step")


@dataclasses.dataclass(frozen=True)
class Adam(optimizers.Adam):
    """Adds `epsilon` before the bias correction. It is given dense gradients, so all rows of a table keep moving."""

    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        epsilon = self.epsilon / math.sqrt(1 - self.beta2**count)
        optimizers.Adam(rate, self.beta1, self.beta2, epsilon).update(chunk, rate, count)


@dataclasses.dataclass(frozen=True)
class RMSProp(Optimizer):
    """The mean square starts at one, `epsilon` goes under the root, and the velocity includes the rate."""

    decay: float
    momentum: float
    epsilon: float
    centered: bool

    def slots(self) -> dict[str, float]:
        return {"rms": 1.0, "momentum": 0.0} | ({"mean": 0.0} if self.centered else {})

    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights, gradient, slots, _ = chunk
        slots["rms"] += (1 - self.decay) * (gradient**2 - slots["rms"])
        variance = slots["rms"]
        if self.centered:
            slots["mean"] += (1 - self.decay) * (gradient - slots["mean"])
            variance = variance - slots["mean"] ** 2
        slots["momentum"] *= self.momentum
        slots["momentum"] += rate * gradient / np.sqrt(variance + self.epsilon)
        weights -= slots["momentum"]


@dataclasses.dataclass(frozen=True)
class Adadelta(Optimizer):
    rho: float
    epsilon: float

    def slots(self) -> dict[str, float]:
        return {"squared_gradient": 0.0, "squared_update": 0.0}

    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights, gradients, updates = chunk.weights, chunk.slots["squared_gradient"], chunk.slots["squared_update"]
        gradients += (1 - self.rho) * (chunk.gradient**2 - gradients)
        update = chunk.gradient * np.sqrt((updates + self.epsilon) / (gradients + self.epsilon))
        updates += (1 - self.rho) * (update**2 - updates)
        weights -= rate * update


@dataclasses.dataclass(frozen=True)
class Proximal(Optimizer):
    """A step of gradient descent, or with an accumulator of Adagrad, and then shrinkage towards zero."""

    l1: float
    l2: float
    initial_accumulator_value: float | None = None

    def slots(self) -> dict[str, float]:
        return {} if self.initial_accumulator_value is None else {"accumulator": self.initial_accumulator_value}

    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        rates: Any = rate
        if chunk.slots:
            chunk.slots["accumulator"] += chunk.gradient**2
            rates = rate / np.sqrt(chunk.slots["accumulator"])
        moved = chunk.weights - rates * chunk.gradient
        chunk.weights[...] = np.sign(moved) * np.maximum(np.abs(moved) - rates * self.l1, 0) / (1 + rates * self.l2)


class Clipped(NamedTuple):
    """An optimizer, and the largest global norm of the gradients that it is given."""

    optimizer: Any
    clip_norm: float | None


def GradientDescentOptimizer(learning_rate: Any, use_locking: bool = False, name: str = "") -> Optimizer:
    return optimizers.SGD(learning_rate)


def MomentumOptimizer(
    learning_rate: Any, momentum: float, use_locking: bool = False, name: str = "", use_nesterov: bool = False
) -> Optimizer:
    return optimizers.SGD(learning_rate, momentum, use_nesterov and momentum > 0)


def AdagradOptimizer(
    learning_rate: Any, initial_accumulator_value: float = 0.1, use_locking: bool = False, name: str = ""
) -> Optimizer:
    return optimizers.Adagrad(learning_rate, initial_accumulator_value)


def AdamOptimizer(
    learning_rate: Any = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    use_locking: bool = False,
    name: str = "",
) -> Optimizer:
    return Adam(learning_rate, beta1, beta2, epsilon)


def AdadeltaOptimizer(
    learning_rate: Any = 0.001, rho: float = 0.95, epsilon: float = 1e-8, use_locking: bool = False, name: str = ""
) -> Optimizer:
    return Adadelta(learning_rate, rho, epsilon)


def RMSPropOptimizer(
    learning_rate: Any,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "",
) -> Optimizer:
    return RMSProp(learning_rate, decay, momentum, epsilon, centered)


def FtrlOptimizer(
    learning_rate: Any,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    use_locking: bool = False,
    name: str = "",
    accum_name: str | None = None,
    linear_name: str | None = None,
    l2_shrinkage_regularization_strength: float = 0.0,
) -> Optimizer:
    refuse_given(
        *("FtrlOptimizer", "Leave it out, or subclass estimator.optimizers.Optimizer (docs/optimizers.md)"),
        learning_rate_power=learning_rate_power != -0.5,
        l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength or None,
    )
    penalties = l1_regularization_strength, l2_regularization_strength
    return optimizers.Ftrl(learning_rate, *penalties, initial_accumulator_value)


def ProximalAdagradOptimizer(
    learning_rate: Any,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    use_locking: bool = False,
    name: str = "",
) -> Optimizer:
    return Proximal(learning_rate, l1_regularization_strength, l2_regularization_strength, initial_accumulator_value)


def ProximalGradientDescentOptimizer(
    learning_rate: Any,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    use_locking: bool = False,
    name: str = "",
) -> Optimizer:
    return Proximal(learning_rate, l1_regularization_strength, l2_regularization_strength)


_BY_NAME: dict[str, Callable[[float], Optimizer]] = {
    "Adagrad": AdagradOptimizer,
    "Adam": AdamOptimizer,
    "Ftrl": FtrlOptimizer,
    "Momentum": lambda rate: MomentumOptimizer(rate, 0.9),
    "RMSProp": RMSPropOptimizer,
    "SGD": GradientDescentOptimizer,
}


def resolve(given: Any, default_rate: float, clip_norm: float | None) -> Clipped:
    """Takes an optimizer, its name, or a function that returns one."""
    if isinstance(given, str) and given in _BY_NAME:
        given = _BY_NAME[given](default_rate)
    elif callable(given):
        given = given()
    if isinstance(given, Clipped):
        return resolve(given.optimizer, default_rate, min(filter(None, (clip_norm, given.clip_norm)), default=None))
    if not isinstance(given, Optimizer):
        raise ConfigError(f"An optimizer is one of tf.train's, or one of {', '.join(_BY_NAME)}, not {given!r}.")
    return Clipped(given, clip_norm)


@dataclasses.dataclass(frozen=True)
class Polynomial:
    initial: float
    steps: int
    final: float
    power: float
    cycle: bool

    def __call__(self, step: int) -> float:
        span = self.steps * (max(1, math.ceil((step - 1) / self.steps)) if self.cycle else 1)
        return (self.initial - self.final) * (1 - min(step - 1, span) / span) ** self.power + self.final


@dataclasses.dataclass(frozen=True)
class InverseTime:
    initial: float
    steps: int
    decay: float
    staircase: bool

    def __call__(self, step: int) -> float:
        periods = (step - 1) // self.steps if self.staircase else (step - 1) / self.steps
        return self.initial / (1 + self.decay * periods)


def exponential_decay(
    learning_rate: float,
    global_step: Any,
    decay_steps: int,
    decay_rate: float,
    staircase: bool = False,
    name: Any = None,
) -> Any:
    return _by(global_step, schedules.Exponential(learning_rate, int(decay_steps), decay_rate, staircase))


def inverse_time_decay(
    learning_rate: float,
    global_step: Any,
    decay_steps: int,
    decay_rate: float,
    staircase: bool = False,
    name: Any = None,
) -> Any:
    return _by(global_step, InverseTime(learning_rate, decay_steps, decay_rate, staircase))


def cosine_decay(learning_rate: float, global_step: Any, decay_steps: int, alpha: float = 0.0, name: Any = None) -> Any:
    return _by(global_step, schedules.Cosine(learning_rate, int(decay_steps), alpha * learning_rate))


def polynomial_decay(
    learning_rate: float,
    global_step: Any,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
    name: Any = None,
) -> Any:
    return _by(global_step, Polynomial(learning_rate, decay_steps, end_learning_rate, power, cycle))


def piecewise_constant(x: Any, boundaries: Sequence[int], values: Sequence[float], name: Any = None) -> Any:
    return _by(x, schedules.Piecewise([int(boundary) + 1 for boundary in boundaries], values))


def _by(global_step: Any, schedule: schedules.Schedule) -> Any:
    """Our schedules count steps from 1. A plain number for the step gives a constant rate, as it did there."""
    if global_step is GLOBAL_STEP:
        return schedule
    if not isinstance(global_step, int | np.integer):
        refuse(f"a schedule over {global_step!r}", "Give it tf.train.get_global_step()")
    return schedule(int(global_step) + 1)
