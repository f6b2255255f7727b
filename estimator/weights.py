"""Where a model's weights come from: the run in progress, a checkpoint, or memory when saving is turned off."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from estimator import batch_faults, resume, storage
from estimator.checkpoints import directory, format, tree
from estimator.checkpoints.contents import variables_of
from estimator.checkpoints.format import Checkpoint
from estimator.errors import DataError, NotFittedError
from estimator.graph import Graph
from estimator.session import RunSession
from estimator.storage import PathArg
from monitors._common import announce

if TYPE_CHECKING:
    from estimator.estimator import Estimator

_FOR_INFERENCE = (format.VARIABLES, format.MODEL)

_log = logging.getLogger(__name__)


class Weights:
    """Builds and fills graphs for one Estimator, and keeps the last one that served inference."""

    def __init__(self, model: "Estimator") -> None:
        self.session: RunSession | None = None
        self.unsaved: Checkpoint | None = None
        self.trained_on: batch_faults.Layout | None = None
        self._model = model
        self._cached: tuple[Any, Graph] | None = None

    @property
    def live(self) -> RunSession | None:
        """The run that the caller is inside. Other threads get none, as they would see half-made updates."""
        return self.session if self.session and self.session.thread is threading.current_thread() else None

    def restore_state(self, checkpoint: Checkpoint | None, input_fn: Callable[[], Any]) -> None:
        """Gives the model what it learned from its data: from a checkpoint, or on a fresh run from the data."""
        self._cached = self.trained_on = None
        if checkpoint is None:
            return self._model.prepare(input_fn)
        if "run" in checkpoint.manifest.sections and (features := resume.History.of(checkpoint).features):
            self.trained_on = frozenset((name, tuple(shape)) for name, shape in features.items())
        if format.MODEL in checkpoint.parts:
            self._model.load_state_dict(tree.copy(checkpoint.parts[format.MODEL].state()))

    def build(self, graph: Graph, features: Any, checkpoint: Checkpoint | None) -> None:
        graph.build(self._model.build, features)
        if checkpoint:
            resume.restore_variables(graph, checkpoint)
        if graph.settings.log_device_placement:
            for name, array in graph.arrays().items():
                announce(_log, f"{name}: {array.dtype} {array.shape} on {graph.device_of(name)}")

    def for_inference(self, which: PathArg | None, input_fn: Callable[[], Any]) -> Callable[[Any], Graph]:
        """Finds the weights now. Returns a function that gives their graph, from the first batch's features."""
        which = None if which == "latest" else which
        if which is None and self.live:
            return lambda features: self._model.graph
        key = (which, id(self.unsaved), self._newest_manifest(which))
        if self._cached and self._cached[0] == key:
            cached = self._cached[1]
            return lambda features: cached
        checkpoint = self.checkpoint(which)
        if not self.session:  # The run in progress needs the state it has.
            self.restore_state(checkpoint, input_fn)

        def load(features: Any) -> Graph:
            graph = self._model.graph.view()
            graph.seed = resume.History.of(checkpoint).seed
            self.build(graph, features, checkpoint)
            self._cached = key, graph
            return graph

        return load

    def fitted(self, graph_for: Callable[[Any], Graph], features: Any) -> tuple[Graph, batch_faults.Layout | None]:
        """Returns the graph for these features, and the layout that it was trained on as far as that is known."""
        with batch_faults.explained(features, self.trained_on):
            graph = graph_for(features)
            if graph is self._model.graph:  # The live one. Building beside it might disturb the run.
                return graph, graph.layout
            trained_on = self.trained_on or graph.layout
            if not graph.fits(self._model.build, features):  # It was kept from an earlier call, with other features.
                changes = batch_faults.reshaped(features, trained_on) or f"it has {', '.join(map(str, features))}"
                raise DataError(f"The input does not fit the model's trained variables: {changes}.")
        return graph, trained_on

    def checkpoint(self, which: PathArg | None = None) -> Checkpoint:
        """Reads the latest checkpoint, a pinned one or the one at a path."""
        model_dir = self._model.model_dir
        if self.live:
            self.live.wait_for_saves()
        if which is not None and which != "latest":
            return directory.read_named(model_dir, which, _FOR_INFERENCE)
        if checkpoint := resume.newer(directory.read_newest(model_dir, _FOR_INFERENCE)[0], self.unsaved):
            return checkpoint
        raise NotFittedError(f"There is no checkpoint in {model_dir}. Train the model first, or check model_dir.")

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the latest variables by name, with no need for a batch to build from."""
        if self.live:
            graph = self._model.graph
            return graph.arrays() | {"global_step": graph.read("global_step")}
        return variables_of(self.checkpoint())

    def _newest_manifest(self, which: PathArg | None) -> Any:
        """Returns something that changes whenever `which` may mean other weights, without reading any."""
        if self.live:
            self.live.wait_for_saves()
        found = [next(directory.manifests(self._model.model_dir), None)]
        if which is not None:
            folder = storage.resolve(which)
            found.append(next(directory.manifests(folder), None))
            with contextlib.suppress(format.Damaged, OSError):
                found.append((folder, format.read_manifest(folder)))
        return found
