"""Makes draws from the global generators exact wherever they are made: in a Step, a `transform` or a monitor.

Reading a batch and calling the model both seed the generators. To seed them for all else would double the time of an
idle step, so they just run on, and a checkpoint holds their state.
"""

from collections.abc import Mapping
from typing import Any

from estimator.model import generators
from estimator.model.model_graph import ModelGraph


class GlobalDraws:
    """`saved` is the `state_dict` that the run resumes from, if any."""

    def __init__(self, graph: ModelGraph) -> None:
        self.saved: Mapping[str, Any] | None = None
        self._graph = graph
        self._last_fetch = (0, -1)

    def before_fetch(self, epoch: int, index: int) -> None:
        self._last_fetch = (epoch, index)
        self._graph.before_fetch(epoch, index)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._graph.owns_generators:
            return None
        return generators.state_dict(self._graph.gpu_generators) | {"last_fetch": self._last_fetch}

    def resume(self) -> None:
        """Call it once the next batch has been read. If that has seeded them anew, so it did in an unbroken run."""
        if self.saved and self.saved["last_fetch"] == self._last_fetch and self._graph.owns_generators:
            generators.load_state_dict(self.saved, self._graph.gpu_generators)
