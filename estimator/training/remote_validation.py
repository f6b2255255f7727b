"""`evaluation_master`: the workers leave validation to the evaluator, and wait for its metrics.

The weights travel through a folder in model_dir. A real checkpoint cannot serve: it must hold what the monitors
learned from this step's validation, so it can only be written afterwards.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from estimator.distribute import Distribution
from estimator.distribute.base import require_torch
from estimator.distribute.cluster import split_address
from estimator.errors import CheckpointError
from estimator.metrics.charts import Results, charts_of
from estimator.model.protocol import Model
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from monitors import BaseMonitor, ValidationMonitor
from monitors.validation import evaluation_arguments

FOLDER = ".validation"

Arguments = Mapping[str, Any]  # Those of `evaluate`.


def validations(monitors: Iterable[BaseMonitor]) -> dict[str | None, Arguments]:
    """Returns what each validator evaluates, by its name. The evaluator runs the same program, so it has them too."""
    return {each.name: evaluation_arguments(each) for each in monitors if isinstance(each, ValidationMonitor)}


def is_published(checkpoint_path: object) -> bool:
    """Tells the weights that the chief has put out for validation from the run's own checkpoints."""
    return getattr(getattr(checkpoint_path, "parent", None), "name", None) == FOLDER


def to_answer(results: Mapping[str, Any]) -> dict[str, Any]:
    return {"metrics": results, "charts": charts_of(results)}


class RemoteValidator:
    """The workers' side. All of them call `evaluate` together, and the chief does the asking."""

    def __init__(
        self,
        model: Model,
        monitors: Iterable[BaseMonitor],
        weights: Callable[[], Checkpoint],
        distribution: Distribution,
    ) -> None:
        split_address(model.config.evaluation_master)
        require_torch()
        self._config = model.config
        self._folder = model.model_dir / FOLDER
        self._monitors = list(monitors)
        self._weights = weights
        self._distribution = distribution

    def takes(self, arguments: Arguments) -> bool:
        """Tells whether these are a ValidationMonitor's arguments. The evaluator has no other data."""
        known = validations(self._monitors).get(arguments.get("name"))
        return known is not None and all(arguments.get(key) is value for key, value in known.items())

    def evaluate(self, name: str | None) -> Results:
        from estimator.distribute import evaluator_rpc

        config = self._config
        answer = None
        if self._distribution.is_chief:
            with self._published(weights := self._weights()) as checkpoint:
                question = {"checkpoint": checkpoint, "name": name}
                purpose = f"validate step {weights.manifest.step}"
                answer = evaluator_rpc.ask(config.evaluation_master, question, purpose, config.cluster_timeout_secs)
        answer = self._distribution.broadcast(answer, "hear from the evaluator")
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
