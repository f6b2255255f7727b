"""The Graph of an Estimator, with all that the framework does to a model's variables. Each back end has a subclass."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from estimator.core.batch_errors import Layout, explicit, layout_of
from estimator.core.context import Context
from estimator.core.graph import GLOBAL_STEP, Graph
from estimator.errors import ConfigError
from estimator.run_config import RuntimeSettings


class ModelGraph(Graph):
    """Holds NumPy arrays. Only the members of Graph are public.

    Attributes:
        layout: That of the features from which the variables were built.
    """

    def __init__(self, *, seed: int = 0, settings: RuntimeSettings | None = None) -> None:
        super().__init__(seed=seed)
        self.settings = settings or RuntimeSettings(False, 0, 0, 1)
        self.layout: Layout | None = None
        self._fitting: set[Layout] = set()

    def build(self, build: Callable[[Any, Context], Any], features: Any) -> None:
        """Replaces the variables with those that a model's `build` returns."""
        self.variables, self.state = {}, {}  # New dicts, so that earlier views keep the old ones.
        context = self.context(training=False, step=0)
        self.layout = layout_of(features)
        self._fitting = {self.layout}
        variables = build(explicit(features), context)
        if not isinstance(variables, Mapping):
            raise ConfigError(f"build must return a dict of arrays by name, not {type(variables).__name__}.")
        for name, value in variables.items():
            self.add(name, value)
        for name, value in context.state.items():
            self.add(name, value, trainable=False)

    def fits(self, build: Callable[[Any, Context], Any], features: Any) -> bool:
        """Tells whether `build` would give variables of the present shapes for these features too."""
        if self.layout is None or (layout := layout_of(features)) in self._fitting:
            return True
        trial = self.view()
        trial.build(build, features)
        ours, theirs = ({name: array.shape for name, array in graph.arrays().items()} for graph in (self, trial))
        if ours == theirs:
            self._fitting.add(layout)
        return ours == theirs

    def names(self, *, trainable_only: bool = False) -> list[str]:
        if trainable_only:
            return list(self.variables)
        return [*self.variables, *self.state, *([] if self.global_step is None else [GLOBAL_STEP])]

    def array(self, name: str) -> np.ndarray:
        """Returns a variable on the host, without a copy where that is possible."""
        return self.variables[name] if name in self.variables else np.asarray(self.state[name])

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all that a checkpoint stores as variables."""
        return {name: self.array(name) for name in self.names() if name != GLOBAL_STEP}

    def read(self, name: str) -> np.ndarray:
        """Returns a copy of a variable's present value."""
        return np.array(self.global_step if name == GLOBAL_STEP else self.array(name))

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copies in values for some or all of the variables. The caller has checked names and shapes."""
        for name, value in arrays.items():
            if name in self.variables:
                self.variables[name][...] = value
            else:
                self.state[name] = np.array(value)

    def holds(self, name: str) -> bool:
        """Tells whether each worker has the values of a variable by this name. If not, parameter servers do."""
        return True

    def device_of(self, name: str) -> str:
        return "cpu"

    def view(self) -> "ModelGraph":
        """Returns a graph with the same variables and a step counter of its own. A later `build` leaves it alone."""
        view = copy.copy(self)
        view.global_step = np.array(self.steps_done, np.int64)
        return view

    def blank(self) -> "ModelGraph":
        """Returns a graph that is set up like this one, and has no variables."""
        return type(self)(settings=self.settings)

    def infer(self, method: Callable[..., Any], features: Any, *labels: Any, piece: int = 0) -> Any:
        """Returns `method(variables, features, *labels, context)` outside training, with its arrays on the host."""
        return method(self.variables, explicit(features), *labels, self.context(training=False, piece=piece))

    def to_host(self, value: Any) -> Any:
        """Returns part of a batch with NumPy arrays in place of the back end's own."""
        return value

    def before_fetch(self, epoch: int, index: int) -> None:
        """Called before each read from an input that is not a Dataset, for a back end to seed its global generator."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Applies the run-time settings while the model computes, and restores the process's own afterwards."""
        with contextlib.ExitStack() as stack:
            if threads := self.settings.intra_op_parallelism_threads:
                stack.enter_context(_thread_pools(len(sys.modules)).limit(limits=threads))
            yield


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Searching the loaded libraries is slow, so it is repeated only once an import may have brought another."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
