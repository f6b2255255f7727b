"""Monitors see every step of a run. They know it only through `Session`, and import nothing from `estimator`."""

from monitors.base import BUILT_IN, BaseMonitor
from monitors.capture_variable import CaptureVariable
from monitors.checkpoint_saver import CheckpointSaver
from monitors.early_stopping import EarlyStopping
from monitors.every_n import EveryN
from monitors.export import ExportMonitor
from monitors.logging_trainable import LoggingTrainable
from monitors.nan_loss import NanLoss, NanLossDuringTrainingError
from monitors.print_tensor import PrintTensor
from monitors.profiler import Profiler
from monitors.progress_bar import ProgressBar
from monitors.session import Session
from monitors.step_counter import StepCounter
from monitors.stop_at_step import StopAtStep
from monitors.summary_saver import SummarySaver
from monitors.validation import ValidationMonitor

__all__ = [  # noqa: RUF022  They are by subject.
    "BaseMonitor", "EveryN", "Session",
    "CheckpointSaver", "ExportMonitor",
    "EarlyStopping", "NanLoss", "NanLossDuringTrainingError", "StopAtStep", "ValidationMonitor",
    "CaptureVariable", "LoggingTrainable", "PrintTensor", "Profiler", "ProgressBar", "StepCounter", "SummarySaver",
]  # fmt: skip
BUILT_IN.update(globals()[name] for name in __all__)
