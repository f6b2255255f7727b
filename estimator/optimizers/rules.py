"""The built-in update rules, and ByPrefix, which gives different variables different ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from estimator.errors import ConfigError
from estimator.optimizers.base import BoundOptimizer, Chunk, Optimizer, packable
from estimator.schedules import Schedule


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with optional classical or Nesterov momentum."""

    learning_rate: float | Schedule = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("momentum", below=1)
        if self.nesterov and not self.momentum:
            raise ConfigError("SGD's nesterov=True does nothing without momentum. Give one, such as momentum=0.9.")

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights = chunk.weights
        direction = chunk.gradient
        work = chunk.scratch[0]
        if self.momentum:
            direction = chunk.slots["velocity"]
            direction *= self.momentum
            direction += chunk.gradient
            if self.nesterov:
                direction = np.multiply(direction, self.momentum, out=work)
                direction += chunk.gradient
        weights -= np.multiply(direction, rate, out=work)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). As in PyTorch and optax, `epsilon` is added after the bias correction."""

    learning_rate: float | Schedule = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("beta1", "beta2", below=1)
        self._check("epsilon", positive=True)

    def slots(self) -> dict[str, float]:
        return {"first_moment": 0.0, "second_moment": 0.0}

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights = chunk.weights
        work = chunk.scratch[0]
        first = chunk.slots["first_moment"]
        second = chunk.slots["second_moment"]
        _move_average(first, chunk.gradient, self.beta1, work)
        _move_average(second, np.square(chunk.gradient, out=work), self.beta2, work)
        # Both bias corrections are folded into scalars, which saves two passes over the arrays.
        correction = math.sqrt(1 - self.beta2**count)
        _divide_by_root(first, second, self.epsilon * correction, work)
        work *= rate * correction / (1 - self.beta1**count)
        weights -= work


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay: each update first shrinks the weights by `rate * weight_decay`."""

    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("weight_decay")

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        np.multiply(chunk.weights, 1 - rate * self.weight_decay, out=chunk.weights)
        super().update(chunk, rate, count)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad in TensorFlow's form: the accumulator starts above zero, so there is no epsilon."""

    learning_rate: float | Schedule = 0.05
    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_accumulator_value", positive=True)

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights = chunk.weights
        accumulator = chunk.slots["accumulator"]
        work = chunk.scratch[0]
        accumulator += np.square(chunk.gradient, out=work)
        np.divide(chunk.gradient, np.sqrt(accumulator, out=work), out=work)
        work *= rate
        weights -= work


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """RMSProp in PyTorch's form: the mean square starts at zero, and `epsilon` is added to its root."""

    learning_rate: float | Schedule = 0.001
    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("decay", "momentum", below=1)
        self._check("epsilon", positive=True)

    def slots(self) -> dict[str, float]:
        return {"mean_square": 0.0} | ({"scaled_velocity": 0.0} if self.momentum else {})

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        weights = chunk.weights
        mean_square = chunk.slots["mean_square"]
        work = chunk.scratch[0]
        _move_average(mean_square, np.square(chunk.gradient, out=work), self.decay, work)
        direction = _divide_by_root(chunk.gradient, mean_square, self.epsilon, work)
        if self.momentum:
            direction = chunk.slots["scaled_velocity"]
            direction *= self.momentum
            direction += work
        weights -= np.multiply(direction, rate, out=work)


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal in TensorFlow's form. `l1` drives weights to exactly zero; `l2` adds `l2 * w**2` to the objective.

    Each update derives the weights from the slots, so initial values are mostly lost, except those of a warm start.
    Use it for linear models.
    """

    learning_rate: float | Schedule = 0.2
    l1: float = 0.0
    l2: float = 0.0
    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("l1", "l2")
        self._check("initial_accumulator_value", positive=True)

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value, "linear": 0.0}

    @packable
    def update(self, chunk: Chunk, rate: float, count: int) -> None:
        if rate == 0:  # A schedule has run out. The rule divides by the rate, and its limit would erase the weights.
            return
        accumulator = chunk.slots["accumulator"]
        linear = chunk.slots["linear"]
        work, root = chunk.scratch
        # linear += gradient - (sqrt(new accumulator) - sqrt(old accumulator)) * weights / rate
        np.sqrt(accumulator, out=work)
        accumulator += np.square(chunk.gradient, out=root)
        work -= np.sqrt(accumulator, out=root)
        work *= chunk.weights
        work /= rate
        work += chunk.gradient
        linear += work
        # weights = rate * (clip(linear, -l1, l1) - linear) / (sqrt(accumulator) + 2 * l2 * rate)
        np.clip(linear, -self.l1, self.l1, out=work)
        work -= linear
        work *= rate
        root += 2 * self.l2 * rate
        np.divide(work, root, out=chunk.weights)

    def warm_start_slots(self, weights: np.ndarray, slots: Mapping[str, np.ndarray]) -> None:
        if rate := self.rate(1):  # The last line of the rule, solved for `linear`.
            denominator = math.sqrt(self.initial_accumulator_value) / rate + 2 * self.l2
            slots["linear"][...] = -weights * denominator - self.l1 * np.sign(weights)


@dataclass(frozen=True)
class ByPrefix:
    """Gives each variable to the optimizer with the longest prefix of its name. The prefix "" takes all the rest."""

    optimizers: Mapping[str, Optimizer]

    def __post_init__(self) -> None:
        if not isinstance(self.optimizers, Mapping) or not all(
            isinstance(prefix, str) and isinstance(value, Optimizer) for prefix, value in self.optimizers.items()
        ):
            raise ConfigError(f"ByPrefix takes a dict such as {{'dnn/': Adagrad()}}, not {self.optimizers!r}.")
        object.__setattr__(self, "optimizers", dict(self.optimizers))

    def bind(self, variables: Mapping[str, np.ndarray]) -> BoundOptimizer:
        """Binds each variable to its optimizer. Every variable needs a prefix, and every prefix a variable."""
        prefixes = {name: max(filter(name.startswith, self.optimizers), key=len, default=None) for name in variables}
        routes = {name: self.optimizers[prefix] for name, prefix in prefixes.items() if prefix is not None}
        if unmatched := [name for name in variables if name not in routes]:
            raise ConfigError(
                f"The variables {unmatched} start with none of ByPrefix's prefixes, {list(self.optimizers)}. "
                "Add theirs, or the prefix '' for all the rest."
            )
        if unused := [prefix for prefix in self.optimizers if prefix and prefix not in prefixes.values()]:
            raise ConfigError(f"ByPrefix's prefixes {unused} get none of the variables, {list(variables)}.")
        return BoundOptimizer(variables, routes)

    def rates_by_tag(self, step: int) -> dict[str, float]:
        """Returns the rates at `step` by summary tag, such as `learning_rate/dnn` for the prefix "dnn/"."""
        return {f"learning_rate/{prefix}".rstrip("/"): each.rate(step) for prefix, each in self.optimizers.items()}


def _move_average(average: np.ndarray, value: np.ndarray, decay: float, work: np.ndarray) -> None:
    average *= decay
    average += np.multiply(value, 1 - decay, out=work)


def _divide_by_root(numerator: np.ndarray, square: np.ndarray, epsilon: float, out: np.ndarray) -> np.ndarray:
    np.sqrt(square, out=out)
    out += epsilon
    return np.divide(numerator, out, out=out)
