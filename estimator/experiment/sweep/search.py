"""Who chooses a sweep's trials and stops the hopeless ones."""

from collections.abc import Sequence
from typing import Any

from estimator.experiment.sweep.definition import Definition
from estimator.experiment.sweep.record import Trial
from estimator.experiment.sweep.space import Values


class Search:
    """Goes through the grid in order, and lets every trial run to its end. It needs no Optuna."""

    def __init__(self, definition: Definition) -> None:
        self._grid = definition.space.grid()

    def recall(self, trials: Sequence[Trial]) -> None:
        """Learns of the trials of earlier runs. It comes before all other calls."""

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        """Returns the values of the next trial, which none of `trials` has, or None if there are none left."""
        taken = [trial.values for trial in trials]
        return next((values for values in self._grid if values not in taken), None)

    def is_hopeless(self, trial: Trial, curve: list[list[Any]]) -> bool:
        return False

    def tell(self, trial: Trial) -> None:
        """Learns a trial's result."""
