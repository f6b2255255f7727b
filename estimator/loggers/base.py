"""The interface of a place that curves go to."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

Status = Literal["finished", "interrupted", "failed"]


@dataclasses.dataclass(frozen=True)
class Run:
    """What a Logger is told of the run whose curves it gets.

    Attributes:
        id: The same for every `fit` and `evaluate` in one model_dir, however often the run is killed.
        settings: The model's, the monitors' and the run's, as text by dotted name. They hold no URL.
        resumed_step: The step that training continues from, 0 for a new run, or None if nothing is being trained.
        saved_step: Returns the step of the newest checkpoint. No rerun takes an earlier one again.
        started: When this `fit` or `evaluate` began to log, in seconds since the epoch.
    """

    id: str
    model_dir: Path
    settings: Mapping[str, str]
    resumed_step: int | None
    started: float
    saved_step: Callable[[], int] = dataclasses.field(default=int, repr=False)


class Logger:
    """Receives curves, beside TensorBoard. Override the methods that you need: by default each does nothing.

    Each `fit` or `evaluate` on the chief calls `begin`, then logs, then calls `end` and `close`. The calls come in
    order, on a thread of the logger's own, so one that raises or hangs costs a warning and never stops training.
    After a kill, the steps after `Run.resumed_step` are logged again. In training, `begin` comes once the first step
    has been computed. Calls get copies of their arguments, and one that raises is not repeated.
    """

    def begin(self, run: Run) -> None:
        """Connects. Do that here rather than in the constructor, which also runs for a command that is refused."""

    def scalars(self, step: int, values: Mapping[str, float], run: str = "") -> None:
        """`run` is "" for training, and "eval" or `eval_<name>` for an evaluation."""

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None:
        """Takes the values themselves, not their counts."""

    def text(self, step: int, tag: str, text: str) -> None:
        """Takes plain text, such as the resolved config."""

    def image(self, step: int, tag: str, image: np.ndarray) -> None:
        """`image` holds uint8, and has the axes height, width and channels."""

    def pr_curve(self, step: int, tag: str, curve: np.ndarray, run: str) -> None:
        """`curve` has a column for each threshold, and the rows TP, FP, TN, FN, precision and recall."""

    def sync(self) -> None:
        """Makes all that was logged durable, as a checkpoint is being committed. That waits only for TensorBoard."""

    def poll(self) -> None:
        """Called every second in which there is nothing to log: the place to send a batch, or to try again."""

    def end(self, step: int, status: Status) -> None:
        """Says how training has ended: "finished", "interrupted" or "failed".

        Outside training it repeats that, unless training is still under way.
        """

    def close(self) -> None:
        """Sends what is left and disconnects."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Logger":
        return self  # A copy of a model logs to the same place, and a tracker's client can seldom be copied.
