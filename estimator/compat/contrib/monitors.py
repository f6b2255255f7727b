"""tf.contrib.learn.monitors. Most are ours as they are."""

from collections.abc import Mapping
from typing import Any

import monitors
from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.hooks import CheckpointSaverHook as CheckpointSaver
from estimator.compat.contrib.metrics import as_specs
from estimator.compat.contrib.models import input_fn_for
from estimator.compat.unsupported import missing_from
from monitors import (
    BaseMonitor,
    CaptureVariable,
    EveryN,
    LoggingTrainable,
    NanLoss,
    NanLossDuringTrainingError,
    PrintTensor,
    StepCounter,
    StopAtStep,
    SummarySaver,
)


class ValidationMonitor(monitors.ValidationMonitor):
    """Takes TensorFlow's inputs and metrics. It evaluates the live weights, so it waits for no checkpoint."""

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        batch_size: int | None = None,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        metrics: Any = None,
        hooks: Any = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool = True,
        name: str | None = None,
        check_interval_secs: float = 5,
    ) -> None:
        batches = input_fn_for(x, y, input_fn, batch_size)
        stopping = early_stopping_rounds, early_stopping_metric, early_stopping_metric_minimize
        super().__init__(None, None, batches, None, eval_steps, every_n_steps, as_specs(metrics), *stopping, name)
        self._hooks = hooks or ()

    def evaluation_arguments(self) -> dict[str, Any]:
        return super().evaluation_arguments() | {"hooks": self._hooks}

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        if name == self.name:
            shown = ", ".join(f"{key} = {value:g}" for key, value in metrics.items())
            tf.logging.info("Validation (step %d): %s", step, shown)


__getattr__ = missing_from("tf.contrib.learn.monitors")
