"""tf.contrib.learn's Experiment and learn_runner, for one process."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from estimator.compat.contrib.monitors import ValidationMonitor
from estimator.compat.exporters import LatestExporter
from estimator.compat.unsupported import missing_from, refuse_given
from estimator.errors import ConfigError


def make_export_strategy(
    serving_input_fn: Any, default_output_alternative_key: Any = None, *args: Any, **rest: Any
) -> Any:
    """Exports to `export/Servo` after the last evaluation. The other arguments are LatestExporter's."""
    refuse_given("an export", "Leave it out", default_output_alternative_key=default_output_alternative_key)
    return LatestExporter("Servo", serving_input_fn, *args, **rest)


@dataclasses.dataclass
class Experiment:
    """Validates during training only if `min_eval_frequency` is set, and never waits."""

    estimator: Any
    train_input_fn: Any
    eval_input_fn: Any
    eval_metrics: Any = None
    train_steps: int | None = None
    eval_steps: int | None = 100
    train_monitors: Any = None
    eval_hooks: Any = None
    local_eval_frequency: int | None = None
    eval_delay_secs: float = 120
    continuous_eval_throttle_secs: float = 60
    min_eval_frequency: int | None = None
    delay_workers_by_global_step: bool = False
    export_strategies: Any = None

    def train(self, delay_secs: Any = None) -> Any:
        return self._train([])

    def evaluate(self, delay_secs: Any = None, name: str | None = None) -> dict[str, Any]:
        options = {"steps": self.eval_steps, "hooks": self.eval_hooks, "name": name or "one_pass"}
        metrics = {"metrics": self.eval_metrics} if self.eval_metrics else {}
        return self.estimator.evaluate(input_fn=self.eval_input_fn, **options, **metrics)

    def train_and_evaluate(self) -> tuple[dict[str, Any], list[Any]]:
        """Returns the last metrics, and the folders of the exports."""
        every = self.min_eval_frequency or self.local_eval_frequency
        settings = self.eval_input_fn, None, self.eval_steps, every or 1, self.eval_metrics, self.eval_hooks
        model = self._train([ValidationMonitor(None, None, *settings, name="one_pass")] if every else [])
        results = self.evaluate()
        given = self.export_strategies or []
        exporters = given if isinstance(given, list | tuple) else [given]
        folder = os.path.join(model.model_dir, "export")
        return results, [each.export(model, os.path.join(folder, each.name), None, results, True) for each in exporters]

    def _train(self, validators: list[Any]) -> Any:
        monitors = [*(self.train_monitors or ()), *validators]
        if hasattr(self.estimator, "fit"):
            return self.estimator.fit(input_fn=self.train_input_fn, monitors=monitors, max_steps=self.train_steps)
        return self.estimator.train(self.train_input_fn, monitors, max_steps=self.train_steps)

    def __getattr__(self, name: str) -> Any:
        return missing_from("tf.contrib.learn.Experiment")(name)


def run(
    experiment_fn: Callable[..., Experiment],
    output_dir: Any = None,
    schedule: str | None = None,
    run_config: Any = None,
    hparams: Any = None,
) -> Any:
    """Makes the Experiment, and calls the method that `schedule` names, by default `train_and_evaluate`."""
    if (output_dir is None) == (run_config is None):
        raise ConfigError("learn_runner.run needs exactly one of output_dir and run_config.")
    experiment = experiment_fn(output_dir) if run_config is None else experiment_fn(run_config, hparams)
    return getattr(experiment, schedule or "train_and_evaluate")()
