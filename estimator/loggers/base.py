"""The interface of a place where a run's curves go."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike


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
