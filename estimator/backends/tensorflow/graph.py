"""The ModelGraph of a `model_fn`. Its variables live in a session, which opens only when the first step is near."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.backends.tensorflow import sessions
from estimator.backends.tensorflow.variables import Variables
from estimator.model.averaging import Averages
from estimator.model.graph import GLOBAL_STEP
from estimator.model.model_graph import Build, ModelGraph


class TensorFlowGraph(ModelGraph):
    """Its `variables` are what the model's `build` returns: a Saver, and the Variables that it saves.

    Attributes:
        session: The raw one, while a `fit` trains.
        assigned: The weights that the session is to start with, if they are ours.
    """

    libraries = ("tensorflow",)
    seeds_calls = False  # An input may draw from NumPy in a thread of its own, so its draws follow no step.
    session: Any = None
    assigned: Mapping[str, np.ndarray] | None = None

    def create_variables(self, build: Build, features: Any) -> None:
        self.session = None
        self.assigned = None
        self.variables = build(features, self.context(training=False))
        self._saved: Variables = self.variables[1]
        self._trainable = sessions.trainable_among(self._saved.names)

    def trainable_names(self) -> list[str]:
        return self._trainable

    def saved_names(self) -> list[str]:
        return [name for name in self._saved.names if name != GLOBAL_STEP]

    def array(self, name: str) -> np.ndarray:
        return self._saved.read(self.session, name)[name] if self.session else self.arrays()[name]

    def arrays(self) -> dict[str, np.ndarray]:
        """Before the session opens, only the shapes are known of what has not been assigned."""
        arrays = self._saved.read(self.session) if self.session else self._saved.outlines() | {**(self.assigned or {})}
        del arrays[GLOBAL_STEP]
        return arrays

    def takes_any_shape(self, name: str, array: np.ndarray) -> bool:
        return name in self._saved.names and not self._saved.has_fixed_shape(name)

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.assigned = arrays

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        raise NotImplementedError("A model_fn builds a graph of its own for each mode.")

    def make_averages(self) -> Averages:
        raise NotImplementedError("A model_fn keeps its own averages, with tf.train.ExponentialMovingAverage.")
