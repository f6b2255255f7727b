"""Where a run's curves go. Training and evaluation know only `Logger`, and get theirs from `open_logger`."""

from pathlib import Path

from estimator.loggers.base import Logger
from estimator.loggers.tensorboard import TensorBoard


def open_logger(model_dir: Path, resumed_step: int | None) -> Logger:
    """`resumed_step` is the step that training continues from (0 for a new run), or None outside training."""
    return TensorBoard(model_dir, resumed_step)
