"""Validates the last weights of a run that ends between two validations, so that "best" is never worse than they are.

A longer run would not have validated that step, so nothing of this may reach a checkpoint, a scheduler or a patience
count. The result is kept in the `ended` record of run.json, which training withdraws as soon as it goes on.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from estimator.model.protocol import Model
from estimator.training.session import TrainingSession
from monitors import ValidationMonitor
from monitors.session import BOOKKEEPING

Validators = Mapping[str, ValidationMonitor]  # By state key, as are the results.


def run(session: TrainingSession, validators: Validators) -> dict[str, Any]:
    with session.evaluating_provisionally():
        return {
            key: session.hook(key, session.evaluate)(**validator.evaluation_arguments())
            for key, validator in validators.items()
        }


def show(validators: Validators, results: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Lets the validators' `best_*` attributes include the results. Returns what the `ended` record keeps of them.

    Call it only once the monitors' state has been saved. The next `fit` loads that state again.
    """
    best = [key for key in validators if key in results and validators[key].keep_if_best(step, results[key])]
    if not best:
        return {}
    return {
        "pins": sorted(validators[key].pin_name for key in best),
        "validations": {key: _numbers(results[key]) for key in best},
    }


def score_best_again(model: Model, validators: Validators) -> None:
    """Gives validators whose data has changed the scores on it of the weights that they chose."""
    for validator in validators.values():
        if validator.pin_name in model.stored_run.pins():
            metrics = model.evaluate(**validator.evaluation_arguments(), checkpoint_path=validator.pin_name)
            validator.keep_if_best(metrics["global_step"], metrics)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, Real)}
    return {name: value if name in BOOKKEEPING else float(value) for name, value in numbers.items()}
