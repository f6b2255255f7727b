"""Learning-rate schedules. A schedule is any function from the step, counted from 1, to a rate."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from estimator.errors import ConfigError, check_count, check_number

__all__ = ["Cosine", "Exponential", "Piecewise", "Warmup"]

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Warmup:
    """Rises linearly to the first rate of `then` over `steps` steps. `then` follows, from its own step 1."""

    steps: int
    then: float | Schedule

    def __post_init__(self) -> None:
        check_count("steps", self.steps, least=0, of=self)
        if not callable(self.then):
            check_number("then", self.then, of=self)

    def __call__(self, step: int) -> float:
        """Returns the rate at `step`, which counts from 1."""
        rate = self.then(max(step - self.steps, 1)) if callable(self.then) else self.then
        return rate * step / self.steps if step < self.steps else rate


@dataclass(frozen=True)
class Cosine:
    """Follows half a cosine wave from `initial`, at step 1, to `final`, where it stays once `steps` steps are done."""

    initial: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        check_number("initial", self.initial, of=self)
        check_number("final", self.final, of=self)
        check_count("steps", self.steps, of=self)

    def __call__(self, step: int) -> float:
        """Returns the rate at `step`, which counts from 1."""
        progress = min((step - 1) / self.steps, 1.0)
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Exponential:
    """Starts at `initial` and is multiplied by `factor` every `steps` steps: smoothly, or at once if `staircase`."""

    initial: float
    steps: int
    factor: float
    staircase: bool = False

    def __post_init__(self) -> None:
        check_number("initial", self.initial, of=self)
        check_number("factor", self.factor, positive=True, of=self)
        check_count("steps", self.steps, of=self)

    def __call__(self, step: int) -> float:
        """Returns the rate at `step`, which counts from 1."""
        periods = (step - 1) // self.steps if self.staircase else (step - 1) / self.steps
        return self.initial * self.factor**periods


@dataclass(frozen=True)
class Piecewise:
    """Is `values[i]` up to and including step `boundaries[i]`, and the last value after the last boundary."""

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "boundaries", tuple(self.boundaries))
        object.__setattr__(self, "values", tuple(self.values))
        for boundary in self.boundaries:
            check_count("Each of Piecewise's boundaries", boundary)
        for value in self.values:
            check_number("Each of Piecewise's values", value)
        if any(earlier >= later for earlier, later in pairwise(self.boundaries)):
            raise ConfigError(
                f"Piecewise's boundaries must increase, but they are {list(self.boundaries)}.", argument="boundaries"
            )
        if len(self.values) != len(self.boundaries) + 1:
            raise ConfigError(
                f"Piecewise needs one more value than boundaries, but got the values {list(self.values)} "
                f"and the boundaries {list(self.boundaries)}."
            )

    def __call__(self, step: int) -> float:
        """Returns the rate at `step`, which counts from 1."""
        return self.values[bisect.bisect_left(self.boundaries, step)]
