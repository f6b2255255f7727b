"""Validates the last weights of a run that ends between two validations, so that "best" is never worse than they are.

A longer run would not have validated that step, so nothing of this may reach a checkpoint, a scheduler or a patience
count. The result is kept in the `ended` record of run.json, which training withdraws as soon as it goes on.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from estimator.loggers import Logger
from estimator.training.session import RunSession
from monitors import BaseMonitor, ValidationMonitor
from monitors.session import BOOKKEEPING
from monitors.validation import evaluation_arguments, has_validated, is_best, keep_if_best, pin_of


def due(monitors: Mapping[str, BaseMonitor], step: int) -> dict[str, ValidationMonitor]:
    """Returns the validators that have not seen the weights of `step`, by state key."""
    return {key: each for key, each in _validators(monitors).items() if step and not has_validated(each, step)}


def run(session: RunSession, validators: Mapping[str, ValidationMonitor], logger: Logger) -> dict[str, Any]:
    """Returns the metrics of each validator, by state key."""
    with session.evaluating_provisionally(logger):
        return {
            key: session.hook(key, session.evaluate)(**evaluation_arguments(validator))
            for key, validator in validators.items()
        }


def has_best(validators: Mapping[str, ValidationMonitor], results: Mapping[str, Any]) -> bool:
    return any(is_best(validators[key], metrics) for key, metrics in results.items())


def show(monitors: Mapping[str, BaseMonitor], results: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Lets the validators' `best_*` attributes include the results. Returns what the `ended` record keeps of them.

    Call it only once the monitors' state has been saved. The next `fit` loads that state again.
    """
    best = {
        key: validator
        for key, validator in _validators(monitors).items()
        if key in results and keep_if_best(validator, step, results[key])
    }
    if not best:
        return {}
    return {"pins": sorted(map(pin_of, best.values())), "validations": {key: _numbers(results[key]) for key in best}}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v if name in BOOKKEEPING else float(v) for name, v in metrics.items() if isinstance(v, Real)}


def _validators(monitors: Mapping[str, BaseMonitor]) -> dict[str, ValidationMonitor]:
    return {key: each for key, each in monitors.items() if isinstance(each, ValidationMonitor)}
