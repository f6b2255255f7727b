"""Steps: one update each. A Step owns its input and its optimizer's state; the loop owns the global step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from estimator.data import Batch, Cursor
from estimator.distribute import Distribution
from estimator.model.feed import Feed
from estimator.model.graph import get_default_graph


class Step:
    """One update of the variables in the default graph, which is `graph`."""

    input_cursor: Cursor | None = None  # The input, once it has been started. Checkpoints hold its position.
    gradient_update: Any = None  # The Update of a GradientStep.
    batches_per_step = 1

    def __init__(self, distribution: Distribution | None = None) -> None:
        self._distribution = distribution or Distribution()
        self.graph = get_default_graph()

    @property
    def distribution(self) -> Distribution:
        """This worker's place among the others: `rank`, `num_replicas`, `is_chief`, and `mean` to average over them."""
        return self._distribution

    def initialize(self) -> list[Any]:
        """Starts the input, or rewinds it. Saved state is loaded afterwards."""
        return []

    def __call__(self, requests: Sequence[str] = ()) -> Mapping[str, Any]:
        """Performs one update and returns its outputs, always with "loss". Raises EndOfInput if no batch is left.

        `requests` are the names that monitors asked for, so that a costly output need only be made when wanted.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, requests=()).")

    def batch_indices(self) -> Iterable[int]:
        """Counts off the batches of one step. Take each from the input before asking for the next."""
        return range(self.batches_per_step)

    def steps_for(self, batches: int) -> int:
        """Returns how many steps use up an input that has so many batches left."""
        return -(-batches // self.batches_per_step)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold beside the variables and the input's position."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` returned."""


class StandardInputStep(Step):
    """A Step that reads `dataset_fn()` through `next_batch`, and resumes where it was."""

    def __init__(self, dataset_fn: Callable[[], Any], distribution: Distribution | None = None) -> None:
        super().__init__(distribution)
        self._feed = dataset_fn if isinstance(dataset_fn, Feed) else Feed(dataset_fn, seed=self.graph.seed)

    def initialize(self) -> list[Any]:
        if self.input_cursor:
            self.input_cursor.close()
        self.input_cursor = self._feed.open()
        return []

    def next_batch(self) -> Batch:
        """Returns `(features, labels)`, or raises EndOfInput."""
        if self.input_cursor is None:
            raise RuntimeError(f"Call {type(self).__name__}.initialize() before the first step.")
        return self._feed.prepare(self.input_cursor.take())
