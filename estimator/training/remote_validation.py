"""`evaluation_master`: the workers leave validation to the evaluator, and wait for its metrics.

The weights travel through a folder in model_dir. A real checkpoint cannot serve: it must hold what the monitors
learned from this step's validation, so it can only be written afterwards.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from estimator.distribute.base import require_torch
from estimator.distribute.cluster import split_address
from estimator.errors import CheckpointError
from estimator.metrics.charts import Results, charts_of
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.training.state import TrainState


def to_answer(results: Mapping[str, Any]) -> dict[str, Any]:
    return {"metrics": results, "charts": charts_of(results)}


class RemoteValidator:
    """The workers' side. All of them call `evaluate` together, and the chief does the asking."""

    def __init__(self, state: TrainState) -> None:
        self._config = state.model.config
        split_address(self._config.evaluation_master)
        require_torch()
        self._state = state
        self._folder = state.model.stored_run.validation_dir

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Tells whether these are a ValidationMonitor's arguments. The evaluator has no other data."""
        known = (each.evaluation_arguments() for each in self._state.monitors.validators.values())
        return any(all(arguments.get(key) is value for key, value in own.items()) for own in known)

    def evaluate(self, name: str | None) -> Results:
        from estimator.distribute import evaluator_rpc

        config = self._config
        answer = None
        if self._state.workers.is_chief:
            with self._published(weights := self._state.weights()) as checkpoint:
                question = {"checkpoint": checkpoint, "name": name}
                purpose = f"validate step {weights.manifest.step}"
                answer = evaluator_rpc.ask(config.evaluation_master, question, purpose, config.cluster_timeout_secs)
        answer = self._state.workers.broadcast(answer, "hear from the evaluator")
        assert answer is not None
        results = Results(answer["metrics"])
        results.charts = answer["charts"]
        return results

    @contextlib.contextmanager
    def _published(self, weights: Checkpoint) -> Iterator[str]:
        name = format.folder_name(weights.manifest.step)
        try:
            self._clear()  # What a kill has left.
            format.write(self._folder / name, weights)
        except OSError as error:
            raise CheckpointError(f"Cannot write the weights for the evaluator to {self._folder}: {error}") from error
        try:
            yield name
        finally:
            with contextlib.suppress(OSError):
                self._clear()
                self._folder.rmdir()

    def _clear(self) -> None:
        for folder in directory.folders(self._folder):
            format.delete(folder)
