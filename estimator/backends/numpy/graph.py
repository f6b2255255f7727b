"""The Graph of a NumPy model: plain arrays, which training changes in place."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.backends.numpy.averages import NumpyAverages
from estimator.errors import ConfigError
from estimator.model.checks import checked_features
from estimator.model.model_graph import Build, ModelGraph


class NumpyGraph(ModelGraph):
    def create_variables(self, build: Build, features: Any) -> None:
        context = self.context(training=False, step=0)
        variables = build(checked_features(features), context)
        if not isinstance(variables, Mapping):
            raise ConfigError(f"build must return a dict of arrays by name, not {type(variables).__name__}.")
        for name, value in variables.items():
            self.add(name, value)
        for name, value in context.state.items():
            self.add(name, value, trainable=False)

    def trainable_names(self) -> list[str]:
        return list(self.variables)

    def saved_names(self) -> list[str]:
        return [*self.variables, *self.state]

    def array(self, name: str) -> np.ndarray:
        return self.variables[name] if name in self.variables else np.asarray(self.state[name])

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, value in arrays.items():
            if name in self.variables:
                self.variables[name][...] = value
            else:
                self.state[name] = np.array(value)

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, batch_index: int = 0) -> Any:
        context = self.context(training=False, piece=batch_index)
        return method(self.variables, checked_features(features), *labels, context)

    def make_averages(self) -> NumpyAverages:
        return NumpyAverages(self.variables, self.state)

    def bind(self, optimizer: Any) -> Any:
        """Returns the BoundOptimizer with which `optimizer` changes the variables."""
        return optimizer.bind(self.variables)
