"""Where a run's curves go. Training and evaluation know only `Logger`, and get theirs from `open_logger`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from estimator.loggers.tensorboard import TensorBoard


class Logger(Protocol):
    """Records one model_dir's summaries. `run` is "" for training, and "eval" or "eval_<name>" for an evaluation."""

    def scalars(self, step: int, values: Mapping[str, float], run: str = "") -> None: ...

    def histogram(self, step: int, tag: str, values: ArrayLike) -> None: ...

    def text(self, step: int, tag: str, text: str) -> None: ...

    def pr_curve(self, step: int, tag: str, curve: np.ndarray, run: str) -> None:
        """`curve` has a column for each threshold, and the rows TP, FP, TN, FN, precision and recall."""

    def sync(self) -> None:
        """Makes all that was logged durable. The checkpoint thread calls it before each commit, as logging goes on."""

    def close(self) -> None: ...


def open_logger(model_dir: Path, resumed_step: int | None) -> Logger:
    """`resumed_step` is the step that training continues from (0 for a new run), or None outside training."""
    return TensorBoard(model_dir, resumed_step)
