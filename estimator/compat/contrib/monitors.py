"""tf.contrib.learn.monitors. All but one are ours as they are."""

from collections.abc import Mapping
from typing import Any

import monitors
from estimator.compat import logging
from estimator.compat.contrib.models import input_fn_for
from estimator.compat.hooks import CheckpointSaverHook as CheckpointSaver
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
        self._given = input_fn_for(x, y, input_fn, batch_size), eval_steps, hooks, metrics
        super().__init__(
            input_fn=list,  # Until `bind`.
            every_n_steps=every_n_steps,
            early_stopping_rounds=early_stopping_rounds,
            early_stopping_metric=early_stopping_metric,
            early_stopping_metric_minimize=early_stopping_metric_minimize,
            name=name,
        )

    def bind(self, model: Any) -> None:
        """Is called by `fit`, as only the model can turn the input into batches."""
        *reading, metrics = self._given
        self.input_fn, self.metrics = model._evaluation_input(*reading), metrics and model._metrics(metrics)  # noqa: SLF001

    def evaluation_end(self, step: int, name: str | None, metrics: Mapping[str, Any]) -> None:
        if name == self.name:
            shown = ", ".join(f"{key} = {value:g}" for key, value in metrics.items() if key != "examples")
            logging.info("Validation (step %d): %s", step, shown)


__getattr__ = missing_from("tf.contrib.learn.monitors")
