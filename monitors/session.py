"""All that a monitor may see of a run, or ask of it."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

BOOKKEEPING = ("global_step", "examples")  # In every evaluation's results, but not measures of the model.
LOGGED = "logged/"  # Begins the name of an evaluation's result that is the mean of a value given to `context.log`.
# Outputs that `step_begin` must ask for.
GRAD_NORM = "grad_norm"
BATCH = "batch"
MICROBATCHES = "microbatches"


class Session(Protocol):
    """The run as a monitor sees it. `fit` sets it as the monitor's `session` before `begin`."""

    @property
    def model_dir(self) -> Path:
        """The run's folder."""

    @property
    def global_step(self) -> int:
        """The number of steps done."""

    @property
    def total_steps(self) -> int | None:
        """The step at which `max_steps` or the end of the input is expected to end this `fit`, if that is known."""

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that writes checkpoints and curves."""

    def variable_names(self, *, trainable_only: bool = False) -> list[str]:
        """Returns the names that `variable` accepts."""

    def variable(self, name: str) -> np.ndarray:
        """Returns a copy of a variable's present value."""

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Callable[[], Iterable[Any]] | None = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: Any = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Evaluates the live weights, charts the result, and passes it to every monitor's `evaluation_end`."""

    def metric_names(self, metrics: Any = None) -> list[str] | None:
        """Returns the keys that `evaluate` would give with these metrics, or None if only evaluating can tell.

        Those that begin with `logged/` are never among them.
        """

    def highest_loss(self, first: int, last: int) -> float | None:
        """Returns the maximum training loss from step `first` to step `last`, or None if those steps have none."""

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a point at `step` to the curve of each name in `values`."""

    def write_histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        """Charts the distribution of `values` at `step`."""

    def write_image(self, step: int, tag: str, image: np.ndarray) -> None:
        """Shows an array of shape [height, width, channels], with 1, 3 or 4 channels: uint8, or floats from 0 to 1."""

    def write_text(self, tag: str, text: str) -> None:
        """Shows `text` verbatim in TensorBoard, at the step under way."""

    def request_checkpoint(self, keep_as: str | None = None) -> None:
        """Asks for a save once every monitor has seen this step. `keep_as` pins it until that name is used again."""

    def withhold_checkpoints(self) -> None:
        """Declares the live weights unfit to keep, so that this `fit` saves nothing more."""

    def profile(self) -> Mapping[str, float]:
        """Turns timing on, if called from `begin`, and returns the seconds spent in each phase so far."""
