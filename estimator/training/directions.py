"""Tells the monitors that watch a metric whether less of it is better, where the user has not."""

import logging
from collections.abc import Collection
from typing import Any

from estimator.metrics import is_minimized, resolve
from estimator.model.protocol import Model, is_overridden
from estimator.run import Setup
from monitors import BaseMonitor, EarlyStopping, ValidationMonitor
from monitors.validation import goal_key, validators

MINIMIZE = "monitors.minimize"  # Among a run's defaults: its monitors began by minimising whatever they watched.

_log = logging.getLogger(__name__)


def direction_of(name: str, model: Model, metrics: Any) -> bool | None:
    """Tells whether less is better of `model.evaluate(metrics=metrics)[name]`, or None if the metric does not say."""
    if name == "loss":
        return True
    try:
        defaults = resolve(model.default_metrics())
    except Exception:  # They may depend on what `prepare` has yet to find. Any other fault shows at the evaluation.
        defaults = {}
    return is_minimized(name, defaults if is_overridden(model, "evaluate") else defaults | resolve(metrics))


def fill_in(monitors: Collection[BaseMonitor], model: Model, saved: Setup) -> None:
    """Leaves None where nothing tells, which a monitor refuses in `begin`. `saved` is the setup of the run so far."""
    by_name = validators(monitors)
    watchers = [(each, *_arguments(each)) for each in monitors if isinstance(each, ValidationMonitor | EarlyStopping)]
    stated = {(each.name, metric): getattr(each, flag) for each, metric, flag in watchers if each.states_direction}
    for monitor, metric, flag in watchers:
        if monitor.states_direction:
            continue
        minimize = direction_of(metric, model, getattr(by_name.get(monitor.name), "metrics", None))
        if saved.defaults.get(MINIMIZE) and goal_key(monitor, monitor.name, metric, True) in saved.settings:
            if minimize is False:
                _log.warning(
                    "%s goes on taking the lowest %s for the best, as it did when this run began. For the highest, "
                    'give %s=False, and train on or start afresh. For the last weights, give checkpoint_path="latest".',
                    type(monitor).__name__,
                    metric,
                    flag,
                )
            minimize = True
        setattr(monitor, flag, stated.get((monitor.name, metric)) if minimize is None else minimize)


def _arguments(monitor: ValidationMonitor | EarlyStopping) -> tuple[str, str]:
    """Returns the metric, and the name of the argument for its direction."""
    if isinstance(monitor, EarlyStopping):
        return monitor.metric, "minimize"
    return monitor.early_stopping_metric, "early_stopping_metric_minimize"
