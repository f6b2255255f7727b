"""Graph, the named variables that a Step updates, and the global step."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from estimator.errors import ConfigError
from estimator.model.context import Context

GLOBAL_STEP = "global_step"


class Graph:
    """A registry of variables by name.

    Attributes:
        variables: The trainable variables, as the model's methods get them.
        state: The variables that are saved but not trained.
        seed: The root of all randomness in `context`.
        epoch: The epoch of the step under way, or else of the last one.
        global_step: The array that counts the steps done, or None until `create_global_step` has made it.
    """

    def __init__(self, *, seed: int = 0) -> None:
        self.variables: Any = {}
        self.state: dict[str, Any] = {}
        self.global_step: np.ndarray | None = None
        self.seed = seed
        self.epoch = 0

    @contextlib.contextmanager
    def as_default(self) -> Iterator["Graph"]:
        """Makes this the graph that new Steps use, in this thread or task."""
        token = _default.set(self)
        try:
            yield self
        finally:
            _default.reset(token)

    @property
    def steps_done(self) -> int:
        """The global step as an int, or 0 if the graph has none."""
        return 0 if self.global_step is None else int(self.global_step)

    def add(self, name: str, value: Any, *, trainable: bool = True) -> np.ndarray:
        """Registers a copy of `value`, and returns the array that training will change in place."""
        if not isinstance(name, str) or name == GLOBAL_STEP or name in self.variables or name in self.state:
            raise ConfigError(f"A variable needs a name of its own, in text, and {name!r} is not one.")
        array = np.array(value, order="C")
        if array.dtype.kind not in ("f" if trainable else "biuf"):
            kind = "floating-point numbers" if trainable else "numbers"
            raise ConfigError(f"Variable {name!r} must be an array of {kind}, but its dtype is {array.dtype}.")
        (self.variables if trainable else self.state)[name] = array
        return array

    def context(self, *, training: bool, step: int | None = None, rank: int = 0, piece: int = 0) -> Context:
        """Returns the Context of the next step, or of inference. `piece` numbers a step's microbatches."""
        step = self.steps_done + training if step is None else step
        key = (self.seed, training, step, rank, piece)
        return Context(
            training=training,
            step=step,
            epoch=self.epoch if step else 0,
            variables=self.variables,
            state=dict(self.state),
            make_rng=lambda: np.random.default_rng(key),
        )


_default: ContextVar[Graph] = ContextVar("graph", default=Graph())  # noqa: B039  It is meant to be shared.


def get_default_graph() -> Graph:
    return _default.get()


def create_global_step(graph: Graph | None = None) -> np.ndarray:
    """Adds the int64 scalar that counts steps, starting at 0. The loop advances this very array."""
    graph = graph or get_default_graph()
    if graph.global_step is not None:
        raise ValueError("The graph already has a global step. Use get_or_create_global_step.")
    graph.global_step = np.zeros((), np.int64)
    return graph.global_step


def get_global_step(graph: Graph | None = None) -> np.ndarray | None:
    """Returns the global step of `graph`, or of the default graph, or None if it has none."""
    return (graph or get_default_graph()).global_step


def get_or_create_global_step(graph: Graph | None = None) -> np.ndarray:
    """Returns the global step of `graph`, or of the default graph, creating it at 0 if need be."""
    existing = get_global_step(graph)
    return create_global_step(graph) if existing is None else existing
